"""Option groups that configure an agent, and their conversion to a policy and settings."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from atmem_sdk.agent import PAPER, EpisodeSettings, ModelPolicy, ObservationConfig
from atmem_sdk.agent.settings import Coordinates, ServingConfig
from atmem_sdk.chat_client import OPENAI_BASE_URL
from atmem_sdk.cli.options import OnOff
from atmem_sdk.protocol import Dialect

_model_option = partial(typer.Option, rich_help_panel="Model")
_episode_option = partial(typer.Option, rich_help_panel="Episode")
_BASE_URL_HELP = "An OpenAI-compatible endpoint. The API key is read from OPENAI_API_KEY."


@dataclass(frozen=True)
class EndpointOptions:
    """The options for requests to a model."""

    model: Annotated[str | None, _model_option(help="The model's name at the endpoint.")] = None
    base_url: Annotated[str, _model_option(help=_BASE_URL_HELP, envvar="OPENAI_BASE_URL")] = (
        OPENAI_BASE_URL
    )
    max_tokens: Annotated[
        int | None, _model_option(help="The maximum tokens per reply.", min=1)
    ] = None
    temperature: Annotated[
        float | None, _model_option(help="Defaults to the endpoint's.", min=0)
    ] = None
    timeout: Annotated[float, _model_option(help="The timeout per reply, in seconds.", min=0.1)] = (
        120
    )

    def build_request_options(self) -> dict[str, Any]:
        """Return the keys that these options add to each request."""
        return _drop_none(max_tokens=self.max_tokens, temperature=self.temperature)


@dataclass(frozen=True)
class ModelOptions(EndpointOptions):
    """The options for a model that operates a GUI."""

    sees: Annotated[
        Literal["text", "screenshot", "both"] | None,
        _model_option(help="The observations that the model receives.", show_default="text"),
    ] = None
    max_side: Annotated[
        int | None, _model_option(help="The maximum screenshot side, in pixels.", min=32)
    ] = None
    coordinates: Annotated[
        Coordinates | None,
        _model_option(help="The model's coordinate system.", show_default="pixels"),
    ] = None

    def require_model_or_policy(self, policy: str | None) -> None:
        """Require either a model or `policy`, and refuse options that a policy would ignore."""
        if bool(self.model) == bool(policy):
            raise typer.BadParameter("Specify either --model or --policy.")
        if policy and (self.sees or self.max_side or self.coordinates):
            raise typer.BadParameter("--policy cannot use --sees, --max-side or --coordinates.")

    @property
    def is_model_directory(self) -> bool:
        """Whether `model` is the path of a directory that the trainers wrote."""
        return bool(self.model) and Path(self.model or "", ServingConfig.FILENAME).is_file()

    def read_serving_config(self) -> ServingConfig:
        """Return the configuration that a model directory was trained with, or the defaults."""
        return (
            ServingConfig.from_file(Path(self.model or "", ServingConfig.FILENAME))
            if self.is_model_directory
            else ServingConfig()
        )

    def build_observation_config(self, base: ObservationConfig) -> ObservationConfig:
        """Return `base`, overridden by the options that were specified."""
        overrides = _drop_none(
            text=self.sees and self.sees != "screenshot",
            screenshot=self.sees and self.sees != "text",
            max_side=self.max_side,
            coordinates=self.coordinates,
        )
        return ObservationConfig(**dict(base) | overrides)

    def create_policy(
        self, observation_config: ObservationConfig, api_key_variable: str = "OPENAI_API_KEY"
    ) -> ModelPolicy:
        """Create the policy. The API key is not a flag, since other users can see command lines."""
        if self.is_model_directory and self.base_url == OPENAI_BASE_URL:
            raise typer.BadParameter(
                f"{self.model} is a local directory, so it needs a local server. Run "
                f"`transformers serve {self.model}`, and pass --base-url http://localhost:8000/v1."
            )
        return ModelPolicy(
            self.model or "",
            base_url=self.base_url,
            api_key=os.environ.get(api_key_variable),
            sight=observation_config,
            timeout=self.timeout,
            options=self.build_request_options(),
        )


@dataclass(frozen=True)
class DialectOptions:
    """The options that select the update format and the base settings."""

    dialect: Annotated[
        Dialect | None,
        _episode_option(help="The format of a model's updates.", show_default="delta"),
    ] = None
    paper: Annotated[bool, _episode_option("--paper", help="Start from the paper's settings.")] = (
        False
    )

    def build_settings(self, base: EpisodeSettings) -> EpisodeSettings:
        """Return the paper's settings or `base`, overridden by the options that were specified."""
        return (PAPER if self.paper else base).model_copy(update=_drop_none(dialect=self.dialect))


@dataclass(frozen=True)
class EpisodeOptions(DialectOptions):
    """The options for running an episode."""

    memory: Annotated[OnOff, _episode_option(help="Enable the task memory.")] = OnOff.ON
    guard: Annotated[
        OnOff | None, _episode_option(help="Enable the completion guard.", show_default="on")
    ] = None
    max_steps: Annotated[int | None, _episode_option(help="The step limit.", min=1)] = None

    def build_settings(self, base: EpisodeSettings) -> EpisodeSettings:
        """Also apply `guard`. `EpisodeSettings.for_environment` applies the step limit."""
        guard = self.guard and self.guard is OnOff.ON
        return super().build_settings(base).model_copy(update=_drop_none(guard=guard))


def _drop_none(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
