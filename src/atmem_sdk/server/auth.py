"""Authorization of requests by Host header, browser origin and bearer token."""

import asyncio
import ipaddress
import re
import time
from collections.abc import Collection, Mapping
from functools import lru_cache

from atmem_sdk.memory import TOKEN_CACHE_SECONDS, TOKEN_PATTERN, Memory, Token
from atmem_sdk.server.errors import HttpError

_TOKEN_WITH_SEPARATOR = re.compile(rf"({TOKEN_PATTERN.pattern})\+?".encode())


class RequestAuthorizer:
    """The access checks that the service and the proxy share. A failed check raises `HttpError`.

    Args:
        memory: The database that stores the tokens.
        allowed_hosts: The accepted Host names, in addition to `localhost` and IP addresses.
    """

    def __init__(self, memory: Memory, allowed_hosts: Collection[str] = ()) -> None:
        self._memory = memory
        self._allowed_hosts = {_parse_hostname(host) for host in allowed_hosts}
        self._token_cache: dict[str, asyncio.Future[Token | None]] = {}
        self._cache_expires_at = 0.0

    def check_host(self, headers: Mapping[str, str]) -> None:
        """Reject an unknown Host name. This prevents DNS rebinding, which needs a domain name."""
        host = headers.get("host", "")
        if not _is_localhost_or_ip(host) and _parse_hostname(host) not in self._allowed_hosts:
            message = "The Host is not allowed. Use an IP address, or add it with --allow-host."
            raise HttpError("forbidden", message)

    def check_origin(self, headers: Mapping[str, str], *, allow_same_origin: bool) -> None:
        """Reject a request from a web page, unless it is same-origin and `allow_same_origin`."""
        fetch_site, origin = headers.get("sec-fetch-site"), headers.get("origin")
        if fetch_site is None and origin is None:
            return
        if not allow_same_origin:
            raise HttpError("forbidden", "This server does not accept requests from a web page.")
        if fetch_site is None:  # Browsers send Sec-Fetch-Site only over HTTPS and to loopback.
            origin_host = str(origin).partition("://")[2]
            is_same_origin = (
                origin_host == headers.get("host")
                or _parse_hostname(origin_host) in self._allowed_hosts
            )
        else:
            is_same_origin = fetch_site in ("same-origin", "none")
        if not is_same_origin:
            raise HttpError("forbidden", "This server does not accept cross-origin requests.")

    async def authenticate_token(self, secret: str, *, is_write: bool) -> Token:
        """Return the token that has `secret`. Reject a read-only token if `is_write`.

        Lookups are cached, and `Memory.revoke_token` waits for the cache to expire.
        """
        if (now := time.monotonic()) >= self._cache_expires_at:
            self._token_cache, self._cache_expires_at = {}, now + TOKEN_CACHE_SECONDS
        lookup = self._token_cache.get(secret)
        if lookup is None and TOKEN_PATTERN.fullmatch(secret):
            loop = asyncio.get_running_loop()
            lookup = loop.run_in_executor(None, self._memory.find_token, secret)
            self._token_cache[secret] = lookup
        if lookup is None or (token := await asyncio.shield(lookup)) is None:
            raise HttpError(
                "unauthorized",
                "The token is missing, invalid or revoked. Run `atmem-sdk tokens create`.",
            )
        if is_write and token.read_only:
            raise HttpError("read_only", f"The token {token.name!r} is read-only.")
        return token


def extract_token(headers: list[tuple[bytes, bytes]]) -> tuple[str, list[tuple[bytes, bytes]]]:
    """Find a token in any header, written as `TOKEN` or `TOKEN+API_KEY`.

    Returns:
        The token, or "" if there is none, and the headers with the token removed.
    """
    secret, remaining_headers = "", []
    for name, value in headers:
        if match := _TOKEN_WITH_SEPARATOR.search(value):
            secret, value = match[1].decode(), _TOKEN_WITH_SEPARATOR.sub(b"", value).strip()
        if not (match and value.lower() in (b"", b"bearer")):
            remaining_headers.append((name, value))
    return secret, remaining_headers


def _parse_hostname(host: str) -> str:
    return re.sub(r":\d*\Z", "", host).strip("[]").lower()


@lru_cache(64)
def _is_localhost_or_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(_parse_hostname(host))
    except ValueError:
        return _parse_hostname(host) == "localhost"
    return True
