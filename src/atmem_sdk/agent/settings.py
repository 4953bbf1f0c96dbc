"""The configuration of a policy's observations, of an episode, and of a trained model."""

from pathlib import Path
from typing import ClassVar, Literal, Self, TypeAlias

from pydantic import BaseModel, Field, ValidationError, model_validator

from atmem_sdk.agent.environment import Environment
from atmem_sdk.errors import AtmemError
from atmem_sdk.protocol import Dialect

Coordinates: TypeAlias = Literal["pixels", "thousandths"]


class ObservationConfig(BaseModel, frozen=True, extra="forbid"):
    """The format in which a policy receives the screen, and the coordinates that it writes.

    Attributes:
        text: Whether the prompt includes the indexed accessibility text.
        screenshot: Whether the prompt includes a screenshot.
        max_side: The maximum length in pixels of a screenshot's longer side. Larger screenshots
            are scaled down.
        coordinates: `pixels` of the resized screenshot, or `thousandths` (0 to 1000) of its
            width and height, as Qwen3-VL writes them.
    """

    text: bool = True
    screenshot: bool = False
    max_side: int | None = Field(default=None, ge=32)
    coordinates: Coordinates = "pixels"

    @model_validator(mode="after")
    def _require_text_or_screenshot(self) -> Self:
        if not (self.text or self.screenshot):
            raise ValueError("a policy needs text, a screenshot or both")
        return self

    def shown_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the size of the screenshot in the prompt, for a screen of `size` pixels."""
        if not (self.screenshot and self.max_side) or max(size) <= self.max_side:
            return size
        scale = self.max_side / max(size)
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))

    def extent(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the policy's maximum x and y, for a screen of `size` pixels."""
        return self.shown_size(size) if self.coordinates == "pixels" else (1000, 1000)

    def to_screen(self, x: int, y: int, size: tuple[int, int]) -> tuple[int, int]:
        """Convert the policy's `x` and `y` to a position on a screen of `size` pixels."""
        max_x, max_y = self.extent(size)
        return _scale_coordinate(x, max_x, size[0]), _scale_coordinate(y, max_y, size[1])


def _scale_coordinate(value: int, max_value: int, pixel_count: int) -> int:
    """Map `max_value` to the last pixel. A larger `value` stays outside the screen."""
    if value == max_value:
        return pixel_count - 1
    return (2 * value + 1) * pixel_count // (2 * max_value)


class EpisodeSettings(BaseModel, frozen=True, extra="forbid"):
    """The settings of an episode. Serve a model with the settings that it was trained with.

    Attributes:
        dialect: Whether the model writes changes (`delta`) or the whole memory (`snapshot`).
        view_in_system: Whether the view goes in the system prompt instead of after the history.
        guard: Whether a stop is rejected while the task has blockers.
        budget: The view's maximum size in tokens.
        history: The maximum number of earlier steps in a prompt. At the limit, the older half is
            dropped at once, so that consecutive prompts usually share a prefix.
        max_steps: The step limit. If omitted, the environment's `max_steps` is used if it has one.
        max_refusals: The number of consecutive refused replies that ends the episode, or None for
            no limit.
        instructions: A replacement for the system prompt.
    """

    dialect: Dialect = "delta"
    view_in_system: bool = False
    guard: bool = True
    budget: int = Field(default=1500, ge=200)
    history: int = Field(default=8, ge=1)
    max_steps: int = Field(default=100, ge=1)
    max_refusals: int | None = Field(default=3, ge=1)
    instructions: str | None = None

    def for_environment(self, environment: Environment, max_steps: int | None = None) -> Self:
        """Return settings whose step limit is `max_steps`, or else `environment.max_steps`.

        If neither is set, the step limit is unchanged.
        """
        step_limit = max_steps or getattr(environment, "max_steps", None)
        return self.model_copy(update={"max_steps": step_limit}) if step_limit else self


DEFAULT_SETTINGS = EpisodeSettings()
TEXT_ONLY = ObservationConfig()
PAPER = EpisodeSettings(dialect="snapshot", view_in_system=True, guard=False, budget=16_000)
"""The paper's settings: the snapshot dialect, the view in the system prompt, and no guard."""


class ServingConfig(BaseModel, frozen=True, extra="forbid"):
    """The content of `atmem.json`, which records how a trained model must be prompted."""

    FILENAME: ClassVar[str] = "atmem.json"

    format: Literal[1] = 1
    sight: ObservationConfig = TEXT_ONLY
    settings: EpisodeSettings = DEFAULT_SETTINGS

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read the JSON file at `path`.

        Raises:
            AtmemError: The file is unreadable or invalid, or a newer release wrote it.
        """
        try:
            return cls.model_validate_json(path.read_text("utf-8-sig"))
        except ValidationError as error:
            errors = error.errors()
            if any(e["loc"] == ("format",) and isinstance(e["input"], int) for e in errors):
                raise AtmemError(f"{path} is from a newer release. Upgrade atmem-sdk.") from None
            cause = ": ".join(map(str, [path, *errors[0]["loc"], errors[0]["msg"]]))
            raise AtmemError(f"Cannot read {cause}.") from None
        except (OSError, UnicodeError) as error:
            raise AtmemError(f"Cannot read {path}: {error}.") from None
