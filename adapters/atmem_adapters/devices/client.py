"""The HTTP client for the server that controls one device."""

from typing import Any, TypeVar

import httpx
import msgspec

from atmem_sdk import AtmemError

T = TypeVar("T")

TIMEOUT = httpx.Timeout(300, connect=10)
MAX_RESPONSE_BYTES = 256 * 2**20


class DeviceError(AtmemError):
    """A device or its server failed. This is never scored as the agent's failure."""


class InternalServerError(DeviceError):
    """The server returned status 500, which it also does for an action that it cannot perform."""


class DeviceClient:
    """Calls one device's server. It never retries, since a timed-out tap may have been performed.

    Attributes:
        redacted_url: The server's URL without credentials, for error messages.
    """

    def __init__(self, url: httpx.URL) -> None:
        self.redacted_url = str(url.copy_with(userinfo=b""))
        # Uvicorn closes the connection after an exception, and reusing it would race with that.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._http_client = httpx.Client(base_url=url, timeout=TIMEOUT, limits=limits)

    def fetch_json(
        self, route: str, response_type: type[T], body: Any = None, **query: str | int
    ) -> T:
        """Call `send_request`, and decode the response body as `response_type`."""
        try:
            return msgspec.json.decode(self.send_request(route, body, **query), type=response_type)
        except (ValueError, RecursionError) as error:
            raise self.build_response_error(route, error) from None

    def send_request(self, route: str, body: Any = None, **query: str | int) -> bytes:
        """Send one request and return the response body.

        Args:
            route: The method and path, such as `GET /health`.
            body: The request body, which is encoded as JSON.
            **query: The query parameters.

        Raises:
            InternalServerError: The status is 500.
            DeviceError: The request failed, or the response exceeds `MAX_RESPONSE_BYTES`.
        """
        method, path = route.split()
        content = bytearray()
        try:
            with self._http_client.stream(method, path, params=query, json=body) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_RESPONSE_BYTES:
                        cause = f"it has over {MAX_RESPONSE_BYTES:,} bytes"
                        raise self.build_response_error(route, cause)
        except httpx.RequestError as error:
            cause = f"{type(error).__name__}: {error}"
            raise DeviceError(f"{self.redacted_url} did not answer {route} ({cause}).") from None
        if not response.is_success:
            error_type = InternalServerError if response.status_code == 500 else DeviceError
            excerpt = " ".join(content[:300].decode(errors="replace").split())
            raise error_type(
                f"{self.redacted_url} answered {route} with {response.status_code}: {excerpt}"
            )
        return bytes(content)

    def build_response_error(self, route: str, cause: object) -> DeviceError:
        """Return the error for a response to `route` that is invalid because of `cause`."""
        return DeviceError(f"Invalid response from {self.redacted_url} to {route}: {cause}.")

    def close(self) -> None:
        """Close the HTTP connections."""
        self._http_client.close()
