"""`Update`, which describes every change to a task, and `Entry`, which stores one in the log."""

from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from atmem_sdk.errors import Refused
from atmem_sdk.state import limits, values
from atmem_sdk.state.values import Values

Name: TypeAlias = Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME_CHARS)]
Text: TypeAlias = Annotated[str, Meta(max_length=limits.MAX_TEXT_CHARS)]
Phase: TypeAlias = Literal["harvest", "execute"]
Author: TypeAlias = Literal["caller", "model", "trusted_model"]
LeaseSeconds: TypeAlias = Annotated[float, Meta(gt=0, le=limits.MAX_DURATION_SECONDS)]
DelaySeconds: TypeAlias = Annotated[float, Meta(ge=0, le=limits.MAX_DURATION_SECONDS)]
Counter: TypeAlias = Annotated[int, Meta(ge=0, le=limits.MAX_VERSION)]
ModelPermission: TypeAlias = Literal["add", "finish", "reopen"]
AttemptKind: TypeAlias = Literal["call", "reservation", "external_call"]
FailureKind: TypeAlias = Literal["retryable", "permanent", "in_doubt", "verified_not_done"]


class Part(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base of structs that reject unknown fields and are encoded without their defaults."""


# `tool_schema` sends the docstrings of the next four structs to a model, so they must not change.


class Add(Part, frozen=True, gc=False):
    """A new item. Set `distinct` if it equals an earlier item and really is another one."""

    id: Name
    values: Values
    distinct: bool = False


class Amend(Part, frozen=True):
    """New values for some of an item's fields."""

    id: Name
    values: Values


class IdWithReason(Part, frozen=True):
    """An item or source, and the reason for changing it."""

    id: Name
    reason: Text


class Widen(Part, frozen=True):
    """More fields for a locked schema, and the reason."""

    fields: list[Name]
    reason: Text


class Lease(Part, frozen=True):
    """An item, and the duration of a lease on it."""

    id: Name
    seconds: LeaseSeconds


class Resolve(Part, frozen=True):
    """An item in doubt, and whether its attempt took effect."""

    id: Name
    done: bool


class RetryPolicy(Part, frozen=True):
    """How often a failing item is attempted, and how long it waits between attempts.

    Attributes:
        max_attempts: The number of unsuccessful attempts at one step that makes an item `failed`.
        backoff_seconds: The delay after the first unsuccessful attempt. Each later one doubles it.
        max_backoff_seconds: The value at which the doubling stops.
    """

    max_attempts: Annotated[int, Meta(ge=1, le=2**31)] = 3
    backoff_seconds: DelaySeconds = 1.0
    max_backoff_seconds: DelaySeconds = 300.0

    def get_delay_seconds(self, failure_count: int) -> float:
        """Return the backoff that follows `failure_count` unsuccessful attempts."""
        doubled = self.backoff_seconds * 2.0 ** min(failure_count - 1, 64)
        return min(doubled, max(self.max_backoff_seconds, self.backoff_seconds))


class ToolBinding(Part, frozen=True):
    """A tool whose calls are attempts on the task's items.

    Attributes:
        name: The tool's name, as a model calls it.
        id_argument: The argument that holds the item's ID.
        step: The step that the tool performs, if an item takes several.
        requires_approval: A call waits until a person has approved its arguments.
        allow_model: The update keys that a model may still write.
        success_prefix: For a tool that the agent runs itself, the text with which the result of
            a successful call starts. Any other result leaves the item in doubt.
    """

    name: Name
    id_argument: Name
    step: Name | None = None
    requires_approval: bool = False
    allow_model: tuple[ModelPermission, ...] = ()
    success_prefix: Name | None = None


class AttemptStart(Part, frozen=True, gc=False):
    """A leased attempt on a chosen item.

    Attributes:
        kind: A `call` may have an effect. So may an `external_call`, which the agent runs itself.
            A `reservation` has none, so its item is not in doubt when its lease ends.
        tool: The bound tool that is called.
        call_id: The ID of the model's tool call, for an `external_call`.
    """

    id: Name
    seconds: LeaseSeconds
    kind: AttemptKind = "call"
    tool: Name | None = None
    call_id: Text | None = None


class Failure(Part, frozen=True):
    """An unsuccessful attempt.

    Attributes:
        kind: `retryable` and `permanent` had no effect, and `in_doubt` may have had one.
            `verified_not_done` is an attempt in doubt that a check has shown to have had none.
        retry_after_seconds: For `retryable`, the delay that replaces the policy's backoff.
    """

    id: Name
    error: Text
    kind: FailureKind = "permanent"
    retry_after_seconds: DelaySeconds | None = None


class ApprovalRequest(Part, frozen=True):
    """A tool call that waits for a person."""

    id: Name
    tool: Name
    arguments: Values = {}


class Update(Part, frozen=True, repr_omit_defaults=True):
    """A change to a task. Every key is optional, lists append, and keys apply in this order."""

    goal: Text | None = None
    environment: Text | None = None
    item_schema: dict[str, Any] | None = None
    retry_policy: RetryPolicy | None = None
    unbind: list[Name] = []
    bind: list[ToolBinding] = []
    constraints: list[Text] = []
    sources: list[Name] = []
    fields: list[Name] = []
    widen: Widen | None = None
    add: list[Add] = []
    amend: list[Amend] = []
    lock: bool = False
    reopen: list[IdWithReason] = []
    resolve: list[Resolve] = []
    approve: list[Name] = []
    reject: list[IdWithReason] = []
    finish: list[Name] = []
    fail: list[Failure] = []
    skip: list[IdWithReason] = []
    release: list[Name] = []
    request_approval: list[ApprovalRequest] = []
    read: list[Name] = []
    skip_sources: list[IdWithReason] = []
    phase: Phase | None = None
    start: list[Name] = []
    claim: Lease | None = None
    begin: list[AttemptStart] = []
    renew: Lease | None = None
    complete: bool = False
    # These three qualify the changes above. The two mappings are by item ID.
    results: dict[Name, Any] = {}
    attempt_tokens: dict[Name, Counter] = {}
    expected_version: Counter | None = None
    # The last three are signals to the agent's loop, and do not change the state.
    find: Text | None = None
    ask: Text | None = None
    give_up: Text | None = None


MODEL_KEYS = (
    *("constraints", "sources", "fields", "widen", "add", "amend", "lock", "reopen", "finish"),
    *("skip", "read", "skip_sources", "phase", "start", "find", "ask", "give_up"),
)
CALLER_KEYS = tuple(key for key in Update.__struct_fields__ if key not in MODEL_KEYS)


class Entry(Part, frozen=True):
    """An update as it is stored in the log.

    Attributes:
        version: The task's version once this entry is applied.
        at: Seconds since the epoch, by the database's clock.
        run: The run that wrote it.
        worker: The thread or asyncio task within that run.
        request: A digest of the call, if it had an idempotency key.
        actor: The person or service that the handle was opened for, if it was given one.
    """

    version: int
    update: Update
    at: float = 0.0
    by: Author = "caller"
    run: str = ""
    worker: int = 0
    request: str | None = None
    actor: str | None = None


_BULK_ADD_THRESHOLD = 100
decode_entry = msgspec.json.Decoder(Entry, float_hook=values.read_number).decode


def prepare_entry(entry: Entry) -> tuple[Entry, bytes]:
    """Return `entry` as a replay will decode it, and its encoded bytes.

    Raises:
        Refused: The entry is too large, or would not decode to the same values.
    """
    update = entry.update
    try:
        encoded = values.encode(entry)
        if len(encoded) > limits.MAX_UPDATE_BYTES:
            raise Refused(
                f"The update is over {limits.MAX_UPDATE_BYTES:,} bytes. Send it in parts.",
                "limit_exceeded",
            )
        if len(update.add) > _BULK_ADD_THRESHOLD and _are_plain_adds(update.add):
            other_changes = prepare_entry(replace(entry, update=replace(update, add=[])))[0]
            return replace(
                other_changes, update=replace(other_changes.update, add=update.add)
            ), encoded
        decoded = decode_entry(encoded)
        stored = decoded.update
        if (update.add, update.amend, update.results) == (stored.add, stored.amend, stored.results):
            return decoded, encoded
        cause = "a value would come back changed"
    except (TypeError, ValueError, ArithmeticError, RecursionError) as error:
        cause = str(error).replace("$.update.", "")
    parts: list[Add | Amend] = [*update.add, *update.amend]
    for part in parts:
        values.require_json(part.id, part.values)
    for id, result in update.results.items():
        values.require_json(id, {"result": result})
    raise Refused(f"The update cannot be stored: {cause}.", "invalid_values")


def _are_plain_adds(adds: list[Add]) -> bool:
    """Return whether `adds` are certain to round-trip, without decoding a second copy."""
    return all(
        type(add) is Add
        and type(add.id) is str
        and 0 < len(add.id) <= limits.MAX_NAME_CHARS
        and type(add.values) is dict
        and add.distinct is False
        for add in adds
    ) and values.are_plain_json([add.values for add in adds])
