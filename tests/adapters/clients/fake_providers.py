"""A fake server for both providers' APIs, with scripted replies and their documented validation.

The shapes follow the types of the `openai` and `anthropic` packages. The check on thinking blocks
follows Anthropic's page "Prefix checks on thinking blocks": a block is valid only after the system
prompt, tools and messages that preceded it, and after the thinking block that it followed.
Cache markers are ignored, and the oldest thinking blocks may be dropped.
"""

import hashlib
import itertools
import json
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SIGNATURE_ERROR = (
    "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
)
THINKING_TYPES = ("thinking", "redacted_thinking")
ids = itertools.count()


@dataclass
class ScriptedReply:
    """A reply. Each call is a name and its arguments; `computer` is the provider's built-in tool.

    A stream pauses before its last three events until `resume_event` is set.
    """

    text: str = ""
    calls: list = field(default_factory=list)
    think: bool = True
    truncated: bool = False
    on_request: object = None
    resume_event: object = None
    reasoning: str = ""


@dataclass
class RawResponse:
    status: int
    body: bytes
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})


class InvalidRequestError(Exception):
    pass


def require(condition, message):
    if not condition:
        raise InvalidRequestError(message)


def split_tokens(text):
    return [text[start : start + 5] for start in range(0, len(text), 5)]


def encode_arguments(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def require_strict(schema):
    if "properties" in schema or schema.get("type") == "object":
        require(schema.get("additionalProperties") is False, "additionalProperties must be false")
        require(set(schema["required"]) == set(schema["properties"]), "every key must be required")
        for part in schema["properties"].values():
            require_strict(part)


class FakeChatApi:
    def validate_request(self, body):
        pending_ids = set()
        for message in body["messages"]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in pending_ids, "a tool message answers no call")
                pending_ids.remove(message["tool_call_id"])
            else:
                require(not pending_ids, "tool_calls must be followed by tool messages")
                pending_ids = {call["id"] for call in message.get("tool_calls") or []}
                for call in message.get("tool_calls") or []:
                    json.loads(encode_arguments(call["function"]["arguments"]))
        require(not pending_ids, "tool_calls must be followed by tool messages")
        if (format_spec := body.get("response_format", {}).get("json_schema", {})).get("strict"):
            require_strict(format_spec["schema"])

    def build_reply(self, body, scripted):
        message = {"role": "assistant", "content": scripted.text or None}
        message |= {"reasoning_content": scripted.reasoning} if scripted.reasoning else {}
        if scripted.calls:
            message["tool_calls"] = [
                {
                    "id": f"call_{next(ids)}",
                    "type": "function",
                    "function": {"name": name, "arguments": encode_arguments(arguments)},
                }
                for name, arguments in scripted.calls
            ]
        end = "length" if scripted.truncated else "tool_calls" if scripted.calls else "stop"
        usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        return {
            "id": f"chatcmpl-{next(ids)}",
            "object": "chat.completion",
            "created": 1,
            "model": body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": end}],
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": 7}},
        }

    def iter_events(self, body, reply):
        [choice] = reply["choices"]
        deltas = [{"role": "assistant"}]
        for key in ("reasoning_content", "content"):
            deltas += [{key: token} for token in split_tokens(choice["message"].get(key) or "")]
        for index, call in enumerate(choice["message"].get("tool_calls", [])):
            first_delta = call | {"index": index, "function": call["function"] | {"arguments": ""}}
            deltas.append({"tool_calls": [first_delta]})
            for token in split_tokens(call["function"]["arguments"]):
                deltas.append({"tool_calls": [{"index": index, "function": {"arguments": token}}]})
        envelope = reply | {"object": "chat.completion.chunk", "usage": None}
        for delta in deltas:
            yield envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        end = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
        yield envelope | {"choices": [end]}
        if body.get("stream_options", {}).get("include_usage"):
            yield envelope | {"choices": [], "usage": reply["usage"]}


