"""Templates that transfer several entries from one app to another."""

from atmem_datascope.recipe import (
    DONE,
    ECHO,
    FAILS,
    LOOKALIKE,
    Add,
    Answer,
    Delete,
    Edit,
    Recipe,
    Rows,
    misleading,
    near,
    other,
    worded,
)

RECIPES = (
    Recipe(
        "EmailInvitesToCalendar",
        "{person} emailed invitations. Add each to Calendar under its subject, at its date and "
        "time, unless it is there already.",
        Rows("Mail/Inbox", Subject="{topic}", From="{person}", Body="Join us on {date} at {time}"),
        [Add("Calendar", Title="{topic}", Date="{date}", Time="{time}")],
        misses=[near("person"), worded(Body="Called off: {date} at {time}"), DONE],
    ),
    Recipe(
        "EmailOrdersToExpenses",
        "Enter every order that {company} confirmed by email in Expense Book, with its name and "
        "amount.",
        Rows(
            "Mail/Inbox",
            Subject="Order {receipt}",
            From="{company}",
            Body="{purchase} for {amount}",
        ),
        [Add("Expense Book", Name="{purchase}", Amount="{amount}")],
        misses=[worded(Subject="Quote {receipt}"), other("company")],
    ),
    Recipe(
        "FlaggedEmailsToTasks",
        "For each flagged email, add a task 'Reply: SUBJECT', then remove the flag.",
        Rows("Mail/Inbox", Subject="{topic}", Flagged="on"),
        [
            Add("Tasks", Title="Reply: {topic}"),
            Edit("Mail/Inbox", {"Subject": "{topic}"}, Flagged="off"),
        ],
        misses=[worded(Flagged="off")],
    ),
    Recipe(
        "WebRecipeToShopping",
        "The Chrome page '{dish}' lists what to buy. Add each product that is not optional to "
        "Shopping with its quantity, unless it is there already.",
        Rows("Chrome/Pages", Page="{dish}", Text="Buy {quantity} x {product}"),
        [Add("Shopping", Product="{product}", Quantity="{quantity}")],
        misses=[worded(Text="Optional: {quantity} x {product}"), DONE, other("dish")],
        key="product",
    ),
    Recipe(
        "WebGuideToMaps",
        "Save each {place_kind} on the Chrome page '{city} guide' in Maps, with its name, "
        "address and kind.",
        Rows("Chrome/Pages", Page="{city} guide", Text="{place_kind}: {venue}, {address}"),
        [Add("Maps", Name="{venue}", Address="{address}", Kind="{place_kind}")],
        misses=[other("place_kind"), other("city"), ECHO],
    ),
    Recipe(
        "WebPrizeListToBooks",
        "Add the shortlisted books on the Chrome page '{brand} Prize' to Books, with their "
        "authors, on the shelf 'To read'.",
        Rows("Chrome/Pages", Page="{brand} Prize", Text="Shortlisted: {book} by {author}"),
        [Add("Books", Title="{book}", Author="{author}", Shelf="To read")],
        misses=[worded(Text="Longlisted: {book} by {author}"), other("brand")],
    ),
    Recipe(
        "WebScamListToBlocked",
        "The Chrome page '{city} scam alerts' lists numbers. Block each confirmed one that is "
        "not blocked yet.",
        Rows("Chrome/Pages", Page="{city} scam alerts", Text="Confirmed: {phone}"),
        [Add("Phone/Blocked", Phone="{phone}")],
        misses=[worded(Text="Cleared: {phone}"), DONE, ECHO],
    ),
    Recipe(
        "NoteRoutineToAlarms",
        "The Markor note routine.md has my routine. Set an alarm for each '{days}' line, with "
        "its label, time and repeat.",
        Rows("Markor", Note="routine.md", Text="{days} at {time}: {routine}"),
        [Add("Clock/Alarms", Label="{routine}", Time="{time}", Repeat="{days}")],
        misses=[other("days"), worded(Note="routine-old.md")],
        key="routine",
    ),
    Recipe(
        "NoteTrainingLogToFitness",
        "Copy each {sport} in the Markor note training.md to Fitness, with its name, sport and "
        "km. Each numbered line is a workout of its own.",
        Rows("Markor", Note="training.md", Text="No. {pages}: {sport} on {route}, {km} km"),
        [Add("Fitness", Name="{route}", Sport="{sport}", Km="{km}")],
        misses=[other("sport"), ECHO],
        repeats=True,
    ),
    Recipe(
        "NoteLinksToBookmarks",
        "Bookmark each link in the Markor note {note} that is marked 'keep', under its title.",
        Rows("Markor", Note="{note}", Text="{topic} at {url} (keep)"),
        [Add("Chrome/Bookmarks", Title="{topic}", Address="{url}")],
        misses=[worded(Text="{topic} at {url} (dead)"), other("note")],
    ),
    Recipe(
        "NoteCashToExpenses",
        "The Markor note cash.md lists numbered payments. Enter each one paid by me in Expense "
        "Book, with its name and amount, then answer with their total as 0.00.",
        Rows("Markor", Note="cash.md", Text="{receipt}: {purchase}, {amount}, paid by me"),
        [Add("Expense Book", Name="{purchase}", Amount="{amount}")],
        [Answer("{total}")],
        misses=[worded(Text="{receipt}: {purchase}, {amount}, paid by {first}")],
        repeats=True,
    ),
    Recipe(
        "FileNumbersToContacts",
        "In Files, Office/moves.txt lists new phone numbers. Update the contacts whose change is "
        "confirmed.",
        Rows(
            "Files", Folder="Office", File="moves.txt", Text="{person} moves to {phone}, confirmed"
        ),
        [Edit("Contacts", {"Name": "{person}"}, Phone="{phone}")],
        misses=[LOOKALIKE, worded(Text="{person} moves to {phone}, tentative"), DONE],
    ),
    Recipe(
        "FileNetworksToSettings",
        "The files in the IT folder of Files list Wi-Fi networks. Add each current one in "
        "Settings with its password.",
        Rows("Files", Folder="IT", File="{city}.txt", Text="Current: {network}, password {code}"),
        [Add("Settings/Wi-Fi", Name="{network}", Password="{code}")],
        misses=[worded(Text="Retired: {network}, password {code}"), worded(Folder="IT archive")],
    ),
    Recipe(
        "FileRecallsFromShopping",
        "In Files, Download/recalls.txt names recalled products. Delete them from Shopping.",
        Rows("Files", Folder="Download", File="recalls.txt", Text="Recalled: {product}"),
        [Delete("Shopping", Product="{product}")],
        misses=[worded(Text="Safe again: {product}"), LOOKALIKE, DONE],
    ),
    Recipe(
        "CardsToContacts",
        "The Gallery album '{brand} fair' has pictures of business cards. Save each as a contact "
        "with name, number and company.",
        Rows(
            "Gallery",
            Album="{brand} fair",
            Name="{image}",
            Picture="{person}, {company}, tel. {phone}",
        ),
        [Add("Contacts", Name="{person}", Phone="{phone}", Company="{company}")],
        misses=[worded(Picture="Welcome to hall {quantity}"), other("brand")],
    ),
    Recipe(
        "WhiteboardsToTasks",
        "The Gallery album '{project}' has whiteboard pictures. Add each action on them to Tasks "
        "with its due date.",
        Rows("Gallery", Album="{project}", Name="{image}", Picture="Action: {chore} by {date}"),
        [Add("Tasks", Title="{chore}", Due="{date}")],
        misses=[worded(Picture="Idea: {chore}"), near("project")],
    ),
    Recipe(
        "GreetFavorites",
        "Text 'Happy new year from {city}' to every favorite contact.",
        Rows("Contacts", Name="{person}", Favorite="on"),
        [Add("Messages", Contact="{person}", Text="Happy new year from {city}")],
        misses=[worded(Favorite="off")],
    ),
    Recipe(
        "EmailCompanyStaff",
        "Email each contact at {company} separately, with the subject '{topic}' and the body "
        "'See you on {date}'.",
        Rows("Contacts", Name="{person}", Company="{company}", Email="{email}"),
        [Add("Mail/Sent", Subject="{topic}", To="{email}", Body="See you on {date}")],
        misses=[near("company"), other("company")],
        words={"email": ["{handle}<100..999>@example.com"]},
    ),
    Recipe(
        "ChaseBorrowedBooks",
        "For each book on the shelf '{shelf}' that is lent out, text its borrower 'May I have "
        "TITLE back?'.",
        Rows("Books", Title="{book}", Shelf="{shelf}", Borrower="{person}"),
        [Add("Messages", Contact="{person}", Text="May I have {book} back?")],
        misses=[worded(Borrower=""), other("shelf")],
    ),
    Recipe(
        "BookClubAuthorToNote",
        "{friend} texted the book club's next author. List the titles by that author in Books as "
        "lines of club.md in Markor.",
        Rows("Books", Title="{book}", Author="{author}"),
        [Add("Markor", Note="club.md", Text="{book}")],
        clue=Rows("Messages", Contact="{friend}", Text="Our next author is {author}"),
        misses=[near("author"), misleading(Text="Our last author was {author}"), other("author")],
    ),
    Recipe(
        "LowBatteriesToTasks",
        "For each Bluetooth device under {level}% battery, add a task 'Charge NAME', unless "
        "there is one.",
        Rows(
            "Settings/Bluetooth",
            Name="{device}",
            Battery="{percent}%",
            where=("percent", "under", "{level}"),
        ),
        [Add("Tasks", Title="Charge {device}")],
        misses=[FAILS, DONE],
    ),
    Recipe(
        "UnboughtToText",
        "Text {relative} each product in Shopping's {aisle} aisle that is not bought yet, one "
        "message each, as 'QUANTITY x PRODUCT'.",
        Rows("Shopping", Product="{product}", Quantity="{quantity}", Aisle="{aisle}", Bought="off"),
        [Add("Messages", Contact="{relative}", Text="{quantity} x {product}")],
        misses=[worded(Bought="on"), other("aisle")],
    ),
    Recipe(
        "LongWorkoutsToCoach",
        "List each {sport} over {distance} km from Fitness in long.md in Markor, as 'NAME: KM "
        "km'. Then text {coach} 'I did N long ones'.",
        Rows(
            "Fitness",
            Name="{route}",
            Sport="{sport}",
            Km="{km}",
            where=("km", "over", "{distance}"),
        ),
        [Add("Markor", Note="long.md", Text="{route}: {km} km")],
        [Add("Messages", Contact="{coach}", Text="I did {count} long ones")],
        misses=[FAILS, other("sport")],
    ),
    Recipe(
        "UnvisitedPlacesToTasks",
        "For each {place_kind} in Maps that I have not visited, add a Low priority task 'Visit "
        "NAME'.",
        Rows("Maps", Name="{venue}", Kind="{place_kind}", Visited="off"),
        [Add("Tasks", Title="Visit {venue}", Priority="Low")],
        misses=[worded(Visited="on"), other("place_kind")],
    ),
    Recipe(
        "DueTasksToCalendar",
        "Block time for every High priority task: add an event with its title, on its due date, "
        "at {time}.",
        Rows("Tasks", Title="{chore}", Due="{date}", Priority="High"),
        [Add("Calendar", Title="{chore}", Date="{date}", Time="{time}")],
        misses=[worded(Priority="Medium"), worded(Priority="Low")],
    ),
    Recipe(
        "ClosedVenueCancelsEvents",
        "The email '{topic}' says which venue is closed. Delete all calendar events there.",
        Rows("Calendar", Title="{event}", Location="{venue}"),
        [Delete("Calendar", Title="{event}")],
        clue=Rows("Mail/Inbox", Subject="{topic}", Body="{venue} is closed for repairs"),
        misses=[near("venue"), other("venue"), near("topic")],
    ),
    Recipe(
        "ReturnedBooksFromTexts",
        "Several people texted that they returned a book. In Books, put each returned book on "
        "the shelf 'To read'.",
        Rows("Messages", Contact="{person}", Text="I have returned {book}"),
        [Edit("Books", {"Title": "{book}"}, Shelf="To read")],
        misses=[worded(Text="I still have {book}"), LOOKALIKE],
    ),
    Recipe(
        "CookingTimesToTimers",
        "{relative} texted cooking times. Save a timer in Clock for each oven dish, labelled "
        "with the dish.",
        Rows("Messages", Contact="{relative}", Text="{dish}: {minutes} minutes in the oven"),
        [Add("Clock/Timers", Label="{dish}", Minutes="{minutes}")],
        misses=[worded(Text="{dish}: {minutes} minutes in the fridge"), near("relative"), ECHO],
    ),
    Recipe(
        "FavoriteRecipesByEmail",
        "Email {email} each favorite recipe in Broccoli, with its title as the subject and its "
        "ingredients as the body.",
        Rows("Broccoli", Title="{dish}", Favorite="on", Ingredients="{ingredients}"),
        [Add("Mail/Sent", Subject="{dish}", To="{email}", Body="{ingredients}")],
        misses=[worded(Favorite="off")],
    ),
    Recipe(
        "ChartToLikedSongs",
        "Like each song in Music that the Chrome page '{genre} chart' lists as a new entry.",
        Rows("Chrome/Pages", Page="{genre} chart", Text="New entry: {song}"),
        [Edit("Music/Songs", {"Title": "{song}"}, Liked="on")],
        misses=[worded(Text="Dropping out: {song}"), LOOKALIKE, other("genre"), DONE],
    ),
    Recipe(
        "CourseProgressToVlc",
        "The Markor note course.md tracks videos. Mark each one noted as 'Seen' as watched in VLC.",
        Rows("Markor", Note="course.md", Text="Seen: {video}"),
        [Edit("VLC/Videos", {"Title": "{video}"}, Watched="on")],
        misses=[worded(Text="Up next: {video}"), DONE, LOOKALIKE],
    ),
    Recipe(
        "ApologiseForMissedCalls",
        "Text 'Sorry I missed your call' to everyone whose call I missed after {since}, unless I "
        "have already.",
        Rows(
            "Phone/Recents",
            Name="{person}",
            Type="Missed",
            Date="{day}",
            where=("day", "after", "{since}"),
        ),
        [Add("Messages", Contact="{person}", Text="Sorry I missed your call")],
        misses=[FAILS, worded(Type="Incoming"), DONE],
    ),
)
