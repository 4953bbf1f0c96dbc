"""The assignment of requests to tasks, with threads, replays, forks and subgraphs."""

import asyncio
import threading
from datetime import timedelta

import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import HumanMessage, RemoveMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command, Send

from atmem_adapters.langgraph import TaskMemory, TaskState, fork_task, latest_task, next_task
from atmem_sdk import StoreError, TaskNotFound

REQUEST = {"messages": [("user", "Pay the invoices.")]}
THREAD_CONFIG = {"configurable": {"thread_id": "t"}}
sqlite_only = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


@pytest.fixture
def build_add_replies(build_reply):
    """Return a function that builds the replies of a model that adds and finishes one item."""
    return lambda id: [
        build_reply(update={"add": [{"id": id, "values": {}}], "finish": [id]}),
        "Done.",
    ]


def list_snapshots_before(agent, node):
    """Return the snapshots whose next node is `node`, oldest first."""
    return [state for state in agent.get_state_history(THREAD_CONFIG) if state.next == (node,)][
        ::-1
    ]


def test_a_request_on_a_completed_thread_starts_a_new_task(
    build_agent, checkpointer, create_model, build_add_replies, memory
):
    model = create_model(
        [
            "Hello.",
            *build_add_replies("a"),
            "Welcome.",
            *build_add_replies("b"),
            *build_add_replies("c"),
        ]
    )
    agent = build_agent(model, checkpointer)
    names = [agent.invoke(REQUEST, THREAD_CONFIG)["task_memory"]["task"] for _ in range(5)]
    assert names == ["t", "t", "t#2", "t#2", "t#3"]  # An empty task is reused.
    assert [list(memory.task(name).state.items) for name in names[::2]] == [["a"], ["b"], ["c"]]
    assert latest_task(memory, "t").name == "t#3"


@sqlite_only
@pytest.mark.parametrize("intervening_request", ["without items", "with items"])
def test_an_item_reopened_in_an_earlier_task_is_done_by_the_next_request(
    build_agent,
    checkpointer,
    create_model,
    build_add_replies,
    build_payment_replies,
    memory,
    payments,
    intervening_request,
):
    intervening_replies = (
        ["Nothing to do."] if intervening_request == "without items" else build_add_replies("b")
    )
    agent = build_agent(
        create_model(
            [
                *build_add_replies("a"),
                *intervening_replies,
                *build_payment_replies("a"),
                *build_add_replies("c"),
            ]
        ),
        checkpointer,
    )
    agent.invoke(REQUEST, THREAD_CONFIG), agent.invoke(REQUEST, THREAD_CONFIG)
    memory.task("t").reopen("a", "It bounced.")
    names = [agent.invoke(REQUEST, THREAD_CONFIG)["task_memory"]["task"] for _ in range(2)]
    assert names == ["t", "t#2" if intervening_request == "without items" else "t#3"]
    assert (payments, memory.task("t").state.complete) == (["a"], True)


@sqlite_only
def test_the_source_of_a_fork_gets_no_new_request(
    build_agent, checkpointer, create_model, build_payment_replies, add_items, memory
):
    add_items("a")
    agent = build_agent(create_model([*build_payment_replies("a"), "Nothing to do."]), checkpointer)
    agent.invoke(REQUEST, THREAD_CONFIG, interrupt_before=["tools"])
    snapshot = agent.get_state(THREAD_CONFIG)
    agent.invoke(fork_task(memory, snapshot), snapshot.config)
    assert agent.invoke(REQUEST, THREAD_CONFIG)["task_memory"]["task"] == "t#3"


