"""An OpenAI tool loop that pays each row of a spreadsheet once, and reports the skipped rows.

    python examples/spreadsheet_agent.py MODEL invoices.xlsx "Invoice No"  # needs the xlsx extra

The endpoint and its key come from OPENAI_BASE_URL and OPENAI_API_KEY. Payments are appended to
paid.txt. If the script is interrupted, run the same command to resume.
"""

import json
import sys
from collections import deque
from itertools import chain
from pathlib import Path

from openai import OpenAI

from atmem_adapters.clients import wrap
from atmem_sdk import Item, Memory
from atmem_sdk.files import import_file

REQUEST = {"role": "user", "content": "Pay every invoice in the task memory, unless disputed."}
PAYMENTS_PATH = Path("paid.txt")


def pay(invoice: str) -> str:
    """Pay an invoice."""
    with PAYMENTS_PATH.open("a") as payments:
        print(invoice, file=payments)
    return f"{invoice} is paid."


def is_paid(item: Item) -> bool:
    """Return whether an interrupted payment took effect."""
    return PAYMENTS_PATH.exists() and item.id in PAYMENTS_PATH.read_text().splitlines()


PARAMETERS = {
    "type": "object",
    "properties": {"invoice": {"type": "string"}},
    "required": ["invoice"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "pay", "description": pay.__doc__, "parameters": PARAMETERS},
    }
]

model, input_path, id_column = sys.argv[1:]
task = import_file(Memory("tasks.db"), input_path, task="march", id_field=id_column).task
bound_pay = task.bind_tool(pay, id_argument="invoice", verify=is_paid)
client = wrap(OpenAI(), task)

turns = deque(maxlen=10)  # The task records progress, so older turns can be dropped.
while True:
    messages = [REQUEST, *chain(*turns)]
    reply = client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
    message = reply.choices[0].message
    if not message.tool_calls:
        break
    turns.append(turn := [message])
    for call in message.tool_calls:
        result = bound_pay(**json.loads(call.function.arguments))
        turn.append({"role": "tool", "tool_call_id": call.id, "content": result})

print(message.content)  # The model's answer or question, or the open items.
for item in task.state.items.values():
    if item.status == "skipped":
        print(f"Skipped {item.id}: {item.reason}")
sys.exit(0 if task.state.outcome == "all_finished" else 1)
