"""Approximate matching of rows to items, such as after a spreadsheet reformatted the values."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from heapq import nlargest

from atmem_sdk.files.row_ids import canonicalize_value
from atmem_sdk.files.rows import normalize_name
from atmem_sdk.state import Values

_MAX_COLUMN_SETS = 16
_AMOUNT = re.compile(r"\W{0,3}([1-9]\d{0,2}(?:[,.' ]\d{3})+|\d{1,40})(?:[.,](\d{1,40}))?\W{0,3}")
_DATE = re.compile(r"(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4})((?:[ t].*)?)")


def _normalize_cell(value: object) -> str:
    """Return a key that is equal for 007 and 7, $1,200.50 and 1200,5, or 2024-03-01 and 1/3/24."""
    text = normalize_name(canonicalize_value(value))
    if amount := _AMOUNT.fullmatch(text):
        sign = "-" if set(text) & set("-\u2212(") else ""
        integer_part = "".join(filter(str.isdigit, amount[1])).lstrip("0")
        return f"{sign}{integer_part}.{(amount[2] or '').rstrip('0')}"
    if date := _DATE.fullmatch(text):
        time_parts = re.findall(r"[1-9]\d*", date[4])
        return str([*sorted(int(part) % 100 for part in date.groups()[:3]), *time_parts])
    return text


def _normalize_row(columns: Iterable[str], row: Values) -> tuple[str, ...]:
    return tuple([_normalize_cell(row.get(column)) for column in columns])


def match_reformatted_rows(
    rows: dict[int, Values], items: dict[str, Values], columns: list[str]
) -> dict[int, str]:
    """Map row indexes to items that differ only in formatting, or in added or removed columns."""
    ids_by_columns: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for id, item_values in items.items():
        shared_columns = tuple(column for column in columns if column in item_values)
        if shared_columns and len(shared_columns) in (len(item_values), len(columns)):
            ids_by_columns[shared_columns].append(id)
    matches: dict[int, str] = {}
    # Objects with optional keys can have many column sets, and each costs a pass over the rows.
    largest_groups = nlargest(
        _MAX_COLUMN_SETS, ids_by_columns.items(), key=lambda group: len(group[1])
    )
    for shared_columns, ids in largest_groups:
        build_key = partial(_normalize_row, shared_columns)
        ids_by_key: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for id in reversed(ids):
            ids_by_key[build_key(items[id])].append(id)
        for index, row in rows.items():
            if index not in matches and (candidate_ids := ids_by_key.get(build_key(row))):
                matches[index] = candidate_ids.pop()
    return matches


def match_ignoring_one_column(
    rows: dict[int, Values], batches: list[dict[str, Values]], columns: list[str]
) -> dict[int, str]:
    """Map row indexes to items where a whole batch differs in one column, such as a timestamp."""
    batches = [batch for batch in batches if len(batch) <= len(rows)]
    if len(columns) < 2 or not batches:
        return {}
    row_hashes = {index: _hash_cells(columns, row) for index, row in rows.items()}
    batch_hashes = [
        {id: _hash_cells(columns, item_values) for id, item_values in batch.items()}
        for batch in batches
    ]
    matches: dict[int, str] = {}
    for column in range(len(columns)):
        index_by_hash = {
            total - cells[column]: index for index, (total, cells) in row_hashes.items()
        }
        for batch in batch_hashes:
            candidates = {
                index_by_hash.get(total - cells[column]): id for id, (total, cells) in batch.items()
            }
            is_complete = None not in candidates and len(candidates) == len(batch)
            # A single equal cell is not enough evidence that two rows are the same.
            if is_complete and len(batch) + len(columns) > 3:
                matches |= {index: id for index, id in candidates.items() if index is not None}
    return matches


def _hash_cells(columns: list[str], row: Values) -> tuple[int, list[int]]:
    """Return the sum and the list of cell hashes. The sum minus one hash omits that column."""
    hashes = [hash(f"{index} {cell}") for index, cell in enumerate(_normalize_row(columns, row))]
    return sum(hashes), hashes