def test_an_open_task_is_still_found_after_pruning(
    build_agent, create_model, build_reply, build_add_replies, memory
):
    ask_reply = build_reply(update={"add": [{"id": "b", "values": {}}], "ask": "Pay b?"})
    agent = build_agent(
        create_model(
            [*build_add_replies("a"), ask_reply, build_reply(update={"finish": ["b"]}), "Done."]
        )
    )
    agent.invoke(REQUEST, THREAD_CONFIG), agent.invoke(REQUEST, THREAD_CONFIG)
    for name in ("t##9", "t#9x", "t9", "u#9"):
        memory.task(name)
    assert {task.name for task in memory.prune(timedelta(0))} == {"t"}
    assert memory.list_requests("t") == []
    assert latest_task(memory, "t").name == "t#2"
    assert agent.invoke(REQUEST, THREAD_CONFIG)["task_memory"]["task"] == "t#2"
    assert memory.task("t#2").state.complete


@sqlite_only
def test_the_next_task_can_be_filled_beforehand(
    build_agent, create_model, build_payment_replies, add_items, memory, payments
):
    agent = build_agent(
        create_model([*build_payment_replies("a"), "Done.", *build_payment_replies("a")])
    )
    with pytest.raises(TaskNotFound):
        latest_task(memory, 7)
    for name in ("7", "7#2"):
        add_items("a", task=next_task(memory, 7))
        assert (
            agent.invoke(REQUEST, {"configurable": {"thread_id": 7}})["task_memory"]["task"] == name
        )
    assert payments == ["a", "a"]


@sqlite_only
def test_task_names_of_different_threads_never_collide(
    build_agent, create_model, build_add_replies
):
    threads = ["t", "t", "t#2", "t#requests", "t#", "t#"]
    model = create_model(build_add_replies("a") * len(threads))
    configs = [{"configurable": {"thread_id": thread}} for thread in threads]
    names = {
        build_agent(model).invoke(REQUEST, config)["task_memory"]["task"] for config in configs
    }
    assert len(names) == len(threads)
    assert all("Empty." in view for view in model.views[::2])


@sqlite_only
def test_a_reference_from_another_thread_is_ignored(
    build_agent, create_model, build_reply, add_items
):
    add_items("a")
    model = create_model([build_reply(update={"ask": "Now?"}), "Hi.", "Hi."])
    state = build_agent(model).invoke(REQUEST, THREAD_CONFIG)
    relabelled = state | {"task_memory": state["task_memory"] | {"thread": "u"}}
    for graph_input in (state, relabelled):
        result = build_agent(model).invoke(graph_input, {"configurable": {"thread_id": "u"}})
        assert result["task_memory"]["task"] == "u"


@sqlite_only
def test_without_a_thread_two_runs_never_share_a_task(build_agent, create_model, build_reply):
    add_reply = build_reply(update={"add": [{"id": "a", "values": {}}]})
    model = create_model([add_reply, build_reply(update={"ask": "Now?"})] * 2)
    agent, same_request = build_agent(model), {"messages": [HumanMessage("Pay.", id="one")]}
    assert (
        agent.invoke(same_request)["task_memory"]["task"]
        != agent.invoke(same_request)["task_memory"]["task"]
    )
    assert ["Empty." in view for view in model.views] == [True, False, True, False]


@sqlite_only
def test_a_message_that_a_tool_adds_is_not_a_new_request(build_agent, create_model, build_reply):
    def show_picture(runtime: ToolRuntime) -> Command:
        """Show a picture."""
        tool_result = ToolMessage("It follows.", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [tool_result, HumanMessage("A picture.")]})

    add_reply = build_reply(
        update={"add": [{"id": "a", "values": {}}], "finish": ["a"]}, show_picture={}
    )
    model = create_model([add_reply, "Done."])
    build_agent(model, None, [show_picture]).invoke(REQUEST)
    assert model.prompts[1][-2].text == "A picture."
    assert "1 finished" in model.views[1]


@sqlite_only
def test_a_newer_reference_format_is_refused(build_agent, create_model):
    with pytest.raises(StoreError, match="format 2"):
        build_agent(create_model([])).invoke(
            REQUEST | {"task_memory": {"format": 2}}, THREAD_CONFIG
        )


