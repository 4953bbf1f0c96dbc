"""Encodes a struct into an opaque reply field, which agents send back unchanged.

Agents store these fields in their histories, so each payload is a stored format.
"""

import base64
from typing import TypeVar

import msgspec

from atmem_adapters.clients.provider import UnsupportedRequestError
from atmem_sdk.state import values

T = TypeVar("T")

_PREFIX, _VERSION = "atmem.", "1"


def encode_payload(payload: object) -> str:
    return f"{_PREFIX}{_VERSION}.{base64.b64encode(values.encode(payload)).decode()}"


def is_payload(field: object) -> bool:
    return isinstance(field, str) and field.startswith(_PREFIX)


def decode_payload(field: str, payload_type: type[T]) -> T:
    version, _, encoded = field.removeprefix(_PREFIX).partition(".")
    if version != _VERSION:
        raise UnsupportedRequestError("A newer atmem-sdk wrote this history. Upgrade atmem-sdk.")
    decoder = msgspec.json.Decoder(payload_type, float_hook=values.read_number)
    try:
        return decoder.decode(base64.b64decode(encoded, validate=True))
    except ValueError:
        message = "A signature or encrypted_content field was changed. Send it as it was received."
        raise UnsupportedRequestError(message) from None
