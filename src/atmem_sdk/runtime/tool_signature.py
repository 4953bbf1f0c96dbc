"""The signature that a model sees for a bound function, and the call behind it."""

import inspect
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import Parameter
from typing import Any

from atmem_sdk.errors import Refused
from atmem_sdk.runtime.json_values import convert_to_json
from atmem_sdk.state import Item, Values

_CONTEXT_TYPE_NAMES = frozenset(
    ["RunContext", "RunContextWrapper", "RunnableConfig", "ToolRuntime", "InjectedToolArg"]
)
"""The annotations by which Pydantic AI, OpenAI Agents and LangChain inject their own objects."""


class ToolSignature:
    """A function's parameters without its `Item` parameters, and with its ID argument.

    Attributes:
        name: The function's name.
        has_added_id: The function has no parameter for the ID, so only the bound tool takes one.
        public: The signature of the bound tool.
    """

    def __init__(self, function: Callable[..., Any], id_argument: str) -> None:
        self._function, self._id_argument = function, id_argument
        self._target = function.func if isinstance(function, partial) else function
        self.name: str = getattr(self._target, "__name__", "")
        if not (callable(function) and self.name.isidentifier()):
            raise TypeError(
                f"bind_tool needs a named function, not {function!r:.80}. Bind the plain "
                "function, and then make a framework's tool of the result."
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{self.name} is a generator, so its return would finish nothing.")
        signature = inspect.signature(function)
        parameters = [
            each.replace(annotation=self._resolve_annotation(each.annotation))
            for each in signature.parameters.values()
        ]
        if any(each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL) for each in parameters):
            raise TypeError(
                f"Every parameter of {self.name} must be one that can be passed by name."
            )
        self._item_names = [each.name for each in parameters if _is_item(each.annotation)]
        visible = [each for each in parameters if each.name not in self._item_names]
        self._context_names = {each.name for each in visible if _is_context(each.annotation)}
        self.has_added_id = all(each.name != id_argument for each in visible)
        if self.has_added_id:
            if not self._item_names:
                raise TypeError(
                    f"id_argument={id_argument!r} is not a parameter of {self.name}, whose "
                    f"parameters are {[each.name for each in visible]}."
                )
            added = Parameter(id_argument, Parameter.POSITIONAL_OR_KEYWORD, annotation=str)
            first = parameters[0]
            # A framework passes its context as the first positional argument.
            is_context_first = first.name in self._context_names and first.default is first.empty
            visible.insert(int(is_context_first and first.kind is added.kind), added)
        self.public = inspect.Signature(visible, return_annotation=self._widen_return(signature))
        self._names = {each.name for each in visible}
        self._rest_name = next((p.name for p in visible if p.kind is p.VAR_KEYWORD), None)
        self._defaults = {p.name: p.default for p in visible if _has_value_default(p)}

    def _resolve_annotation(self, annotation: Any) -> Any:
        """A framework would look for the names in a string annotation in the wrong module."""
        if isinstance(annotation, str):
            with suppress(NameError, AttributeError, TypeError):
                namespace = getattr(inspect.unwrap(self._target), "__globals__", {})
                holder = type("Holder", (), {"__annotations__": {"value": annotation}})
                hints = typing.get_type_hints(holder, namespace, {}, include_extras=True)
                return hints["value"]
        return annotation

    def _widen_return(self, signature: inspect.Signature) -> Any:
        """A refusal is text, which a framework that validates results must accept."""
        annotation = self._resolve_annotation(signature.return_annotation)
        if annotation in (signature.empty, Any, str) or isinstance(annotation, str):
            return annotation
        return typing.Union[annotation, str]  # noqa: UP007

    def copy_metadata(self, wrapper: Any) -> None:
        """Give `wrapper` the function's name and docstring, and the public signature."""
        for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
            with suppress(AttributeError):
                setattr(wrapper, attribute, getattr(self._target, attribute))
        annotations = {name: each.annotation for name, each in self.public.parameters.items()}
        annotations["return"] = self.public.return_annotation
        wrapper.__annotations__ = {k: v for k, v in annotations.items() if v is not Parameter.empty}
        wrapper.__signature__ = self.public

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name. Raises `Refused` if they do not fit."""
        if not args and kwargs.keys() == self._names and not self._rest_name:
            return kwargs
        try:
            arguments = dict(self.public.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise Refused(f"The arguments do not fit {self.name}: {error}.") from None
        rest = arguments.pop(self._rest_name, {}) if self._rest_name else {}
        return arguments | rest

    def convert_arguments(self, arguments: dict[str, Any]) -> Values:
        """Return the arguments and defaults as JSON, without objects that a framework injects."""
        converted = {}
        for name, value in (self._defaults | arguments if self._defaults else arguments).items():
            if name in self._context_names:
                continue
            try:
                converted[name] = convert_to_json(value)
            except ValueError:
                if isinstance(value, str):
                    raise Refused(f"The argument {name!r} is not valid Unicode.") from None
                # This equals no field's value, so the argument cannot bypass the comparison.
                converted[name] = f"<{type(value).__name__}>"
        return converted

    def build_call(self, arguments: dict[str, Any], item: Callable[[], Item[Any]]) -> partial[Any]:
        """Return the call of the function, with the item in its `Item` parameters."""
        if self.has_added_id:
            arguments = {k: v for k, v in arguments.items() if k != self._id_argument}
        if self._item_names:
            arguments = arguments | dict.fromkeys(self._item_names, item())
        return partial(self._function, **arguments)


def _has_value_default(parameter: Parameter) -> bool:
    """None means that the argument is absent, and pydantic's `Field` only describes it."""
    default = parameter.default
    return not (default is None or default is parameter.empty or hasattr(default, "is_required"))


def _is_item(annotation: Any) -> bool:
    if isinstance(annotation, str):  # It was imported only for the type checker.
        return _get_type_name(annotation) == "Item"
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Annotated, typing.Union, types.UnionType):
        return any(map(_is_item, arguments[:1] if origin is typing.Annotated else arguments))
    return (origin or annotation) is Item


def _is_context(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return _get_type_name(annotation) in _CONTEXT_TYPE_NAMES
    origin = typing.get_origin(annotation)
    if origin in (typing.Annotated, typing.Union, types.UnionType):
        return any(map(_is_context, typing.get_args(annotation)))
    target = origin or annotation
    classes = inspect.getmro(target if isinstance(target, type) else type(target))
    return any(each.__name__ in _CONTEXT_TYPE_NAMES for each in classes)


def _get_type_name(annotation: str) -> str:
    return annotation.removesuffix(" | None").partition("[")[0].rpartition(".")[2]
