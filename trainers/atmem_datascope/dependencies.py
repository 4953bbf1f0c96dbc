"""Checks for the `datascope` extra. The text-only phone and the demo work without it."""

from functools import cache
from importlib.util import find_spec

from atmem_sdk import MissingExtra

_REQUIRED_MODULES = ("PIL", "jinja2", "fontpkg_roboto", "font_font_awesome")


@cache
def require_datascope_extra() -> None:
    """Check that the packages for screenshots, web pages and reports are installed.

    Raises:
        MissingExtra: The `datascope` extra is not installed.
    """
    if not all(map(find_spec, _REQUIRED_MODULES)):
        raise MissingExtra("datascope")
