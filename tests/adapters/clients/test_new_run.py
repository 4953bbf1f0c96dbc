"""A job that is restarted in the same process, as after Ctrl-C in a notebook."""

import json

from atmem_sdk.protocol import TOOL_NAME

REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Pay."}]}
REQUEST["tools"] = [{"type": "function", "function": {"name": "pay"}}]


def test_items_started_by_an_earlier_client_are_in_doubt(factory, model):
    model.queue_replies(model.ScriptedReply(calls=[(TOOL_NAME, {"start": ["a"]}), ("pay", {})]))
    model.queue_replies(model.ScriptedReply(calls=[("pay", {})]))
    for _ in range(2):
        factory.create_client("chat").chat.completions.create(**REQUEST)
    assert "1 of them in doubt" in json.dumps(model.bodies[-1])


def test_an_item_claimed_by_the_caller_stays_started(factory, model, task):
    task.claim()
    model.queue_replies(model.ScriptedReply(calls=[("pay", {})]))
    factory.create_client("chat").chat.completions.create(**REQUEST)
    assert "Started (" in json.dumps(model.bodies[-1])
