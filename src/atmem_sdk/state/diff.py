"""The snapshot dialect, in which a model rewrites the whole memory, and its diff as an update."""

from typing import Any

from atmem_sdk.errors import Refused
from atmem_sdk.state import values
from atmem_sdk.state.record import Record, Stage
from atmem_sdk.state.state import SourceStatus, State
from atmem_sdk.state.update import Add, Amend, IdWithReason, Name, Part, Phase, Text, Update, Widen
from atmem_sdk.state.values import Values, quote


class SnapshotItem(Part, frozen=True):
    """An item. Leaving out its values or its status keeps them."""

    id: Name
    values: Values | None = None
    status: Stage | None = None
    reason: Text | None = None
    distinct: bool = False


class SnapshotSource(Part, frozen=True):
    """A file, thread or page to collect items from."""

    id: Name
    status: SourceStatus
    reason: Text | None = None


class Snapshot(Part, frozen=True):
    """The whole memory. What it leaves out is kept."""

    phase: Phase | None = None
    constraints: list[Text] = []
    sources: list[SnapshotSource] = []
    fields: list[Name] = []
    locked: bool = False
    widen_reason: Text | None = None
    items: list[SnapshotItem] = []
    find: Text | None = None
    ask: Text | None = None
    give_up: Text | None = None


def diff_snapshot(
    base_state: State[Any], snapshot: Snapshot, *, run: str = "", now: float = 0.0
) -> Update:
    """Return the update that turns `base_state` into `snapshot`.

    Args:
        base_state: The state that the model was shown.
        snapshot: What the model wrote.
        run: The run for which `base_state` was rendered.
        now: The time at which it was rendered.

    Raises:
        Refused: An item is listed twice, is new and has no values, or has a status that a model may
            not set.
    """
    sources = [
        source for source in snapshot.sources if not _is_source_unchanged(base_state, source)
    ]
    constraints = {constraint.text for constraint in base_state.constraints}
    fields = [field for field in snapshot.fields if field not in base_state.schema.fields]
    is_widening = base_state.schema.locked and fields and snapshot.widen_reason is not None
    update = Update(
        constraints=[text for text in snapshot.constraints if text not in constraints],
        sources=[source.id for source in sources if source.id not in base_state.sources],
        fields=[] if is_widening else fields,
        widen=Widen(fields, snapshot.widen_reason or "") if is_widening else None,
        lock=snapshot.locked and not base_state.schema.locked,
        read=[source.id for source in sources if source.status == "read"],
        skip_sources=[
            IdWithReason(source.id, source.reason or "")
            for source in sources
            if source.status == "skipped"
        ],
        phase=None if snapshot.phase == base_state.phase else snapshot.phase,
        find=snapshot.find,
        ask=snapshot.ask,
        give_up=snapshot.give_up,
    )
    seen_ids: set[str] = set()
    for item in snapshot.items:
        if item.id in seen_ids:
            raise Refused(
                f"Item {quote(item.id)} is listed twice. Give each item its own ID.",
                "invalid_reply",
            )
        seen_ids.add(item.id)
        record = base_state.item_records.get(item.id)
        _diff_values(update, record, item)
        _diff_stage(update, record.get_stage(run, now) if record else "remaining", item)
    return update


def _is_source_unchanged(base_state: State[Any], source: SnapshotSource) -> bool:
    existing = base_state.sources.get(source.id)
    return existing is not None and existing.status == source.status


def _diff_values(update: Update, record: Record | None, item: SnapshotItem) -> None:
    if record is None:
        if item.values is None:
            raise Refused(
                f'Item {quote(item.id)} is new and has no "values". Give its values.',
                "invalid_reply",
            )
        update.add.append(Add(item.id, item.values, item.distinct))
    elif item.values:
        stored_values = values.decode(record.values)
        changed = {k: v for k, v in item.values.items() if quote(v) != quote(stored_values.get(k))}
        if changed:
            update.amend.append(Amend(item.id, changed))


def _diff_stage(update: Update, old_stage: Stage, item: SnapshotItem) -> None:
    change = IdWithReason(item.id, item.reason or "")
    if item.status in (None, old_stage):
        return
    if item.status == "finished":
        update.finish.append(item.id)
    elif item.status == "skipped":
        update.skip.append(change)
    elif item.status == "remaining":
        update.reopen.append(change)
    elif item.status == "started":
        # A skipped item is shown with its reason, so a copy of that is no reason to reopen it.
        if item.reason and old_stage in ("finished", "in_doubt"):
            update.reopen.append(change)
        update.start.append(item.id)
    else:
        raise Refused(
            f"You cannot set item {quote(item.id)} to {quote(item.status)}. "
            'Use "remaining", "started", "finished" or "skipped".',
            "invalid_reply",
        )
