"""Reading and validation of a request's query, idempotency key and body."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from starlette.requests import Request

from atmem_sdk.server.errors import HttpError
from atmem_sdk.state import limits, values

MAX_BODY_BYTES = 8 * 2**20
BODY_TIMEOUT_SECONDS = 60
MAX_KEY_CHARS = 255
_LARGE_BODY_BYTES = 64 * 2**10
_MAX_CONCURRENT_LARGE_BODIES = 2


class BodyReader:
    """Reader that limits concurrent large bodies, which take far more memory once decoded."""

    def __init__(self) -> None:
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_LARGE_BODIES)

    @asynccontextmanager
    async def read_body(
        self, request: Request, content_length: str | None
    ) -> AsyncIterator[bytearray]:
        """Yield the body of `request`. A large body holds the semaphore until the block exits.

        Raises:
            HttpError: The body exceeds `MAX_BODY_BYTES` or `BODY_TIMEOUT_SECONDS`.
        """
        _check_body_size(int(content_length or 0))
        body, is_acquired = bytearray(), False
        try:
            try:
                async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                    async for chunk in request.stream():
                        _check_body_size(len(body) + len(chunk))
                        body += chunk
                        if len(body) > _LARGE_BODY_BYTES and not is_acquired:
                            is_acquired = await self._semaphore.acquire()
            except TimeoutError:
                message = f"The body was not read within {BODY_TIMEOUT_SECONDS} seconds. Retry."
                raise HttpError("too_slow", message) from None
            yield body
        finally:
            if is_acquired:
                self._semaphore.release()


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        message = f"The body exceeds the maximum of {MAX_BODY_BYTES:,} bytes. Split the request."
        raise HttpError("too_large", message)


def decode_body(body: bytearray, body_type: type) -> Any:
    """Decode a JSON body as `body_type`, or raise `HttpError`. An empty body is `{}`."""
    try:
        return _get_decoder(body_type)(body or b"{}")
    except RecursionError:
        cause = f"it nests too deeply. The maximum depth of an item's values is {limits.MAX_DEPTH}"
    except ArithmeticError:
        cause = "a number is out of range"
    except ValueError as error:
        cause = str(error)[:300]
    message = f"Invalid body: {cause}. Its fields: {_format_field_names(body_type)}."
    raise HttpError("bad_request", message)


@cache
def _get_decoder(body_type: type) -> Callable[[bytes | bytearray], Any]:
    return msgspec.json.Decoder(body_type, float_hook=values.read_number).decode


def validate_idempotency_key(key: str | None) -> str | None:
    """Return the value of the Idempotency-Key header, or raise `HttpError` if it is invalid."""
    if key is not None and not (0 < len(key) <= MAX_KEY_CHARS and key.isprintable()):
        message = f"Idempotency-Key must have 1 to {MAX_KEY_CHARS} printable characters."
        raise HttpError("bad_request", message)
    return key


def decode_query(query: bytes, query_type: type) -> Any:
    """Decode a query string as `query_type`, or raise `HttpError`."""
    try:
        pairs = parse_qsl(query.decode(), keep_blank_values=True, errors="strict")
        if len(parameters := dict(pairs)) < len(pairs):
            raise ValueError("a parameter is given twice")
        return msgspec.convert(parameters, query_type, strict=False)
    except ValueError as error:
        cause = str(error).replace("`$.", "`")[:300]
        message = f"Invalid query: {cause}. Its parameters: {_format_field_names(query_type)}."
        raise HttpError("bad_request", message) from None


def _format_field_names(struct_type: type) -> str:
    return ", ".join(field.name for field in msgspec.structs.fields(struct_type)) or "none"