@sqlite_only
def test_a_task_deleted_in_mid_run_is_not_replaced(
    build_agent, checkpointer, create_model, build_payment_replies, add_items, memory
):
    add_items("a")
    agent = build_agent(create_model(build_payment_replies("a")), checkpointer)
    agent.invoke(REQUEST, THREAD_CONFIG, interrupt_after=["tools"])
    memory.delete("t")
    with pytest.raises(TaskNotFound):
        agent.invoke(None, THREAD_CONFIG)


def test_checkpoints_do_not_grow_with_items(
    build_agent, checkpointer, create_model, build_reply, add_items, memory
):
    sizes = []
    for thread, count in (("few", 2), ("all", 5000)):
        add_items(*map(str, range(count)), task=memory.task(thread))
        model = create_model(
            [build_reply(update={"finish": ["0"]}), build_reply(update={"ask": "More?"})]
        )
        config = {"configurable": {"thread_id": thread}}
        build_agent(model, checkpointer).invoke(REQUEST, config)
        stored = [(saved.checkpoint, saved.pending_writes) for saved in checkpointer.list(config)]
        assert "task_memory_run" not in stored[0][0]["channel_values"]
        sizes.append(len(checkpointer.serde.dumps_typed(stored)[1]))
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


def test_a_replay_reverts_no_item_and_repeats_no_call(
    build_agent,
    checkpointer,
    create_model,
    build_payment_replies,
    add_items,
    payments,
    build_add_replies,
):
    task, model = (
        add_items("a", "b"),
        create_model([*build_payment_replies("a", "b"), *build_add_replies("c")]),
    )
    agent = build_agent(model, checkpointer)
    agent.invoke(REQUEST, THREAD_CONFIG)
    checkpoints = [state for state in agent.get_state_history(THREAD_CONFIG) if state.next]
    agent.invoke(REQUEST, THREAD_CONFIG)

    model.script = lambda _: "Nothing is left."
    for state in checkpoints:
        assert agent.invoke(None, state.config)["task_memory"]["task"] == "t"
        assert "0 remaining, 2 finished" in model.views[-1]
    assert len(checkpoints) == 7
    assert payments == ["a", "b"]
    assert task.state.complete


def test_a_fork_continues_on_a_copy_of_the_earlier_state(
    build_agent,
    checkpointer,
    create_model,
    build_payment_replies,
    add_items,
    payments,
    memory,
    build_add_replies,
):
    task = add_items("a", "b")
    model = create_model(
        [
            *build_payment_replies("a", "b"),
            *build_payment_replies("a", "b")[2:],
            *build_add_replies("c"),
        ]
    )
    agent = build_agent(model, checkpointer)
    agent.invoke(REQUEST, THREAD_CONFIG)
    version, state = task.state.version, list_snapshots_before(agent, "tools")[1]

    result = agent.invoke(fork_task(memory, state), state.config)
    assert (result["task_memory"]["task"], result["task_memory"]["ending"]) == ("t#2", "done")
    assert payments == ["a", "b", "b"]
    assert task.state.version == version
    assert agent.invoke(REQUEST, THREAD_CONFIG)["task_memory"]["task"] == "t#3"
    with pytest.raises(TaskNotFound, match="no task yet"):
        fork_task(memory, list_snapshots_before(agent, "model")[0])


@sqlite_only
def test_a_summary_is_not_a_new_request(
    build_middleware_agent, checkpointer, create_model, build_payment_replies, add_items
):
    add_items("a", "b")
    summary_model = create_model(lambda _: "Nothing much.")
    summarization = SummarizationMiddleware(
        summary_model, trigger=("messages", 2), keep=("messages", 1)
    )
    model = create_model(build_payment_replies("a", "b"))
    result = build_middleware_agent(model, checkpointer, before=[summarization]).invoke(
        REQUEST, THREAD_CONFIG
    )
    assert "Pay the invoices." not in [message.text for message in result["messages"]]
    assert "2 finished" in model.views[-1]
    assert result["task_memory"]["task"] == "t"
    assert not any("<task_state>" in view for view in summary_model.views)


