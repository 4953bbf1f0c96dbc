"""Runs browser-use with task memory on a DataScope V3 task, through the phone's web page.

    python examples/browser_use_agent.py [MODEL]

MODEL is any model that browser-use accepts, such as openai:gpt-5. Without it the replies are
scripted, which demonstrates the integration but does not measure a model.
"""

import json
import sys

import msgspec
from browser_use import Agent, Browser
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from atmem_adapters.browser_use import with_memory
from atmem_adapters.chromium import find_chromium
from atmem_datascope.environment import open_environment
from atmem_datascope.phone import Tree
from atmem_datascope.phone.web import serve
from atmem_datascope.reference import ReferencePolicy
from atmem_sdk import Memory
from atmem_sdk.agent import Prompt, Turn
from atmem_sdk.protocol import TOOL_NAME, scan

SETUP_CODE = """
def click_element(selector):
    box = js(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")
    click_at_xy(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

def fill_input(selector, text):
    click_element(selector)
    js("document.activeElement.select()")
    type_text(text)
    press_key("Enter")

def launch_app(app):
    click_element("[aria-label='System home']")
    index = js("state.tree.widgets.map(widget => widget.text)").index(app)
    click_element(f"[data-index='{index}']")
"""
READ_SCREEN_CODE = 'print(js("JSON.stringify(state.tree)"))'


def build_action_code(action):
    """Return Python code that performs a phone action with mouse and keyboard events."""
    element = f"[data-index='{action.get('index')}']"
    return {
        "click": f"click_element({element!r})",
        "input_text": f"fill_input({element + ' input'!r}, {action.get('text')!r})",
        "open_app": f"launch_app({action.get('app_name')!r})",
        "scroll": f"click_element('#{action.get('direction')}')",
        "navigate_back": "click_element(\"[aria-label='System back']\")",
    }[action["action_type"]]


def build_scripted_model(policy, goal, url):
    """Wrap the reference policy as a model. It reads only the content of each request."""

    def generate_response(messages, info):
        parts = [part for message in messages for part in message.parts]
        results = [p for p in parts if isinstance(p, ToolReturnPart) and p.tool_name == "python"]
        if not results:
            code = f"{SETUP_CODE}\nnew_tab({url!r})\nwait_for_load()\n{READ_SCREEN_CODE}"
            return ModelResponse([ToolCallPart("python", {"code": code})])
        earlier_replies = [part.content for part in parts if isinstance(part, TextPart)]
        screen = msgspec.json.decode(results[-1].content[0], type=Tree).text()
        history = tuple(Turn(number, text) for number, text in enumerate(earlier_replies, 1))[-8:]
        scanned_reply = scan(
            policy.reply(Prompt("", goal, history, parts[-1].content, screen)).text
        )
        action = json.loads(scanned_reply.text().rpartition("\nAction: ")[2])
        calls = [ToolCallPart(TOOL_NAME, scanned_reply.body())] if scanned_reply.blocks else []
        if action["action_type"] == "status":
            is_complete = action["goal_status"] == "complete"
            calls.append(
                ToolCallPart("finish", {"result": scanned_reply.text(), "success": is_complete})
            )
        else:
            calls.append(
                ToolCallPart("python", {"code": f"{build_action_code(action)}\n{READ_SCREEN_CODE}"})
            )
        return ModelResponse([TextPart(scanned_reply.text()), *calls])

    return FunctionModel(generate_response)


def main(model=None):
    phone = open_environment("SmsDavidTodoToTasks:V3", seed=0)
    with serve(phone) as url, Memory(":memory:") as memory:
        agent = Agent(
            f"The page {url} shows a phone. On it: {phone.goal}",
            llm=model or build_scripted_model(ReferencePolicy(phone.world.recipe), phone.goal, url),
            browser=Browser("chromium", headless=True, executable_path=find_chromium()),
            judge=False,
        )
        task = memory.task("todos", goal=phone.goal)
        with_memory(agent, task)
        result = agent.run_sync(max_steps=phone.max_steps)
        print(task.view())
    print(f"{result.status} in {result.steps} steps, with a score of {phone.score():g}")


if __name__ == "__main__":
    main(*sys.argv[1:])
