"""Teachers, which write replies to the prompts of the student (the model to be trained)."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from atmem_datascope.environment import PhoneEnvironment
from atmem_datascope.phone import HEIGHT, WIDTH, Tree
from atmem_datascope.reference import ReferencePolicy
from atmem_sdk import AtmemError, Refused
from atmem_sdk.agent import (
    Environment,
    EpisodeSettings,
    ModelPolicy,
    ObservationConfig,
    Policy,
    Prompt,
    Screen,
    split_reply_segments,
)
from atmem_sdk.agent.action import read_action_json
from atmem_sdk.agent.policy import PolicyFactory
from atmem_sdk.agent.prompt import encode_png
from atmem_sdk.protocol import scan

Teacher: TypeAlias = Callable[[Prompt, Any, ObservationConfig, EpisodeSettings], str]
"""A function from a prompt, its environment, its observation format and its settings to a reply."""

_PHONE_SIZE = WIDTH, HEIGHT
_NUMBER_PATTERN = re.compile(r"(?<![\w.])-?\d{1,6}(?:\.\d+)?")


def reference(
    prompt: Prompt,
    environment: PhoneEnvironment,
    sight: ObservationConfig,
    settings: EpisodeSettings,
) -> str:
    """Reply with the reference policy, which reads the screen's text even if the student cannot."""
    tree, policy = environment.phone.tree, ReferencePolicy(environment.world.recipe, settings)
    reply = policy.reply(replace(prompt, screen=tree.text())).text
    if sight.text or "index" not in (action := parse_action(reply)):
        return reply
    return replace_action(
        reply, retarget_action(action, get_widget_center(tree, action["index"]), tree, sight)
    )


def from_policy(policy: Policy) -> Teacher:
    """Return a teacher that sends the student's prompts to `policy`."""
    return lambda prompt, *_: policy.reply(prompt).text


def scripted(open_policy: PolicyFactory) -> Teacher:
    """Return a teacher that calls `open_policy` for each episode and sends it the prompts.

    The teacher raises `AtmemError` if the policy needs an observation that the student lacks.
    """
    thread_state = threading.local()  # A thread runs one episode at a time.

    def generate_reply(
        prompt: Prompt,
        environment: Environment,
        sight: ObservationConfig,
        settings: EpisodeSettings,
    ) -> str:
        if getattr(thread_state, "environment", None) is not environment:
            thread_state.policy, thread_state.environment = (
                open_policy(environment, settings),
                environment,
            )
        policy: Policy = thread_state.policy
        for part in ("text", "screenshot"):
            if getattr(policy.sight, part) and not getattr(sight, part):
                raise AtmemError(f"The script needs the {part}, which the student does not see.")
        return policy.reply(prompt).text

    return generate_reply


def grounded(planner: Policy, grounder: ModelPolicy) -> Teacher:
    """Return a teacher that combines two models.

    Args:
        planner: Chooses each action, and describes its element in a `target` key.
        grounder: Locates that element in the screenshot.
    """

    def generate_reply(
        prompt: Prompt, environment: Environment, sight: ObservationConfig, _: EpisodeSettings
    ) -> str:
        planner_prompt = replace(prompt, system=f"{prompt.system}\n\n{_load_prompt('planner')}")
        reply = planner.reply(planner_prompt).text
        action = parse_action(reply)
        if isinstance(target := action.get("target"), str):
            screen = environment.observe(screenshot=True)
            tree = environment.phone.tree if isinstance(environment, PhoneEnvironment) else None
            if not (tree or sight.screenshot):
                raise AtmemError(
                    "In this environment a grounder returns coordinates, which a student that "
                    "sees only text cannot learn. Use --sees screenshot or --sees both."
                )
            if point := _locate_target(grounder, screen, target):
                return replace_action(
                    reply, retarget_action(action, point, tree, sight, screen.size)
                )
        return reply

    return generate_reply


def _locate_target(grounder: ModelPolicy, screen: Screen, target: str) -> tuple[int, int] | None:
    """Return the screen pixel at the grounder's point, or at the center of its box."""
    if screen.screenshot is None:
        raise AtmemError("Grounding needs an environment that gives screenshots.")
    sight = grounder.sight
    width, height = sight.extent(screen.size)
    image = encode_png(screen.screenshot, sight.shown_size(screen.size))
    response = grounder.chat(
        [
            {
                "role": "system",
                "content": _load_prompt("grounder").format(width=width, height=height),
            },
            {
                "role": "user",
                "content": [{"type": "text", "text": target}, {"type": "image", "image": image}],
            },
        ]
    )
    numbers = [
        float(match) for match in _NUMBER_PATTERN.findall(response.text.rpartition("</think>")[2])
    ]
    if len(numbers) not in (2, 4):
        return None
    x, y = (round(2 * sum(axis) / len(numbers)) for axis in (numbers[::2], numbers[1::2]))
    return sight.to_screen(x, y, screen.size)


def get_widget_center(tree: Tree, index: int) -> tuple[int, int]:
    left, top, right, bottom = tree.widgets[index].bounds
    return (left + right) // 2, (top + bottom) // 2


def retarget_action(
    action: dict[str, Any],
    point: tuple[int, int],
    tree: Tree | None,
    sight: ObservationConfig,
    size: tuple[int, int] = _PHONE_SIZE,
) -> dict[str, Any]:
    """Return `action` aimed at `point`, as an element index or as coordinates in `sight`."""
    if sight.text and tree and (widget := tree.find_widget_at(*point)):
        target_fields = {"index": tree.widgets.index(widget)}
    else:
        width, height = sight.extent(size)
        target_fields = {"x": point[0] * width // size[0], "y": point[1] * height // size[1]}
    other_fields = {
        key: value for key, value in action.items() if key not in ("index", "x", "y", "target")
    }
    return {"action_type": action.get("action_type"), **target_fields, **other_fields}


def parse_action(reply: str) -> dict[str, Any]:
    """Return the action object in `reply`, or an empty dict if it has no valid one."""
    with suppress(Refused):
        return read_action_json(scan(reply))
    return {}


def replace_action(reply: str, action: dict[str, Any]) -> str:
    start, end = next(
        (start, end) for role, start, end in split_reply_segments(reply) if role == "action"
    )
    action_json = msgspec.json.Encoder(decimal_format="number").encode(action).decode()
    return f"{reply[:start]}Action: {action_json}{reply[end:]}"


@cache
def _load_prompt(name: str) -> str:
    return (files(__package__) / f"{name}.md").read_text("utf-8").strip()
