"""The `Environment` protocol, and the function that opens an environment by name."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from atmem_sdk.agent import plugins
from atmem_sdk.agent.action import Action
from atmem_sdk.errors import AtmemError

if TYPE_CHECKING:
    from PIL.Image import Image


class Screen(Struct, frozen=True):
    """One observation of an environment.

    Attributes:
        text: The screen's elements, one per line, each preceded by its `[index]`.
        size: The screen's width and height in pixels.
        screenshot: A Pillow image of the screen, if one was requested.
    """

    text: str
    size: tuple[int, int]
    screenshot: "Image | None" = None


class Environment(Protocol):
    """A user interface with a goal and a verifier. Constructing an instance resets it."""

    @property
    def goal(self) -> str:
        """The instruction that the agent receives."""

    @property
    def identity(self) -> str:
        """A unique ID that changes on a reset. A task resumes only under the same identity."""

    def observe(self, *, screenshot: bool = False) -> Screen:
        """Return the current screen, with an image if `screenshot` is true."""

    def act(self, action: Action) -> str | None:
        """Perform `action`, which is never a `status` action.

        Returns:
            None, or a message that tells the agent why the action had no effect.
        """

    def score(self) -> float:
        """Return the verifier's score, from 0 to 1."""

    def close(self) -> None:
        """Release the environment's resources."""


_REQUIRED_MEMBERS = [name for name in vars(Environment) if not name.startswith("_")]


def open_environment(
    name: str, *, seed: int = 0, state_directory: Path | None = None, resume: str | None = None
) -> Environment:
    """Open the environment `entry_point:spec` or `module:factory:spec`.

    The factory is a function or a class. It receives the spec as its first argument, unless its
    first parameter is `seed`. It always receives `seed`, and it receives the other two keyword
    arguments if its signature accepts them.

    Args:
        name: The environment's name, such as `miniwob:social-media-all`.
        seed: The seed from which the environment generates its data.
        state_directory: The directory in which a resumable environment stores its state.
        resume: The identity of the environment to restore.

    Returns:
        The open environment. The caller must close it.

    Raises:
        AtmemError: The factory cannot be loaded or called, or its result is not an environment.
        EnvironmentGone: The environment that `resume` identifies cannot be restored.
    """
    factory, spec = plugins.load_plugin("environments", name)
    parameters = plugins.get_signature(factory).parameters
    if "folder" in parameters and "state_directory" not in parameters:
        raise AtmemError(
            f"{name} has a parameter named folder, which is not passed, so its tasks could not "
            "resume. Rename the parameter to state_directory."
        )
    has_var_keyword = any(value.kind is value.VAR_KEYWORD for value in parameters.values())
    optional_kwargs = {"state_directory": state_directory, "resume": resume}
    kwargs = {"seed": seed} | {
        key: value for key, value in optional_kwargs.items() if has_var_keyword or key in parameters
    }
    first_parameter = next(iter(parameters.values()), None)
    requires_spec = (
        first_parameter is not None
        and first_parameter.name not in kwargs
        and first_parameter.default is first_parameter.empty
        and first_parameter.kind is not first_parameter.VAR_KEYWORD
    )
    args = [spec] if spec or requires_spec else []
    environment: Environment = plugins.call_plugin(name, factory, *args, **kwargs)
    plugins.require_members(name, environment, _REQUIRED_MEMBERS)
    return environment
