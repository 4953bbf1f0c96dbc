"""The micro suite: tasks short enough for a model to learn from scratch on one CPU core.

Half of the tasks read a PIN in one app and type it in another. The step in between mentions only an
app, so with a history of one step the PIN is lost unless the memory stores it. The task names seed
the data and are stored in results, so they keep the prefix "Pocket".
"""

from functools import partial

from atmem_datascope.phone import App, Catalog, Table
from atmem_datascope.recipe import Add, Answer, Delete, Recipe, Rows

STAFF_NAMES = (
    "Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana",
    "Ivo", "Jun", "Kai", "Lena", "Milo", "Nia", "Omar", "Pia",
)  # fmt: skip
TEAM_NAMES = ("Amber", "Blue", "Green", "Red")

_STAFF_FIELDS = {"Name": "{name}", "Pin": "{pin}", "Team": "{team}"}
_LINE_FIELDS = {"Text": "{line}"}
_create_recipe = partial(
    Recipe,
    installed=Catalog(
        App(
            "Staff", "#0277bd", Table("Staff", "person", _STAFF_FIELDS, creates=False, edits=False)
        ),
        App("Notes", "#37474f", Table("Notes", "line", _LINE_FIELDS, composer="Add a line")),
        App("Chat", "#2e7d32", Table("Chat", "message", _LINE_FIELDS, composer="Message")),
    ),
    filler_count_range=(2, 3),
    sizes=[(0, 1)] * 3,
    words={
        "name": STAFF_NAMES,
        "team": TEAM_NAMES,
        "pin": ["<100..999>"],
        "line": ["Buy milk", "Call back", "Lunch at noon", "Thanks"],
    },
)
_PERSON_QUERY = Rows("Staff", Name="{name}", Pin="{pin}")
_WRITE_NOTE, _SEND_MESSAGE = Add("Notes", Text="{pin}"), Add("Chat", Text="{pin}")

MICRO_SUITE = {
    recipe.name: recipe
    for recipe in (
        _create_recipe("PocketWrite", "Write {pin} in Notes.", then=[_WRITE_NOTE]),
        _create_recipe(
            "PocketAsk", "What is {name}'s pin?", clue=_PERSON_QUERY, then=[Answer("{pin}")]
        ),
        _create_recipe(
            "PocketDelete", "Delete {name} from Staff.", then=[Delete("Staff", Name="{name}")]
        ),
        _create_recipe("PocketCopy", "Write {name}'s pin in Notes.", _PERSON_QUERY, [_WRITE_NOTE]),
        _create_recipe(
            "PocketShare",
            "Write {name}'s pin in Notes and Chat.",
            _PERSON_QUERY,
            [_WRITE_NOTE, _SEND_MESSAGE],
        ),
        _create_recipe(
            "PocketTeam",
            "Write the pins of team {team} in Chat.",
            Rows("Staff", Name="{name}", Pin="{pin}", Team="{team}"),
            [_SEND_MESSAGE],
            sizes=[(0, 2)] * 3,
        ),
    )
}
