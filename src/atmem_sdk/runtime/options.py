"""The options of `Task.bind_tool` and `Task.run_items`."""

import math
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypedDict

from atmem_sdk.state import Item, limits
from atmem_sdk.state.update import ModelPermission

DEFAULT_LEASE_SECONDS = 60.0

Verify: TypeAlias = Callable[[Item[Any]], bool | Awaitable[bool]]


class BindOptions(TypedDict, total=False):
    """The options of `Task.bind_tool`.

    Attributes:
        verify: Returns whether the call for an item in doubt took effect. It must raise if it
            cannot tell.
        step: The step that this tool performs. Steps run in the order in which they were bound.
        requires_approval: A call waits for `Task.approve_item` or `Task.reject_item`.
        allow_model: Which of `"add"`, `"finish"` and `"reopen"` a model may still write.
        success_prefix: Where an agent behind the wrapper or the proxy calls the unbound
            function, the text with which a successful result starts.
        behind_proxy: Set it if the agent that calls the bound function reaches its model through
            the proxy. The function then continues the attempts that the proxy has started.
        lease_seconds: How long after a process dies its attempt is in doubt. The default is 60.
    """

    verify: Verify | None
    step: str | None
    requires_approval: bool
    allow_model: Iterable[ModelPermission]
    success_prefix: str | None
    behind_proxy: bool
    lease_seconds: float


class RunOptions(TypedDict, total=False):
    """The options of `Task.run_items`.

    Attributes:
        max_concurrency: The number of handlers that run at once. The default is 1.
        verify: As in `BindOptions`. A bound tool's own `verify` checks that tool's attempts.
        max_items_per_second: The rate at which this run starts items. By default it is unlimited.
        max_consecutive_errors: The run stops once this many calls of the handler in a row have
            had an unexpected exception. The default is 10.
        lease_seconds: As in `BindOptions`.
        show_progress: Whether to show progress on standard error. By default only a terminal
            shows it.
        stop_event: Set it to stop the run once the running handlers have returned, as SIGINT does.
    """

    max_concurrency: int
    verify: Verify | None
    max_items_per_second: float | None
    max_consecutive_errors: int
    lease_seconds: float
    show_progress: bool | None
    stop_event: threading.Event | None


def get_positive_option(
    options: Mapping[str, Any], name: str, default: float, maximum: float = math.inf
) -> Any:
    """Return an option, or `default` if it is absent or None. An int `default` requires an int."""
    if (value := options.get(name)) is None:
        return default
    is_integer = isinstance(default, int)
    if not (isinstance(value, int if is_integer else int | float) and 0 < value <= maximum):
        limit = f" of at most {maximum:,}" if maximum < math.inf else ""
        kind = "integer" if is_integer else "number"
        raise ValueError(f"{name} must be a positive {kind}{limit}, not {value!r}.")
    return value


def get_lease_seconds(options: Mapping[str, Any]) -> Any:
    """Return the option `lease_seconds`, or its default."""
    return get_positive_option(
        options, "lease_seconds", DEFAULT_LEASE_SECONDS, limits.MAX_DURATION_SECONDS
    )


def check_option_names(method_name: str, options: Iterable[str], option_type: type) -> None:
    """Raise `TypeError` for an unknown option, as a function with named parameters would."""
    for name in options:
        if name not in option_type.__annotations__:
            raise TypeError(f"{method_name}() got an unexpected keyword argument {name!r}")
