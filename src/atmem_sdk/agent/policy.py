"""The `Policy` protocol, and the function that loads a scripted policy by name."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from msgspec import Struct

from atmem_sdk.agent import plugins
from atmem_sdk.agent.environment import Environment
from atmem_sdk.agent.prompt import Prompt
from atmem_sdk.agent.settings import EpisodeSettings, ObservationConfig


class Reply(Struct, frozen=True):
    """A policy's reply. The token counts are 0 when they are unknown."""

    text: str
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0


class Policy(Protocol):
    """A model or a script that replies to prompts."""

    @property
    def sight(self) -> ObservationConfig:
        """The policy's observation format and coordinate system."""

    def reply(self, prompt: Prompt) -> Reply:
        """Return the reply to `prompt`."""


PolicyFactory: TypeAlias = Callable[[Environment, EpisodeSettings], Policy]
"""Returns the policy for one episode. It may return the same instance for every episode."""


def load_policy_factory(name: str) -> PolicyFactory:
    """Load a scripted policy's factory.

    Args:
        name: An entry point, or a `module:function` that takes `(environment, settings)` or no
            arguments.

    Raises:
        AtmemError: `name` cannot be loaded.
    """
    factory, _ = plugins.load_plugin("policies", name)

    def create_policy(environment: Environment, settings: EpisodeSettings) -> Policy:
        args = (environment, settings) if plugins.get_signature(factory).parameters else ()
        policy: Policy = plugins.call_plugin(name, factory, *args)
        plugins.require_members(name, policy, ["sight", "reply"])
        return policy

    return create_policy