@sqlite_only
def test_trimming_back_to_an_old_request_keeps_the_task(
    build_agent, checkpointer, create_model, build_add_replies
):
    agent = build_agent(
        create_model([*build_add_replies("a"), *build_add_replies("b")]), checkpointer
    )
    agent.invoke(REQUEST, THREAD_CONFIG)
    agent.invoke(
        {"messages": [HumanMessage("More.", id="new")]}, THREAD_CONFIG, interrupt_after=["model"]
    )
    agent.update_state(THREAD_CONFIG, {"messages": [RemoveMessage("new")]})
    assert agent.invoke(None, THREAD_CONFIG)["task_memory"]["task"] == "t#2"


@pytest.mark.parametrize("schema", [MessagesState, TaskState])
def test_subgraphs_of_one_request_share_its_task(
    build_agent, checkpointer, create_model, build_add_replies, schema, memory
):
    model = create_model([*build_add_replies("a"), "Checked.", *build_add_replies("b"), "Checked."])
    graph = StateGraph(schema).add_sequence(
        [("work", build_agent(model)), ("check", build_agent(model))]
    )
    parent = graph.add_edge(START, "work").compile(checkpointer=checkpointer)
    for name in ("t", "t#2"):
        parent.invoke(REQUEST, THREAD_CONFIG)
        assert latest_task(memory, "t").name == name
        assert "1 finished" in model.views[-1]


def build_fan_out_graph(memory, worker, checkpointer, assignments):
    def send_to_workers(state):
        reference = {"task_memory": state["task_memory"]}
        return [
            Send("worker", {"messages": [("user", assignment)], **reference})
            for assignment in assignments
        ]

    graph = StateGraph(TaskState)
    graph.add_node("open", TaskMemory(memory).open).add_node("worker", worker)
    return (
        graph.add_edge(START, "open")
        .add_conditional_edges("open", send_to_workers)
        .compile(checkpointer)
    )


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_eight_send_workers_lose_no_update(
    build_agent,
    checkpointer,
    open_async_checkpointer,
    create_model,
    build_payment_replies,
    add_items,
    memory,
    payments,
    mode,
):
    assignments = {
        f"w{worker_index}": [f"w{worker_index}-{n}" for n in range(4)] for worker_index in range(8)
    }
    task = add_items(*(id for ids in assignments.values() for id in ids))
    replies = {name: build_payment_replies(*ids) for name, ids in assignments.items()}
    barrier = threading.Barrier(8 if mode == "sync" else 1, timeout=60)

    def choose_reply(messages):
        barrier.wait()  # So that all eight write at the same moment.
        return replies[messages[1].text].pop(0)

    async def run_graph():
        async with open_async_checkpointer() as checkpointer:
            await build_fan_out_graph(memory, worker, checkpointer, assignments).ainvoke(
                REQUEST, THREAD_CONFIG
            )

    worker = build_agent(create_model(choose_reply), worker=True)
    if mode == "sync":
        build_fan_out_graph(memory, worker, checkpointer, assignments).invoke(
            REQUEST, THREAD_CONFIG | {"max_concurrency": 32}
        )
    else:
        asyncio.run(run_graph())
    assert sorted(payments) == sorted(task.state.items)
    assert task.state.counts.finished == 32
    assert not task.state.complete  # Only the parent marks it complete.


def test_eight_plain_workers_claim_each_item_once(checkpointer, add_items, memory, payments):
    def claim_items(state):
        task = memory.task(state["task_memory"]["task"])
        while item := task.claim():
            payments.append(item.id)
            task.finish(item.id)

    task = add_items(*map(str, range(100)))
    build_fan_out_graph(memory, claim_items, checkpointer, "abcdefgh").invoke(
        REQUEST, THREAD_CONFIG | {"max_concurrency": 16}
    )
    assert sorted(payments) == sorted(task.state.items)
    assert task.state.counts.finished == 100


