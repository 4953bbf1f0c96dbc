"""The 20 built-in apps: DataScope's 14, followed by 6 that only training templates use."""

from atmem_datascope.phone.schema import App, Catalog, Table

TODAY = "2027-03-15"
CATEGORIES = ("Food", "Housing", "Transport", "Travel", "Health", "Leisure", "Office")
PRIORITIES = ("High", "Medium", "Low")
COURSES = ("Starter", "Main", "Side", "Dessert")
GENRES = ("Rock", "Jazz", "Pop", "Folk", "Ambient", "Classical", "Electronic")
ALARM_REPEAT_OPTIONS = ("Once", "Weekdays", "Weekends", "Daily")
AISLES = ("Produce", "Dairy", "Bakery", "Pantry", "Household")
SHELVES = ("To read", "Reading", "Finished")
SPORTS = ("Run", "Ride", "Walk", "Swim")
PLACE_KINDS = ("Cafe", "Park", "Museum", "Shop", "Hotel")


def _create_playlist_table(noun: str, library_table_path: str, template: str) -> Table:
    field_name = noun.capitalize()
    return Table(
        "Playlists",
        f"playlist {noun}",
        {field_name: template},
        levels={"Playlist": "{everyday_playlist}"},
        choices={field_name: library_table_path},
        exports="m3u",
        edits=False,
    )


