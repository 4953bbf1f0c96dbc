"""The prompt that a policy receives at one step of an episode."""

import io
from functools import cache
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from atmem_sdk.agent.settings import EpisodeSettings, ObservationConfig
from atmem_sdk.errors import MissingExtra
from atmem_sdk.protocol import instructions
from atmem_sdk.protocol.view import escape_view_tags

if TYPE_CHECKING:
    from PIL.Image import Image


class Turn(Struct, frozen=True):
    """An earlier step in a prompt's history.

    Attributes:
        number: The step's number, starting at 1.
        text: The reply, without its memory block and thinking.
        message: The feedback that the agent received for the step.
    """

    number: int
    text: str
    message: str | None = None

    def __str__(self) -> str:
        result = f"\nResult: {self.message}" if self.message else ""
        return f"Step {self.number}. {self.text}{result}"


class Prompt(Struct, frozen=True):
    """The complete input of a policy at one step.

    Attributes:
        system: The system prompt.
        goal: The environment's goal.
        history: The most recent steps.
        view: The task's view, or None when memory is off.
        screen: The screen's indexed text, if the policy receives text.
        image: The screenshot as a PNG, if the policy receives screenshots.
        view_in_system: Whether the view is appended to the system message.
        resumed: Whether an earlier run started the task. Its steps are not in `history`.
    """

    system: str
    goal: str
    history: tuple[Turn, ...] = ()
    view: str | None = None
    screen: str | None = None
    image: bytes | None = None
    view_in_system: bool = False
    resumed: bool = False

    def messages(self) -> list[dict[str, Any]]:
        """Return the system and user messages. Stable text comes first, for prefix caching."""
        system_parts, user_parts = [self.system], [f"Goal: {self.goal}"]
        if self.resumed:
            user_parts.append(
                "Step 1 is your first after an interruption, and nothing before it is shown."
            )
        if self.history:
            history_text = "\n".join(["Your last steps:", *map(str, self.history)])
            user_parts.append(escape_view_tags(history_text))
        if self.view is not None:
            (system_parts if self.view_in_system else user_parts).append(self.view)
        user_parts.append(f"Current screen:\n{escape_view_tags(self.screen or '')}")
        content: Any = "\n\n".join(user_parts)
        if self.image is not None:
            content = [{"type": "text", "text": content}, {"type": "image", "image": self.image}]
        return [
            {"role": "system", "content": "\n\n".join(system_parts)},
            {"role": "user", "content": content},
        ]


@cache
def build_system_prompt(
    settings: EpisodeSettings,
    sight: ObservationConfig,
    screen_size: tuple[int, int],
    is_memory_on: bool,
) -> str:
    """Return the description of the actions, followed by the memory instructions if it is on.

    Trained models depend on this exact text. `settings.instructions` replaces all of it.
    """
    if settings.instructions is not None:
        return settings.instructions
    template = Template((files(__package__) / "prompts" / "system.md").read_text("utf-8"))
    text = template.substitute(
        target='"index": 3' if sight.text else '"x": 120, "y": 340',
        targeting_rules="\n".join(_describe_targeting(sight, screen_size)),
    ).removesuffix("\n")
    return f"{text}\n\n{instructions(settings.dialect)}" if is_memory_on else text


def _describe_targeting(sight: ObservationConfig, screen_size: tuple[int, int]) -> list[str]:
    """Return the lines that explain element indexes and coordinates to the model."""
    lines = []
    if sight.text:
        lines.append("An index is the number before an element on the current screen.")
    if not sight.screenshot:
        return lines
    if sight.coordinates == "pixels":
        width, height = sight.shown_size(screen_size)
        coordinates = (
            "x and y are pixels from the top left of the screenshot, "
            f"which is {width} wide and {height} high."
        )
    else:
        coordinates = (
            "x and y run from 0 to 1000, from the top left of the screenshot to its bottom right."
        )
    prefix = 'You may give "x" and "y" in place of "index". ' if sight.text else ""
    return [*lines, prefix + coordinates]


def encode_png(screenshot: "Image", size: tuple[int, int]) -> bytes:
    """Resize `screenshot` to `size` and encode it as a PNG.

    Raises:
        MissingExtra: The `screenshots` extra is not installed.
    """
    try:
        from PIL.Image import Resampling
    except ImportError as error:
        raise MissingExtra("screenshots") from error
    buffer = io.BytesIO()
    screenshot.resize(size, Resampling.BICUBIC).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
