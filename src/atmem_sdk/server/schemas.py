"""The request and response bodies. Their docstrings are the descriptions in OpenAPI."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from atmem_sdk import state
from atmem_sdk.errors import RefusalCode
from atmem_sdk.protocol import Dialect
from atmem_sdk.state import Blocker, Constraint, Entry, Schema, Source, Stage, Update, Values
from atmem_sdk.state.limits import MAX_VERSION
from atmem_sdk.state.state import TaskOutcome
from atmem_sdk.state.update import LeaseSeconds, Name, Part, Phase, Text

NonNegativeInt: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_VERSION)]
TokenBudget: TypeAlias = Annotated[
    int, Meta(description="The view's maximum size in tokens.", ge=200, le=1_000_000)
]
Timestamp: TypeAlias = Annotated[
    float, Meta(description="Seconds since the epoch, by the database's clock.")
]
AttemptToken: TypeAlias = Annotated[
    NonNegativeInt | None, Meta(description="The token that the claim or call returned.")
]
ExpectedVersion: TypeAlias = Annotated[
    NonNegativeInt | None,
    Meta(description="Refuse the request if the item changed after this version."),
]


# Requests


class OpenTaskRequest(Part, frozen=True):
    """The task's goal. It is refused if the task already has a different one."""

    goal: Text | None = None


class AddManyRequest(Part, frozen=True):
    """The items to add. A row's ID is its `id_field`, which is a string or an integer."""

    rows: list[Values]
    id_field: Name


class ItemIdRequest(Part, frozen=True):
    """The ID of an item."""

    id: Name


class RenewRequest(state.Lease, frozen=True):
    """The item, and the duration of its lease from now."""

    attempt_token: AttemptToken = None


class FinishRequest(ItemIdRequest, frozen=True):
    """The item, and any JSON value to store as its result."""

    result: Any = None
    attempt_token: AttemptToken = None


class FailRequest(state.Failure, frozen=True):
    """An unsuccessful attempt.

    `kind` is `retryable` or `permanent` if it had no effect, and `in_doubt` if it may have had
    one. It is `verified_not_done` if a check showed that an attempt in doubt had no effect.
    """

    attempt_token: AttemptToken = None
    expected_version: ExpectedVersion = None


class StatusChangeRequest(state.IdWithReason, frozen=True):
    """An item to skip or reopen. A worker sends `attempt_token`; an operator, a version."""

    attempt_token: AttemptToken = None
    expected_version: ExpectedVersion = None


class ResolveRequest(state.Resolve, frozen=True):
    """An item in doubt, and whether its attempt took effect."""

    expected_version: ExpectedVersion = None


class ApproveRequest(ItemIdRequest, frozen=True):
    """An item that is awaiting approval."""

    expected_version: ExpectedVersion = None


class RejectRequest(ApproveRequest, frozen=True, kw_only=True):
    """An item that is awaiting approval, and the reason for skipping it."""

    reason: Text


class RetryFailedRequest(Part, frozen=True):
    """With `expected_version`, an item that failed after that version is a conflict."""

    expected_version: ExpectedVersion = None


class UnbindRequest(Part, frozen=True):
    """A bound tool."""

    name: Name


class ToolCallRequest(Part, frozen=True):
    """A call of a bound tool, and its lease. `attempt_token` names this run's claim on the item."""

    tool: Name
    arguments: Values
    seconds: LeaseSeconds = 300
    attempt_token: AttemptToken = None


class ClaimRequest(Part, frozen=True):
    """The duration of the lease."""

    seconds: float = 300


class ForkRequest(Part, frozen=True):
    """The copy's name, and the version to copy, by default the latest."""

    name: Name
    version: NonNegativeInt | None = None


class ViewId(Part, frozen=True):
    """The version and the time at which a view was rendered."""

    version: NonNegativeInt
    at: Timestamp


class ObserveRequest(Part, frozen=True):
    """A model's reply, or the arguments of its call to the tool.

    A snapshot requires the `shown` of the view in the prompt. `budget` applies to the next view.
    """

    reply: str | dict[str, Any]
    dialect: Dialect = "delta"
    shown: ViewId | None = None
    budget: TokenBudget = 1500


