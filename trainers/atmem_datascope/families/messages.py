"""Task families whose targets are text messages."""

from atmem_datascope.recipe import (
    DONE,
    ECHO,
    LOOKALIKE,
    Add,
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
        "SmsAgentPhoneToMarkorTxt",
        "In Messages, {friend} sent the numbers of agents in several cities. Write each agent in "
        "{city} to agents.txt in Markor as a line 'NAME: NUMBER', once.",
        Rows("Messages", Contact="{friend}", Text="Agent in {city}: {person}, {phone}"),
        each=[Add("Markor", Note="agents.txt", Text="{person}: {phone}")],
        misses=[other("city"), near("friend"), ECHO, other("city"), DONE],
        sizes=[(10, 4), (7, 4), (30, 6)],
    ),
    Recipe(
        "SmsAlbumQueueRetroMarkor",
        "In Messages, {friend} asked you to queue an album. In Music, put its songs in a "
        "playlist named 'Queue', and list each title as a line of queue.md in Markor.",
        Rows("Music/Songs", Title="{song}", Album="{album}"),
        clue=Rows("Messages", Contact="{friend}", Text="Please queue the album {album}"),
        each=[
            Add("Music/Playlists", Playlist="Queue", Song="{song}"),
            Add("Markor", Note="queue.md", Text="{song}"),
        ],
        misses=[
            other("album"),
            near("friend"),
            near("album"),
            misleading(Text="I am tired of the album {album}"),
            other("album"),
        ],
        sizes=[(8, 2), (13, 2), (21, 2)],
    ),
    Recipe(
        "SmsColleagueTripReimburseToExpense",
        "In Messages, {colleague} sent receipts. Enter every receipt from the {trip} in Expense "
        "Book, with its name, its amount and the category Travel.",
        Rows(
            "Messages", Contact="{colleague}", Text="{trip} receipt {receipt}: {purchase}, {amount}"
        ),
        each=[Add("Expense Book", Name="{purchase}", Amount="{amount}", Category="Travel")],
        misses=[other("trip"), near("colleague"), ECHO, other("colleague")],
        repeats=True,
        sizes=[(4, 1), (4, 1), (15, 10)],
    ),
    Recipe(
        "SmsDavidBugfixToCalendar",
        "In Messages, {david} scheduled bug fixes. Add each to Calendar as 'Fix BUG-NUMBER' at "
        "its date and time, unless it is there already.",
        Rows("Messages", Contact="{david}", Text="Please fix {bug} on {date} at {time}"),
        each=[Add("Calendar", Title="Fix {bug}", Date="{date}", Time="{time}")],
        misses=[
            other("david"),
            worded(Text="I fixed {bug} on {day} at {time}"),
            DONE,
            near("david"),
        ],
        sizes=[(6, 3), (8, 4), (10, 6)],
    ),
    Recipe(
        "SmsDavidClientsToContacts",
        "In Messages, {david} sent details of new clients. Add each to Contacts with name, "
        "number and company, unless that contact exists.",
        Rows("Messages", Contact="{david}", Text="New client: {person}, {phone}, {company}"),
        each=[Add("Contacts", Name="{person}", Phone="{phone}", Company="{company}")],
        misses=[
            other("david"),
            worded(Text="New supplier: {person}, {phone}, {company}"),
            DONE,
            near("david"),
            worded(Text="Former client: {person}, {phone}, {company}"),
            ECHO,
            other("david"),
        ],
        sizes=[(7, 3), (18, 3), (48, 4)],
    ),
    Recipe(
        "SmsDavidTodoToTasks",
        "In Messages, {david} sent you to-dos. Add each to Tasks with its due date, unless it is "
        "there already.",
        Rows("Messages", Contact="{david}", Text="To-do for you: {chore} by {date}"),
        each=[Add("Tasks", Title="{chore}", Due="{date}")],
        misses=[
            near("david"),
            worded(Text="To-do for me: {chore} by {date}"),
            DONE,
            other("david"),
            ECHO,
        ],
        sizes=[(3, 1), (10, 2), (25, 3)],
    ),
    Recipe(
        "SmsExpenseAuditAndReport",
        "In Messages, {colleague} audited your expenses. Correct each amount that was wrong in "
        "Expense Book, then reply 'Corrected N expenses'.",
        Rows("Messages", Contact="{colleague}", Text="Audit: {purchase} should be {amount}"),
        each=[Edit("Expense Book", {"Name": "{purchase}"}, Amount="{amount}")],
        then=[Add("Messages", Contact="{colleague}", Text="Corrected {count} expenses")],
        misses=[worded(Text="Audit: {purchase} is fine as it is"), LOOKALIKE, near("colleague")],
        sizes=[(2, 2), (6, 6), (15, 12)],
    ),
    Recipe(
        "SmsFamilyRecipeToBroccoli",
        "In Messages, {relative} sent family recipes. Add each to Broccoli with its servings and "
        "ingredients, unless it is there already.",
        Rows(
            "Messages",
            Contact="{relative}",
            Text="Family recipe: {dish} for {servings}, made of {ingredients}",
        ),
        each=[Add("Broccoli", Title="{dish}", Servings="{servings}", Ingredients="{ingredients}")],
        misses=[
            worded(Text="Magazine recipe: {dish} for {servings}, made of {ingredients}"),
            near("relative"),
            DONE,
            other("relative"),
        ],
        sizes=[(4, 2), (9, 3), (13, 4)],
    ),
    Recipe(
        "SmsFriendRecommendationsVlcPlaylists",
        "In Messages, friends wrote 'You must watch VIDEO'. Put each such video in a VLC "
        "playlist called 'From NAME', with the friend's full name.",
        Rows("Messages", Contact="{friend}", Text="You must watch {video}"),
        each=[Add("VLC/Playlists", Playlist="From {friend}", Video="{video}")],
        misses=[
            worded(Text="You must not watch {video}"),
            LOOKALIKE,
            worded(Text="I never finished {video}"),
        ],
        sizes=[(3, 2), (13, 5), (20, 7)],
    ),
    Recipe(
        "SmsPotluckRecipeBroccoliCalendar",
        "In Messages, {friend} listed dishes for potlucks. Add each dish for the potluck on "
        "{date} to Broccoli with its servings. Then add an event 'Potluck' to Calendar on that "
        "day at {time}.",
        Rows("Messages", Contact="{friend}", Text="Potluck on {date}: {dish} for {servings}"),
        each=[Add("Broccoli", Title="{dish}", Servings="{servings}")],
        then=[Add("Calendar", Title="Potluck", Date="{date}", Time="{time}")],
        misses=[other("date"), near("friend"), ECHO],
        sizes=[(6, 4), (6, 4), (9, 5)],
    ),
    Recipe(
        "SmsStockDataToMarkorCsv",
        "In Messages, {agent} sent stock prices. Add each closing price of {day} to stocks.csv "
        "in Markor as a line 'symbol,price', once.",
        Rows("Messages", Contact="{agent}", Text="{ticker} closed at {price}", Date="{day}"),
        each=[Add("Markor", Note="stocks.csv", Text="{ticker},{price}")],
        misses=[other("day"), worded(Text="{ticker} opened at {price}"), near("agent"), DONE],
        fixed_records=[Rows("Markor", Note="stocks.csv", Text="symbol,price")],
        sizes=[(5, 2), (12, 4), (27, 7)],
    ),
    Recipe(
        "SmsWorkPlanToMarkorTodo",
        "In Messages, {colleague} sent work plans. For each step of the {project} plan, add a "
        "line '- [ ] STEP' to todo.md in Markor, and a task in Tasks with its due date.",
        Rows("Messages", Contact="{colleague}", Text="{project} plan: {chore} by {date}"),
        each=[
            Add("Markor", Note="todo.md", Text="- [ ] {chore}"),
            Add("Tasks", Title="{chore}", Due="{date}"),
        ],
        misses=[other("project"), near("colleague"), near("project"), ECHO],
        sizes=[(3, 1), (10, 3), (25, 5)],
    ),
    Recipe(
        "SmsWorkoutPlaylistRetroMarkor",
        "In Messages, {coach} picked songs. In Music, put those for the workout in a playlist "
        "named 'Workout', and list each title as a line of workout.md in Markor.",
        Rows("Messages", Contact="{coach}", Text="For the workout, play {song}"),
        each=[
            Add("Music/Playlists", Playlist="Workout", Song="{song}"),
            Add("Markor", Note="workout.md", Text="{song}"),
        ],
        misses=[
            worded(Text="For the drive home, play {song}"),
            LOOKALIKE,
            near("coach"),
            other("coach"),
        ],
        sizes=[(3, 1), (9, 1), (20, 1)],
    ),
)
