"""Payloads that version 0.1.0 wrote into agents' histories are still restored.

Each case in stored/conversations-1.json has an agent's request after two steps and a restart, on a
task that the model filled, and the history that version 0.1.0 sent to the provider for it. Do not
regenerate the file: a failure means that the payload format or the signed prompt has changed.
"""

import json
import uuid
from itertools import pairwise
from pathlib import Path

import pytest

from atmem_sdk import Update
from atmem_sdk.state import ToolBinding

CONVERSATIONS = json.loads((Path(__file__).parent / "stored/conversations-1.json").read_text())


@pytest.fixture
def task(shared_memory):
    task = shared_memory.task(uuid.uuid4().hex)
    task.observe({"add": [{"id": id, "values": {"amount": "12.50"}} for id in "ab"]})
    return task


def continue_conversation(model, client, conversation):
    """Send the stored request, and return the history that the provider got, without the view."""
    model.queue_replies(model.ScriptedReply('{"action": "pay"}', [("pay", {"id": "b"})]))
    if conversation["api"] == "messages":
        client.messages.create(**conversation["agent_request"])
        return model.bodies[-1]["messages"][:-1]
    for item, next_item in pairwise(conversation["provider_history"]):
        if item.get("type") == "reasoning":
            model.apis["responses"].next_item_ids[item["id"]] = next_item["id"]
    client.responses.create(**conversation["agent_request"])
    return model.bodies[-1]["input"][:-1]


@pytest.mark.parametrize("conversation", CONVERSATIONS.values(), ids=CONVERSATIONS)
@pytest.mark.parametrize("route", ["wrapper", "proxy"])
def test_a_stored_conversation_replays_with_its_thinking(model, factory, conversation, route):
    client = factory.create_client(conversation["api"], route)
    history = continue_conversation(model, client, conversation)
    assert history == conversation["provider_history"]
    thinking_type = "thinking" if conversation["api"] == "messages" else "reasoning"
    payload_count = json.dumps(conversation["agent_request"]).count("atmem.1.")
    assert json.dumps(history).count(f'"type": "{thinking_type}"') >= payload_count == 2


def test_a_stored_conversation_continues_without_thinking_if_the_prompt_changes(
    model, factory, task
):
    task.update(Update(bind=[ToolBinding("pay", "id")]))
    client = factory.create_client("messages")
    history = json.dumps(continue_conversation(model, client, CONVERSATIONS["messages_tool"]))
    assert (history.count('"type": "tool_use"'), '"thinking"' in history) == (2, False)
