"""An HTTP server for one phone, on the loopback interface and under a secret random path."""

import hashlib
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta, Struct

from atmem_datascope.dependencies import require_datascope_extra
from atmem_sdk import AtmemError
from atmem_sdk.agent import Action

if TYPE_CHECKING:
    from atmem_datascope.environment import PhoneEnvironment

MAX_REQUEST_BYTES = 64 * 1024
_STALE_SCREEN_MESSAGE = "The screen had changed, so nothing was done. This is how it looks now."


class _ActionRequest(Struct):
    """A POST body. `screen` is the digest of the screen to which the actions' indexes refer."""

    screen: str
    actions: Annotated[list[Action], Meta(max_length=32)]


class _PhoneSite:
    def __init__(self, environment: "PhoneEnvironment") -> None:
        require_datascope_extra()
        import jinja2

        from atmem_datascope.phone.web.assets import (
            build_content_security_policy,
            build_phone_script,
            build_phone_style,
            read_asset,
        )

        self._environment, self._lock = environment, threading.Lock()
        self.root_path = f"/{secrets.token_urlsafe(16)}/"
        script = build_phone_script() + read_asset(__package__, "page.js")
        template = jinja2.Template(read_asset(__package__, "page.html"))
        self.page_html: bytes = template.render(style=build_phone_style(), script=script).encode()
        self.content_security_policy = (
            f"{build_content_security_policy(script)}; connect-src 'self'; frame-ancestors 'none'"
        )

    def handle_state_request(self, request: _ActionRequest | None = None) -> bytes:
        """Perform the actions of `request` until one has no effect. Return the state as JSON."""
        with self._lock:
            message = None
            if request and request.screen != self._compute_screen_digest():
                message = _STALE_SCREEN_MESSAGE
            elif request:
                message = next(filter(None, map(self._environment.act, request.actions)), None)
            goal, tree = self._environment.goal, self._environment.phone.tree
            state = {
                "goal": goal,
                "tree": tree,
                "screen": self._compute_screen_digest(),
                "message": message,
            }
            return msgspec.json.encode(state)

    def _compute_screen_digest(self) -> str:
        return hashlib.sha256(self._environment.phone.tree.text().encode()).hexdigest()[:16]


class _RequestHandler(BaseHTTPRequestHandler):
    timeout = 30

    def __init__(self, site: _PhoneSite, *connection: Any) -> None:
        self._site = site
        with suppress(ConnectionError):
            super().__init__(*connection)

    def do_GET(self) -> None:
        if self._is_authorized_request(""):
            self._send_body(HTTPStatus.OK, self._site.page_html, "text/html")
        elif self._is_authorized_request("state"):
            self._send_body(HTTPStatus.OK, self._site.handle_state_request(), "application/json")
        else:
            self._send_forbidden()

    def do_POST(self) -> None:
        if not self._is_authorized_request("state"):
            return self._send_forbidden()
        try:
            if (
                not 0
                <= (length := int(self.headers.get("Content-Length", "")))
                <= MAX_REQUEST_BYTES
            ):
                raise ValueError(f"it may have at most {MAX_REQUEST_BYTES:,} bytes")
            request = msgspec.json.decode(self.rfile.read(length), type=_ActionRequest)
        except (ValueError, RecursionError) as error:
            return self._send_body(HTTPStatus.BAD_REQUEST, f"Bad request: {error}.".encode())
        return self._send_body(
            HTTPStatus.OK, self._site.handle_state_request(request), "application/json"
        )

    def _is_authorized_request(self, relative_path: str) -> bool:
        """Return whether the request is for `relative_path`, with a loopback Host and Origin."""
        host = self.headers.get("Host", "")
        return (
            host.partition(":")[0] in ("127.0.0.1", "localhost")
            and self.headers.get("Origin", f"http://{host}") == f"http://{host}"
            and secrets.compare_digest(
                self.path.encode(), f"{self._site.root_path}{relative_path}".encode()
            )
        )

    def _send_forbidden(self) -> None:
        self._send_body(
            HTTPStatus.FORBIDDEN, b"Open the exact address that the phone was served at."
        )

    def _send_body(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", self._site.content_security_policy)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Disable request logging, which would expose the secret path."""


@contextmanager
def serve(environment: "PhoneEnvironment", port: int = 0) -> Iterator[str]:
    """Serve a phone as a web page for the duration of the context.

    Args:
        environment: The environment that receives the browser's actions.
        port: The port on 127.0.0.1. The default, 0, selects a free port.

    Yields:
        The page's URL.

    Raises:
        AtmemError: The port cannot be bound.
    """
    site = _PhoneSite(environment)
    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), partial(_RequestHandler, site))
    except OSError as error:
        raise AtmemError(f"Cannot listen on port {port}: {error.strerror}.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{site.root_path}"
        finally:
            server.shutdown()
