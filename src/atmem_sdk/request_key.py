"""Builds the idempotency key of a write, which includes a digest of the call's arguments."""

import hashlib

import msgspec

from atmem_sdk.errors import Refused
from atmem_sdk.store.catalog import require_name
from atmem_sdk.store.replica import RequestKey


def build_request_key(name: str | None, request: object) -> RequestKey | None:
    """Return the key for a call, or None if `name` is None. The digest is stored in the log."""
    if name is None:
        return None
    try:
        encoded = msgspec.json.encode(request, enc_hook=_encode_object, order="deterministic")
    except (TypeError, ValueError, RecursionError) as error:
        raise Refused(f"The update cannot be stored: {error}.", "invalid_values") from None
    return RequestKey(
        require_name("idempotency key", name), hashlib.sha256(encoded).hexdigest()[:24]
    )


def _encode_object(value: object) -> object:
    return repr(value) if isinstance(value, str | float) else vars(value)
