"""Converts between a message and its stream events, and forwards its first block."""

from collections.abc import Iterator
from contextlib import suppress

from atmem_adapters.clients.content import Json, encode_json, omit_keys
from atmem_adapters.clients.forwarder import StreamForwarder
from atmem_adapters.clients.sse import merge_delta
from atmem_sdk.state import values

_DELTA_TYPES = {
    "text": {"text": "text_delta"},
    "thinking": {"thinking": "thinking_delta", "signature": "signature_delta"},
    "compaction": {"content": "compaction_delta"},
}
_STOP_KEYS = ("stop_reason", "stop_sequence", "stop_details", "container")


def assemble_reply(events: list[Json]) -> Json:
    if not any(event["type"] == "message_stop" for event in events):
        raise EOFError
    reply: Json = {}
    for event in events:
        match event["type"]:
            case "message_start":
                reply = event["message"]
            case "content_block_start":
                reply["content"].append(event["content_block"])
            case "content_block_delta" if event["delta"]["type"] == "citations_delta":
                block = reply["content"][event["index"]]
                block["citations"] = [*(block.get("citations") or []), event["delta"]["citation"]]
            case "content_block_delta":
                merge_delta(reply["content"][event["index"]], event["delta"])
            case "message_delta":
                usage = {key: value for key, value in event["usage"].items() if value is not None}
                reply |= omit_keys(event, "type", "delta", "usage")
                reply |= event["delta"] | {"usage": reply["usage"] | usage}
    for block in reply["content"]:
        if arguments := block.pop("partial_json", None):
            with suppress(ValueError):  # The stop reason reports the truncation.
                block["input"] = values.decode(arguments)
    return reply


def build_events(reply: Json) -> list[Json]:
    stop_fields = {key: reply[key] for key in _STOP_KEYS if key in reply}
    initial: Json = reply | dict.fromkeys(stop_fields) | {"content": []}
    initial["usage"] = reply["usage"] | {"output_tokens": 0}
    events: list[Json] = [{"type": "message_start", "message": initial}]
    for index, block in enumerate(reply["content"]):
        events += [event | {"index": index} for event in _build_block_events(block)]
    final = {"type": "message_delta", "delta": stop_fields, "usage": reply["usage"]}
    final |= {key: reply[key] for key in ("context_management",) if key in reply}
    return [*events, final, {"type": "message_stop"}]


def _build_block_events(block: Json) -> Iterator[Json]:
    delta_types = {f: t for f, t in _DELTA_TYPES.get(block["type"], {}).items() if f in block}
    initial = block | dict.fromkeys(delta_types, "")
    deltas = [{"type": name, field: block[field]} for field, name in delta_types.items()]
    if "encrypted_content" in block and deltas:
        deltas[0]["encrypted_content"] = block["encrypted_content"]
    if "input" in block:
        initial["input"] = {}
        deltas.append({"type": "input_json_delta", "partial_json": encode_json(block["input"])})
    yield {"type": "content_block_start", "content_block": initial}
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop"}


class MessagesForwarder(StreamForwarder):
    """Forwards only the first block, since a thinking block's signature encodes the later ones."""

    def _extract_tokens(self, event: Json) -> list[tuple[str, str]]:
        is_first_block = (event["type"], event.get("index")) == ("content_block_delta", 0)
        delta = event["delta"] if is_first_block and not self._earlier_fields else {}
        return [(field, delta[field]) for field in ("thinking", "text") if field in delta]

    def _build_start_events(self) -> list[Json]:
        return [e for e in self._events if e["type"] in ("message_start", "content_block_start")]

    def _build_delta(self, field: str, text: str) -> Json:
        delta = {"type": f"{field}_delta", field: text}
        return {"type": "content_block_delta", "index": 0, "delta": delta}

    def prepend_forwarded(self, blocks: list[Json]) -> list[Json]:
        """Return `blocks`, changed so that they start with the forwarded text."""
        first = blocks[0] if blocks else {}
        for field in self.forwarded:
            if field not in first or self._strip_forwarded_prefix(field, first[field]) is None:
                return [{"type": field, field: self._get_forwarded_text(field)}, *blocks]
        return blocks

    def build_remaining_events(self, reply: Json) -> list[Json]:
        [field], (_, _, first, *events) = self.forwarded, build_events(reply)
        citations = [
            first | {"delta": {"type": "citations_delta", "citation": citation}}
            for citation in reply["content"][0].get("citations") or []
        ]
        remaining_text = self._get_remaining_text(field, first["delta"][field])
        return [self._build_delta(field, remaining_text), *citations, *events]