# Responses


class StageCounts(Struct):
    """The number of items at each stage. Each item is counted once."""

    remaining: int
    started: int
    claimed: int
    in_doubt: int
    backoff: int
    awaiting_approval: int
    finished: int
    skipped: int
    failed: int


class SourceCounts(Struct):
    """The number of sources with each status."""

    unread: int
    read: int
    skipped: int


class TaskProgress(Struct):
    """A task's progress. In a list of tasks, `goal` is truncated to 300 characters."""

    goal: str | None
    phase: Phase
    complete: bool
    outcome: TaskOutcome
    counts: StageCounts


class RetryPolicyResponse(state.RetryPolicy, frozen=True, omit_defaults=False):
    """The attempt limit and backoff of failing items. Every field is present."""


class ToolBindingResponse(state.ToolBinding, frozen=True, omit_defaults=False):
    """A bound tool. Every field is present."""


class TaskSummary(TaskProgress):
    """A task without its items and sources."""

    name: str
    uid: int
    version: int
    now: Timestamp
    environment: str | None
    constraints: tuple[Constraint, ...]
    schema: Schema
    sources: SourceCounts
    retry_policy: RetryPolicyResponse
    tools: list[ToolBindingResponse]


class TaskRow(Struct):
    """A task in a list. One that cannot be read has an `error` and no `progress`."""

    name: str
    version: int
    created: Timestamp
    updated: Timestamp
    progress: TaskProgress | None = None
    error: str | None = None


class TaskPage(Struct):
    """A page of tasks, sorted by name."""

    tasks: list[TaskRow]
    next: str | None


class AttemptResponse(Struct):
    """An item's current attempt: its run, the expiry of its lease, and its tool and step."""

    run: str
    until: Timestamp | None
    tool: str | None
    step: str | None


class ItemResponse(state.Item[Values], frozen=True):
    """An item. `late` is true if a worker finished it after it was reissued or skipped."""


class ItemRow(ItemResponse, frozen=True, kw_only=True):
    """An item, with its stage for the run that made the request."""

    stage: Stage
    attempt: AttemptResponse | None
    available_at: Annotated[float | None, Meta(description="The end of its backoff, if any.")]
    version: Annotated[int, Meta(description="The lowest `expected_version` that is accepted.")]


class ItemPage(Struct):
    """Items in insertion order. `total` counts the matches on all pages."""

    version: int
    total: int
    items: list[ItemRow]
    next: str | None


class SourcePage(Struct):
    """Sources in insertion order. `total` counts the matches on all pages."""

    version: int
    total: int
    sources: list[Source]
    next: str | None


class BlockerPage(Struct):
    """Unread sources, then remaining items."""

    version: int
    total: int
    blockers: list[Blocker]


class HistoryStep(Struct):
    """A log entry. `sizes` has the full length of each list or map truncated by `clip`."""

    entry: Entry
    sizes: dict[str, int]


class StepPage(Struct):
    """Log entries. Pass `next` as `after`, or as `before` if `order` is `newest`.

    An empty page can have a `next`.
    """

    steps: list[HistoryStep]
    next: int | None


class ClaimResponse(Struct):
    """The claimed item, or null if none is available."""

    item: ItemResponse | None


class ToolCallResponse(Struct):
    """Run the tool only if `status` is `started`. `arguments` has the item's exact values."""

    status: Literal["started", "approval_requested"]
    item: ItemResponse
    arguments: Values


class RetryFailedResponse(Struct):
    """The number of failed items that are remaining again."""

    retried_count: int


class ViewResponse(Struct):
    """The task as text for a prompt."""

    text: str
    shown: ViewId


class ObserveResponse(Struct):
    """The result of a reply, and the next view, which includes the results of the model's `find`.

    If there is a `refusal`, send it to the model and do not perform the reply's action.
    """

    text: str
    refusal: str | None
    refusal_code: RefusalCode | None
    update: Update | None
    view: ViewResponse


class HealthResponse(Struct):
    """A successful health check."""

    status: Literal["ok"] = "ok"
