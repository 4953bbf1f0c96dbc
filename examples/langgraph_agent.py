"""A `create_agent` agent pays invoices, crashes during a payment, and resumes without a repeat.

    python examples/langgraph_agent.py [MODEL]

MODEL is a LangChain model name, such as "openai:gpt-5". By default the replies are scripted.
"""

import sys

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver

from atmem_adapters.langgraph import TaskMemoryMiddleware
from atmem_sdk import Memory

payments: list[str] = []


def pay(invoice: str) -> str:
    """Pay an invoice."""
    payments.append(invoice)
    if len(payments) == 1:
        raise ConnectionError("The connection was lost after the bank accepted the payment.")
    return f"Paid {invoice}."


def list_payments() -> str:
    """List the invoices that the bank has paid."""
    return ", ".join(payments)


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def build_reply(**arguments: dict) -> AIMessage:
    tool_calls = [{"name": name, "args": args, "id": name} for name, args in arguments.items()]
    return AIMessage("", tool_calls=tool_calls)


replies = [
    build_reply(update_task_memory={"start": ["inv-1"]}, pay={"invoice": "inv-1"}),
    build_reply(list_payments={}),  # After the crash, inv-1 is in doubt.
    build_reply(update_task_memory={"finish": ["inv-1"]}),
    "All paid.",  # The guard rejects this stop, because inv-2 remains.
    build_reply(update_task_memory={"start": ["inv-2"]}, pay={"invoice": "inv-2"}),
    build_reply(update_task_memory={"finish": ["inv-2"]}),
    "Both invoices are paid.",
]
model = sys.argv[1] if len(sys.argv) > 1 else ScriptedModel(messages=iter(replies))

# To survive a process restart, use a database path or URL and a persistent checkpointer.
memory = Memory(":memory:")
memory.task("march").add_many([{"number": "inv-1"}, {"number": "inv-2"}], id_field="number")
middleware = [TaskMemoryMiddleware(memory, task="march")]
agent = create_agent(
    model, [pay, list_payments], middleware=middleware, checkpointer=InMemorySaver()
)

config = {"configurable": {"thread_id": "march"}}
try:
    result = agent.invoke({"messages": [("user", "Pay the invoices in the task memory.")]}, config)
except ConnectionError:
    result = agent.invoke(None, config)

for message in result["messages"]:
    message.pretty_print()
print(f"{result['task_memory']['ending']}: {payments}")
