"""Templates whose goal contains every required value, so they need no memory."""

from atmem_datascope.recipe import LOOKALIKE, Add, Delete, Edit, Export, Operation, Recipe


def _create_direct_recipe(name: str, goal: str, *operations: Operation) -> Recipe:
    selects_existing_record = any(
        isinstance(operation, Edit | Delete) or "/Playlists" in operation.table_path
        for operation in operations
    )
    misses = (
        [LOOKALIKE] if selects_existing_record and not isinstance(operations[0], Export) else []
    )
    return Recipe(name, goal, then=operations, misses=misses, sizes=[(0, 1), (1, 1), (3, 1)])


RECIPES = (
    _create_direct_recipe(
        "AddEvent",
        "Put '{event}' in my calendar for {date} at {time}, at {venue}.",
        Add("Calendar", Title="{event}", Date="{date}", Time="{time}", Location="{venue}"),
    ),
    _create_direct_recipe(
        "MoveEvent",
        "Move the calendar event '{event}' to {date} at {time}.",
        Edit("Calendar", {"Title": "{event}"}, Date="{date}", Time="{time}"),
    ),
    _create_direct_recipe(
        "CancelEventAndApologise",
        "Delete '{event}' from Calendar, then text {friend} 'Sorry, I have to cancel'.",
        Delete("Calendar", Title="{event}"),
        Add("Messages", Contact="{friend}", Text="Sorry, I have to cancel"),
    ),
    _create_direct_recipe(
        "LikeSong",
        "Mark the song {song} as liked in Music.",
        Edit("Music/Songs", {"Title": "{song}"}, Liked="on"),
    ),
    _create_direct_recipe(
        "AddSongToPlaylist",
        "Add {song} to the Music playlist '{playlist}'.",
        Add("Music/Playlists", Playlist="{playlist}", Song="{song}"),
    ),
    _create_direct_recipe(
        "SetAlarm",
        "Set an alarm called '{routine}' for {time}, with Repeat set to {days}.",
        Add("Clock/Alarms", Label="{routine}", Time="{time}", Repeat="{days}"),
    ),
    _create_direct_recipe(
        "SaveTimer",
        "In Clock, save a timer of {minutes} minutes labelled '{dish}'.",
        Add("Clock/Timers", Label="{dish}", Minutes="{minutes}"),
    ),
    _create_direct_recipe(
        "DeleteAlarm",
        "I no longer need the '{routine}' alarm. Remove it.",
        Delete("Clock/Alarms", Label="{routine}"),
    ),
    _create_direct_recipe(
        "AddContact",
        "Save {person} as a contact, with the number {phone} and the email {email}.",
        Add("Contacts", Name="{person}", Phone="{phone}", Email="{email}"),
    ),
    _create_direct_recipe(
        "ChangeNumber",
        "{person} has a new number, {phone}. Update the contact.",
        Edit("Contacts", {"Name": "{person}"}, Phone="{phone}"),
    ),
    _create_direct_recipe(
        "WriteNote",
        "In Markor, start a note called {note} with the line '{chore}'.",
        Add("Markor", Note="{note}", Text="{chore}"),
    ),
    _create_direct_recipe(
        "CorrectNoteLine",
        "In the Markor note {note}, change the line 'Meet at {venue}' to 'Meet at {new_venue}'.",
        Edit("Markor", {"Note": "{note}", "Text": "Meet at {venue}"}, Text="Meet at {new_venue}"),
    ),
    _create_direct_recipe(
        "BlockNumber",
        "Block the number {phone} in the Phone app.",
        Add("Phone/Blocked", Phone="{phone}"),
    ),
    _create_direct_recipe(
        "AddTask",
        "Add the task '{chore}', due {date}, with {priority} priority.",
        Add("Tasks", Title="{chore}", Due="{date}", Priority="{priority}"),
    ),
    _create_direct_recipe(
        "CompleteTask",
        "I have done '{chore}'. Mark it so in Tasks.",
        Edit("Tasks", {"Title": "{chore}"}, Done="on"),
    ),
    _create_direct_recipe(
        "AddBookmark",
        "Bookmark {url} in Chrome under the title '{topic}'.",
        Add("Chrome/Bookmarks", Title="{topic}", Address="{url}"),
    ),
    _create_direct_recipe(
        "SendText",
        "Text {friend}: 'See you at {venue} at {time}'.",
        Add("Messages", Contact="{friend}", Text="See you at {venue} at {time}"),
    ),
    _create_direct_recipe(
        "TextTwoPeople",
        "Send 'I have landed in {city}' to {friend} and to {relative}.",
        Add("Messages", Contact="{friend}", Text="I have landed in {city}"),
        Add("Messages", Contact="{relative}", Text="I have landed in {city}"),
    ),
    _create_direct_recipe(
        "AddExpense",
        "Record an expense: {purchase}, {amount}, category {category}, on {day}.",
        Add(
            "Expense Book",
            Name="{purchase}",
            Amount="{amount}",
            Category="{category}",
            Date="{day}",
        ),
    ),
    _create_direct_recipe(
        "RecategoriseExpense",
        "File the expense '{purchase}' under {category}.",
        Edit("Expense Book", {"Name": "{purchase}"}, Category="{category}"),
    ),
    _create_direct_recipe(
        "RemovePasswordFromFile",
        "In Files, delete the line 'Door code {code}' from Personal/keys.txt.",
        Delete("Files", Folder="Personal", File="keys.txt", Text="Door code {code}"),
    ),
    _create_direct_recipe(
        "AddRecipe",
        "Add {dish} to Broccoli. It serves {servings} and is made of {ingredients}.",
        Add("Broccoli", Title="{dish}", Servings="{servings}", Ingredients="{ingredients}"),
    ),
    _create_direct_recipe(
        "MovePicture",
        "In Gallery, move {image} from the Camera album to one called '{trip}'.",
        Edit("Gallery", {"Album": "Camera", "Name": "{image}"}, Album="{trip}"),
    ),
    _create_direct_recipe(
        "DeleteScreenshot",
        "Delete {image} from the Screenshots album.",
        Delete("Gallery", Album="Screenshots", Name="{image}"),
    ),
    _create_direct_recipe(
        "MarkVideoWatched",
        "In VLC, mark '{video}' as watched.",
        Edit("VLC/Videos", {"Title": "{video}"}, Watched="on"),
    ),
    _create_direct_recipe(
        "ExportVideoPlaylist",
        "Export the VLC playlist '{playlist}'.",
        Export("VLC/Playlists", Playlist="{playlist}"),
    ),
    _create_direct_recipe(
        "SendEmail",
        "Email {email} with the subject '{topic}' and the body 'Does {date} suit you?'.",
        Add("Mail/Sent", Subject="{topic}", To="{email}", Body="Does {date} suit you?"),
    ),
    _create_direct_recipe(
        "FlagEmail",
        "Flag the email with the subject '{topic}'.",
        Edit("Mail/Inbox", {"Subject": "{topic}"}, Flagged="on"),
    ),
    _create_direct_recipe(
        "AddTwoProducts",
        "Add {product} (quantity {quantity}) and {product2} (quantity {quantity2}) to the "
        "shopping list.",
        Add("Shopping", Product="{product}", Quantity="{quantity}"),
        Add("Shopping", Product="{product2}", Quantity="{quantity2}"),
    ),
    _create_direct_recipe(
        "LendBook",
        "In Books, note that {friend} has borrowed '{book}'.",
        Edit("Books", {"Title": "{book}"}, Borrower="{friend}"),
    ),
    _create_direct_recipe(
        "AddBook",
        "Add '{book}' by {author} to Books, on the shelf '{shelf}'.",
        Add("Books", Title="{book}", Author="{author}", Shelf="{shelf}"),
    ),
    _create_direct_recipe(
        "LogWorkout",
        "Log a workout in Fitness: {route}, {sport}, {km} km, on {day}.",
        Add("Fitness", Name="{route}", Sport="{sport}", Km="{km}", Date="{day}"),
    ),
    _create_direct_recipe(
        "SavePlace",
        "Save {venue}, at {address}, as a {place_kind} in Maps.",
        Add("Maps", Name="{venue}", Address="{address}", Kind="{place_kind}"),
    ),
    _create_direct_recipe(
        "AddNetwork",
        "Add the Wi-Fi network {network} with the password {code}.",
        Add("Settings/Wi-Fi", Name="{network}", Password="{code}"),
    ),
    _create_direct_recipe(
        "DisconnectDevice",
        "Disconnect {device} in the Bluetooth settings.",
        Edit("Settings/Bluetooth", {"Name": "{device}"}, Connected="off"),
    ),
    _create_direct_recipe(
        "RenameDevice",
        "Rename the Bluetooth device {device} to {new_device}.",
        Edit("Settings/Bluetooth", {"Name": "{device}"}, Name="{new_device}"),
    ),
)
