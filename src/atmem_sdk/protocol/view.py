"""Renders the view: a task's state as text for a model, within a token budget."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import Any

from atmem_sdk.protocol.item_prompt import describe_progress
from atmem_sdk.protocol.parse import Dialect
from atmem_sdk.protocol.selection import MAX_CACHED_CHARS, RowSelector, ViewRow, estimate_tokens
from atmem_sdk.state import State, values
from atmem_sdk.state.bindings import get_model_keys
from atmem_sdk.state.collection import (
    ATTEMPTED,
    AWAITING_APPROVAL,
    FAILED,
    FINISHED,
    OPEN,
    REQUEUED,
    SKIPPED,
)
from atmem_sdk.state.query import search_records
from atmem_sdk.state.record import Record
from atmem_sdk.state.state import SOURCE_STATUS
from atmem_sdk.state.values import quote

OPEN_TAG, CLOSE_TAG = "<task_state>", "</task_state>"
TOO_LONG = "(too long to show)"
SOURCE_GROUPS = ("unread sources", "read sources", "skipped sources")
ITEM_GROUPS = (
    *("in_doubt", "started", "claimed", "remaining", "backoff", "awaiting_approval"),
    *("finished", "skipped", "failed"),
)
HEADINGS = {
    "found": "Your look-up (its matches are listed below, as far as they fit):",
    "rules": "Rules from the user:",
    "notes": "Constraints that you noted:",
    "fields": "Fields:",
    "locked fields": "Locked fields:",
    "unread sources": "Unread sources:",
    "read sources": "Read sources:",
    "skipped sources": "Skipped sources:",
    "in_doubt": "In doubt (may already be done: check before repeating, then finish or reopen):",
    "started": "Started (finish each once you see it done):",
    "claimed": "Claimed by other workers (leave these):",
    "remaining": "Remaining:",
    "backoff": "Waiting to be retried (leave these for now):",
    "awaiting_approval": "Waiting for approval (leave these):",
    "finished": "Finished:",
    "skipped": "Skipped:",
    "failed": "Failed (leave these):",
}
"""The groups of rows, in the order in which they are shown."""
BOUND_HEADINGS = HEADINGS | {
    "in_doubt": "In doubt (call the tool once for each, which checks before it repeats anything):",
    "started": "In progress (leave these):",
}
"""With a bound tool, the model does not record the stages."""
_VIEW_TAG = re.compile(r"<(?=(?i:/?task_state))")
_IN_DOUBT_WARNING = (
    'An "in_doubt" item may already be done: check before repeating, then finish or reopen.'
)


def escape_view_tags(content: Any) -> Any:
    """Return `content`, such as a tool result, escaped so that it cannot imitate the view."""
    match content:
        case str():
            return _VIEW_TAG.sub(r"\\u003c", content) if "<" in content else content
        case list():
            return [escape_view_tags(part) for part in content]
        case dict():
            return {key: escape_view_tags(part) for key, part in content.items()}
    return content


def render_view(
    state: State[Any],
    *,
    budget: int = 1500,
    dialect: Dialect = "delta",
    find: str | None = None,
    run: str = "",
    now: float = 0.0,
) -> str:
    """Render `state` as text of at most `budget` tokens, for `run` at the time `now`.

    Raises:
        ValueError: `budget` is too small even for the counts.
    """
    if not (state.active or state.schema.fields) and state.phase == "harvest":
        return f"{OPEN_TAG}\nEmpty.\n{CLOSE_TAG}"
    renderer = _RowRenderer(state, dialect, run, now)
    headings = BOUND_HEADINGS if state.tools else HEADINGS

    def render_text(groups: dict[str, list[str]]) -> str:
        body = (
            _render_groups(groups, headings)
            if dialect == "delta"
            else _render_snapshot(state, groups)
        )
        omitted_count = renderer.row_count - sum(map(len, groups.values())) + len(groups["found"])
        hint = "" if renderer.is_bound_list else ' You can look with "find".'
        tail = [f"{omitted_count} more not shown.{hint}"] if omitted_count > 0 else []
        return "\n".join([OPEN_TAG, renderer.render_summary(), *body, *tail, CLOSE_TAG])

    frame_tokens = estimate_tokens(render_text({group: [] for group in HEADINGS}))
    if frame_tokens > budget:
        raise ValueError(
            f"This view needs a budget of at least {frame_tokens} tokens, not {budget}."
        )
    matches = [renderer.render_matches(find)] if find else []
    return render_text(
        RowSelector(headings, budget - frame_tokens).select_rows(
            matches + renderer.get_required_queues(), renderer.get_optional_queues()
        )
    )


def _render_groups(groups: dict[str, list[str]], headings: dict[str, str] = HEADINGS) -> list[str]:
    return [line for group, rows in groups.items() if rows for line in (headings[group], *rows)]


def _render_snapshot(state: State[Any], groups: dict[str, list[str]]) -> list[str]:
    def join_groups(*names: str) -> str:
        return ",\n".join(line for name in names for line in groups[name])

    snapshot = (
        f'{{"phase":"{state.phase}","constraints":[{join_groups("notes")}],'
        f'"sources":[{join_groups(*SOURCE_GROUPS)}],'
        f'"fields":{join_groups("fields", "locked fields") or "[]"},'
        f'"locked":{quote(state.schema.locked)},"items":[{join_groups(*ITEM_GROUPS)}]}}'
    )
    warning = [_IN_DOUBT_WARNING] if groups["in_doubt"] else []
    return [
        *_render_groups({name: groups[name] for name in ("found", "rules")}),
        *warning,
        snapshot,
    ]


class _RowRenderer:
    """Renders a state's rows lazily, so that rows beyond the budget cost nothing."""

    def __init__(self, state: State[Any], dialect: Dialect, run: str, now: float) -> None:
        self._state, self._is_delta, self._run, self._now = state, dialect == "delta", run, now
        self._items, self._sources = state.item_records, state.source_records
        self._attempted: dict[str, list[Record]] = defaultdict(list)
        for record in self._items.iter_by_status(ATTEMPTED):
            self._attempted[record.get_stage(run, now)].append(record)
        self.row_count = len(self._items) + len(self._sources) + len(state.constraints)
        # With a bound tool on a filled list, the phase, fields and finished rows are of no use.
        self.is_bound_list = "add" not in get_model_keys(state)
        self.row_count += (
            -state.counts.finished if self.is_bound_list else bool(state.schema.fields)
        )

    def render_summary(self) -> str:
        state, counts = self._state, self._state.counts
        in_doubt_count = len(self._attempted["in_doubt"])
        text = "" if self.is_bound_list else f"Phase: {state.phase}. "
        text += f"Items: {counts.remaining} remaining"
        text += f" ({in_doubt_count} of them in doubt)" if in_doubt_count else ""
        text += f", {counts.finished} finished, {counts.skipped} skipped"
        text += f", {counts.failed} failed." if counts.failed else "."
        text += f" Unread sources: {self._sources.remaining_count}." if self._sources else ""
        return text + (" Complete." if state.complete else "")

    def get_required_queues(self) -> list[Iterable[ViewRow]]:
        """Return the queues of rows that the model needs for its work, by priority."""
        constraints = self._render_constraints()
        return [
            [row for row in constraints if row.group == "rules"],
            map(self._render_item, self._attempted["in_doubt"]),
            map(self._render_item, self._attempted["started"]),
            [row for row in constraints if row.group == "notes"],
            map(self._render_source, self._sources.iter_by_status(OPEN)),
            map(
                self._render_item,
                chain(
                    self._items.iter_by_status(OPEN),
                    self._attempted["remaining"],
                    self._items.iter_by_status(REQUEUED),
                ),
            ),
            [] if self.is_bound_list else self._render_fields(),
        ]

    def get_optional_queues(self) -> list[Iterable[ViewRow]]:
        """Return the other queues, newest first. Failed and skipped rows lead, to be reported."""
        return [
            map(self._render_item, self._items.iter_by_status(FAILED, reverse=True)),
            map(self._render_item, self._items.iter_by_status(SKIPPED, reverse=True)),
            map(self._render_source, self._sources.iter_by_status(SKIPPED, reverse=True)),
            map(
                self._render_item,
                () if self.is_bound_list else self._items.iter_by_status(FINISHED, reverse=True),
            ),
            map(self._render_source, self._sources.iter_by_status(FINISHED, reverse=True)),
            map(self._render_item, self._attempted["claimed"]),
            map(self._render_item, self._items.iter_by_status(AWAITING_APPROVAL)),
        ]

    def render_matches(self, query: str) -> Iterable[ViewRow]:
        items, sources = search_records(self._items, query), search_records(self._sources, query)
        texts = [constraint.text.casefold() for constraint in self._state.constraints]
        rules = [
            row for row in self._render_constraints() if query.casefold() in texts[row.sort_key]
        ]
        count = len(items) + len(sources) + len(rules)
        note = ViewRow("found", 0, f"- {quote(query[:40])} matches {count}")
        return chain(
            [note], map(self._render_item, items), map(self._render_source, sources), rules
        )

    def _render_constraints(self) -> list[ViewRow]:
        rows = []
        for index, constraint in enumerate(self._state.constraints):
            group = "rules" if constraint.by == "caller" else "notes"
            bullet = "- " if self._is_delta or group == "rules" else ""
            rows.append(ViewRow(group, index, bullet + quote(constraint.text)))
        return rows

    def _render_fields(self) -> list[ViewRow]:
        schema = self._state.schema
        line = ("- " if self._is_delta else "") + quote(schema.fields)
        group = "locked fields" if schema.locked else "fields"
        return [ViewRow(group, 0, line)] if schema.fields else []

    def _render_source(self, record: Record) -> ViewRow:
        status = SOURCE_STATUS[record.status]
        line = _render_line(record, status, None, self._is_delta)
        return ViewRow(f"{status} sources", self._sources.get_index(record.id), line)

    def _render_item(self, record: Record) -> ViewRow:
        stage = record.get_stage(self._run, self._now)
        is_cacheable = len(record.values) + len(record.reason or "") <= MAX_CACHED_CHARS
        render_lines = _render_item_lines if is_cacheable else _render_item_lines.__wrapped__
        lines = render_lines(record, stage, self._is_delta)
        if self._state.tools and self._is_delta and record.status == "remaining":
            progress = describe_progress(self._state, record).strip()
            lines = (f"{lines[0]} {quote(progress)}", lines[1]) if progress else lines
        return ViewRow(stage, self._items.get_index(record.id), *lines)


@lru_cache(2_048)
def _render_item_lines(record: Record, stage: str, is_delta: bool) -> tuple[str, str]:
    """Return an item's line and its fallback line."""
    id = quote(record.id)
    fallback_line = f"- {id} {TOO_LONG}" if is_delta else f'{{"id":{id},"status":"{stage}"}}'
    return _render_line(record, stage, values.decode(record.values), is_delta), fallback_line


def _render_line(
    record: Record, status: str, item_values: values.Values | None, is_delta: bool
) -> str:
    reason = record.reason if status == "skipped" else None
    reason = (record.execution.error or "")[:200] if status == "failed" else reason
    if is_delta:
        return "- " + " ".join(quote(v) for v in (record.id, item_values, reason) if v is not None)
    row = {"id": record.id, "values": item_values, "status": status, "reason": reason}
    return quote({key: value for key, value in row.items() if value is not None})
