"""A loopback proxy that applies the same sampling settings and limits to every condition.

It counts calls and tokens in the parent process, so a SIGKILL of the agent loses no count.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx
import msgspec

REPLY_TIMEOUT_SECONDS = 3600


class Usage(msgspec.Struct):
    """Totals over a run. `input_tokens` includes those that the server read from its cache."""

    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass
class Meter:
    """Forwards chat completion requests at temperature 0, with `OPENAI_API_KEY` if it is set.

    Attributes:
        base_url: The model server's OpenAI-compatible URL.
        max_model_calls: Requests after this many receive HTTP 400.
        max_output_tokens: The limit on one reply, for a request that sets none.
        transcript_path: The JSON Lines file that receives each request and its response.
        usage: The totals so far.
        server_error: Why the latest request got no response from the model, if it got none.
            A rejection of the request's content, such as a context overflow, does not count.
    """

    base_url: str
    max_model_calls: int
    max_output_tokens: int
    transcript_path: Path
    usage: Usage = field(default_factory=Usage)
    server_error: str | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def forward_request(self, body: dict[str, Any]) -> httpx.Response:
        """Send `body` to the model server, record its usage and return the buffered response."""
        with self._lock:
            if self.usage.model_calls >= self.max_model_calls:
                return _build_error(400, f"Reached max_model_calls={self.max_model_calls}.")
            self.usage.model_calls += 1
        body = body | {"temperature": 0}
        if not (body.get("max_tokens") or body.get("max_completion_tokens")):
            body["max_completion_tokens"] = self.max_output_tokens
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True}
        response = self._post_request(body)
        self._record_response(body, response)
        return response

    def _post_request(self, body: dict[str, Any]) -> httpx.Response:
        url = f"{self.base_url.rstrip('/')}/chat/completions"
        api_key = os.environ.get("OPENAI_API_KEY")
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        try:
            return httpx.post(url, json=body, headers=headers, timeout=REPLY_TIMEOUT_SECONDS)
        except httpx.TransportError as error:
            return _build_error(502, f"POST {url} failed: {error!r}")

    def _record_response(self, body: dict[str, Any], response: httpx.Response) -> None:
        usage = _parse_usage(response)
        is_unavailable = response.status_code in (401, 403, 404, 429, 502, 503, 504)
        with self._lock, self.transcript_path.open("a", encoding="utf-8") as transcript:
            self.server_error = response.text if is_unavailable else None
            self.usage.input_tokens += usage.get("prompt_tokens", 0)
            self.usage.output_tokens += usage.get("completion_tokens", 0)
            print(json.dumps({"request": body, "response": response.text}), file=transcript)


@contextmanager
def serve_meter(meter: Meter) -> Iterator[str]:
    """Serve `meter` on an unused loopback port, and yield its base URL."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            response = meter.forward_request(body)
            self.send_response(response.status_code)
            self.send_header("content-type", response.headers.get("content-type", "text/plain"))
            self.send_header("content-length", str(len(response.content)))
            self.end_headers()
            self.wfile.write(response.content)

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def _parse_usage(response: httpx.Response) -> dict[str, Any]:
    if not response.is_success:
        return {}
    if "text/event-stream" not in response.headers.get("content-type", ""):
        return response.json().get("usage") or {}
    events = [line.removeprefix("data:").strip() for line in response.text.split("\n")]
    chunks = [json.loads(event) for event in events if event.startswith("{")]
    return next((chunk["usage"] for chunk in reversed(chunks) if chunk.get("usage")), {})


def _build_error(status_code: int, message: str) -> httpx.Response:
    return httpx.Response(status_code, json={"error": {"message": message}})