@sqlite_only
def test_a_worker_may_stop_early_and_needs_a_task(
    build_agent, create_model, build_add_replies, build_reply, memory
):
    add_reply = build_reply(update={"add": [{"id": "b", "values": {"n": 1}}]})
    model = create_model([*build_add_replies("a"), add_reply, "My share is done."])
    worker = build_agent(model, worker=True)
    parent = build_fan_out_graph(memory, worker, None, "xy")
    result = parent.invoke(REQUEST, {"max_concurrency": 1})
    assert list(memory.task(result["task_memory"]["task"]).state.items) == ["a", "b"]
    assert result["messages"][-1].text == "My share is done."
    with pytest.raises(TaskNotFound, match="A worker needs a thread_id"):
        worker.invoke(REQUEST)


@sqlite_only
def test_a_late_send_joins_the_task_that_its_sibling_completed(
    build_agent, create_model, build_add_replies, memory
):
    model = create_model([*build_add_replies("a"), "Nothing is left."])
    graph = StateGraph(MessagesState).add_node("agent", build_agent(model))
    graph.add_conditional_edges(START, lambda _: [Send("agent", REQUEST), Send("agent", REQUEST)])
    graph.compile().invoke(REQUEST, THREAD_CONFIG | {"max_concurrency": 1})
    assert "1 finished" in model.views[-1]
    assert latest_task(memory, "t").name == "t"


@sqlite_only
def test_open_treats_each_invocation_without_messages_as_a_request(checkpointer, memory):
    def complete_task(state):
        task = memory.task(state["task_memory"]["task"])
        task.update({"add": [{"id": "a", "values": {}}], "finish": ["a"], "complete": True})

    graph = StateGraph(TaskState).add_sequence([("open", TaskMemory(memory).open), complete_task])
    app = graph.add_edge(START, "open").compile(checkpointer)
    names = [app.invoke({"messages": []}, THREAD_CONFIG)["task_memory"]["task"] for _ in range(2)]
    assert names == ["t", "t#2"]


@sqlite_only
def test_the_adapter_adds_no_task_and_no_log_entry_of_its_own(
    build_agent, create_model, build_payment_replies, add_items, memory
):
    task = add_items("a")
    build_agent(create_model(build_payment_replies("a"))).invoke(REQUEST, THREAD_CONFIG)
    assert [info.name for info in memory.tasks()] == ["t"]
    assert [entry.update.find for entry in task.history()] == [None] * 4
    assert task.get_tool_call_sequence() == 1


@sqlite_only
def test_restoring_a_pruned_task_does_not_hide_a_later_open_task(
    build_agent, create_model, build_reply, build_add_replies, memory
):
    ask_reply = build_reply(update={"add": [{"id": "c", "values": {}}], "ask": "Pay c?"})
    agent = build_agent(create_model([*build_add_replies("a"), *build_add_replies("b"), ask_reply]))
    for _ in range(3):
        agent.invoke(REQUEST, THREAD_CONFIG)
    export = list(memory.task("t").export())
    memory.prune(timedelta(0))
    memory.restore(export)
    assert next_task(memory, "t").name == "t#3"


@sqlite_only
def test_deleting_a_fork_does_not_reactivate_its_source(
    build_agent, checkpointer, create_model, build_payment_replies, add_items, memory
):
    add_items("a")
    agent = build_agent(create_model(build_payment_replies("a")), checkpointer)
    agent.invoke(REQUEST, THREAD_CONFIG, interrupt_before=["tools"])
    fork_task(memory, agent.get_state(THREAD_CONFIG))
    memory.delete("t#2")
    assert next_task(memory, "t").name == "t#2"
