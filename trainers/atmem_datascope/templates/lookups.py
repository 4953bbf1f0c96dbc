"""Templates that look up one record and use it. The history suffices, so they need no memory."""

from atmem_datascope.recipe import (
    Add,
    Answer,
    Delete,
    DistractorSpec,
    Edit,
    Operation,
    Recipe,
    Rows,
    near,
)
from atmem_datascope.text_templates import list_variables


def _create_lookup_recipe(name: str, goal: str, clue: Rows, operation: Operation) -> Recipe:
    misses: list[DistractorSpec] = [
        near(variable) for variable in list_variables(goal) if variable in clue.variables
    ]
    return Recipe(
        name, goal, clue=clue, then=[operation], misses=misses, sizes=[(0, 1), (1, 1), (3, 1)]
    )


RECIPES = (
    _create_lookup_recipe(
        "AskEventTime",
        "At what time is '{event}' in my calendar? Answer as HH:MM.",
        Rows("Calendar", Title="{event}", Time="{time}"),
        Answer("{time}"),
    ),
    _create_lookup_recipe(
        "AskSongYear",
        "From which year is the song {song} in Music? Answer with the year alone.",
        Rows("Music/Songs", Title="{song}", Year="{year}"),
        Answer("{year}"),
    ),
    _create_lookup_recipe(
        "AskContactEmail",
        "What is {person}'s email address? Answer with the address alone.",
        Rows("Contacts", Name="{person}", Email="{email}"),
        Answer("{email}"),
    ),
    _create_lookup_recipe(
        "AskExpenseAmount",
        "How much was the expense '{purchase}'? Answer as 0.00.",
        Rows("Expense Book", Name="{purchase}", Amount="{amount}"),
        Answer("{amount}"),
    ),
    _create_lookup_recipe(
        "AskTaskDue",
        "When is the task '{chore}' due? Answer as YYYY-MM-DD.",
        Rows("Tasks", Title="{chore}", Due="{date}"),
        Answer("{date}"),
    ),
    _create_lookup_recipe(
        "AskWifiPassword",
        "What is the saved password of the network {network}? Answer with it alone.",
        Rows("Settings/Wi-Fi", Name="{network}", Password="{code}"),
        Answer("{code}"),
    ),
    _create_lookup_recipe(
        "AskBorrower",
        "Who has borrowed '{book}', according to Books? Answer with the full name.",
        Rows("Books", Title="{book}", Borrower="{person}"),
        Answer("{person}"),
    ),
    _create_lookup_recipe(
        "AskParkingSpot",
        "The picture parking.jpg in the album '{trip}' shows my bay. Answer with the bay's code.",
        Rows("Gallery", Album="{trip}", Name="parking.jpg", Picture="Bay {code}"),
        Answer("{code}"),
    ),
    _create_lookup_recipe(
        "AskBattery",
        "How charged is {device}, by the Bluetooth settings? Answer with the number alone.",
        Rows("Settings/Bluetooth", Name="{device}", Battery="{percent}%"),
        Answer("{percent}"),
    ),
    _create_lookup_recipe(
        "AskWorkoutDistance",
        "How many km was my workout '{route}'? Answer with the number alone.",
        Rows("Fitness", Name="{route}", Km="{km}"),
        Answer("{km}"),
    ),
    _create_lookup_recipe(
        "ForwardNumber",
        "Text {person}'s phone number to {friend}, and nothing else.",
        Rows("Contacts", Name="{person}", Phone="{phone}"),
        Add("Messages", Contact="{friend}", Text="{phone}"),
    ),
    _create_lookup_recipe(
        "TextPlaceAddress",
        "Look up {venue} in Maps and text {friend} 'Meet me at ADDRESS'.",
        Rows("Maps", Name="{venue}", Address="{address}"),
        Add("Messages", Contact="{friend}", Text="Meet me at {address}"),
    ),
    _create_lookup_recipe(
        "AlarmFromText",
        "{friend} texted when the train leaves. Set an alarm 'Train' for that time.",
        Rows("Messages", Contact="{friend}", Text="The train leaves at {time}"),
        Add("Clock/Alarms", Label="Train", Time="{time}"),
    ),
    _create_lookup_recipe(
        "JoinNetworkFromText",
        "{friend} texted the Wi-Fi details. Add that network in Settings.",
        Rows("Messages", Contact="{friend}", Text="Join {network} with the password {code}"),
        Add("Settings/Wi-Fi", Name="{network}", Password="{code}"),
    ),
    _create_lookup_recipe(
        "BlockCaller",
        "Find the number of {person} in Phone's recent calls, and block it.",
        Rows("Phone/Recents", Name="{person}", Phone="{phone}"),
        Add("Phone/Blocked", Phone="{phone}"),
    ),
    _create_lookup_recipe(
        "RescheduleFromEmail",
        "The email '{topic}' gives a new date. Move the calendar event of the same name to it.",
        Rows("Mail/Inbox", Subject="{topic}", Body="We have moved this to {date}"),
        Edit("Calendar", {"Title": "{topic}"}, Date="{date}"),
    ),
    _create_lookup_recipe(
        "EmailContact",
        "Email {person}, at the address in Contacts, with the subject '{topic}' and the body "
        "'Notes to follow'.",
        Rows("Contacts", Name="{person}", Email="{email}"),
        Add("Mail/Sent", Subject="{topic}", To="{email}", Body="Notes to follow"),
    ),
    _create_lookup_recipe(
        "TimerFromWebPage",
        "The Chrome page '{dish}' says how long to cook it. Save a timer for that, labelled with "
        "the dish.",
        Rows("Chrome/Pages", Page="{dish}", Text="Cook for {minutes} minutes"),
        Add("Clock/Timers", Label="{dish}", Minutes="{minutes}"),
    ),
    _create_lookup_recipe(
        "ExpenseFromPhoto",
        "{image} in the Receipts album is a receipt. Enter its name and amount in Expense Book.",
        Rows("Gallery", Album="Receipts", Name="{image}", Picture="{purchase}, total {amount}"),
        Add("Expense Book", Name="{purchase}", Amount="{amount}"),
    ),
    _create_lookup_recipe(
        "NoteIngredients",
        "Copy the ingredients of {dish} from Broccoli to a new Markor note, cook.md, as one line.",
        Rows("Broccoli", Title="{dish}", Ingredients="{ingredients}"),
        Add("Markor", Note="cook.md", Text="{ingredients}"),
    ),
    _create_lookup_recipe(
        "TextBookingCode",
        "In Files, Travel/{city}.txt has a booking code. Text the code alone to {friend}.",
        Rows("Files", Folder="Travel", File="{city}.txt", Text="Booking code: {code}"),
        Add("Messages", Contact="{friend}", Text="{code}"),
    ),
    _create_lookup_recipe(
        "DeleteTaskFromText",
        "{colleague} texted that one task is off. Delete it from Tasks.",
        Rows("Messages", Contact="{colleague}", Text="No need for this now: {chore}"),
        Delete("Tasks", Title="{chore}"),
    ),
    _create_lookup_recipe(
        "LikeSongFromNote",
        "The Markor note {note} names a song that I heard. Mark it as liked in Music.",
        Rows("Markor", Note="{note}", Text="Heard on the radio: {song}"),
        Edit("Music/Songs", {"Title": "{song}"}, Liked="on"),
    ),
    _create_lookup_recipe(
        "QueueVideoFromEmail",
        "The email '{topic}' suggests a video. Put it in the VLC playlist 'Later'.",
        Rows("Mail/Inbox", Subject="{topic}", Body="Have a look at {video}"),
        Add("VLC/Playlists", Playlist="Later", Video="{video}"),
    ),
    _create_lookup_recipe(
        "BuyWhatTheTextSays",
        "{relative} texted what we have run out of. Add it to Shopping, with the quantity 1.",
        Rows("Messages", Contact="{relative}", Text="We are out of {product}"),
        Add("Shopping", Product="{product}", Quantity="1"),
    ),
    _create_lookup_recipe(
        "VisitAtOpening",
        "Add an event '{venue}' on {date}, at the time when Maps says that the place opens.",
        Rows("Maps", Name="{venue}", Opens="{time}"),
        Add("Calendar", Title="{venue}", Date="{date}", Time="{time}"),
    ),
)
