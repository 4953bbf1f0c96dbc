"""Selects the rows of a view that fit into its token budget."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

_TOKEN_PATTERN = re.compile(rb' ?[A-Z]?[a-z]{1,4}|[",:{}\[\]]{1,2}|.', re.DOTALL)
_MAX_TOKEN_CHARS = 6
MAX_CACHED_CHARS = 2_000
"""Consecutive views share most of their rows, so results for rows up to this length are cached."""


def estimate_tokens(text: str) -> int:
    """Return an upper estimate: one token per syllable, digit, symbol and non-ASCII byte."""
    return (_count_tokens if len(text) <= MAX_CACHED_CHARS else _count_tokens.__wrapped__)(text)


@lru_cache(2_048)
def _count_tokens(text: str) -> int:
    return len(_TOKEN_PATTERN.findall(text.encode()))


class ViewRow(NamedTuple):
    """A line of a view. `fallback_line` replaces `line` if that exceeds the whole budget."""

    group: str
    sort_key: int
    line: str
    fallback_line: str | None = None


class _RowQueue:
    def __init__(self, rows: Iterable[ViewRow]) -> None:
        self.remaining_rows: Iterator[ViewRow] = iter(rows)
        self.head = next(self.remaining_rows, None)
        self.selected_count = 0


class RowSelector:
    """Takes rows from queues until the budget is used. Each heading is counted once."""

    def __init__(self, headings: Mapping[str, str], budget: int) -> None:
        self._headings, self._remaining_tokens = headings, budget
        self._groups: dict[str, dict[int, str]] = {group: {} for group in headings}

    def select_rows(
        self, required: list[Iterable[ViewRow]], optional: list[Iterable[ViewRow]]
    ) -> dict[str, list[str]]:
        """Return the selected lines by group. No long queue or row can starve a required queue."""
        queues = [queue for queue in map(_RowQueue, required) if queue.head]
        for queue in queues:
            self._take_rows(queue, self._remaining_tokens * 3 // 4, max_rows=1)
        for queue in queues:
            self._take_rows(queue, self._remaining_tokens, max_rows=1)
            self._take_rows(queue, self._remaining_tokens, max_rows=1, use_fallback=True)
        for queue in queues:
            self._take_rows(queue, self._remaining_tokens // 2)
        for queue in [*queues, *map(_RowQueue, optional)]:
            self._take_rows(queue, self._remaining_tokens)
        return {group: [rows[key] for key in sorted(rows)] for group, rows in self._groups.items()}

    def _take_rows(
        self,
        queue: _RowQueue,
        max_tokens: int,
        *,
        max_rows: int | None = None,
        use_fallback: bool = False,
    ) -> None:
        while (row := queue.head) and queue.selected_count != max_rows:
            group = self._groups[row.group]
            if row.sort_key not in group:
                line = (use_fallback and row.fallback_line) or row.line
                text = f"{line},\n" if group else f"{self._headings[row.group]}\n{line},\n"
                if (
                    len(text) > max_tokens * _MAX_TOKEN_CHARS
                    or (cost := estimate_tokens(text)) > max_tokens
                ):
                    return
                group[row.sort_key] = line
                max_tokens -= cost
                self._remaining_tokens -= cost
            queue.selected_count += 1
            queue.head = next(queue.remaining_rows, None)
