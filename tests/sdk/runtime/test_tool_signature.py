import asyncio
import inspect
from decimal import Decimal
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import InjectedToolCallId
from pydantic import BaseModel
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from atmem_sdk import Item

from .conftest import make_async
from .gateway import Gateway


class Invoice(BaseModel):
    number: str
    amount: Decimal


def test_a_bound_function_keeps_its_name_docstring_and_signature(task, is_async):
    function = make_async(Gateway().pay) if is_async else Gateway().pay
    tool = task.bind_tool(function, id_argument="number")
    assert (tool.__name__, tool.__doc__) == ("pay", "Pay one invoice.")
    assert inspect.signature(tool) == inspect.signature(function)
    assert inspect.iscoroutinefunction(tool) == is_async


@pytest.mark.parametrize(
    "annotation",
    [Item, Item[Invoice], Item | None, Annotated[Item, ""], "Item[Invoice]", "sdk.Item[Local]"],
)
def test_an_item_parameter_is_injected_and_hidden(bind_tool, create_task, annotation):
    def pay(invoice: annotation, memo: "str" = ""):
        return invoice.values.amount

    tool = bind_tool(create_task(item_type=Invoice), pay)
    assert str(inspect.signature(tool)) == "(number: str, memo: str = '')"
    assert tool("0", invoice="forged").code == "invalid_argument"
    assert tool("0") == Decimal("12.50")


def test_a_function_or_an_option_that_cannot_work_is_rejected_before_it_is_stored(task):
    def generate(number):
        yield

    def take_positional(number, /): ...

    pay = Gateway().pay
    for function, options, message in (
        (lambda number: None, {}, "named function"),
        (generate, {}, "generator"),
        (take_positional, {}, "passed by name"),
        (pay, {"id_argument": "id"}, "not a parameter"),
        (pay, {"verify": make_async(pay)}, "async too"),
        (pay, {"verify": True}, "must be a function"),
        (pay, {"lease_seconds": 0}, "lease_seconds must be a positive"),
        (pay, {"verfy": pay}, "verfy"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            task.bind_tool(function, **{"id_argument": "number"} | options)
    assert not task.state.tools


CALLS = [{"number": id, "amount": "12.5"} for id in "0019"] + [{"number": "2", "amount": "99"}]


class ScriptedChatModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def run_langchain_agent(tool, calls, call_id_prefix=""):
    tool_calls = [
        {"name": "pay", "args": arguments, "id": f"{call_id_prefix}{index}"}
        for index, arguments in enumerate(calls)
    ]
    model = ScriptedChatModel(messages=iter([AIMessage("", tool_calls=tool_calls), "Done."]))
    agent, request = create_agent(model, [tool]), {"messages": [("user", "Pay.")]}
    is_async = inspect.iscoroutinefunction(tool)
    state = asyncio.run(agent.ainvoke(request)) if is_async else agent.invoke(request)
    return [message.content for message in state["messages"] if message.type == "tool"]


def run_pydantic_ai_agent(tool, calls):
    replies = iter([[ToolCallPart("pay", arguments) for arguments in calls], [TextPart("Done.")]])
    agent = Agent(FunctionModel(lambda *_: ModelResponse(next(replies))), tools=[tool])
    return [part.content for part in asyncio.run(agent.run("Pay.")).all_messages()[2].parts]


@pytest.mark.parametrize("run_agent", [run_langchain_agent, run_pydantic_ai_agent])
def test_a_framework_calls_a_bound_function_with_no_adapter(task, is_async, run_agent):
    gateway = Gateway()
    tool = task.bind_tool(
        make_async(gateway.pay) if is_async else gateway.pay, id_argument="number"
    )
    results = run_agent(tool, CALLS)
    assert sorted(result[:8] for result in results) == ["Refused."] * 3 + ["paid 12."] * 2
    assert sorted(gateway.paid_ids) == ["0", "1"]


def test_a_pydantic_ai_context_stays_first_and_is_not_compared_with_a_field(create_task):
    def pay(context: RunContext[None], item: Item) -> dict[str, str]:
        return {context.tool_name: item.id}

    tool = create_task(context="March").bind_tool(pay, id_argument="number")
    assert run_pydantic_ai_agent(tool, [{"number": "0"}]) == [{"pay": "0"}]


def test_an_approval_ignores_what_langchain_injects(task):
    def pay(item: Item, call_id: Annotated[str, InjectedToolCallId]) -> str:
        """Pay one invoice."""
        return call_id

    tool = task.bind_tool(pay, id_argument="number", requires_approval=True)
    run_langchain_agent(tool, [{"number": "0"}], "first-")
    task.approve_item("0")
    assert run_langchain_agent(tool, [{"number": "0"}], "second-") == ["second-0"]
