"""A UI-TARS loop with task memory. It needs `pip install ui-tars`.

The model's replies are scripted. The model stops while one bill is unpaid, so the completion guard
rejects the stop.
"""

from ui_tars.action_parser import parse_action_to_structure_output
from ui_tars.prompt import MOBILE_USE_DOUBAO

from atmem_adapters.gui import UI_TARS, with_memory
from atmem_sdk import Memory

REPLIES = [
    '<task_memory>{"add": [{"id": "acme", "values": {"due": "12.50"}},'
    ' {"id": "cole", "values": {"due": "30.00"}}], "start": ["acme"]}</task_memory>\n'
    "Thought: Pay Acme.\nAction: click(point='<point>500 300</point>')",
    '<task_memory>{"finish": ["acme"]}</task_memory>\n'
    "Thought: That was all.\nAction: finished(content='Paid.')",
    '<task_memory>{"start": ["cole"]}</task_memory>\n'
    "Thought: Cole is left.\nAction: click(point='<point>500 400</point>')",
    '<task_memory>{"finish": ["cole"]}</task_memory>\n'
    "Thought: Both are paid.\nAction: finished(content='Paid.')",
]


def call_model(messages, max_tokens):
    """Replace this with a call to your model."""
    return REPLIES.pop(0)


def main():
    goal = "Pay every bill in the inbox."
    generate = with_memory(call_model, Memory(":memory:").task("bills", goal=goal), UI_TARS)
    prompt = MOBILE_USE_DOUBAO.format(language="English", instruction=goal)
    messages = [{"role": "user", "content": prompt}]
    while not (generate.result and generate.result.ending):
        reply = generate(messages, max_tokens=400)
        [action] = parse_action_to_structure_output(reply, 1000, 1600, 720, model_type="doubao")
        print(action["action_type"])  # Perform the action here, then send the new screenshot.
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Go on."}]
    print(generate.result.ending)


if __name__ == "__main__":
    main()
