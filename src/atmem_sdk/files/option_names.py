"""Formatting of option names in messages, as Python keywords or as command-line flags."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_USE_FLAG_SYNTAX = ContextVar("use_flag_syntax", default=False)


def format_option(name: str, value: str | int | None = None) -> str:
    """Format an option as `last_row=3`, or as `--last-row 3` inside `use_flag_syntax`."""
    if _USE_FLAG_SYNTAX.get():
        return f"--{name.replace('_', '-')}" + ("" if value is None else f" {value}")
    return f"`{name}`" if value is None else f"{name}={value!r}"


@contextmanager
def use_flag_syntax() -> Iterator[None]:
    """Make `format_option` return command-line flags in this context."""
    token = _USE_FLAG_SYNTAX.set(True)
    try:
        yield
    finally:
        _USE_FLAG_SYNTAX.reset(token)
