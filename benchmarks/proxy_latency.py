"""Latency that the client wrapper and the proxy add to a model call and to its first token."""

import base64
import json
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx
import httpx2
from openai import OpenAI

from atmem_adapters.clients import wrap
from atmem_sdk import Memory, Task
from benchmarks import servers
from benchmarks.context import BenchmarkContext, Metrics, run_on_each_backend
from benchmarks.servers import LITELLM_ROUTES, encode_scripted_replies, format_memory_block
from benchmarks.shipments import create_task, generate_shipments
from benchmarks.timing import Timer, measure_medians, time_call


class RequestSize(NamedTuple):
    turn_count: int
    screenshot_bytes: int  # Before base64 encoding.


class StreamCase(NamedTuple):
    field: str  # The field of the reply that contains the streamed words.
    tools: list[Any]
    remaining_item_count: int


_TOOLS = [{"type": "function", "function": {"name": "ship", "parameters": {"type": "object"}}}]
REQUEST_SIZES = {
    "small": RequestSize(2, 0),
    "screenshot": RequestSize(10, 10**6),
    "long": RequestSize(200, 2 * 10**6),
}
STREAM_CASES = {
    "answer": StreamCase("content", _TOOLS, 0),
    "thinking": StreamCase("reasoning_content", [], 10),
    "guarded": StreamCase("content", _TOOLS, 10),
    "action": StreamCase("content", [], 10),
}


def create_openai_client(base_url: str) -> OpenAI:
    http_client = httpx2.Client(trust_env=False)
    return OpenAI(base_url=base_url, api_key="none", http_client=http_client, max_retries=0)


def _generate_requests(size: RequestSize) -> Iterator[list[Any]]:
    """Yield the messages of requests whose scripted replies each add one item."""
    turn = [{"role": role, "content": "word " * 100} for role in ("user", "assistant")]
    screenshot = base64.b64encode(random.randbytes(size.screenshot_bytes)).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{screenshot}"}}
    while True:
        [row] = generate_shipments(1)
        block = format_memory_block({"add": [{"id": row["id"], "values": row}]})
        text = {"type": "text", "text": encode_scripted_replies({"content": block + "click"})}
        content = [image, text] if screenshot else [text]
        yield [*turn * size.turn_count, {"role": "user", "content": content}]


@contextmanager
def _run_servers(
    context: BenchmarkContext, backend: str
) -> Iterator[tuple[Memory, Callable[[Task[Any]], dict[str, OpenAI]]]]:
    """Yield a memory, and a function that creates the three clients to compare for a task."""
    with (
        context.create_database(backend) as database_url,
        Memory(database_url) as memory,
        servers.run_fake_model() as model_url,
        servers.run_proxy(database_url, model_url) as proxy_url,
        create_openai_client(model_url) as client,
    ):

        def create_clients(task: Task[Any]) -> dict[str, OpenAI]:
            # The proxy uses a fork, so that neither client has to replay the other's writes.
            fork_url = proxy_url.replace("TASK", task.fork(f"{task.name}-proxy").name)
            proxy_client = client.with_options(base_url=fork_url)
            return {"direct": client, "wrapper": wrap(client, task), "proxy": proxy_client}

        yield memory, create_clients


def _time_completions(client: OpenAI, size: RequestSize) -> Timer:
    for messages in _generate_requests(size):
        yield time_call(client.chat.completions.create, model="m", messages=messages)


def _time_first_tokens(client: OpenAI, reply: dict[str, str], tools: list[Any]) -> Timer:
    # If the guard rejects the stop, the second reply asks the user, which ends the call.
    question = {"content": format_memory_block({"ask": "Which?"})}
    script = encode_scripted_replies(reply, question, is_streamed=True)
    request: Any = {"messages": [{"role": "user", "content": script}], "tools": tools}
    while True:
        start_time = time.perf_counter()
        chunks = client.chat.completions.create(model="m", stream=True, **request)
        next(chunk for chunk in chunks if any(map(chunk.choices[0].delta.to_dict().get, reply)))
        seconds = time.perf_counter() - start_time
        list(chunks)
        yield seconds


@run_on_each_backend
def measure_added_latency(context: BenchmarkContext, backend: str) -> Metrics:
    metrics: Metrics = {}
    item_count = context.scale_count(1000)
    with _run_servers(context, backend) as (memory, create_clients):
        for name, size in REQUEST_SIZES.items():
            task, _ = create_task(memory, item_count, name)
            timers = {
                label: _time_completions(client, size)
                for label, client in create_clients(task).items()
            }
            metrics[name] = measure_medians(timers, context.scale_count(60, 1))
            assert len(task.state.items) > item_count
        for name, case in STREAM_CASES.items():
            reply = {case.field: " word" * context.scale_count(40, 2)}
            reply.setdefault("content", "click")
            task, _ = create_task(memory, case.remaining_item_count, name)
            timers = {
                label: _time_first_tokens(client, reply, case.tools)
                for label, client in create_clients(task).items()
            }
            metrics[name] = measure_medians(timers, context.scale_count(5, 1))
    return metrics


def _time_raw_posts(client: httpx.Client, model_name: str) -> Timer:
    def post_request(body: bytes) -> None:
        client.post("chat/completions", content=body).raise_for_status()

    for messages in _generate_requests(REQUEST_SIZES["screenshot"]):
        body = json.dumps({"model": model_name, "messages": messages}).encode()
        yield time_call(post_request, body)
        time.sleep(0.02)  # LiteLLM does background work after it responds.


def compare_with_litellm(context: BenchmarkContext) -> Metrics:
    """Time both proxies. The SDK's also adds a view and makes a synced write for each request."""
    item_count, round_count = context.scale_count(1000), context.scale_count(100, 2)
    with (
        servers.run_fake_model() as model_url,
        servers.run_litellm(model_url, context.scratch_directory) as litellm_client,
    ):

        @run_on_each_backend
        def measure_proxies(context: BenchmarkContext, backend: str) -> Metrics:
            with (
                context.create_database(backend) as database_url,
                Memory(database_url) as memory,
                servers.run_proxy(database_url, model_url) as proxy_url,
                servers.create_http_client(proxy_url.replace("TASK", "shipments")) as proxy_client,
                servers.create_http_client(model_url) as direct_client,
            ):
                task, _ = create_task(memory, item_count)
                timers = {
                    **{name: _time_raw_posts(litellm_client, name) for name in LITELLM_ROUTES},
                    "direct": _time_raw_posts(direct_client, "m"),
                    "ours": _time_raw_posts(proxy_client, "m"),
                }
                metrics = measure_medians(timers, round_count)
                assert len(task.state.items) == item_count + round_count
                return metrics

        messages = next(_generate_requests(RequestSize(0, 0)))
        body = json.dumps({"model": "openai", "messages": messages})
        version = litellm_client.post("chat/completions", content=body).headers["x-litellm-version"]
        return measure_proxies(context) | {"version": version}
