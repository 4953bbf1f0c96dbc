"""The exceptions that the SDK raises, and those that bound tools and handlers raise."""

from typing import Literal, TypeAlias

RefusalCode: TypeAlias = Literal[
    "invalid_argument",
    "invalid_values",
    "invalid_reply",
    "invalid_file",
    "limit_exceeded",
    "not_permitted",
    "conflict",
    "schema_mismatch",
    "duplicate_item",
    "unknown_item",
    "unknown_source",
    "task_incomplete",
    "key_reused",
    "item_not_started",
    "item_held",
    "item_in_doubt",
    "item_in_backoff",
    "item_awaiting_approval",
    "item_finished",
    "item_skipped",
    "item_failed",
    "attempt_superseded",
    "version_conflict",
    "argument_mismatch",
    "step_finished",
    "step_out_of_order",
]


class AtmemError(Exception):
    """The base of the SDK's errors. A message never contains a password or a key."""


class Refused(AtmemError):
    """An update broke a rule and changed nothing. The message names the item, rule and fix.

    Attributes:
        code: The kind of rule. Codes are stable across releases, and messages are not.
    """

    def __init__(self, message: str, code: RefusalCode = "invalid_argument") -> None:
        super().__init__(message)
        self.code = code


class RetryableItemError(Exception):
    """Raise this from a bound tool or a handler when the call had no effect and may be repeated.

    Attributes:
        retry_after_seconds: The delay before the next attempt, instead of the policy's backoff.
    """

    def __init__(self, message: str = "", retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class PermanentItemError(Exception):
    """Raise this from a bound tool or a handler when the call had no effect and cannot succeed."""


class TaskNotFound(AtmemError):
    """The task does not exist, or was deleted while this handle was open."""


class StoreError(AtmemError):
    """The database cannot be reached, read or written."""


class DamagedLog(StoreError):
    """An entry of a task's log cannot be read. The message names the task and the version."""


class EndpointError(AtmemError):
    """A request to a model's endpoint failed."""


class PromptTooLong(EndpointError):
    """A prompt exceeds the model's context length, so a retry cannot succeed."""


class NoUsableReply(AtmemError):
    """The model was asked repeatedly, and gave no reply whose action could be released."""


class EnvironmentGone(AtmemError):
    """A task cannot resume, because its environment no longer exists."""


class MissingExtra(AtmemError, ImportError):
    """A feature needs an optional dependency that is not installed."""

    def __init__(self, extra: str) -> None:
        super().__init__(extra)
        self.extra = extra

    def __str__(self) -> str:
        return f"This needs the {self.extra} extra: pip install 'atmem-sdk[{self.extra}]'"
