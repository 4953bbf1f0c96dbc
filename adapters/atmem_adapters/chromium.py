"""Finds and launches Chromium."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from atmem_sdk import AtmemError, MissingExtra

if TYPE_CHECKING:
    from playwright.sync_api import Browser

_EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
_LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


def find_chromium() -> str | None:
    """Return `ATMEM_CHROMIUM`, or else the first Chromium executable on `PATH`, or None."""
    paths = filter(None, map(shutil.which, _EXECUTABLE_NAMES))
    return os.environ.get("ATMEM_CHROMIUM") or next(paths, None)


@contextmanager
def launch_chromium() -> Iterator["Browser"]:
    """Launch a headless browser that can connect only to loopback addresses.

    Playwright's own Chromium is used if `find_chromium` finds none.

    Raises:
        MissingExtra: The `miniwob` extra, which provides Playwright, is not installed.
        AtmemError: The browser failed to start.
    """
    try:
        from playwright.sync_api import Error, sync_playwright
    except ImportError as error:
        raise MissingExtra("miniwob") from error
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(
                executable_path=find_chromium(), args=[_LOOPBACK_ONLY]
            )
        except Error as error:
            raise AtmemError(
                f"Cannot start Chromium: {error.message.splitlines()[0]}. Install it, run "
                "`playwright install chromium`, or set ATMEM_CHROMIUM to its path."
            ) from None
        with browser:
            yield browser