APPS = Catalog(
    App(
        "Calendar",
        "#1a73e8",
        Table(
            "Events",
            "event",
            {"Title": "{event}", "Date": "{date}", "Time": "{time}", "Location": "{venue}"},
            details={"Description": ""},
            switches=("Notify",),
            optional=("Location",),
            order=("Date", "Time"),
        ),
    ),
    App(
        "Music",
        "#7b1fa2",
        Table(
            "Songs",
            "song",
            {"Title": "{song}", "Artist": "{artist}", "Album": "{album}", "Genre": "{genre}"},
            details={"Year": "{year}"},
            switches=("Liked",),
            choices={"Genre": GENRES},
            order=("Title",),
            creates=False,
        ),
        _create_playlist_table("song", "Music/Songs", "{song}"),
    ),
    App(
        "Clock",
        "#3949ab",
        Table(
            "Alarms",
            "alarm",
            {"Label": "{routine}", "Time": "{time}", "Repeat": "{days}"},
            switches=("Vibrate",),
            choices={"Repeat": ALARM_REPEAT_OPTIONS},
            optional=("Repeat",),
            order=("Time",),
        ),
        Table("Timers", "timer", {"Label": "{dish}", "Minutes": "{minutes}"}),
    ),
    App(
        "Contacts",
        "#0277bd",
        Table(
            "Contacts",
            "contact",
            {"Name": "{person}", "Phone": "{phone}", "Company": "{company}"},
            details={"Email": "{email}", "Project": ""},
            switches=("Favorite",),
            optional=("Company",),
            order=("Name",),
        ),
    ),
    App(
        "Markor",
        "#37474f",
        Table(
            "Notes",
            "note",
            {"Text": "{remark}"},
            levels={"Note": "{everyday_note}"},
            composer="Add a line",
        ),
    ),
    App(
        "Phone",
        "#2e7d32",
        Table(
            "Recents",
            "call",
            {"Name": "{person}", "Type": "{call_type}", "Date": "{day}", "Time": "{time}"},
            details={"Phone": "{phone}"},
            order=("Date", "Time"),
            creates=False,
            edits=False,
        ),
        Table(
            "Frequent",
            "caller",
            {"Name": "{person}", "Calls": "{calls} calls"},
            order=("Name",),
            creates=False,
            edits=False,
        ),
        Table("Blocked", "blocked number", {"Phone": "{phone}"}),
    ),
    App(
        "Tasks",
        "#00838f",
        Table(
            "Tasks",
            "task",
            {"Title": "{chore}", "Due": "{date}", "Priority": "{priority}"},
            details={"Notes": ""},
            switches=("Done",),
            choices={"Priority": PRIORITIES},
            optional=("Due", "Priority"),
        ),
    ),
    App(
        "Chrome",
        "#d93025",
        Table(
            "Pages",
            "paragraph",
            {"Text": "{remark}"},
            levels={"Page": "{everyday_page}"},
            creates=False,
            edits=False,
        ),
        Table("Bookmarks", "bookmark", {"Title": "{topic}", "Address": "{url}"}, order=("Title",)),
    ),
    App(
        "Messages",
        "#0b57d0",
        Table(
            "Messages",
            "message",
            {"Text": "{remark}", "Box": "Received", "Date": "{day}"},
            levels={"Contact": "{person}"},
            stamps={"Box": "Sent", "Date": TODAY},
            order=("Date",),
            composer="Send a message",
            edits=False,
        ),
    ),
    App(
        "Expense Book",
        "#00796b",
        Table(
            "Expenses",
            "expense",
            {"Name": "{purchase}", "Amount": "{amount}", "Category": "{category}", "Date": "{day}"},
            details={"Note": ""},
            choices={"Category": CATEGORIES},
            optional=("Category", "Date"),
        ),
    ),
    App(
        "Files",
        "#b26a00",
        Table(
            "Files",
            "line",
            {"Text": "{remark}"},
            levels={"Folder": "{everyday_folder}", "File": "{everyday_file}"},
            creates=False,
            edits=False,
        ),
    ),
    App(
        "Broccoli",
        "#558b2f",
        Table(
            "Recipes",
            "recipe",
            {"Title": "{dish}", "Servings": "{servings}", "Course": "{course}"},
            details={"Ingredients": "{ingredients}"},
            switches=("Favorite",),
            choices={"Course": COURSES},
            optional=("Course",),
            order=("Title",),
        ),
    ),
    App(
        "Gallery",
        "#c2185b",
        Table(
            "Pictures",
            "picture",
            {"Name": "{image}", "Date": "{day}"},
            levels={"Album": "{everyday_album}"},
            details={"Picture": "{remark}"},
            switches=("Starred",),
            picture="Picture",
            order=("Name",),
            creates=False,
        ),
    ),
    App(
        "VLC",
        "#e65100",
        Table(
            "Videos",
            "video",
            {"Title": "{video}", "Length": "{minutes} min"},
            switches=("Watched",),
            order=("Title",),
            creates=False,
        ),
        _create_playlist_table("video", "VLC/Videos", "{video}"),
    ),
    App(
        "Mail",
        "#b3261e",
        Table(
            "Inbox",
            "email",
            {"Subject": "{topic}", "From": "{person}", "Date": "{day}"},
            details={"Body": "{remark}"},
            switches=("Flagged",),
            order=("Date",),
            creates=False,
        ),
        Table(
            "Sent",
            "sent email",
            {"Subject": "{topic}", "To": "{email}"},
            details={"Body": "{remark}"},
            edits=False,
        ),
    ),
    App(
        "Shopping",
        "#ad1457",
        Table(
            "List",
            "product",
            {"Product": "{product}", "Quantity": "{quantity}", "Aisle": "{aisle}"},
            switches=("Bought",),
            choices={"Aisle": AISLES},
            optional=("Aisle",),
        ),
    ),
    App(
        "Books",
        "#5d4037",
        Table(
            "Books",
            "book",
            {"Title": "{book}", "Author": "{person}", "Shelf": "{shelf}"},
            details={"Pages": "{pages}", "Borrower": ""},
            choices={"Shelf": SHELVES},
            optional=("Shelf",),
            order=("Title",),
        ),
    ),
    App(
        "Fitness",
        "#d84315",
        Table(
            "Workouts",
            "workout",
            {"Name": "{route}", "Sport": "{sport}", "Km": "{km}", "Date": "{day}"},
            details={"Minutes": "{minutes}"},
            choices={"Sport": SPORTS},
            optional=("Date",),
            order=("Date",),
        ),
    ),
    App(
        "Maps",
        "#188038",
        Table(
            "Places",
            "place",
            {"Name": "{venue}", "Address": "{address}", "Kind": "{place_kind}"},
            details={"Opens": "{time}"},
            switches=("Visited",),
            choices={"Kind": PLACE_KINDS},
            optional=("Kind",),
            order=("Name",),
        ),
    ),
    App(
        "Settings",
        "#546e7a",
        Table(
            "Wi-Fi",
            "network",
            {"Name": "{network}"},
            details={"Password": "{code}"},
            switches=("Autojoin",),
            order=("Name",),
        ),
        Table(
            "Bluetooth",
            "device",
            {"Name": "{device}", "Battery": "{percent}%"},
            switches=("Connected",),
            order=("Name",),
            creates=False,
        ),
    ),
)
