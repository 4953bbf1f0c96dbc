"""Define an app and a task family outside the package.

python examples/custom_family.py
atmem-sdk run --env datascope:examples.custom_family.WATERING:V2 --policy reference
"""

from atmem_datascope.environment import PhoneEnvironment
from atmem_datascope.phone import App, Table
from atmem_datascope.recipe import DONE, LOOKALIKE, Edit, Recipe, Rows, near, worded
from atmem_datascope.reference import ReferencePolicy
from atmem_datascope.world import build_world
from atmem_sdk import Memory
from atmem_sdk.agent import run_episode

# An app declares its tables. Its lists, detail pages, forms and dialogs are generated from them.
PLANTS = App(
    "Plants",
    "#2e7d32",
    Table("Plants", "plant", {"Name": "{plant}", "Room": "{room}"}, switches=("Watered",)),
)

# A recipe declares what to read and change. The data, verifier and reference policy derive from it.
WATERING = Recipe(
    "SmsWateredPlants",
    "In Messages, {friend} told you which plants got water. Mark them as watered in Plants.",
    source=Rows("Messages", Contact="{friend}", Text="I watered the {plant}"),
    each=[Edit("Plants", {"Name": "{plant}"}, Watered="on")],
    misses=[worded(Text="I forgot the {plant}"), near("friend"), LOOKALIKE, DONE],
    sizes=[(2, 2), (6, 4), (12, 8)],
    words={
        "plant": [
            "{size} fern",
            "{size} cactus",
            "{size} orchid",
            "{size} palm",
            "{size} ivy",
            "{size} fig",
        ],
        "size": ["tiny", "small", "tall", "hanging", "old", "new"],
        "room": ["Kitchen", "Hall", "Bedroom"],
    },
    extra_apps=[PLANTS],
)


if __name__ == "__main__":
    environment = PhoneEnvironment(build_world(WATERING, "V3", seed=0))
    with Memory(":memory:") as memory:
        trajectory = run_episode(environment, ReferencePolicy(WATERING), memory.task("plants"))
    print(environment.goal)
    print(f"{trajectory.ending} after {len(trajectory.steps)} steps: {environment.measures()}")
