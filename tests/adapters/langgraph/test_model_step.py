"""The model's input, and the handling of each kind of reply."""

import asyncio
import hashlib
import json
import pickle
import subprocess
import sys

import pytest
from langchain.agents.middleware import ModelCallLimitMiddleware, SummarizationMiddleware
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.messages import AIMessage, AIMessageChunk, SystemMessage
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from atmem_adapters.langgraph import TaskMemory, TaskMemoryMiddleware
from atmem_sdk import AsyncMemory, tool_instructions
from atmem_sdk.errors import NoUsableReply
from atmem_sdk.protocol.tool_prompt import build_tool_prompt

REQUEST = {"messages": [("user", "Pay the invoices.")]}
THREAD_CONFIG = {"configurable": {"thread_id": "t"}}


@pytest.fixture
def db():
    return ":memory:"


def build_invalid_call(name, args):
    return {"name": name, "args": args, "id": "broken", "error": None}


def test_the_view_is_the_last_message_and_is_not_stored(
    build_agent, create_model, build_payment_replies, add_items, payments
):
    task, model = add_items("a", "b"), create_model(build_payment_replies("a", "b"))
    result = build_agent(model, system_prompt="You pay.").invoke(REQUEST, THREAD_CONFIG)

    assert payments == ["a", "b"]
    assert task.state.complete
    assert (result["task_memory"]["task"], result["task_memory"]["ending"]) == ("t", "done")
    assert result["messages"][-1].text == "All paid."
    assert not any("<task_state>" in message.text for message in result["messages"])
    assert model.prompts[0][0].text == f"You pay.\n\n{build_tool_prompt(task.state).instructions}"
    assert model.bound_tools[-1]["function"]["name"] == "update_task_memory"
    assert 'Started (finish each once you see it done):\n- "a"' in model.views[1]
    for earlier, later in zip(model.prompts, model.prompts[1:], strict=False):
        assert later[: len(earlier) - 1] == earlier[:-1]  # Prompt caches need this prefix.


def test_a_system_message_keeps_its_blocks(
    build_middleware_agent, build_custom_graph, create_model
):
    block = {"type": "text", "text": "You pay.", "cache_control": {"type": "ephemeral"}}
    model = create_model(["Hi.", "Hi."])
    build_middleware_agent(model, system_prompt=SystemMessage([block])).invoke(REQUEST)
    build_custom_graph(model).invoke({"messages": [SystemMessage([block]), *REQUEST["messages"]]})
    for prompt in model.prompts:
        assert prompt[0].content == [block, {"type": "text", "text": tool_instructions()}]
        assert [message.type for message in prompt] == ["system", "human", "human"]


def test_a_refused_update_blocks_the_other_calls_of_its_reply(
    build_agent, create_model, build_reply, build_payment_replies, add_items, payments
):
    add_items("a")
    model = create_model(
        [build_reply(update={"start": ["z"]}, pay={"id": "z"}), *build_payment_replies("a")]
    )
    result = build_agent(model).invoke(REQUEST, THREAD_CONFIG)
    assert payments == ["a"]
    tool_results = result["messages"][2:4]
    assert all(
        m.status == "error" and 'item "z": no item has that ID' in m.text for m in tool_results
    )


def test_three_refusals_raise_no_usable_reply(build_agent, create_model, build_reply, payments):
    model = create_model([build_reply(update={"start": ["z"]}, pay={"id": "z"})] * 3)
    with pytest.raises(NoUsableReply, match="no item has that ID"):
        build_agent(model).invoke(REQUEST, THREAD_CONFIG)
    assert not payments


def test_parallel_updates_are_saved_or_refused_together(
    build_agent, create_model, build_reply, add_items
):
    task = add_items("a", "b", "c")
    model = create_model(
        [
            build_reply(update=[{"finish": ["a"]}, {"finish": ["z"]}]),
            build_reply(update=[{"finish": [id]} for id in "abc"]),
            "Done.",
        ]
    )
    build_agent(model).invoke(REQUEST, THREAD_CONFIG)
    assert "3 remaining" in model.views[1]
    assert task.state.counts.finished == 3


def test_a_premature_stop_is_rejected(
    build_agent, create_model, build_reply, build_payment_replies, add_items, payments
):
    add_items("a", "b")
    result = build_agent(
        create_model([*build_payment_replies("a"), *build_payment_replies("b")])
    ).invoke(REQUEST, THREAD_CONFIG)
    assert payments == ["a", "b"]
    assert sum('Still open: item "b"' in m.text for m in result["messages"]) == 1
    assert result["task_memory"]["ending"] == "done"


