"""Injection of at most one fault per episode, so that the data demonstrates recovery."""

from random import Random

from atmem_datascope.phone import Tree
from atmem_datascope.world import World
from atmem_sdk.agent import ObservationConfig
from atmem_sdk.protocol import scan
from atmem_trainers.synthesis.demonstration import FaultKind
from atmem_trainers.synthesis.teachers import (
    get_widget_center,
    parse_action,
    replace_action,
    retarget_action,
)

_INVALID_BLOCK_STARTS = (
    '{"done":true,',
    '{"reopen":[{"id":"entry-0","reason":"it was not saved"}],',
    "{{",
)
"""Replacements for a block's first brace: an unknown key, an unknown item, and invalid JSON."""


class FaultInjector:
    """Skips a random number of opportunities, then injects a fault and sets `injected_fault`."""

    def __init__(
        self, world: World, sight: ObservationConfig, random: Random, fault_probability: float
    ) -> None:
        self._sight, self._random = sight, random
        kinds: list[FaultKind] = ["wrong_tap"]
        if world.recipe.needs_memory:
            kinds += ["refused_update", "restart"]
        self._planned_fault = random.choice(kinds) if random.random() < fault_probability else None
        opportunities_per_change = 4 if self._planned_fault == "wrong_tap" else 2
        self._remaining_skips = random.randrange(
            opportunities_per_change * len(world.expected_changes)
        )
        self.injected_fault: FaultKind | None = None

    def corrupt_reply(self, reply: str, tree: Tree) -> str | None:
        """Return a faulty replacement for `reply`, or None if no fault is due at this step."""
        if self._planned_fault == "wrong_tap":
            return self._inject_wrong_tap(reply, tree)
        if (
            self._planned_fault == "refused_update"
            and (blocks := scan(reply).blocks)
            and self._consume_opportunity()
        ):
            start = blocks[0].span[0]
            return reply[:start] + reply[start:].replace(
                "{", self._random.choice(_INVALID_BLOCK_STARTS), 1
            )
        return None

    def should_restart_after(self, reply: str) -> bool:
        """Return whether to restart. A restart after an update often leaves an item in doubt."""
        return (
            self._planned_fault == "restart"
            and bool(scan(reply).blocks)
            and self._consume_opportunity()
        )

    def _inject_wrong_tap(self, reply: str, tree: Tree) -> str | None:
        """Tap another element. Primary buttons are excluded, because they can change data."""
        intended_action = parse_action(reply)
        taps = [
            retarget_action(
                {"action_type": "click"}, get_widget_center(tree, index), tree, self._sight
            )
            for index, widget in enumerate(tree.widgets)
            if widget.tap
            and widget.state != "primary"
            and widget.text != intended_action.get("app_name")
        ]
        wrong_taps = [tap for tap in taps if tap != intended_action]
        if (
            intended_action.get("action_type") in ("click", "input_text", "open_app")
            and wrong_taps
            and self._consume_opportunity()
        ):
            return replace_action(reply, self._random.choice(wrong_taps))
        return None

    def _consume_opportunity(self) -> bool:
        self._remaining_skips -= 1
        if self._remaining_skips < 0:
            self.injected_fault, self._planned_fault = self._planned_fault, None
        return self._remaining_skips < 0
