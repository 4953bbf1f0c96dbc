"""Parses a database's location, and formats it without its password."""

import os
import re
from contextlib import suppress
from typing import TypeAlias

import sqlalchemy as sa

from atmem_sdk.errors import StoreError

Location: TypeAlias = str | os.PathLike[str] | sa.URL | sa.Engine

# A mistyped server URL must not become the name of a new SQLite file.
_SERVER_URL_PATTERN = re.compile(
    r"://|(^|\s)(password|dbname|host)\s*=|^postgres(ql)?(\+\w+)?(:|//)|\w\w:[^/\\]*@"
)


def parse_location(location: Location) -> sa.URL:
    """Return the URL of `location`. Raises `StoreError` if it is empty or malformed."""
    if isinstance(location, sa.URL | sa.Engine):
        return location if isinstance(location, sa.URL) else location.url
    text = os.fspath(location)
    if not text:
        raise StoreError('The database\'s path is empty. Give a path, a URL or ":memory:".')
    if not _SERVER_URL_PATTERN.search(text):
        return sa.URL.create("sqlite", database=text)
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(text)
        # After an unescaped @, the rest of a password would be printed as the host.
        if url.password is None or "@" not in f"{url.host}{url.database}{url.query}":
            return url
    raise StoreError(
        "Cannot read the database URL. Its form is postgresql://user:password@host:port/name, "
        "with special characters in the password percent-encoded."
    )


def format_url(url: sa.URL) -> str:
    """Return the path of a SQLite database, or else the URL without its password."""
    if url.get_backend_name() == "sqlite":
        return url.database or ":memory:"
    return url.set(query={}).render_as_string()  # The query can contain a password too.
