"""Row IDs: the values of an ID column, or digests of the rows."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

import msgspec

from atmem_sdk.errors import Refused
from atmem_sdk.files.option_names import format_option
from atmem_sdk.files.rows import RowSet, normalize_name, quote_value
from atmem_sdk.state import Values
from atmem_sdk.state.limits import MAX_FIELDS, MAX_NAME_CHARS

_GENERATED_ID = re.compile(r"(row-[0-9a-f]{14})(-\d+)?")
_SCIENTIFIC_NOTATION = re.compile(r"\d[.,]\d+[eE]\+\d\d")
_encode_json = msgspec.json.Encoder(decimal_format="number", order="deterministic").encode
_normalize_field = lru_cache(maxsize=MAX_FIELDS)(normalize_name)


def canonicalize_value(value: object) -> str:
    """Convert `value` to NFC text that does not depend on the file format."""
    if not isinstance(value, str):
        value = "" if value is None else _encode_json(value).decode()
    return value if value.isascii() else unicodedata.normalize("NFC", value)


def compute_digest(row: Values) -> str:
    """Hash `row`, ignoring empty cells, column order, and the case and spacing of column names.

    Digests are stored as item IDs. If this function changed, imported rows would be added again.
    """
    cells = sorted(
        [
            (_normalize_field(name), text)
            for name, value in row.items()
            if (text := canonicalize_value(value))
        ]
    )
    return f"row-{hashlib.blake2b(_encode_json(cells), digest_size=7).hexdigest()}"


def extract_digest(id: str) -> str | None:
    """Return the digest in a generated ID, or None if `id` was not generated."""
    match = _GENERATED_ID.fullmatch(id)
    return match[1] if match else None


def generate_ids(
    digests: Iterable[str], is_in_use: Callable[[str], object] | None = None
) -> list[str]:
    """Return a unique ID for each digest, adding `-2`, `-3` and so on to one that is in use."""
    digest_counts: Counter[str] = Counter()

    def generate_id(digest: str) -> str:
        while True:
            number = digest_counts[digest] = digest_counts.get(digest, 0) + 1
            id = digest if number == 1 else f"{digest}-{number}"
            if not (is_in_use and is_in_use(id)):
                return id

    return list(map(generate_id, digests))


def read_id_column(rows: RowSet, field: str) -> list[str]:
    """Return the IDs in the column `field`. Refuse a missing, invalid or duplicate ID."""
    ids = [_parse_id(row.get(field), field, rows, index) for index, row in enumerate(rows.values)]
    if len(set(map(canonicalize_value, ids))) < len(ids):
        raise Refused(_format_duplicates_error(ids, rows), "invalid_file")
    return ids


def _parse_id(value: object, field: str, rows: RowSet, index: int) -> str:
    if isinstance(value, str) and _SCIENTIFIC_NOTATION.fullmatch(value):
        raise Refused(
            f"The ID in {rows.format_location(index)} is {quote_value(value)}, a number that a "
            "spreadsheet has rounded. Format the column as text, enter the IDs again and save the "
            "file.",
            "invalid_file",
        )
    if type(value) in (str, int) and 0 < len(id := str(value).strip()) <= MAX_NAME_CHARS:
        return id
    actual = quote_value(value) if canonicalize_value(value).strip() else "empty"
    raise Refused(
        f"The ID column {quote_value(field)} is {actual} in {rows.format_location(index)}. An ID "
        f"must be an integer or text of at most {MAX_NAME_CHARS} characters. Correct or delete the "
        "row.",
        "invalid_file",
    )


def _format_duplicates_error(ids: list[str], rows: RowSet) -> str:
    indexes_by_id: dict[str, list[int]] = {}
    for index, id in enumerate(ids):
        indexes_by_id.setdefault(canonicalize_value(id), []).append(index)
    duplicates = [(id, indexes) for id, indexes in indexes_by_id.items() if len(indexes) > 1]
    descriptions = []
    for id, indexes in duplicates[:10]:
        locations = list(map(rows.format_location, indexes[:5]))
        descriptions.append(
            f"{quote_value(id)} in {_join_truncated(locations, len(indexes), ', ')}"
        )
    return (
        f"Duplicate IDs: {_join_truncated(descriptions, len(duplicates), '; ')}. Give each row a "
        f"unique ID, or choose another {format_option('id_field')}."
    )


def _join_truncated(texts: list[str], total_count: int, separator: str) -> str:
    omitted_count = total_count - len(texts)
    return separator.join(texts) + (f" and {omitted_count:,} more" if omitted_count else "")
