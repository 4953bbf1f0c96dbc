"""The same scripted conversations get the same decisions in the episode loop and the adapters."""

import json
import runpy
from pathlib import Path

import openai
import pytest
from langchain.agents import create_agent

from atmem_adapters.gui import ANDROID_WORLD, with_memory
from atmem_adapters.langgraph import TaskMemoryMiddleware
from atmem_sdk import NoUsableReply
from atmem_sdk.agent import (
    Action,
    EpisodeSettings,
    ObservationConfig,
    Reply,
    Screen,
    run_episode,
    write_reply,
)
from atmem_sdk.protocol import TOOL_NAME

LANGCHAIN = runpy.run_path(
    str(Path(__file__).parents[1] / "langgraph/scripted_model.py"), run_name=__name__
)
ACT, STOP = (None, "act"), (None, "stop")
FINISH_A, FINISH_B = ({"finish": ["a"]}, None), ({"finish": ["b"]}, None)
REFUSED = {"finish": ["z"]}, "act"

# Each reply is an update and an intent. The expected values are the ending, the number of
# released actions and the number of finished items.
CONVERSATIONS = {
    "done": ([({"start": ["a"]}, "act"), ({"finish": ["a", "b"]}, "act"), STOP], ("done", 2, 2)),
    "update_only": ([FINISH_A, FINISH_B, STOP], ("done", 0, 2)),
    "early_stops": ([STOP, ACT, STOP, STOP], ("incomplete", 1, 0)),
    "progress_resets_the_guard": ([STOP, STOP, FINISH_A, STOP, STOP, STOP], ("incomplete", 0, 1)),
    "three_refusals": ([REFUSED, ACT, REFUSED, REFUSED, REFUSED], ("refused", 1, 0)),
    "ask": ([ACT, ({"finish": ["a"], "ask": "Which account?"}, "act")], ("paused", 1, 1)),
    "give_up": ([({"give_up": "The bank is down"}, None)], ("gave_up", 0, 0)),
    "failed_item": ([FINISH_A, STOP], ("failed", 0, 1)),
    "guard_off": ([FINISH_A, STOP], ("incomplete", 0, 1)),
}


def format_text_reply(update, intent):
    block = f"<task_memory>{json.dumps(update)}</task_memory>" if update else ""
    action = (
        Action("click", index=0) if intent == "act" else Action("status", goal_status="complete")
    )
    return block + (write_reply(None, "Next.", action) if intent else "")


def list_tool_calls(update, intent):
    return [(TOOL_NAME, update)] * bool(update) + [("pay", {"id": "no-item"})] * (intent == "act")


class CountingEnvironment:
    goal, identity, action_count = "Pay.", "bank", 0

    def observe(self, *, screenshot=False):
        return Screen("[0] button", size=(1, 1))

    def act(self, action):
        self.action_count += 1

    def score(self):
        return 1.0


def run_in_episode(task, script, guard):
    class Policy:
        sight = ObservationConfig()

        def reply(self, prompt):
            return Reply(format_text_reply(*script.pop(0)))

    environment = CountingEnvironment()
    trajectory = run_episode(environment, Policy(), task, settings=EpisodeSettings(guard=guard))
    assert trajectory.success == (trajectory.ending == "done" or not guard)
    return trajectory.ending, environment.action_count


def run_in_gui_wrapper(task, script):
    generate = with_memory(lambda prompt: format_text_reply(*script.pop(0)), task, ANDROID_WORLD)
    replies = []
    try:
        while not (generate.result and generate.result.ending):
            replies.append(generate("Pay."))
    except NoUsableReply:
        return "refused", len(replies)
    return generate.result.ending, sum("click" in reply for reply in replies)


def run_in_langgraph(memory, task, script, guard):
    def reply(messages):
        update, intent = script.pop(0)
        calls = dict(list_tool_calls(update, intent))
        return LANGCHAIN["build_reply"](**calls) if calls else "Done."

    def pay(id: str) -> str:
        """Pay."""
        paid.append(id)
        return "ok"

    paid, middleware = [], TaskMemoryMiddleware(memory, task=task.name, worker=not guard)
    agent = create_agent(LANGCHAIN["ScriptedModel"](script=reply), [pay], middleware=[middleware])
    try:
        return agent.invoke({"messages": [("user", "Pay.")]})["task_memory"]["ending"], len(paid)
    except NoUsableReply:
        return "refused", len(paid)


def run_in_client(model, factory, script, guard, route):
    while script:
        calls = list_tool_calls(*script.pop(0))
        model.queue_replies(model.ScriptedReply("" if calls else "Done.", calls))
    agent = factory.create_agent("chat", route, settings={"guard": guard})
    create, messages = (
        agent.client.chat.completions.with_raw_response.create,
        [{"role": "user", "content": "Pay."}],
    )
    for action_count in range(10):
        try:
            response = agent.resolve(create(**agent.options, messages=messages))
        except openai.UnprocessableEntityError:
            return "refused", action_count
        if "atmem-ending" in response.headers:
            return response.headers["atmem-ending"], action_count
        message = response.http_response.json()["choices"][0]["message"]
        messages += [
            message,
            {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "ok"},
        ]
    raise AssertionError("The run did not end.")


@pytest.mark.parametrize(
    ("name", "runner"),
    [
        (name, runner)
        for name in CONVERSATIONS
        for runner in ("episode", "gui", "langgraph", "wrapper", "async", "proxy")
        if not (
            name == "guard_off" and runner in ("gui", "proxy")
        )  # These fix the guard's setting.
    ],
)
def test_a_conversation_gets_the_same_decisions(name, runner, task, shared_memory, model, factory):
    (replies, expected), guard = CONVERSATIONS[name], name != "guard_off"
    script = list(replies)
    if name == "failed_item":
        task.fail("b", "The account is closed")
    if runner == "episode":
        observed = run_in_episode(task, script, guard)
    elif runner == "gui":
        observed = run_in_gui_wrapper(task, script)
    elif runner == "langgraph":
        observed = run_in_langgraph(shared_memory, task, script, guard)
    else:
        observed = run_in_client(model, factory, script, guard, runner)
    assert ((*observed, task.state.counts.finished), script) == (expected, [])
    assert task.state.complete == (expected[0] in ("done", "failed"))
