"""Loads and calls environment and policy factories, by entry point or by import path."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from atmem_sdk.errors import AtmemError, MissingExtra


def import_object(name: str) -> Any:
    """Import `module:attribute` or `module.attribute`. The working directory is searched last."""
    working_directory, module_name = str(Path.cwd()), re.split("[.:]", name)[0]
    if working_directory not in sys.path and PathFinder.find_spec(module_name, [working_directory]):
        sys.path.append(working_directory)
    return pkgutil.resolve_name(name)


@cache
def load_plugin(group: str, name: str) -> tuple[Callable[..., Any], str]:
    """Load the factory that `entry_point:spec` or `module:function:spec` names.

    Args:
        group: The entry point group, without the `atmem_sdk.` prefix.
        name: The plugin's name, with an optional spec.

    Returns:
        The factory, and the spec or an empty string.

    Raises:
        AtmemError: `name` is neither an entry point nor an importable callable.
        MissingExtra: The plugin requires an extra that is not installed.
    """
    installed = entry_points(group=f"atmem_sdk.{group}")
    prefix, _, spec = name.partition(":")
    if prefix in installed.names:
        return installed[prefix].load(), spec
    function_name, _, spec = spec.partition(":")
    try:
        if not function_name:
            raise ValueError("the function name is missing")
        if prefix.endswith(".py") or "/" in prefix:
            module_name = prefix.removesuffix(".py").replace("/", ".")
            raise ValueError(f"use the module name {module_name} instead of the path {prefix}")
        if not callable(factory := import_object(f"{prefix}:{function_name}")):
            raise ValueError(f"{function_name} is not a function or class")
        return factory, spec
    except MissingExtra:
        raise
    except (ImportError, AttributeError, ValueError) as error:
        raise AtmemError(
            f"{name!r} is none of the installed {group} ({', '.join(sorted(installed.names))}), "
            f"and cannot be loaded as module:function: {error}."
        ) from None


@cache
def get_signature(factory: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `factory`. It is cached, since every episode calls a factory."""
    return inspect.signature(factory)


def call_plugin(name: str, factory: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `factory`, and let its own exceptions propagate.

    Raises:
        AtmemError: The arguments do not match the factory's signature.
    """
    try:
        get_signature(factory).bind(*args, **kwargs)
    except TypeError as error:
        argument_list = ", ".join([*(type(arg).__name__ for arg in args), *kwargs])
        raise AtmemError(f"{name} cannot be called with ({argument_list}): {error}.") from None
    return factory(*args, **kwargs)


def require_members(name: str, instance: object, members: Iterable[str]) -> None:
    """Check that `instance` has all of `members`, without evaluating its properties.

    Raises:
        AtmemError: A member is missing, which would otherwise fail during the episode.
    """
    instance_type = type(instance)
    missing = [
        member
        for member in members
        if not (hasattr(instance_type, member) or hasattr(instance, member))
    ]
    if missing:
        raise AtmemError(
            f"{name} returned a {instance_type.__name__}, which lacks {', '.join(missing)}."
        )
