"""Task families whose targets are events, calls, expenses, recipes and songs."""

from atmem_datascope.recipe import (
    DONE,
    FAILS,
    LOOKALIKE,
    Add,
    Delete,
    Edit,
    Recipe,
    Rows,
    near,
    other,
    worded,
)

RECIPES = (
    Recipe(
        "CalendarFocusTracksRetroPlaylist",
        "In Calendar, each event on {date} titled 'Focus: SONG' names a track. Put those tracks "
        "in a Music playlist named '{playlist}'.",
        Rows("Calendar", Title="Focus: {song}", Date="{date}"),
        each=[Add("Music/Playlists", Playlist="{playlist}", Song="{song}")],
        misses=[other("date"), worded(Title="Break: {song}"), LOOKALIKE],
        sizes=[(4, 3), (13, 3), (20, 3)],
    ),
    Recipe(
        "CalendarMeetingPrepAndNotify",
        "In Calendar, find every meeting titled '{client}: TOPIC' that is before {cutoff}. Turn "
        "on its Notify, and add an event 'Prep: TOPIC' at 07:00 on its day, unless that is done "
        "already.",
        Rows(
            "Calendar",
            Title="{client}: {topic}",
            Date="{date}",
            where=("date", "before", "{cutoff}"),
        ),
        each=[
            Edit("Calendar", {"Title": "{client}: {topic}"}, Notify="on"),
            Add("Calendar", Title="Prep: {topic}", Date="{date}", Time="07:00"),
        ],
        misses=[
            other("client"),
            FAILS,
            near("client"),
            DONE,
            other("client"),
            FAILS,
            near("client"),
            other("client"),
        ],
        sizes=[(13, 5), (43, 20), (100, 36)],
    ),
    Recipe(
        "CalendarTodayAlarmsInClock",
        "For every Calendar event today, {today}, add an alarm in Clock at its time, labelled "
        "with its title, unless that alarm exists.",
        Rows("Calendar", Title="{event}", Date="{today}", Time="{time}"),
        each=[Add("Clock/Alarms", Label="{event}", Time="{time}")],
        misses=[
            worded(Date="2027-03-16"),
            worded(Date="2027-03-14"),
            DONE,
            worded(Date="2027-04-15"),
        ],
        sizes=[(7, 2), (10, 3), (17, 4)],
    ),
    Recipe(
        "CallLogContactTodoMarkorSync",
        "In Phone, find the calls missed on {day}. For each caller, add a contact with name and "
        "number, a task 'Call back NAME' in Tasks, and a line 'NAME: NUMBER' to calls.md in "
        "Markor.",
        Rows("Phone/Recents", Name="{person}", Type="Missed", Date="{day}", Phone="{phone}"),
        each=[
            Add("Contacts", Name="{person}", Phone="{phone}"),
            Add("Tasks", Title="Call back {person}"),
            Add("Markor", Note="calls.md", Text="{person}: {phone}"),
        ],
        misses=[worded(Type="Incoming"), other("day"), worded(Type="Outgoing")],
        sizes=[(0, 2), (6, 3), (7, 3)],
    ),
    Recipe(
        "CallLogTopContactsFavorite",
        "In Phone, the Frequent tab counts calls. In Contacts, turn on Favorite for everyone "
        "with more than {threshold} calls.",
        Rows(
            "Phone/Frequent",
            Name="{person}",
            Calls="{calls} calls",
            where=("calls", "over", "{threshold}"),
        ),
        each=[Edit("Contacts", {"Name": "{person}"}, Favorite="on")],
        misses=[FAILS, LOOKALIKE, FAILS, DONE],
        sizes=[(1, 13), (14, 18), (29, 22)],
    ),
    Recipe(
        "ExpensePurgeHousingFoodLogMarkor",
        "In Expense Book, delete every Housing or Food expense, and log each in purged.md in "
        "Markor as a line 'NAME: AMOUNT'.",
        Rows(
            "Expense Book",
            Name="{purchase}",
            Amount="{amount}",
            Category="{category}",
            where=("category", "is", "Housing or Food"),
        ),
        each=[
            Delete("Expense Book", Name="{purchase}"),
            Add("Markor", Note="purged.md", Text="{purchase}: {amount}"),
        ],
        sizes=[(0, 3), (0, 3), (0, 5)],
    ),
    Recipe(
        "RecipeNutFreePurgeLogMarkor",
        "Make Broccoli nut-free: delete every recipe with walnuts, peanuts, almonds or cashews "
        "in it, and log each title as a line of removed.md in Markor.",
        Rows(
            "Broccoli",
            Title="{dish}",
            Ingredients="{ingredients}",
            where=("ingredients", "mentions", "walnuts or peanuts or almonds or cashews"),
        ),
        each=[Delete("Broccoli", Title="{dish}"), Add("Markor", Note="removed.md", Text="{dish}")],
        misses=[
            worded(Ingredients="{staple}, {vegetable}, nutmeg"),
            FAILS,
            worded(Ingredients="{staple}, butternut squash, cream"),
        ],
        sizes=[(3, 6), (3, 7), (3, 9)],
    ),
    Recipe(
        "RetroLightMusicPartyMarkorSms",
        "In Music, put every Ambient song by {artist} in a playlist named 'Light Party', and "
        "list each title as a line of party.md in Markor. Then text {friend} 'Light Party has N "
        "songs'.",
        Rows("Music/Songs", Title="{song}", Artist="{artist}", Genre="Ambient"),
        each=[
            Add("Music/Playlists", Playlist="Light Party", Song="{song}"),
            Add("Markor", Note="party.md", Text="{song}"),
        ],
        then=[Add("Messages", Contact="{friend}", Text="Light Party has {count} songs")],
        misses=[worded(Genre="Rock"), near("artist"), other("artist")],
        sizes=[(2, 2), (6, 2), (8, 3)],
    ),
)
