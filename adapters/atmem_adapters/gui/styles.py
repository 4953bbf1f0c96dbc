"""The action formats of GUI agents. Each parser here agrees with the agent's own parser."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from atmem_sdk.protocol.turn import Intent

_PARSER_DELIMITERS = re.compile(r"[<>`\n]|(?<=Action):")


@dataclass(frozen=True)
class Style:
    """The reply format of a GUI agent.

    Attributes:
        intent: A function that classifies a reply's action as `act`, `stop` or `give_up`, and
            returns None if the reply has no action.
        failure: The reply that ends the agent's run as failed. `$reason` is a placeholder.
        placement: The instruction that tells the model where to put its memory block.
        screen_pattern: A regular expression that matches the start of the current screen in a
            text prompt. The view is inserted before the match.
    """

    intent: Callable[[str], Intent | None]
    failure: str
    placement: str = "The block comes first, and the rest of your reply keeps its usual format."
    screen_pattern: str | None = None

    def format_failure(self, reason: str) -> str:
        """Return `failure` with `reason`, which may quote a screen, stripped of delimiters."""
        return self.failure.replace("$reason", _PARSER_DELIMITERS.sub(" ", reason))


def _parse_android_world_intent(reply: str) -> Intent | None:
    """Classify the text from the first `{` after the first `Action:` to the next `}`."""
    reason, _, action_text = reply.partition("Action:")
    action = _parse_dict(
        action_text[action_text.find("{") : action_text.find("}", action_text.find("{")) + 1]
    )
    if "Reason:" not in reason or "action_type" not in action:
        return None
    if action["action_type"] != "status":
        return "act"
    return "give_up" if action.get("goal_status") == "infeasible" else "stop"


def _parse_ui_tars_intent(reply: str) -> Intent | None:
    """Classify the calls after the last `Action: `, which are separated by empty lines."""
    _, label, calls = reply.rpartition("Action: ")
    function_names = {
        call.partition("(")[0].strip() for call in calls.split(")\n\n") if call.strip()
    }
    if not (
        label and function_names and "(" in calls and all(map(str.isidentifier, function_names))
    ):
        return None
    return (
        "stop"
        if "finished" in function_names
        else "give_up"
        if "call_user" in function_names
        else "act"
    )


def _parse_mai_ui_intent(reply: str) -> Intent | None:
    """Classify the first tool call after the thinking. An `answer` also ends the run."""
    visible_text = re.split(r"</think(?:ing)?>", reply, maxsplit=1)[-1]
    call = visible_text.partition("<tool_call>")[2].partition("</tool_call>")[0]
    match _parse_dict(call.strip().strip('"')):
        case {"arguments": {"action": "terminate", "status": "fail" | "failure"}}:
            return "give_up"
        case {"arguments": {"action": "terminate" | "answer"}}:
            return "stop"
        case {"arguments": dict()}:
            return "act"
    return None


def _parse_agent_s_intent(reply: str) -> Intent | None:
    """Classify the call in the last code fence."""
    code_blocks = reply.split("```")[1:-1:2]
    code = code_blocks[-1] if code_blocks else ""
    if not (call := re.search(r"^[^#\n]*?\bagent\.(\w+)\(", code, re.MULTILINE)):
        return None
    return "stop" if call[1] == "done" else "give_up" if call[1] == "fail" else "act"


def _parse_dict(text: str) -> dict[str, Any]:
    """Parse a JSON object or a Python dict literal. Return an empty dict for any other text."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := parse(text), dict):
                return value
    return {}


_FAILURE_TEXT = "The task is not done. $reason"

ANDROID_WORLD = Style(
    _parse_android_world_intent,
    f'Reason: {_FAILURE_TEXT}\nAction: {{"action_type": "status", "goal_status": "infeasible"}}',
    screen_pattern="Here is a list of descriptions for some UI|The current screenshot and the same",
)
UI_TARS = Style(_parse_ui_tars_intent, f"Thought: {_FAILURE_TEXT}\nAction: call_user()")
MAI_UI = Style(
    _parse_mai_ui_intent,
    f"<thinking>\n{_FAILURE_TEXT}\n</thinking>\n<tool_call>\n"
    '{"name": "mobile_use", "arguments": {"action": "terminate", "status": "fail"}}\n</tool_call>',
    placement="Here the block goes after your thinking has closed, just before <tool_call>.",
)
AGENT_S = Style(_parse_agent_s_intent, f"{_FAILURE_TEXT}\n```python\nagent.fail()\n```")
