"""An agent with `task=`, whose task is filled in advance and which is rerun until complete."""

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from atmem_adapters.langgraph import TaskMemoryMiddleware, fork_task
from atmem_sdk import Memory, TaskNotFound

REQUEST, THREAD_CONFIG = {"messages": [("user", "Pay.")]}, {"configurable": {"thread_id": "1"}}


def pay() -> str:
    """Pay."""
    raise ConnectionError


@pytest.fixture
def filled_memory():
    with Memory(":memory:") as memory:
        memory.task("march").add({}, id="007")
        yield memory


def build_job(filled_memory, model, task="march"):
    middleware = [TaskMemoryMiddleware(filled_memory, task=task)]
    return create_agent(model, [pay], middleware=middleware, checkpointer=InMemorySaver())


def test_a_new_request_resumes_after_a_tool_exception(filled_memory, create_model, build_reply):
    crash_reply, finish_reply = (
        build_reply(update={"start": ["007"]}, pay={}),
        build_reply(update={"finish": ["007"]}),
    )
    agent = build_job(filled_memory, model := create_model([crash_reply, finish_reply, "Paid."]))
    with pytest.raises(ConnectionError):
        agent.invoke(REQUEST, THREAD_CONFIG)
    assert agent.invoke(REQUEST, THREAD_CONFIG)["task_memory"]["ending"] == "done"
    assert "may have taken effect" in model.prompts[1][-3].text and "In doubt" in model.views[1]


def test_an_item_reopened_after_a_no_op_run_is_finished_by_the_next_run(
    filled_memory, create_model, build_reply
):
    finish_reply = build_reply(update={"finish": ["007"]})
    agent = build_job(
        filled_memory,
        create_model([finish_reply, "Paid.", "Nothing to do.", finish_reply, "Paid."]),
    )
    agent.invoke(REQUEST, THREAD_CONFIG)
    agent.invoke(REQUEST, THREAD_CONFIG)
    filled_memory.task("march").reopen("007", "It bounced.")
    agent.invoke(REQUEST, THREAD_CONFIG)
    assert filled_memory.task("march").state.complete and len(filled_memory.tasks()) == 1


def test_a_fork_does_not_modify_the_named_task(filled_memory, create_model, build_reply):
    skip_reply = build_reply(update={"skip": [{"id": "007", "reason": "Disputed."}]})
    agent = build_job(
        filled_memory,
        create_model([build_reply(update={"start": ["007"]}, pay={}), skip_reply, "Skipped."]),
    )
    with pytest.raises(ConnectionError):
        agent.invoke(REQUEST, THREAD_CONFIG)
    snapshot = agent.get_state(THREAD_CONFIG)
    fork_command = fork_task(filled_memory, snapshot)
    with pytest.raises(ConnectionError):
        agent.invoke(fork_command, snapshot.config)
    assert agent.invoke(None, THREAD_CONFIG)["task_memory"]["task"] == "1#2"
    assert filled_memory.task("march").state.counts.remaining == 1


def test_an_unknown_task_name_raises_task_not_found(filled_memory, create_model):
    with pytest.raises(TaskNotFound):
        build_job(filled_memory, create_model(["Done."]), task="mrach").invoke(
            REQUEST, THREAD_CONFIG
        )


def test_a_duplicate_unbound_call_runs_once(
    memory, build_agent, create_model, build_reply, add_items, payments
):
    task, pay_all = add_items("a", "b"), build_reply(pay=[{"id": id} for id in "abb"])
    reopen_b = {"reopen": [{"id": "b", "reason": "It bounced."}]}
    finish_reply = build_reply(update={"finish": ["a", "b"]})
    model = create_model(
        [
            pay_all,
            pay_all,
            build_reply(update=reopen_b, pay=[{"id": "a"}, {"id": "b"}]),
            finish_reply,
            "Paid.",
        ]
    )
    build_agent(model).invoke(REQUEST, {"configurable": {"thread_id": "t"}})
    assert (sorted(payments), task.state.outcome) == (["a", "b", "b"], "all_finished")
    assert 'Started (finish each once you see it done):\n- "a"' in model.views[1]
    assert 'with {"finish":["a","b"]}' in model.prompts[2][-2].text
