"""Views for an append-only history: a full view first, and then only the changes."""

from msgspec import Struct, field

from atmem_sdk.protocol.view import CLOSE_TAG, OPEN_TAG

_CHANGES_NOTE = "Only the changes since the last task_state follow. Everything else stands."


class ViewHistory(Struct, frozen=True):
    """What the views in a conversation add up to.

    Attributes:
        view: The full view that results from applying all the changes.
        delta_chars: The length of the changes that were sent since the last full view.
    """

    view: str = ""
    delta_chars: int = field(default=0, name="spent")


def render_view_update(view: str, history: ViewHistory) -> tuple[str, ViewHistory]:
    """Return the text to append for `view`, and the new history.

    The text is the full view once the accumulated changes would be longer than it.
    """
    changes = _render_changes(history.view, view)
    delta_chars = history.delta_chars + len(changes)
    return (
        (changes, ViewHistory(view, delta_chars))
        if delta_chars < len(view)
        else (view, ViewHistory(view))
    )


def _render_changes(old: str, new: str) -> str:
    old_groups, new_groups = _parse_groups(old), _parse_groups(new)
    lines = [OPEN_TAG, new.split("\n")[1], _CHANGES_NOTE]
    for heading, rows in new_groups.items():
        added = [row for row in rows if row not in old_groups.get(heading, ())]
        lines += [heading, *added] if added or not rows else []
    current_rows = {row for rows in new_groups.values() for row in rows}
    for heading, rows in old_groups.items():
        removed = [row for row in rows if row not in current_rows]
        lines += [f"No longer under {heading}", *removed] if removed else []
    return "\n".join([*lines, CLOSE_TAG])


def _parse_groups(view: str) -> dict[str, list[str]]:
    """Return the rows under each heading. The count of omitted rows is a heading with no rows."""
    groups: dict[str, list[str]] = {}
    rows: list[str] = []
    for line in view.split("\n")[2:-1]:
        if line.startswith("- "):
            rows.append(line)
        else:
            rows = groups[line] = []
    return groups
