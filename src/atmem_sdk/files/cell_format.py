"""Conversion of xlsx cell values to their displayed text, without rounding any digit."""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial

NumberFormatter = Callable[[float], str]

BUILT_IN_FORMAT_CODES = {
    **dict.fromkeys(("2", "4", "7", "8", "39", "40", "43", "44"), "0.00"),
    "9": "0%",
    "10": "0.00%",
}
"""The built-in number formats that add zeros or a percent sign, by `numFmtId`."""

_FORMAT_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[[^]]*\]|[_*].|(.)')


def format_cell(value: object) -> str:
    """Convert a cell value from calamine to text. Dates and times use ISO 8601 order."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float | int):
        return _format_general(value)
    if isinstance(value, datetime | time):
        return value.isoformat(timespec="milliseconds").replace("T", " ").removesuffix(".000")
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(getattr(value, "value", value))  # An error, such as #N/A.


def _format_general(number: float) -> str:
    """Format with a spreadsheet's 15 significant digits, so that 0.1 + 0.2 is 0.3."""
    if number % 1 == 0 and abs(number) <= 2**53:
        return str(int(number))
    text = f"{number:.15g}"
    return f"{Decimal(text):f}" if "e-0" in text else text


def parse_number_format(code: str) -> NumberFormatter | None:
    """Return the formatter for a format code, or None if `format_cell` is sufficient."""
    template: list[str | None] = []  # Literal text, and None for each digit placeholder.
    pattern = ""
    for quoted, escaped, symbol in _FORMAT_TOKEN.findall(code):
        if symbol == ";":
            break
        pattern += symbol
        template.append(None if symbol == "0" else quoted + escaped + symbol)
    if re.search(r"[A-Za-z/@]", pattern):
        return None
    integer_part, _, fraction = pattern.partition(".")
    min_digits, min_decimals = integer_part.count("0"), fraction.count("0")
    if min_digits > 1 and not re.search(r"[#?.,%]", pattern):
        return partial(_format_template, template, min_digits)
    if min_digits > 1 or min_decimals or "%" in pattern:
        return partial(_format_padded, min_digits, min_decimals, "%" if "%" in pattern else "")
    return None


def _format_padded(min_digits: int, min_decimals: int, percent_sign: str, number: float) -> str:
    text = _format_general(abs(number) * 100 if percent_sign else abs(number))
    if "e" not in text:
        integer_part, _, fraction = text.partition(".")
        text = f"{integer_part.zfill(min_digits)}.{fraction.ljust(min_decimals, '0')}"
    return f"{'-' if number < 0 else ''}{text.removesuffix('.')}{percent_sign}"


def _format_template(template: list[str | None], min_digits: int, number: float) -> str:
    """Apply a code such as `000` or `"INV-"00-00`. Excess digits go in the first placeholder."""
    text = _format_padded(min_digits, 0, "", number)
    if not text.isdigit():
        return text
    leading_length = len(text) - min_digits + 1
    digit_groups = iter([text[:leading_length], *text[leading_length:]])
    return "".join(next(digit_groups) if part is None else part for part in template).strip()
