"""Size limits of an imported file. The limits of a task also apply."""

from atmem_sdk.errors import Refused

MAX_FILE_BYTES = 128 * 2**20
MAX_ROWS = 1_100_000
"""The maximum row count, including empty rows. A spreadsheet can save 1,048,576."""
MAX_CELLS = 12_000_000
MAX_UNCOMPRESSED_BYTES = 512 * 2**20
"""The maximum total size of the parts of an xlsx file."""
MAX_COMPRESSION_RATIO = 200
"""The maximum ratio of an xlsx file whose uncompressed size exceeds 16 MiB."""


def check_limit(count: int, max_count: int, unit: str) -> None:
    """Raise `Refused` if `count` exceeds `max_count`. `unit` is a plural noun, such as "rows"."""
    if count > max_count:
        raise Refused(
            f"The file has more than {max_count:,} {unit}, which is the maximum. Split the file.",
            "limit_exceeded",
        )
