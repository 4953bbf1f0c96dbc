"""The pure function that applies a log entry to a state."""

from operator import attrgetter
from typing import Any, TypeVar

from msgspec.structs import replace

from atmem_sdk.errors import Refused
from atmem_sdk.state import bindings, limits, schema
from atmem_sdk.state.collection import RecordCollection
from atmem_sdk.state.lifecycle import LifecycleDraft
from atmem_sdk.state.record import Record
from atmem_sdk.state.state import Constraint, State
from atmem_sdk.state.update import CALLER_KEYS, Entry, Update
from atmem_sdk.state.values import quote

T = TypeVar("T")

_get_caller_parts = attrgetter(*CALLER_KEYS)


def apply_entry(state: State[T], entry: Entry) -> State[T]:
    """Return the state after `entry`, or the same object if the entry changes nothing.

    Raises:
        Refused: The entry breaks a rule.
    """
    update = entry.update
    if entry.by != "caller":
        _require_model_permission(state, update)
    changes = _get_workflow_changes(state, entry)
    draft = _apply_item_changes(replace(state, **changes) if changes else state, entry)
    if draft.schema is not state.schema:
        changes["schema"] = draft.schema
    if draft.changed:
        changes["item_records"] = state.item_records.with_records(draft.changed)
        if (
            update.add
            and entry.by == "caller"
            and len(draft.collection) < len(changes["item_records"])
        ):
            changes["has_supplied_items"] = True
    if not changes and (state.complete or not update.complete):
        return state
    new_state = replace(state, version=entry.version, **changes)
    if update.complete or state.complete:
        blocked_reason = new_state.why_blocked()
        if blocked_reason and update.complete:
            raise Refused(blocked_reason, "task_incomplete")
        return replace(new_state, complete=not blocked_reason)
    return new_state


def _require_model_permission(state: State[T], update: Update) -> None:
    if any(_get_caller_parts(update)) or update.expected_version is not None:
        keys = [key for key in CALLER_KEYS if getattr(update, key)] or ["expected_version"]
        raise Refused(f"Only the user can write {quote(keys)}. Leave that out.", "not_permitted")
    if state.tools:
        bindings.check_model_update(state, update)


def _apply_item_changes(state: State[T], entry: Entry) -> LifecycleDraft:
    update = entry.update
    draft = LifecycleDraft(state, entry)
    if update.item_schema is not None or update.fields or update.widen:
        draft.schema = schema.apply_declarations(draft.schema, state.item_records, entry)
    if update.add:
        draft.add(update.add)
    for amend in update.amend:
        draft.amend(amend)
    if update.lock:
        draft.schema = schema.lock_fields(draft.schema, entry)
    for change in update.reopen:
        draft.reopen(change)
    for resolution in update.resolve:
        draft.resolve(resolution)
    for id in update.approve:
        draft.approve(id)
    for change in update.reject:
        draft.skip(change, "reject")
    for id in update.finish:
        draft.finish(id)
    for failure in update.fail:
        draft.fail(failure)
    for change in update.skip:
        draft.skip(change, "skip")
    for id in update.release:
        draft.release(id)
    for request in update.request_approval:
        draft.request_approval(request)
    for id in update.start:
        draft.start(id)
    if update.claim:
        draft.claim(update.claim)
    for start in update.begin:
        draft.begin(start)
    if update.renew:
        draft.renew(update.renew)
    return draft


def _get_workflow_changes(state: State[T], entry: Entry) -> dict[str, Any]:
    """Return the changed fields of `State`, other than the items and the schema."""
    update = entry.update
    changes: dict[str, Any] = {}
    if update.goal is not None and update.goal != state.goal:
        if state.goal is not None:
            raise Refused(
                f"This task has another goal: {quote(state.goal[:300])}. Use another task name.",
                "conflict",
            )
        changes["goal"] = update.goal
    if update.environment is not None and update.environment != state.environment:
        if state.environment is not None:
            raise Refused(
                "This task was begun in another environment, and its memory does not describe "
                "this one. Use another task name.",
                "conflict",
            )
        changes["environment"] = update.environment
    if update.retry_policy and update.retry_policy != state.retry_policy:
        changes["retry_policy"] = update.retry_policy
    if (update.bind or update.unbind) and (tools := bindings.rebind(state, update)) != state.tools:
        changes["tools"] = tools
    if (
        update.constraints
        and (constraints := _merge_constraints(state, entry)) != state.constraints
    ):
        changes["constraints"] = constraints
    changes_sources = update.sources or update.read or update.skip_sources
    if changes_sources and (sources := _get_source_changes(state.source_records, update)):
        changes["source_records"] = state.source_records.with_records(sources)
    if update.phase and update.phase != state.phase:
        changes["phase"] = update.phase
    return changes


def _merge_constraints(state: State[T], entry: Entry) -> tuple[Constraint, ...]:
    by_text = {constraint.text: constraint for constraint in state.constraints}
    for text in entry.update.constraints:
        if entry.by == "caller":
            by_text[text] = Constraint(text, "caller")
        else:
            by_text.setdefault(text, Constraint(text, "model"))
    if len(by_text) > limits.MAX_CONSTRAINTS:
        raise Refused(
            f"A task has at most {limits.MAX_CONSTRAINTS:,} constraints. Combine some.",
            "limit_exceeded",
        )
    return tuple(by_text.values())


def _get_source_changes(collection: RecordCollection, update: Update) -> dict[str, Record]:
    changed = {id: Record(id) for id in update.sources if collection.get(id) is None}
    if len(collection) + len(changed) > limits.MAX_ITEMS:
        raise Refused(
            f"A task holds at most {limits.MAX_ITEMS:,} sources. Start another task.",
            "limit_exceeded",
        )

    def get_status(id: str) -> str:
        if record := changed.get(id) or collection.get(id):
            return record.status
        raise Refused(
            f"There is no source {quote(id)}. Use the exact name of a listed source, or list "
            'this one under "sources" as well.',
            "unknown_source",
        )

    for id in update.read:
        if get_status(id) != "finished":
            changed[id] = Record(id, status="finished")
    for change in update.skip_sources:
        if not change.reason.strip():
            raise Refused(f"Cannot skip source {quote(change.id)} without a reason. Say why.")
        if get_status(change.id) == "remaining":
            changed[change.id] = Record(change.id, status="skipped", reason=change.reason)
    return changed
