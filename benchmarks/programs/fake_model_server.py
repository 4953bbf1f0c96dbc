"""A chat completions server whose replies are scripted in each request. It prints its URL.

A request contains `REPLIES(...)`, as written by `servers.encode_scripted_replies`. The number of
assistant messages after that text selects the reply. A streamed reply has one word per chunk.
"""

import base64
import json
import re
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

SECONDS_PER_WORD = 0.005
SCRIPT_PREFIX = b"REPLIES("
COMMON_FIELDS = {"id": "chatcmpl-1", "created": 1, "model": "m"}
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


def generate_deltas(message: dict[str, str]) -> Iterator[dict[str, Any]]:
    for field, text in message.items():
        for word in re.findall(r"\s*\S+", text):
            time.sleep(SECONDS_PER_WORD)
            yield {"index": 0, "delta": {field: word}, "finish_reason": None}
    yield {"index": 0, "delta": {}, "finish_reason": "stop"}


class CompletionHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        start = body.rindex(SCRIPT_PREFIX) + len(SCRIPT_PREFIX)
        is_streamed, replies = json.loads(base64.b64decode(body[start : body.index(b")", start)]))
        message = replies[min(body.count(b'"assistant"', start), len(replies) - 1)]
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if is_streamed else "application/json")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        if is_streamed:
            for choice in generate_deltas(message):
                chunk = COMMON_FIELDS | {"object": "chat.completion.chunk", "choices": [choice]}
                self.write_chunk(f"data: {json.dumps(chunk)}\n\n")
            self.write_chunk("data: [DONE]\n\n", is_last=True)
        else:
            choice = {
                "index": 0,
                "message": {"role": "assistant"} | message,
                "finish_reason": "stop",
            }
            completion = {"object": "chat.completion", "choices": [choice], "usage": USAGE}
            self.write_chunk(json.dumps(COMMON_FIELDS | completion), is_last=True)

    def write_chunk(self, text: str, is_last: bool = False) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(text), text.encode()) + b"0\r\n\r\n" * is_last)

    def log_message(self, format: str, *args: Any) -> None:
        pass


with ThreadingHTTPServer(("127.0.0.1", 0), CompletionHandler) as server:
    print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
    server.serve_forever()
