"""A custom `StateGraph`: eight `Send` workers pay 100 invoices from one task.

python examples/langgraph_workers.py
"""

from langgraph.graph import START, StateGraph
from langgraph.types import Send

from atmem_adapters.langgraph import TaskMemory, TaskState
from atmem_sdk import Memory

memory = Memory(":memory:")
payments: list[str] = []


def add_invoices(state: TaskState) -> None:
    invoices = [{"number": f"inv-{n}", "amount": "12.50"} for n in range(100)]
    memory.task(state["task_memory"]["task"]).add_many(invoices, id_field="number")


def start_workers(state: TaskState) -> list[Send]:
    return [Send("pay_invoices", state) for _ in range(8)]


def pay_invoices(state: TaskState) -> None:
    task = memory.task(state["task_memory"]["task"])
    while item := task.claim():
        payments.append(item.id)
        task.finish(item.id)


def complete_task(state: TaskState) -> None:
    memory.task(state["task_memory"]["task"]).complete()  # Refused if anything remains.


graph = StateGraph(TaskState)
graph.add_sequence([("open", TaskMemory(memory).open), add_invoices]).add_edge(START, "open")
graph.add_conditional_edges("add_invoices", start_workers).add_sequence(
    [pay_invoices, complete_task]
)
graph.compile().invoke({"messages": [("user", "Pay March.")]}, {"thread_id": "march"})

print(f"{len(payments)} payments of {len(set(payments))} invoices")
