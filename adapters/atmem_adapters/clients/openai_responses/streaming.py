"""Converts between a response and its stream events, and forwards its first message."""

from collections.abc import Callable, Iterator
from itertools import count

from atmem_adapters.clients.content import Json
from atmem_adapters.clients.forwarder import StreamForwarder

_FINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")
_SERVER_ITEM_TYPES = ("reasoning", "web_search_call", "file_search_call", "code_interpreter_call")
_STREAMED_FIELDS = {"message": "content", "reasoning": "summary", "function_call": "arguments"}


def assemble_reply(events: list[Json]) -> Json:
    responses: list[Json] = [e["response"] for e in events if e["type"] in _FINAL_EVENT_TYPES]
    if not responses:
        raise EOFError
    return responses[-1] | {"output": responses[-1].get("output") or _list_items(events, "done")}


def _list_items(events: list[Json], stage: str) -> list[Json]:
    return [event["item"] for event in events if event["type"] == f"response.output_item.{stage}"]


def build_events(reply: Json) -> list[Json]:
    initial: Json = reply | {"status": "in_progress", "output": [], "usage": None}
    events: list[Json] = [{"type": t, "response": initial} for t in ("created", "in_progress")]
    for index, item in enumerate(reply["output"]):
        events += [event | {"output_index": index} for event in _build_item_events(item)]
    events.append({"type": reply["status"], "response": reply})
    return [
        event | {"type": f"response.{event['type']}", "sequence_number": number}
        for number, event in enumerate(events)
    ]


def _build_item_events(item: Json) -> Iterator[Json]:
    field, reference = _STREAMED_FIELDS.get(item["type"]), {"item_id": item.get("id")}
    empty_field = {field: type(item[field])()} if field else {}
    yield {"type": "output_item.added", "item": item | empty_field}
    if field == "arguments":
        yield reference | {"type": "function_call_arguments.delta", "delta": item["arguments"]}
        call = {"name": item["name"], "arguments": item["arguments"]}
        yield reference | call | {"type": "function_call_arguments.done"}
    elif field:
        for index, part in enumerate(item[field]):
            yield from (reference | {f"{field}_index": index} | e for e in _build_part_events(part))
    yield {"type": "output_item.done", "item": item}


def _build_part_events(part: Json) -> Iterator[Json]:
    text_type, part_type = part["type"], "content_part"
    if text_type == "summary_text":
        text_type, part_type = "reasoning_summary_text", "reasoning_summary_part"
    field = "refusal" if text_type == "refusal" else "text"
    logprobs = {"logprobs": part.get("logprobs") or []} if text_type == "output_text" else {}
    yield {"type": f"{part_type}.added", "part": part | {field: ""}}
    yield {"type": f"{text_type}.delta", "delta": part[field]} | logprobs
    yield {"type": f"{text_type}.done", field: part[field]} | logprobs
    yield {"type": f"{part_type}.done", "part": part}


class ResponsesForwarder(StreamForwarder):
    """Forwards the first message together with its reasoning, which is invalid on its own.

    Args:
        edit_response: Converts the initial, empty response for the agent. None disables forwarding.
    """

    def __init__(self, edit_response: Callable[[Json], Json] | None) -> None:
        super().__init__()
        self._edit_response, self._items = edit_response, list[Json]()

    def _extract_tokens(self, event: Json) -> list[tuple[str, str]]:
        name = event["type"].removeprefix("response.")
        ends_item = name == "output_item.done" and event["item"]["type"] not in _SERVER_ITEM_TYPES
        is_disabled = self._earlier_fields or not self._edit_response
        if ends_item or name == "content_part.done" or is_disabled:
            self._forward_text = False
        return [("text", event["delta"])] if name == "output_text.delta" else []

    def _build_start_events(self) -> list[Json]:
        assert self._edit_response
        self._response = self._edit_response(self._events[0]["response"])
        message = _replace_first_text(_list_items(self._events, "added")[-1], "")
        self._items = [*_list_items(self._events, "done"), message]
        events = build_events(self._response | {"status": "", "output": self._items})
        self._start_count = index = [e["type"] for e in events].index("response.output_text.delta")
        self._delta_template, self._sequence_numbers = events[index], count(index)
        return events[:index]

    def _build_delta(self, field: str, text: str) -> Json:
        return self._set_sequence_number(self._delta_template | {"delta": text})

    def _set_sequence_number(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._sequence_numbers)}

    def prepend_forwarded(self, output: list[Json]) -> list[Json]:
        """Return `output`, changed so that it starts with the forwarded items."""
        if not self.forwarded:
            return output
        *earlier_items, message = self._items
        if indexes := [i for i, item in enumerate(output) if item.get("id") == message["id"]]:
            message, *output = output[indexes[0] :]
        remaining_text = self._get_remaining_text("text", message["content"][0]["text"])
        message = _replace_first_text(message, self._get_forwarded_text("text") + remaining_text)
        return [*earlier_items, message | {"status": "completed"}, *output]

    def build_remaining_events(self, reply: Json) -> list[Json]:
        first, *events = build_events(reply | {"id": self._response["id"]})[self._start_count :]
        first["delta"] = self._get_remaining_text("text", first["delta"])
        return [self._set_sequence_number(event) for event in (first, *events)]


def _replace_first_text(message: Json, text: str) -> Json:
    first, *others = message.get("content") or [{"type": "output_text", "annotations": []}]
    return message | {"content": [first | {"text": text}, *others]}
