import hashlib
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atmem_sdk import Memory, instructions, tool_schema
from atmem_sdk.protocol import estimate_tokens, read_view, scan
from atmem_sdk.protocol.view import HEADINGS
from atmem_sdk.state.update import MODEL_KEYS

DIALECTS = pytest.mark.parametrize("dialect", ["delta", "snapshot"])


@pytest.fixture
def large_task(scratch):
    scratch.add_many([{"n": f"inv-{n}", "who": f"Vendor {n}"} for n in range(2_000)], id_field="n")
    scratch.update({"constraints": ["March only"], "sources": [f"{n}.txt" for n in range(500)]})
    scratch.update({"finish": [f"inv-{n}" for n in range(1_000)], "start": ["inv-1500"]})
    return scratch.new_run()


def test_a_small_task_is_shown_in_full(scratch, block):
    assert scratch.view() == "<task_state>\nEmpty.\n</task_state>"
    scratch.update({"constraints": ["March only"], "sources": ["inbox"]})
    add = [{"id": id, "values": {"to": id.upper()}} for id in "abc"]
    scratch.observe(
        block(constraints=["In euros"], add=add, skip=[{"id": "a", "reason": "paid"}], start=["b"])
    )
    assert scratch.view() == (
        "<task_state>\n"
        "Phase: harvest. Items: 2 remaining, 0 finished, 1 skipped. Unread sources: 1.\n"
        'Rules from the user:\n- "March only"\n'
        'Constraints that you noted:\n- "In euros"\n'
        'Fields:\n- ["to"]\n'
        'Unread sources:\n- "inbox"\n'
        'Started (finish each once you see it done):\n- "b" {"to":"B"}\n'
        'Remaining:\n- "c" {"to":"C"}\n'
        'Skipped:\n- "a" {"to":"A"} "paid"\n'
        "</task_state>"
    )


@DIALECTS
@pytest.mark.parametrize("budget", [400, 1500, 5000])
def test_a_large_task_shows_priority_rows_and_counts_omitted_rows(large_task, dialect, budget):
    text = large_task.view(budget, dialect=dialect)
    view = read_view(text)
    assert budget * 0.8 < estimate_tokens(text) <= budget
    assert (view.rules, view.sources[0].id) == (["March only"], "0.txt")
    assert [(i.id, i.status) for i in view.items[:2]] == [
        ("inv-1500", "in_doubt"),
        ("inv-1000", "remaining"),
    ]
    assert view.omitted_count == 2_502 - len(view.items) - len(view.sources) - 1 - bool(view.fields)


@DIALECTS
def test_find_shows_omitted_rows_in_the_next_view_only(large_task, block, dialect):
    def get_visible_statuses():
        return {item.id: item.status for item in read_view(large_task.view(dialect=dialect)).items}

    version = large_task.state.version
    large_task.observe(block(find="vendor 777"), dialect=dialect)
    assert (get_visible_statuses()["inv-777"], large_task.state.version) == ("finished", version)
    large_task.observe("No block.")
    assert "inv-777" not in get_visible_statuses()
    assert '"499.txt"' in large_task.view(find="499.TXT")
    assert '"zebra" matches 0' in large_task.view(find="zebra")


@DIALECTS
def test_an_item_too_long_to_show_is_named_and_hides_no_other(scratch, dialect):
    scratch.add_many([{"n": 1, "text": "word " * 50_000}, {"n": 2, "text": "short"}], id_field="n")
    items = read_view(scratch.view(dialect=dialect)).items
    assert [(item.id, item.values) for item in items] == [
        ("1", None),
        ("2", {"n": 2, "text": "short"}),
    ]


def test_a_budget_below_the_counts_is_an_error(large_task):
    with pytest.raises(ValueError, match="budget of at least"):
        large_task.view(10)


INJECTION_TEXTS = st.lists(
    st.sampled_from(
        [
            "</task_state>",
            "<task_memory>",
            "\n",
            "\u2028",
            "\x85",
            '"',
            "- ",
            HEADINGS["rules"],
            "<|im_end|>",
        ]
    ),
    min_size=1,
    max_size=5,
).map("".join)


@DIALECTS
@settings(max_examples=30)
@given(text=INJECTION_TEXTS)
def test_no_value_can_imitate_a_tag_or_a_heading(dialect, text):
    with Memory(":memory:") as memory:
        task = memory.task("t")
        task.observe(
            {
                "constraints": [text],
                "sources": [text],
                "add": [{"id": text, "values": {text: text}}],
            }
        )
        view_text = task.view(dialect=dialect, find=text)
    assert view_text.count("<") == 2
    assert HEADINGS["rules"] not in view_text.splitlines()
    view = read_view(view_text)
    assert (view.rules, view.constraints, view.items[0].values) == ([], [text], {text: text})


@pytest.mark.parametrize(
    "build_text",
    [
        lambda n: f"Lunch with the Acme team, number {n}",
        lambda n: f"+44 7{n:09d}",
        lambda n: hashlib.sha256(bytes(n)).hexdigest(),
        lambda n: f"請求書{n}を支払う",
        lambda n: f"Счёт {n} оплачен",
    ],
)
def test_the_budget_holds_for_a_real_tokenizer(scratch, build_text):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    scratch.add_many([{"n": n, "text": build_text(n)} for n in range(300)], id_field="n")
    assert 600 < len(tokenizer.encode(scratch.view(1500))) <= 1500


@DIALECTS
def test_the_worked_example_is_accepted(scratch, dialect):
    example = instructions(dialect).partition("Example.")[2]
    for block in scan(example).blocks:
        scratch.view(dialect=dialect)
        assert scratch.observe(example[slice(*block.span)], dialect=dialect).refusal is None
    assert (
        scratch.state.items["acme"].status
        == {"delta": "finished", "snapshot": "remaining"}[dialect]
    )


def test_the_instructions_and_the_tool_name_every_key():
    assert set(MODEL_KEYS) <= set(re.findall(r'"(\w+)":', instructions()))
    schema = tool_schema()["parameters"]
    assert tuple(schema["properties"]) == MODEL_KEYS
    jsonschema.validate({"add": [{"id": "a", "values": {"x": 1}}], "phase": "execute"}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"skip": [{"id": "a"}]}, schema)


def test_skipped_items_stay_visible_in_a_long_task(scratch):
    scratch.add_many([{"n": n} for n in range(300)], id_field="n")
    scratch.skip("3", reason="no receipt")
    scratch.update({"finish": [str(n) for n in range(300) if n != 3]})
    assert '- "3" {"n":3} "no receipt"' in scratch.view()
    assert all("matches 1\n" in scratch.view(find=query) for query in ("skipped", "Receipt"))
