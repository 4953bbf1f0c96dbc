"""Error responses, and their HTTP status codes."""

from typing import Literal, TypeAlias

from msgspec import Struct

from atmem_sdk.errors import AtmemError, DamagedLog, RefusalCode, Refused, TaskNotFound
from atmem_sdk.logger import logger

ErrorType: TypeAlias = Literal[
    "bad_request",
    "unauthorized",
    "forbidden",
    "read_only",
    "not_found",
    "wrong_method",
    "too_slow",
    "refused",
    "too_large",
    "damaged",
    "unavailable",
]
HTTP_STATUS_CODES: dict[ErrorType, int] = {
    "bad_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "read_only": 403,
    "not_found": 404,
    "wrong_method": 405,
    "too_slow": 408,
    "refused": 409,
    "too_large": 413,
    "damaged": 500,
    "unavailable": 503,
}


class ErrorResponse(Struct, frozen=True, omit_defaults=True):
    """The cause of a failure. If `error` is `refused`, `code` identifies the violated rule."""

    error: ErrorType
    message: str
    code: RefusalCode | None = None


class HttpError(AtmemError):
    """An error that the server detects itself, such as an invalid token or query."""

    def __init__(self, error_type: ErrorType, message: str) -> None:
        super().__init__(message)
        self.body = ErrorResponse(error_type, message)


def translate_error(error: AtmemError) -> ErrorResponse:
    """Convert `error` to a response body. The database's location is logged and never sent."""
    if isinstance(error, HttpError):
        return error.body
    if isinstance(error, Refused):
        return ErrorResponse("refused", str(error), error.code)
    if isinstance(error, TaskNotFound):
        return ErrorResponse("not_found", "There is no task of that name in this namespace.")
    logger.error("%s", error)
    if isinstance(error, DamagedLog):
        return ErrorResponse("damaged", str(error))
    return ErrorResponse(
        "unavailable",
        "The database is unavailable; the server's log has the cause. A write may have been "
        "applied, so retry it with the same Idempotency-Key.",
    )