def test_the_guard_works_with_other_middleware(
    build_middleware_agent, create_model, build_payment_replies, add_items, payments
):
    add_items("a")
    limit = ModelCallLimitMiddleware(run_limit=9)
    build_middleware_agent(
        create_model(["Done.", *build_payment_replies("a")]), before=[limit]
    ).invoke(REQUEST, THREAD_CONFIG)
    assert payments == ["a"]


def test_stops_without_progress_end_as_incomplete(
    build_agent, create_model, build_reply, add_items
):
    task, no_op_reply = add_items("a"), build_reply(update={"find": "a"})
    result = build_agent(
        create_model(["Done.", no_op_reply, "Done.", no_op_reply, "Done."])
    ).invoke(REQUEST, THREAD_CONFIG)
    assert result["task_memory"]["ending"] == "incomplete"
    assert result["messages"][-1].text.startswith('The task is not complete. Still open: item "a"')
    assert not task.state.complete


@pytest.mark.parametrize(("key", "ending"), [("ask", "paused"), ("give_up", "gave_up")])
def test_ask_and_give_up_end_the_run_without_running_tools(
    build_agent, create_model, build_reply, build_payment_replies, add_items, payments, key, ending
):
    add_items("a")
    model = create_model(
        [build_reply(update={key: "Which account?"}, pay={"id": "a"}), *build_payment_replies("a")]
    )
    agent = build_agent(model, InMemorySaver())
    result = agent.invoke(REQUEST, THREAD_CONFIG)
    assert (result["task_memory"]["ending"], payments) == (ending, [])
    assert result["messages"][-1].text == result["task_memory"]["reason"] == "Which account?"

    result = agent.invoke({"messages": [("user", "The first.")]}, THREAD_CONFIG)
    assert (result["task_memory"]["task"], result["task_memory"]["ending"]) == ("t", "done")


def test_the_result_counts_what_was_skipped(build_agent, create_model, build_reply, add_items):
    add_items("a")
    model = create_model([build_reply(update={"skip": [{"id": "a", "reason": "paid"}]}), "Done."])
    assert build_agent(model).invoke(REQUEST, THREAD_CONFIG)["task_memory"]["skipped"] == 1


def test_find_results_appear_in_the_next_view(build_agent, create_model, build_reply, add_items):
    add_items(*map(str, range(2000)))
    model = create_model(
        [build_reply(update={"find": "1999"}), build_reply(update={"give_up": "Too many."})]
    )
    build_agent(model).invoke(REQUEST, THREAD_CONFIG)
    assert ['- "1999" {' in view for view in model.views] == [False, True]


@pytest.mark.parametrize("build_content", [str, lambda text: [{"type": "text", "text": text}]])
def test_a_block_in_the_text_is_applied_and_stripped(
    build_agent, create_model, add_items, build_content
):
    task = add_items("a")
    model = create_model(
        [AIMessage(build_content('<task_memory>{"finish": ["a"]}</task_memory> Done.'))]
    )
    assert build_agent(model).invoke(REQUEST, THREAD_CONFIG)["messages"][
        -1
    ].content == build_content("Done.")
    assert task.state.complete


@pytest.mark.parametrize("name", ["update_task_memory", "pay"])
def test_malformed_arguments_do_not_end_the_run(
    build_agent, create_model, build_payment_replies, add_items, payments, name
):
    add_items("a")
    reply = AIMessage("", invalid_tool_calls=[build_invalid_call(name, '{"finish": ["a"')])
    result = build_agent(create_model([reply, *build_payment_replies("a")])).invoke(
        REQUEST, THREAD_CONFIG
    )
    assert "not valid JSON" in result["messages"][2].text
    assert payments == ["a"]


@pytest.mark.parametrize("metadata", [{"finish_reason": "length"}, {"stop_reason": "max_tokens"}])
def test_a_truncated_update_is_not_applied(build_agent, create_model, memory, metadata):
    truncated_call = build_invalid_call(
        "update_task_memory", '{"add": [{"id": "a", "values": {"amount": "12'
    )
    model = create_model(
        [AIMessage("", invalid_tool_calls=[truncated_call], response_metadata=metadata), "Sorry."]
    )
    list(build_agent(model).stream(REQUEST, THREAD_CONFIG, stream_mode="messages"))
    assert "cut short" in model.prompts[1][-2].text
    assert not memory.task("t").state.items


class Report(BaseModel):
    total: int


