import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

FIRST_JSON, SECOND_JSON = '{"id": "007", "sum": 12.50}', '{"id": 8, "tags": ["Café", {"a": null}]}'
EXPECTED_ROWS = [{"id": "007", "sum": Decimal("12.50")}, {"id": 8, "tags": ["Café", {"a": None}]}]


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (f"[{FIRST_JSON},\n{SECOND_JSON}]", ".json"),
        (f"[{FIRST_JSON},\n{SECOND_JSON}]".encode("utf-16"), ".JSON"),
        (f'{{"items": [{FIRST_JSON}, {SECOND_JSON}]}}', ".json"),
        (f"{FIRST_JSON}\n{SECOND_JSON}\n", ".jsonl"),
        (f"\ufeff{FIRST_JSON}\r\n \r\n{SECOND_JSON}", ".jsonl"),
        (f"{FIRST_JSON}\r{SECOND_JSON}".encode("cp1252"), ".ndjson"),
        (f"{FIRST_JSON}\n{SECOND_JSON}\n", ".json"),
        (f"[{FIRST_JSON}, {SECOND_JSON}]", ".jsonl"),
        (f"[{FIRST_JSON}, {SECOND_JSON}]", ""),
    ],
)
def test_json_variants_preserve_their_values(importer, content, suffix):
    items = importer.import_content(content, suffix, id_field="ID").task.state.items
    assert {id: item.values for id, item in items.items()} == {
        "007": EXPECTED_ROWS[0],
        "8": EXPECTED_ROWS[1],
    }
    assert str(items["007"].values["sum"]) == "12.50"


def test_a_list_among_other_keys_must_be_chosen(importer):
    text = f'{{"page": 1, "data": [{FIRST_JSON}, {SECOND_JSON}]}}'
    assert '["data"] with `sheet`' in importer.import_expecting_refusal(text, ".json")
    assert importer.import_rows(text, ".json", sheet="data") == EXPECTED_ROWS
    assert importer.import_rows(text, ".jsonl") == [{"page": 1, "data": EXPECTED_ROWS}]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (f"{FIRST_JSON}\n\n{FIRST_JSON}", '"007" in line 1, line 3'),
        (f"[{FIRST_JSON}, {SECOND_JSON}, {FIRST_JSON}]", '"007" in entry 1, entry 3'),
        (f'{FIRST_JSON}\n{{"id": 2, "a": }}', "line 2, column 16"),
        (f'{FIRST_JSON}\n{{"id": 2\n{SECOND_JSON}', "starts on line 2"),
        (f"[{FIRST_JSON},]", "trailing commas"),
        (f"[{FIRST_JSON}, 3]", "In entry 2 there is no object"),
        (
            f'[{FIRST_JSON}, {{"id": 2, "a": [{{"b": 1, "b": 2}}]}}]',
            "In entry 2, the key 'b' is duplicated",
        ),
        (f'{FIRST_JSON}\n{{"id": 2, "a": NaN}}', "In line 2, NaN is not a JSON number"),
        (
            f'{FIRST_JSON}\n{{"id": 2, "a": "\\ud83d"}}',
            "In line 2, '\\ud83d' has an unpaired surrogate",
        ),
        (f'{FIRST_JSON}\n{{"id": 1.5}}', '"id" is 1.5 in line 2'),
        (f'{FIRST_JSON}\n{{"id": 2, "": 1}}', "a name has 1 to 512 characters"),
        ('{"a": {"id": 1}, "b": {"id": 2}}', "could be a row or contain the rows"),
        ("[]", "no rows"),
        pytest.param(f'[{{"id": {"9" * 5000}}}]', "too large", id="digits"),
        pytest.param("[" * 1_000_000, "more than 64 deep", id="brackets"),
        *(
            pytest.param(f'[{{"id": 1, "a": {"[" * n}{"]" * n}}}]', "more than 64 deep", id=str(n))
            for n in (64, 500, 900)
        ),
    ],
)
def test_invalid_json_is_refused_with_its_location(importer, text, expected_message):
    assert expected_message in importer.import_expecting_refusal(text, ".json", id_field="id")


@pytest.mark.parametrize("value", ["NaN", "-Infinity", '"\\udc00"', "[" * 900 + "]" * 900], ids=len)
def test_a_value_that_cannot_be_stored_is_refused_without_ids_too(importer, value):
    importer.import_content(FIRST_JSON, ".jsonl")
    assert "ine 2" in importer.import_expecting_refusal(
        f'{SECOND_JSON}\n{{"id": {value}}}', ".jsonl"
    )


VALUE = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text()
    | st.integers(-99, 99).map((0.25).__mul__),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
ROW = st.dictionaries(st.text(min_size=1, max_size=4), VALUE, min_size=1, max_size=3)


@given(st.lists(ROW, min_size=1, max_size=4), st.booleans())
def test_any_rows_round_trip_and_are_added_once(importer, rows, escaped):
    lines = "\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows)
    name = f"t{len(importer.memory.tasks())}"
    task = importer.import_content(lines, ".jsonl", task=name).task
    assert [item.values for item in task.state.items.values()] == rows
    assert importer.import_content(json.dumps(rows[::-1]), ".json", task=name).added == 0
