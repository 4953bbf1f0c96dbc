"""The Font Awesome code points of the phone's icons."""

BACK, SEARCH, CHECK, PLUS, SEND = "\uf060", "\uf002", "\uf00c", "\uf067", "\uf1d8"
FOLDER, NEXT, DROP_DOWN, OPTION = "\uf07b", "\uf054", "\uf0d7", "\uf02b"
SIGNAL, WIFI, BATTERY, SYSTEM_BACK = "\uf012", "\uf1eb", "\uf241", "\uf053"

APPS = {
    "Books": "\uf02d",
    "Broccoli": "\uf2e7",
    "Calendar": "\uf073",
    "Chrome": "\uf0ac",
    "Clock": "\uf017",
    "Contacts": "\uf007",
    "Expense Book": "\uf555",
    "Files": "\uf15b",
    "Fitness": "\uf21e",
    "Gallery": "\uf03e",
    "Mail": "\uf0e0",
    "Maps": "\uf3c5",
    "Markor": "\uf303",
    "Messages": "\uf075",
    "Music": "\uf001",
    "Phone": "\uf095",
    "Settings": "\uf013",
    "Shopping": "\uf07a",
    "Tasks": "\uf0ae",
    "VLC": "\uf04b",
}
OTHER_APP = "\uf009"


def get_app_icon(name: str) -> str:
    return APPS.get(name, OTHER_APP)
