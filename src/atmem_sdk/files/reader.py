"""Detection of a file's format, and dispatch to the reader of that format."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import BinaryIO

from msgspec import Struct

from atmem_sdk.errors import Refused
from atmem_sdk.files import limits
from atmem_sdk.files.csv_reader import read_csv
from atmem_sdk.files.header import extract_rows
from atmem_sdk.files.json_reader import read_json
from atmem_sdk.files.option_names import format_option
from atmem_sdk.files.rows import RowSet
from atmem_sdk.files.text_encoding import decode_text

_LOG_PREFIX = '{"atmem_log":'
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # The container of an xls file or an encrypted xlsx file.
_ZIP_SIGNATURE = b"PK\3\4"
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*[{\]]|\{\s*")')


class ReadOptions(Struct, frozen=True):
    """The arguments of `import_file` that control parsing."""

    id_field: str | None
    sheet: str | None
    encoding: str | None
    delimiter: str | None
    header_row: int | None
    last_row: int | None


def read_file(
    file: BinaryIO, suffix: str, options: ReadOptions, notes: list[str]
) -> RowSet | Iterable[bytes]:
    """Return the rows of `file`, or its lines if it is an exported log. Append to `notes`."""
    data = file.read(len(_LOG_PREFIX))
    if data == _LOG_PREFIX.encode():
        return chain([data + file.readline(limits.MAX_FILE_BYTES)], file)
    data += file.read(limits.MAX_FILE_BYTES + 1)
    limits.check_limit(len(data), limits.MAX_FILE_BYTES, "bytes")
    if data.startswith(_OLE_SIGNATURE):
        raise Refused(
            "The file is an xls file or has a password. Save it as xlsx or CSV without a password.",
            "invalid_file",
        )
    if data.startswith(_ZIP_SIGNATURE) or (data and suffix == ".xlsx"):
        from atmem_sdk.files.xlsx_reader import read_xlsx  # Only workbooks need calamine.

        grid = read_xlsx(data, options.sheet, notes)
    else:
        text = decode_text(data, options.encoding, notes)
        if text.startswith(_LOG_PREFIX):  # PowerShell's `>` re-encodes a log as UTF-16.
            return text.encode().splitlines(keepends=True)
        if suffix in (".json", *_JSON_LINES_SUFFIXES) or _JSON_START.match(text):
            if options.header_row or options.last_row or options.delimiter:
                raise Refused(
                    f"{format_option('header_row')}, {format_option('last_row')} and "
                    f"{format_option('delimiter')} do not apply to a JSON file.",
                    "invalid_file",
                )
            return read_json(text, options.sheet, is_json_lines=suffix in _JSON_LINES_SUFFIXES)
        grid = read_csv(text, options.delimiter)
    return extract_rows(grid, notes, options.id_field, options.header_row, options.last_row)