class FakeResponsesApi:
    def __init__(self):
        self.stored, self.contexts, self.next_item_ids = {}, {}, {}

    def get_context(self, body):
        raw_input = body["input"]
        items = (
            [{"role": "user", "content": raw_input}] if isinstance(raw_input, str) else raw_input
        )
        return self.contexts.get(body.get("previous_response_id"), []) + items

    def validate_request(self, body):
        items = self.get_context(body)
        calls, outputs = (
            sorted(item["call_id"] for item in items if item.get("type", "").endswith(end))
            for end in ("_call", "_call_output")
        )
        require(calls == outputs, "No tool output found for a call, or no call for an output.")
        for item, following in itertools.pairwise([*items, {}]):
            if item.get("type") == "reasoning":
                expected_id = self.next_item_ids[item["id"]]
                require(following.get("id") == expected_id, "reasoning without its following item")
        present = {item.get("id") for item in items}
        for reasoning, next_id in self.next_item_ids.items():
            require(next_id not in present or reasoning in present, "item without its reasoning")
        require("atmem." not in json.dumps(items), "encrypted content could not be verified")
        formats = [body.get("text", {}).get("format", {}), *body.get("tools", [])]
        for strict in (spec for spec in formats if spec.get("strict")):
            require_strict(strict.get("schema") or strict["parameters"])

    def build_reply(self, body, scripted):
        done = {"status": "completed"}
        part = {"type": "output_text", "text": scripted.text, "annotations": []}
        message = {"type": "message", "role": "assistant", "content": [part]}
        output = [message | done] if scripted.text else []
        for name, arguments in scripted.calls:
            call = {"type": "function_call", "name": name, "arguments": encode_arguments(arguments)}
            if name == "computer":
                call = {
                    "type": "computer_call",
                    "actions": [arguments],
                    "pending_safety_checks": [],
                }
            output.append(call | done | {"call_id": f"call_{next(ids)}"})
        output = [item | {"id": f"item_{next(ids)}"} for item in output]
        if scripted.think and output:
            summary = [{"type": "summary_text", "text": "Hm."}]
            output.insert(0, {"type": "reasoning", "id": f"rs_{next(ids)}", "summary": summary})
            output[0] |= {"encrypted_content": "gAAAA"} if body.get("store") is False else {}
            self.next_item_ids[output[0]["id"]] = output[1]["id"]
        reply = {
            "id": f"resp_{next(ids)}",
            "object": "response",
            "created_at": 1,
            "model": body["model"],
            "status": "incomplete" if scripted.truncated else "completed",
            "instructions": body.get("instructions"),
            "tools": body.get("tools", []),
            "text": body.get("text", {"format": {"type": "text"}}),
            "output": output,
            "usage": {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110},
        }
        self.stored[reply["id"]], self.contexts[reply["id"]] = (
            reply,
            self.get_context(body) + output,
        )
        return reply

    def iter_events(self, body, reply):
        yield {"type": "response.created", "response": reply | {"output": [], "usage": None}}
        for index, item in enumerate(reply["output"]):
            reference = {"output_index": index, "item_id": item["id"], "content_index": 0}
            if item["type"] == "message":
                [part] = item["content"]
                yield reference | {
                    "type": "response.output_item.added",
                    "item": item | {"content": []},
                }
                yield reference | {
                    "type": "response.content_part.added",
                    "part": part | {"text": ""},
                }
                for token in split_tokens(part["text"]):
                    delta = {"type": "response.output_text.delta", "delta": token, "logprobs": []}
                    yield reference | delta
            else:
                yield reference | {"type": "response.output_item.added", "item": item}
            yield reference | {"type": "response.output_item.done", "item": item}
        yield {"type": f"response.{reply['status']}", "response": reply}


def to_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def strip_cache_control(value):
    if isinstance(value, dict):
        return {
            k: strip_cache_control(v)
            for k, v in value.items()
            if k != "cache_control" and v is not None
        }
    return list(map(strip_cache_control, value)) if isinstance(value, list) else value


def compute_digest(value):
    return hashlib.sha256(
        json.dumps(strip_cache_control(value), sort_keys=True).encode()
    ).hexdigest()[:20]