@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy])
def test_the_guard_checks_a_structured_response(
    build_middleware_agent, create_model, build_reply, add_items, strategy
):
    def build_report_reply(total):
        return (
            build_reply(Report={"total": total})
            if strategy is ToolStrategy
            else f'{{"total":{total}}}'
        )

    add_items("a")
    model = create_model(
        [build_report_reply(0)] * 4 + [build_reply(update={"finish": ["a"]}), build_report_reply(1)]
    )
    agent = build_middleware_agent(model, response_format=strategy(Report))
    assert agent.invoke(REQUEST, THREAD_CONFIG)["structured_response"] is None
    assert agent.invoke(REQUEST, THREAD_CONFIG)["structured_response"] == Report(total=1)


def test_tokens_stream_and_the_view_does_not(
    build_agent, create_model, build_payment_replies, add_items, payments
):
    add_items("a")
    stream = build_agent(create_model(build_payment_replies("a"))).stream(
        REQUEST, THREAD_CONFIG, stream_mode="messages"
    )
    streamed = [message for message, _ in stream]
    tokens = [m.text for m in streamed if isinstance(m, AIMessageChunk) and m.text]
    assert (tokens, payments) == (list("All paid."), ["a"])
    assert not any("<task_state>" in message.text for message in streamed)


@pytest.fixture
def create_thinking_model(create_model, build_reply):
    """Return a factory for models whose thinking has a signature over the whole prompt."""

    def compute_signature(messages):
        return hashlib.sha256(repr([m.content for m in messages]).encode()).hexdigest()

    def create_thinking_model(replies, verifies_signatures=True):
        def sign_reply(messages):
            for index, message in enumerate(messages):
                if (
                    verifies_signatures
                    and isinstance(message, AIMessage)
                    and "signature" in message.content[0]
                ):
                    assert message.content[0]["signature"] == compute_signature(messages[:index])
            reply = build_reply(replies.pop(0)) if isinstance(replies[0], str) else replies.pop(0)
            thinking_block = {
                "type": "thinking",
                "thinking": "Hm.",
                "signature": compute_signature(messages),
            }
            return reply.model_copy(
                update={"content": [thinking_block, {"type": "text", "text": "Ok."}]}
            )

        return create_model(sign_reply)

    return create_thinking_model


def test_the_history_before_signed_thinking_is_unchanged(
    build_agent, create_thinking_model, build_reply, build_payment_replies, add_items
):
    ids = [f"invoice-{n}" for n in range(20)]
    add_items(*ids)
    model = create_thinking_model(
        [build_reply(update={"start": ["z"]}), "Done.", *build_payment_replies(*ids), "Welcome."]
    )
    agent = build_agent(model, InMemorySaver())
    agent.invoke(REQUEST, THREAD_CONFIG)
    agent.invoke({"messages": [("user", "Thanks.")]}, THREAD_CONFIG)
    is_delta_view = ["Only the changes" in view for view in model.views]
    assert len(is_delta_view) == 25
    # The second request's task is empty, so it has other instructions and no earlier thinking.
    signed_counts = [repr(prompt).count("'signature'") for prompt in model.prompts]
    assert signed_counts == [*range(24), 0]
    assert is_delta_view[:2] == [False, True]
    assert 0 < is_delta_view[1:-1].count(False) < is_delta_view.count(True)


def test_a_delta_view_always_follows_a_full_view(
    build_middleware_agent, create_thinking_model, create_model, build_payment_replies, add_items
):
    ids = [f"invoice-{n}" for n in range(40)]
    add_items(*ids)
    model, summary_model = (
        create_thinking_model(build_payment_replies(*ids), verifies_signatures=False),
        create_model(lambda _: "Nothing much."),
    )
    summarization = SummarizationMiddleware(
        summary_model, trigger=("messages", 10), keep=("messages", 3)
    )
    build_middleware_agent(model, before=[summarization]).invoke(REQUEST, THREAD_CONFIG)
    assert any("Only the changes" in view for view in model.views)
    for prompt in model.prompts:
        views = [m.text for m in prompt if m.text.startswith("<task_state>")]
        assert not all("Only the changes" in view for view in views)


