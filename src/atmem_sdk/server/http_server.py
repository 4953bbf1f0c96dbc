"""The listening socket and the uvicorn configuration that the service and the proxy share."""

import gc
import ipaddress
import logging
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from atmem_sdk.errors import AtmemError

MAX_HEADER_BYTES = 64 * 2**10


def create_listener(host: str, port: int) -> socket.socket:
    """Return a TCP socket that listens on `host` and `port`, or raise `AtmemError`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise AtmemError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    """Return whether `listener` is bound to a loopback address."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def get_local_url(listener: socket.socket) -> str:
    """Return the URL at which a client on this machine can reach `listener`."""
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://{f'[{address}]' if ':' in address else address}:{port}"


def run_server(app: ASGIApp, listener: socket.socket, **settings: Any) -> None:
    """Configure this process's logging and garbage collection, then serve until a signal."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # With the default threshold, pending requests reach the oldest generation and trigger full
    # collections.
    gc.freeze()
    gc.set_threshold(20_000)
    create_server(app, **settings).run([listener])


def create_server(app: ASGIApp, **settings: Any) -> uvicorn.Server:
    """Return a uvicorn server for `app`. `settings` are passed to `uvicorn.Config`."""
    config = uvicorn.Config(
        app,
        http=_HeaderLimitProtocol,
        ws="none",
        log_level="warning",
        access_log=False,  # Query strings can contain API keys and search text.
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # Longer than a load balancer's, which should close first.
        **settings,
    )
    return uvicorn.Server(config)


class _HeaderLimitProtocol(HttpToolsProtocol):
    """HTTP protocol that limits headers and trailers, which httptools buffers without a limit."""

    _buffered_bytes = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._buffered_bytes += len(data)
        super().data_received(data)
        if self._buffered_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers exceed the maximum of {MAX_HEADER_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._buffered_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._buffered_bytes = 0
        super().on_body(body)