class FakeMessagesApi:
    def verify_signatures(self, body):
        """Check every thinking block, and return the signature of the next."""
        prefix, last = [to_blocks(body.get("system", [])), body.get("tools", [])], None
        for i, message in enumerate(body["messages"]):
            for j, block in enumerate(to_blocks(message["content"])):
                if block["type"] not in THINKING_TYPES:
                    prefix.append([message["role"], block])
                    continue
                prefix_digest, _, previous_digest = block["signature"].partition(":")
                valid = prefix_digest == compute_digest(prefix) and last in (None, previous_digest)
                require(valid, f"messages.{i}.content.{j}: {SIGNATURE_ERROR}")
                last = prefix_digest
        return f"{compute_digest(prefix)}:{last}"

    def validate_request(self, body):
        self.verify_signatures(body)
        pending_ids = set()
        for role, turn in itertools.groupby(body["messages"], lambda message: message["role"]):
            contents = [to_blocks(message["content"]) for message in turn]
            require(all(contents), "messages must have non-empty content")
            blocks = list(itertools.chain(*contents))
            require(
                all(block.get("text", "x").strip() for block in blocks), "text must not be empty"
            )
            results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            require(sorted(results) == sorted(pending_ids), "each tool_use needs one tool_result")
            require(all("tool_use_id" in b for b in blocks[: len(results)]), "results come first")
            pending_ids = {block["id"] for block in blocks if block["type"] == "tool_use"}
            require(role != "system" or not pending_ids, "a system message follows a user message")
        roles = [message["role"] for message in body["messages"]]
        require(("system", "user") not in itertools.pairwise(roles), "misplaced system message")

    def build_reply(self, body, scripted):
        thinking = {
            "type": "thinking",
            "thinking": "Hm.",
            "signature": self.verify_signatures(body),
        }
        content = [thinking] * scripted.think + (
            [{"type": "text", "text": scripted.text}] if scripted.text else []
        )
        for name, arguments in scripted.calls:
            call = {
                "type": "tool_use",
                "id": f"toolu_{next(ids)}",
                "name": name,
                "input": arguments,
            }
            toolset_fields = {"name": "left_click", "toolset_name": "computer"}
            content.append(call | toolset_fields if name == "computer" else call)
        return {
            "id": f"msg_{next(ids)}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": "max_tokens"
            if scripted.truncated
            else "tool_use"
            if scripted.calls
            else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": 100, "output_tokens": 10, "service_tier": "standard"},
        }

    def iter_events(self, body, reply):
        initial = {
            "content": [],
            "stop_reason": None,
            "usage": reply["usage"] | {"output_tokens": 1},
        }
        yield {"type": "message_start", "message": reply | initial}
        yield {"type": "ping"}
        for index, block in enumerate(reply["content"]):
            texts = [key for key in ("text", "thinking", "signature") if key in block]
            empty = dict.fromkeys(texts, "") or {"input": {}}
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            deltas = [
                {"type": f"{key}_delta", key: token}
                for key in texts
                for token in ([block[key]] if key == "signature" else split_tokens(block[key]))
            ] or [
                {"type": "input_json_delta", "partial_json": token}
                for token in split_tokens(json.dumps(block["input"]))
            ]
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        end = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": end, "usage": {"output_tokens": 10}}
        yield {"type": "message_stop"}


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append((self.path, self.headers, b""))
        stored = self.server.apis["responses"].stored.get(self.path.rpartition("/responses/")[2])
        self.send_raw(
            RawResponse(200, json.dumps(stored or {"object": "list", "data": []}).encode())
        )

    def do_POST(self):
        content = self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append((self.path, self.headers, content))
        name, body = self.path.partition("?")[0].rpartition("/")[2], json.loads(content)
        api = self.server.apis[name]
        try:
            api.validate_request(body)
            require(self.server.script, "No scripted reply is left.")
        except (InvalidRequestError, ValueError) as exception:
            error = {"type": "invalid_request_error", "message": str(exception)}
            return self.send_raw(
                RawResponse(400, json.dumps({"type": "error", "error": error}).encode())
            )
        if isinstance(scripted := self.server.script.popleft(), RawResponse):
            return self.send_raw(scripted)
        if scripted.on_request:
            scripted.on_request()
        reply = api.build_reply(body, scripted)
        if not body.get("stream"):
            return self.send_raw(RawResponse(200, json.dumps(reply).encode()))
        frames = [
            (f"event: {event['type']}\r\n" if "type" in event else "")
            + f"data: {json.dumps(event)}\r\n\r\n"
            for event in api.iter_events(body, reply)
        ] + ["data: [DONE]\r\n\r\n"] * (api is self.server.apis["completions"])
        raw = RawResponse(200, "".join(frames).encode(), {"content-type": "text/event-stream"})
        return self.send_raw(raw, scripted.resume_event, len("".join(frames[:-3])))

    def send_raw(self, raw, resume_event=None, pause_offset=0):
        self.send_response(raw.status)
        for name, value in (raw.headers | {"content-length": len(raw.body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(raw.body[:pause_offset])
        if not resume_event or resume_event.wait(20):
            self.wfile.write(raw.body[pause_offset:])
        else:
            self.close_connection = True

    def log_message(self, *arguments):
        pass


class FakeProviderServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests = deque(), []
        self.apis = {
            "completions": FakeChatApi(),
            "responses": FakeResponsesApi(),
            "messages": FakeMessagesApi(),
        }
        self.apis["count_tokens"] = self.apis["messages"]
        self.apis["compact"] = self.apis["input_tokens"] = self.apis["responses"]

    def queue_replies(self, *replies):
        self.script.extend(replies)

    @property
    def bodies(self):
        return [json.loads(content) for _, _, content in self.requests if content]

    def handle_error(self, request, address):
        """Ignore client disconnects. Any other error reaches the test as a missing response."""
