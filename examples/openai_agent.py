"""A tool loop on the OpenAI SDK, to which one call to `wrap` adds task memory.

    python examples/openai_agent.py MODEL

The endpoint and its key come from OPENAI_BASE_URL and OPENAI_API_KEY. If the script is interrupted,
run it again: the model is shown which invoices are paid, remaining or in doubt.
"""

import json
import sys

from openai import OpenAI

from atmem_adapters.clients import wrap
from atmem_sdk import Memory

INVOICES = [{"number": "inv-1", "amount": "12.50"}, {"number": "inv-2", "amount": "8.00"}]
PAY_TOOL = {
    "name": "pay",
    "description": "Pay one invoice.",
    "parameters": {"type": "object", "properties": {"invoice": {"type": "string"}}},
}

task = Memory("tasks.db").task("march")
task.add_many(INVOICES, id_field="number")
client = wrap(OpenAI(), task)

messages = [{"role": "user", "content": "Pay every invoice in the task memory."}]
while True:
    reply = client.chat.completions.create(
        model=sys.argv[1], messages=messages, tools=[{"type": "function", "function": PAY_TOOL}]
    )
    messages.append(message := reply.choices[0].message)
    if not message.tool_calls:
        break
    for call in message.tool_calls:
        print("paid", json.loads(call.function.arguments)["invoice"])
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "Paid."})
print(message.content)
