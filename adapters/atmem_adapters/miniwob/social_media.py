"""A scripted policy for `social-media-all`. It is stateless and reads only the prompt."""

import json
import re
from typing import Any, NamedTuple

from atmem_adapters.miniwob.environment import TASK_ENDED_MESSAGE
from atmem_sdk import AtmemError
from atmem_sdk.agent import (
    Action,
    Environment,
    EpisodeSettings,
    ObservationConfig,
    Prompt,
    Reply,
    write_reply,
)
from atmem_sdk.protocol import ParsedView, as_snapshot, read_view

_GOAL_PATTERN = re.compile(r'Click the "(\w+)" button on all posts by (\S+) and then click Submit')
_SUBMIT_PATTERN = re.compile(r'^\[(\d+)\] button "Submit"', re.MULTILINE)
_POST_PATTERN = re.compile(
    r'span\.username (".*")\n\[\d+\] div\.body (".*")((?:\n\[\d+\] span\.[\w.]+$)+)', re.MULTILINE
)


class _VisiblePost(NamedTuple):
    text: str
    button_index: int
    is_clicked: bool


class SocialMediaPolicy:
    """Clicks the button of each matching post as it becomes visible, and then submits."""

    sight = ObservationConfig()

    def __init__(self, settings: EpisodeSettings) -> None:
        self._dialect = settings.dialect

    def reply(self, prompt: Prompt) -> Reply:
        view = read_view(prompt.view or "")
        update, reason, action = _choose_step(prompt.goal, prompt.screen or "", view)
        if update and self._dialect == "snapshot":
            update = as_snapshot(view, update)
        return Reply(write_reply(None if prompt.view is None else update, reason, action))


def _choose_step(goal: str, screen: str, view: ParsedView) -> tuple[dict[str, Any], str, Action]:
    if screen == TASK_ENDED_MESSAGE:
        return {}, "The page took the submission.", Action("status", goal_status="complete")
    posts = _find_matching_posts(goal, screen)
    update: dict[str, Any] = {} if view.sources else {"sources": ["feed"]}
    clicked_values = [{"text": post.text} for post in posts if post.is_clicked]
    started_items = [item for item in view.items if item.status == "started"]
    if finished_ids := [item.id for item in started_items if item.values in clicked_values]:
        update["finish"] = finished_ids
    if post := next((post for post in posts if not post.is_clicked), None):
        item_id = f"post-{view.counts.remaining + view.counts.finished + 1}"
        update["add"] = [{"id": item_id, "values": {"text": post.text}, "distinct": True}]
        return (
            update | {"start": [item_id]},
            "This post matches.",
            Action("click", index=post.button_index),
        )
    if submit := _SUBMIT_PATTERN.search(screen):
        return update | {"read": ["feed"]}, "The feed ends.", Action("click", index=int(submit[1]))
    return update, "There are more posts below.", Action("scroll", direction="down")


def _find_matching_posts(goal: str, screen: str) -> list[_VisiblePost]:
    """Return the posts that match `goal` and whose author and button are both visible."""
    if not (goal_match := _GOAL_PATTERN.search(goal)):
        raise AtmemError("The social-media policy works on miniwob:social-media-all only.")
    button_pattern = re.compile(
        rf"\[(\d+)\] span\.{goal_match[1].lower()}(\.active)?$", re.MULTILINE
    )
    return [
        _VisiblePost(json.loads(text), int(button_match[1]), bool(button_match[2]))
        for author, text, controls in _POST_PATTERN.findall(screen)
        if json.loads(author) == goal_match[2] and (button_match := button_pattern.search(controls))
    ]


def open_policy(environment: Environment, settings: EpisodeSettings) -> SocialMediaPolicy:
    """Create the policy. This is the `social-media` entry point."""
    return SocialMediaPolicy(settings)
