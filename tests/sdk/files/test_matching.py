from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

COFFEE, TAXI, HOTEL = "coffee,3.50,2024-03-01", "taxi,20.00,2024-03-02", "hotel,90.00,2024-03-03"


def build_csv(*rows, header="what,sum,day"):
    return "\n".join([header, *rows])


@pytest.fixture
def finished_task(importer):
    """Create a task with two equal coffee rows and a taxi row, all finished."""
    task = importer.import_content(build_csv(COFFEE, COFFEE, TAXI)).task
    task.update({"finish": list(task.state.items)})
    return task


def list_remaining(task):
    return [item.values["what"] for item in task.state.items.values() if item.status == "remaining"]


def test_generated_ids_are_stable(finished_task):
    assert list(finished_task.state.items) == [
        "row-ee3a07c30276d9",
        "row-ee3a07c30276d9-2",
        "row-f2aef7341401e3",
    ]


@pytest.mark.parametrize("id_field", [None, "what"])
def test_reimport_adds_nothing_regardless_of_item_status(importer, id_field):
    task = importer.import_content(build_csv(COFFEE, TAXI, HOTEL), id_field=id_field).task
    first, second, third = task.state.items
    task.update({"finish": [first], "skip": [{"id": second, "reason": "paid"}]})
    task.amend(third, {"sum": "1", "note": "haggled"})
    version = task.state.version
    result = importer.import_content(
        build_csv(HOTEL, COFFEE, TAXI, header=" WHAT,Sum,day"), id_field=id_field
    )
    assert str(result) == "Added nothing to 't'. It already had 3 items of this file."
    assert task.state.version == version


def test_an_extended_file_adds_its_new_rows_even_after_another_file(importer, finished_task):
    assert importer.import_content(build_csv("train,45.00,2024-04-09")).added == 1
    result = importer.import_content(build_csv(HOTEL, COFFEE, TAXI, COFFEE, COFFEE))
    assert (result.added, result.present, list_remaining(finished_task)) == (
        2,
        3,
        ["train", "hotel", "coffee"],
    )


def test_partial_overlap_requires_the_overlap_option(importer, finished_task):
    overlapping = build_csv(COFFEE, HOTEL)
    assert "such as row 2, but lacks" in importer.import_expecting_refusal(overlapping)
    assert importer.import_content(overlapping, overlap="same").added == 1
    assert list_remaining(finished_task) == ["hotel"]


def test_overlap_new_adds_equal_rows_once(importer, finished_task):
    assert importer.import_content(build_csv(COFFEE, COFFEE, TAXI), overlap="new").added == 0
    assert importer.import_content(build_csv(COFFEE, HOTEL), overlap="new").added == 2
    assert importer.import_content(build_csv(HOTEL, COFFEE), overlap="new").added == 0
    assert importer.import_content(build_csv(HOTEL, COFFEE)).added == 0
    assert list_remaining(finished_task) == ["coffee", "hotel"]


@pytest.mark.parametrize(
    "resaved",
    [
        "what;sum;day\ncoffee;3,5;01.03.24\ncoffee;3,5;01.03.24\nTaxi;20 €;02.03.24",
        build_csv(*(f"{row},x" for row in (COFFEE, COFFEE, TAXI)), header="what,sum,day,note"),
        "what,sum\ncoffee,3.50\ncoffee,3.50\ntaxi,20.00",
    ],
    ids=["by Excel", "added column", "removed column"],
)
def test_reformatted_file_adds_no_duplicates(importer, finished_task, resaved):
    assert "which is finished, is nearly the same as row 2" in importer.import_expecting_refusal(
        resaved
    )
    assert importer.import_content(resaved, overlap="same").added == 0


def test_file_with_one_changed_column_adds_no_duplicates(importer):
    importer.import_content("name,at\nAnn,Monday\nBob,Monday\n")
    later = "name,at\nAnn,Friday\nBob,Friday\nCy,Friday\n"
    assert "nearly the same" in importer.import_expecting_refusal(later)
    assert importer.import_content(later, overlap="same").added == 1
    assert importer.import_content("name,at\nDi,Monday\nEd,Monday\n").added == 2


@pytest.mark.parametrize("order", [(None, "what"), ("what", None), ("what", "day")])
def test_changing_the_id_field_adds_nothing(importer, order):
    assert [
        importer.import_content(build_csv(COFFEE, TAXI), id_field=field).added for field in order
    ] == [2, 0]


def test_items_added_from_python_are_matched_by_values(importer):
    importer.memory.task("t").add({"name": "Zoe\u0308", "n": 3}, id="z")
    assert importer.import_content("N,Name\n3,Zoë\n4,Bob\n").added == 1
    assert importer.memory.task("t").state.schema.fields == ("name", "n")


def test_a_changed_row_with_a_known_id_is_refused(importer):
    task = importer.import_content(build_csv(COFFEE), id_field="what").task
    changed = build_csv(TAXI, "coffee,4.00,2024-03-01")
    expected_message = 'Item "coffee" has "3.50" for "sum", but row 3 has "4.00"'
    assert expected_message in importer.import_expecting_refusal(changed, id_field="what")
    assert importer.import_content(changed, id_field="what", overlap="same").added == 1
    assert task.state.items["coffee"].values["sum"] == "3.50"


def test_id_without_its_leading_zeros_is_not_a_new_item(importer):
    importer.import_content("id,name\n007,Ann\n", id_field="id")
    assert "nearly the same" in importer.import_expecting_refusal("id,name\n7,Ann\n", id_field="id")
    assert importer.import_content("id,name\n7,Bob\n8,Ann\n", id_field="id").added == 2


@given(st.lists(st.lists(st.sampled_from("abcd"), min_size=1, max_size=5), min_size=1, max_size=4))
def test_item_count_of_a_row_is_its_maximum_count_in_any_file(importer, file_rows):
    name, max_counts = f"t{len(importer.memory.tasks())}", Counter()
    for rows in file_rows:
        task = importer.import_content(
            build_csv(*rows, header="what"), task=name, overlap="same"
        ).task
        max_counts |= Counter(rows)
        assert Counter(list_remaining(task)) == max_counts
