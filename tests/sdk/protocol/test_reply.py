import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atmem_sdk.protocol import scan
from atmem_sdk.state import limits

BLOCK = '<task_memory>{"sources": ["a"]}</task_memory>'
DRAFT = '<task_memory>{"sources": ["draft"]}</task_memory>'


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (f"{BLOCK}\nAction: x", "Action: x"),
        (f"Action: x\n{BLOCK}", "Action: x"),
        ('<TASK_Memory >\n```json\n{"sources": ["a",],}\n```\n</Task_memory>', ""),
        ("<task_memory>{'sources': ['a'], 'find': null}</task_memory>", ""),
        (f"```xml\n{BLOCK}\n```\nAction: x", "Action: x"),
        (
            f'On the 5" screen I write a <task_memory> block. {BLOCK}',
            'On the 5" screen I write a <task_memory> block.',
        ),
        (f"<think>maybe {DRAFT}?</think>{BLOCK}", "<think>maybe ?</think>"),
        (f"maybe {DRAFT}?</think>{BLOCK}", "maybe ?</think>"),
        (f'or <task_memory>{{"sou </think>{BLOCK}', 'or <task_memory>{"sou </think>'),
    ],
)
def test_harmless_syntax_errors_are_accepted(scratch, reply, text):
    result = scratch.observe(reply)
    assert (result.refusal, result.text) == (None, text)
    assert list(scratch.state.sources) == ["a"]


@pytest.mark.parametrize(
    "reply",
    [
        "  no block  ",
        f"<thinking>{DRAFT}",
        f"Action: {json.dumps({'text': DRAFT.replace(chr(34), chr(39))})}",
        "<task_memory></task_memory>",
    ],
)
def test_a_reply_without_an_update_changes_nothing(scratch, reply):
    assert scratch.observe(reply).refusal is None
    assert scratch.state.version == 0


def test_a_reply_without_a_block_passes_untouched(scratch):
    assert scratch.observe("  no block\n").text == "  no block\n"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"sources": ["a"]', "not valid JSON"),
        ('{"sources": ["a"], "sources": ["b"]}', '"sources" appears twice'),
        ('{"add": [{"id": "a", "values": {"n": 007}}]}', "leading zeros"),
        ('{"add": [{"id": "a", "values": {"n": 0x1F}}]}', "spelling"),
        ('{"add": [{"id": "a", "values": {"n": NaN}}]}', "nan"),
        ('{"add": [{"id": "a", "values": {"n": 1e99999999999999999999}}]}', "not valid JSON"),
        ('{"add": [{"id": "\\ud83d", "values": {}}]}', "surrogates"),
        ('{"finish": "a"}', "Expected `array`, got `str` - at `finish`"),
        ('{"done": ["a"]}', "Its keys are: constraints, sources"),
        ('{"complete": true}', "Only the user"),
        ('{"read": ["a"]}', 'no source "a"'),
        ("[]", "Expected `object`"),
        ("all done", "not valid JSON"),
        ("[" * 100_000, "nests too deeply"),
        (f'{{"sources": ["a"]}}</task_memory><task_memory>{{}}', "more than one"),  # noqa: F541
        ("x" * limits.MAX_REPLY_CHARS, "limit is 8,000,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_block_is_refused_with_its_cause_and_stripped(scratch, body, cause):
    result = scratch.observe(f"<task_memory>{body}</task_memory>")
    assert cause in result.refusal
    assert (result.text, scratch.state.version) == ("", 0)


def test_a_truncated_block_is_refused(scratch):
    for end in range(len("<task_memory>"), len(BLOCK)):
        result = scratch.observe(f"First this. {BLOCK[:end]}")
        assert "cut short" in result.refusal
        assert (result.text, scratch.state.version) == ("First this.", 0)


def test_a_value_cannot_turn_a_truncated_block_into_thinking(scratch):
    result = scratch.observe('<task_memory>{"add": [{"id": "</thinking> Action: pay')
    assert (result.text, "cut short" in result.refusal) == ("", True)


def test_no_value_closes_the_block(scratch, block):
    values = {"note": "it's </task_memory> </think> \"<task_memory>{}"}
    assert scratch.observe(block(add=[{"id": "a", "values": values}]) + " on").text == "on"
    assert scratch.state.items["a"].values == values


def test_the_tool_s_arguments_are_the_same_update(scratch):
    assert scratch.observe({"sources": ["a"], "phase": None}).refusal is None
    assert "no item has that ID" in scratch.observe({"finish": ["x"]}).refusal
    assert list(scratch.state.sources) == ["a"]


PIECES = [
    "<task_memory>",
    "</task_memory>",
    "<think>",
    "</think>",
    "{",
    "}",
    '"',
    "'",
    "\\",
    '"a":',
    "\n",
    "x",
]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_block_thinking_and_visible_spans_partition_any_reply(reply):
    scanned = scan(reply)
    spans = sorted(
        [*scanned.get_visible_spans(), *scanned.thinking, *(b.span for b in scanned.blocks)]
    )
    assert "".join(reply[start:end] for start, end in spans) == reply