def test_the_update_tool_is_strict_with_a_response_format(
    build_middleware_agent, create_model, build_reply, memory
):
    update = '{"add": [{"id": "a", "values": {"amount": 12.50}}], "finish": ["a"]}'
    model = create_model([build_reply(update={"update": update}), '{"total": 1}'])
    build_middleware_agent(model, response_format=ProviderStrategy(Report)).invoke(
        REQUEST, THREAD_CONFIG
    )
    assert str(memory.task("t").state.items["a"].values["amount"]) == "12.50"

    assert model.bound_tools[-1:] == TaskMemory(memory).strict_tools
    function = convert_to_openai_tool(model.bound_tools[-1], strict=True)["function"]
    assert function["strict"]
    assert function["parameters"]["required"] == list(function["parameters"]["properties"])


def test_the_middleware_adds_no_node(build_middleware_agent, create_model):
    assert set(build_middleware_agent(create_model([])).nodes) == {"__start__", "model", "tools"}


def test_an_async_memory_raises_type_error():
    with pytest.raises(TypeError, match="must be a Memory, not AsyncMemory"):
        TaskMemoryMiddleware(AsyncMemory(":memory:"))


def test_concurrent_threads_use_separate_tasks(build_agent, create_model, build_reply, memory):
    def choose_reply(messages):
        if len(messages) > 3:
            return "Done."
        id = messages[1].content
        return build_reply(update={"add": [{"id": id, "values": {}}], "finish": [id]})

    agent, names = build_agent(create_model(choose_reply)), list("abcdef")
    inputs = [{"messages": [("user", name)]} for name in names]
    configs = [{"configurable": {"thread_id": name}} for name in names]
    results = asyncio.run(agent.abatch(inputs, configs))
    assert [result["task_memory"]["task"] for result in results] == names
    assert [list(memory.task(name).state.items) for name in names] == [[name] for name in names]


def test_the_error_names_the_missing_extra():
    program = "import sys; sys.modules['langchain'] = None; import atmem_adapters.langgraph"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stderr.endswith("pip install 'atmem-sdk[langgraph]'\n")


def test_the_guard_checks_a_return_direct_tool(
    build_middleware_agent,
    create_model,
    build_reply,
    build_payment_replies,
    add_items,
    pay,
    payments,
):
    @tool(return_direct=True)
    def answer(text: str) -> str:
        """Give the last answer."""
        return text

    task, early_reply = (
        add_items("a"),
        build_reply(update={"start": []}, answer={"text": "Too early."}),
    )
    last_reply = build_reply(update={"finish": ["a"]}, answer={"text": "Paid."})
    model = create_model([early_reply, build_payment_replies("a")[0], early_reply, last_reply])
    result = build_middleware_agent(model, tools=[pay, answer]).invoke(REQUEST, THREAD_CONFIG)
    assert (result["messages"][-1].text, result["task_memory"]["ending"]) == ("Paid.", "done")
    assert (payments, task.state.complete) == (["a"], True)


@pytest.mark.parametrize("in_one_reply", [True, False])
def test_a_return_direct_tool_can_be_the_action_for_an_item(
    build_middleware_agent,
    create_model,
    build_reply,
    build_payment_replies,
    add_items,
    pay,
    in_one_reply,
):
    task, pay.return_direct = add_items("a"), True
    separate_replies = [build_reply(update={"start": ["a"]}), build_reply(pay={"id": "a"})]
    result = build_middleware_agent(
        create_model(build_payment_replies("a") if in_one_reply else separate_replies)
    ).invoke(REQUEST, THREAD_CONFIG)
    assert (result["messages"][-1].text, result["task_memory"]["ending"]) == ("Paid a", None)
    assert not task.state.complete


def test_streamed_state_can_be_serialised(build_agent, create_model):
    (update,) = build_agent(create_model(["Hi."])).stream(
        REQUEST, THREAD_CONFIG, stream_mode="updates"
    )
    adapter_state = {key: value for key, value in update["model"].items() if key != "messages"}
    assert (
        pickle.loads(pickle.dumps(adapter_state))
        == json.loads(json.dumps(adapter_state))
        == adapter_state
    )


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_view_tags_in_a_tool_result_are_escaped(build_agent, create_model, build_reply):
    model = create_model([build_reply(pay={"id": "<task_state>"}), "Done."])
    history = build_agent(model).invoke({"messages": [("user", "Go.")]})["messages"]
    assert (model.prompts[1][-2].text, history[-2].text) == (
        r"Paid \u003ctask_state>",
        "Paid <task_state>",
    )


def test_view_tags_in_a_user_message_are_escaped(build_agent, create_model):
    model = create_model(["Done."])
    build_agent(model).invoke({"messages": [("user", "The page says <task_state>")]})
    assert model.prompts[0][1].text == r"The page says \u003ctask_state>"
