"""Task families whose targets are in files, notes, web pages and pictures."""

from atmem_datascope.recipe import (
    DONE,
    ECHO,
    LOOKALIKE,
    Add,
    Delete,
    Export,
    Recipe,
    Rows,
    misleading,
    near,
    other,
    worded,
)

RECIPES = (
    Recipe(
        "ChromeInviteCodeAndSmsSend",
        "In Chrome, the page '{party} guests' lists invite codes. Text each confirmed guest "
        "'Your invite code is CODE', unless that was sent already.",
        Rows("Chrome/Pages", Page="{party} guests", Text="{person}: code {code}, confirmed"),
        each=[Add("Messages", Contact="{person}", Text="Your invite code is {code}")],
        misses=[
            worded(Text="{person}: code {code}, declined"),
            DONE,
            other("party"),
            worded(Text="{person}: code {code}, not confirmed"),
        ],
        sizes=[(4, 3), (7, 4), (18, 9)],
    ),
    Recipe(
        "FilesClosedProjectContactDelete",
        "In Files, Projects/status.txt says which project is closed, and Projects/people.txt who "
        "works on what. Delete the contacts of everyone on the closed project.",
        Rows("Files", Folder="Projects", File="people.txt", Text="{person} works on {project}"),
        clue=Rows("Files", Folder="Projects", File="status.txt", Text="{project}: closed"),
        each=[Delete("Contacts", Name="{person}")],
        misses=[
            other("project"),
            LOOKALIKE,
            misleading(Text="{project}: active"),
            near("project"),
            other("project"),
            LOOKALIKE,
            other("project"),
        ],
        sizes=[(4, 2), (12, 3), (35, 3)],
    ),
    Recipe(
        "FilesDatedReimburseTxtToExpense",
        "In Files, the folder Reimburse holds text files named by date. Enter every receipt in "
        "them in Expense Book, with its name, its amount and its file's date.",
        Rows(
            "Files",
            Folder="Reimburse",
            File="{day}.txt",
            Text="Receipt {receipt}: {purchase}, {amount}",
        ),
        each=[Add("Expense Book", Name="{purchase}", Amount="{amount}", Date="{day}")],
        repeats=True,
        sizes=[(0, 3), (0, 3), (0, 4)],
    ),
    Recipe(
        "FilesPartyMenuRecipesToBroccoli",
        "In Files, Party/menu.txt lists the dishes for {party}. Add each to Broccoli with its "
        "servings and ingredients.",
        Rows("Files", Folder="Party", File="menu.txt", Text="{dish} for {servings}: {ingredients}"),
        each=[Add("Broccoli", Title="{dish}", Servings="{servings}", Ingredients="{ingredients}")],
        sizes=[(0, 2), (0, 2), (0, 2)],
    ),
    Recipe(
        "FilesSetlistExportRetroM3u",
        "In Files, Setlists/{city}.txt is a setlist. In Music, put each song marked 'play' in a "
        "playlist named '{city} Set', then export that playlist.",
        Rows("Files", Folder="Setlists", File="{city}.txt", Text="{song} (play)"),
        each=[Add("Music/Playlists", Playlist="{city} Set", Song="{song}")],
        then=[Export("Music/Playlists", Playlist="{city} Set")],
        misses=[worded(Text="{song} (cut)"), LOOKALIKE, other("city")],
        sizes=[(3, 4), (6, 4), (9, 4)],
    ),
    Recipe(
        "FilesWorkEventsToCalendar",
        "In Files, Work/events.txt lists events. Add those of the {team} team to Calendar with "
        "title, date and time, unless they are there already.",
        Rows(
            "Files", Folder="Work", File="events.txt", Text="[{team}] {topic} on {date} at {time}"
        ),
        each=[Add("Calendar", Title="{topic}", Date="{date}", Time="{time}")],
        misses=[other("team"), DONE, other("team"), ECHO],
        sizes=[(6, 3), (10, 6), (17, 8)],
    ),
    Recipe(
        "FilesWorkMergeToMarkorCsv",
        "In Files, the folder Work has one hours file for each team. Merge their approved "
        "entries into hours.csv in Markor, one line each, as 'team,name,hours'.",
        Rows("Files", Folder="Work", File="hours-{team}.txt", Text="{person}: {hours} h, approved"),
        each=[Add("Markor", Note="hours.csv", Text="{team},{person},{hours}")],
        misses=[
            worded(Text="{person}: {hours} h, rejected"),
            worded(Folder="Work 2026"),
            worded(Text="{person}: {hours} h, pending"),
        ],
        fixed_records=[Rows("Markor", Note="hours.csv", Text="team,name,hours")],
        sizes=[(3, 3), (3, 4), (8, 6)],
    ),
    Recipe(
        "GalleryImageListToMarkor",
        "In Gallery, some pictures in the album '{trip}' show a label that reads 'Buy: PRODUCT'. "
        "For each, add a line 'FILE NAME: PRODUCT' to images.md in Markor.",
        Rows("Gallery", Album="{trip}", Name="{image}", Picture="Buy: {product}"),
        each=[Add("Markor", Note="images.md", Text="{image}: {product}")],
        misses=[worded(Picture="Sold out: {product}"), near("trip"), other("trip")],
        sizes=[(1, 4), (6, 4), (12, 6)],
    ),
    Recipe(
        "GalleryVlcArtistPlaylistsFromImages",
        "In Gallery, the album 'Posters {year}' shows posters. For each that says 'Out now', put "
        "its video in a VLC playlist named after its artist.",
        Rows(
            "Gallery",
            Album="Posters {year}",
            Name="{image}",
            Picture="Out now: {video} by {artist}",
        ),
        each=[Add("VLC/Playlists", Playlist="{artist}", Video="{video}")],
        misses=[worded(Picture="Coming soon: {video} by {artist}"), LOOKALIKE, other("year")],
        shared=["artist"],
        words={"video": ["{song} live"], "year": ["<2018..2026>"]},
        sizes=[(3, 2), (12, 3), (21, 4)],
    ),
    Recipe(
        "MarkorTaskAssignmentDistribute",
        "In Markor, assignments.md lists tasks. Copy each open task of project {project} to a "
        "note named after its owner, such as 'Ann Lee.md', as a line 'TODO: TASK', unless it is "
        "there already.",
        Rows("Markor", Note="assignments.md", Text="[{project}] {chore}, owner {person}, open"),
        each=[Add("Markor", Note="{person}.md", Text="TODO: {chore}")],
        misses=[
            other("project"),
            worded(Text="[{project}] {chore}, owner {person}, closed"),
            near("project"),
            DONE,
            other("project"),
            other("project"),
        ],
        shared=["person"],
        sizes=[(5, 2), (25, 4), (60, 5)],
    ),
    Recipe(
        "VlcPlaylistsToMarkorMdFiles",
        "In Files, Media/backup.txt names the series to back up. For each VLC playlist called "
        "'SERIES - SEASON', list its videos, one a line, in a Markor note called 'SERIES - "
        "SEASON.md'.",
        Rows("VLC/Playlists", Playlist="{series} - {season}", Video="{video}"),
        clue=Rows("Files", Folder="Media", File="backup.txt", Text="Back up: {series}"),
        each=[Add("Markor", Note="{series} - {season}.md", Text="{video}")],
        misses=[
            other("series"),
            near("series"),
            misleading(Text="Backed up last year: {series}"),
            other("series"),
        ],
        sizes=[(8, 2), (11, 2), (17, 2)],
    ),
)
