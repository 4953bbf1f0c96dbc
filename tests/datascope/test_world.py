import os
import subprocess
import sys

import pytest

from atmem_datascope.families import FAMILIES
from atmem_datascope.phone import APPS
from atmem_datascope.recipe import DONE, LEVELS, Add, Delete, Edit, Recipe, Rows, near
from atmem_datascope.templates import TEMPLATES
from atmem_datascope.world import build_world

DIGEST_SCRIPT = """
import hashlib
from atmem_datascope.environment import FAMILIES, TEMPLATES, build_world
worlds = [build_world(recipe, "V2", 7) for recipe in (FAMILIES | TEMPLATES).values()]
content = repr([(world.goal, world.data, world.expected_changes) for world in worlds])
print(hashlib.sha256(content.encode()).hexdigest())
"""


def test_family_count_apps_and_sizes_match_the_paper():
    assert len(FAMILIES) == 32
    assert len({app for family in FAMILIES.values() for app in family.apps}) == 14
    distractors, targets = map(
        sum, zip(*(family.sizes[0] for family in FAMILIES.values()), strict=True)
    )
    assert round(distractors / targets, 2) == 1.39


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_target_and_distractor_counts_match_the_level(family):
    for level, size in zip(LEVELS, family.sizes, strict=True):
        world = build_world(family, level, 3)
        targets = {
            required_read.record_id for required_read in world.required_reads[bool(family.clue) :]
        }
        distractors = {record_id for _, record_id in world.distractors}
        assert (len(distractors - targets), len(targets)) == size


def test_the_templates_cover_every_app_and_half_need_no_memory():
    assert len(TEMPLATES) >= 120
    assert {app for template in TEMPLATES.values() for app in template.apps} == set(APPS.apps)
    assert (
        0.45
        <= sum(template.needs_memory for template in TEMPLATES.values()) / len(TEMPLATES)
        <= 0.55
    )


def test_no_template_reads_and_changes_the_same_tables_as_a_family():
    def get_access_pattern(recipe):
        return (
            [query.table_path for query in recipe.queries],
            [(operation.verb, operation.table_path) for operation in recipe.operations],
        )

    families = [get_access_pattern(family) for family in FAMILIES.values()]
    assert [
        name
        for name, template in TEMPLATES.items()
        if name in FAMILIES or get_access_pattern(template) in families
    ] == []


def test_a_seed_gives_the_same_world_in_any_process():
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", DIGEST_SCRIPT], env=os.environ | {"PYTHONHASHSEED": hash_seed}
        )
        for hash_seed in "12"
    }
    assert len(digests) == 1


def test_each_seed_gives_different_data():
    for family in FAMILIES.values():
        assert (
            len({repr(build_world(family, "V2", seed).expected_changes) for seed in range(3)}) == 3
        )


def test_a_true_repeat_is_expected_twice():
    changes = build_world(FAMILIES["FilesDatedReimburseTxtToExpense"], "V1", 0).expected_changes
    assert sorted(changes.count(change) for change in changes) == [1, 2, 2]


def test_an_entry_that_is_done_already_is_in_both_apps_and_not_expected():
    world = build_world(FAMILIES["SmsDavidTodoToTasks"], "V1", 0)
    table_path, record_id = world.distractors[world.recipe.misses.index(DONE)]
    text = world.data[table_path][record_id]["Text"]
    assert any(
        text.endswith(f"{task['Title']} by {task['Due']}") for task in world.data["Tasks"].values()
    )
    assert not any(change.after["Title"] in text for change in world.expected_changes)


TASKS_QUERY = Rows("Tasks", Title="{chore}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "at least one operation"),
        ({"then": [Add("Bank", Name="a")]}, "no table at 'Bank'"),
        ({"then": [Add("Tasks", Name="a")]}, "the field 'Name'"),
        ({"then": [Add("Tasks", Title="{chore}")]}, "do not bind"),
        ({"then": [Add("Contacts", Name="a")]}, "must give Phone"),
        ({"then": [Edit("Phone/Frequent", {"Name": "a"}, Calls="1")]}, "cannot edit"),
        ({"then": [Add("Tasks", Title="a")], "misses": [near("person")]}, "not a condition"),
        (
            {"source": TASKS_QUERY, "each": [Delete("Tasks", Title="{chore}")], "misses": [DONE]},
            "none can be DONE",
        ),
        (
            {
                "source": Rows("Tasks", Title="{undefined}"),
                "each": [Delete("Tasks", Title="{undefined}")],
            },
            "no words for",
        ),
        (
            {
                "source": TASKS_QUERY,
                "each": [Delete("Tasks", Title="{chore}")],
                "words": {"chore": ["one"]},
            },
            "more words",
        ),
    ],
)
def test_invalid_recipe_error_states_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        build_world(Recipe("Faulty", "Do it.", **options), "V1", 0)
