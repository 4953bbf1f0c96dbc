import json
import re

import jsonschema

from atmem_sdk import tool_schema
from atmem_sdk.protocol import TOOL_NAME
from atmem_sdk.protocol.instructions import tool_instructions
from atmem_sdk.state.update import MODEL_KEYS


def test_tool_instructions_mention_the_tool_and_no_screen_or_block():
    assert TOOL_NAME in tool_instructions()
    assert not re.search("screen|block|<task_memory>", tool_instructions(), re.IGNORECASE)


def test_tool_instructions_list_every_key_in_order():
    listing = tool_instructions().partition("in this order:")[2].partition("Example.")[0]
    named = [word for word in re.findall(r'"(\w+)"', listing) if word in MODEL_KEYS]
    assert tuple(named) == MODEL_KEYS


def test_the_tool_example_matches_the_schema_and_leaves_no_blocker(scratch):
    for arguments in map(json.loads, re.findall(r"^\{.*", tool_instructions(), re.MULTILINE)):
        jsonschema.validate(arguments, tool_schema()["parameters"])
        assert scratch.observe(arguments).refusal is None
    assert (scratch.state.counts.finished, scratch.blockers()) == (2, [])
