"""Soak test of the HTTP service, with concurrent raw INSERTs as the baseline."""

import asyncio
import itertools
import random
import re
import time
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import msgspec
import psutil
import psycopg

from atmem_sdk import Memory
from benchmarks import servers
from benchmarks.context import BenchmarkContext, Metrics
from benchmarks.shipments import create_task
from benchmarks.timing import summarize_durations, time_call
from benchmarks.write_latency import create_baseline_table

CLIENT_COUNT, TASK_COUNT, ITEM_COUNT, DURATION_SECONDS = 64, 1000, 100, 300
_MEMORY_SAMPLE_COUNT = 10
_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")


class LoadGenerator:
    """Sends requests over raw sockets, because an HTTP library would take CPU from the server."""

    def __init__(self, port: int, token: str, task_count: int) -> None:
        self._port, self._token, self._task_count = port, token, task_count
        self._idempotency_keys = itertools.count()
        self.durations = {"POST": array("d"), "GET": array("d")}
        self.status_counts: Counter[int] = Counter()

    async def run_clients(self, server: psutil.Process, duration_seconds: float) -> list[int]:
        """Run all clients, and return the resident set size of `server` at regular intervals."""
        deadline, resident_sizes = time.monotonic() + duration_seconds, []
        async with asyncio.timeout(duration_seconds + 60), asyncio.TaskGroup() as clients:
            for index in range(CLIENT_COUNT):
                clients.create_task(self._run_client(f"worker-{index}", deadline))
            for _ in range(_MEMORY_SAMPLE_COUNT):
                await asyncio.sleep(duration_seconds / _MEMORY_SAMPLE_COUNT)
                resident_sizes.append(server.memory_info().rss)
        return resident_sizes

    async def _run_client(self, run_id: str, deadline: float) -> None:
        """Claim, finish and reopen items. Task sizes are constant, so memory growth is a leak."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)

        async def send_request(method: str, route: str, body: object = None) -> bytes:
            content, start_time = msgspec.json.encode(body) if body else b"", time.perf_counter()
            writer.write(
                f"{method} /v1/task{route}?task={task_index}&run={run_id} HTTP/1.1\r\n"
                f"host: localhost\r\nauthorization: Bearer {self._token}\r\n"
                f"idempotency-key: {next(self._idempotency_keys)}\r\n"
                f"content-length: {len(content)}\r\n\r\n".encode()
                + content
            )
            head = await reader.readuntil(b"\r\n\r\n")
            length_match = _CONTENT_LENGTH.search(head)
            response_body = await reader.readexactly(int(length_match[1]) if length_match else 0)
            self.durations[method].append(time.perf_counter() - start_time)
            self.status_counts[int(head[9:12])] += 1
            return response_body

        with closing(writer):
            while time.monotonic() < deadline:
                task_index = random.randrange(self._task_count)
                if item := msgspec.json.decode(await send_request("POST", "/claim")).get("item"):
                    await send_request("POST", "/finish", {"id": item["id"]})
                    await send_request("POST", "/reopen", {"id": item["id"], "reason": "once more"})
                await send_request("GET", "")


def _measure_raw_inserts(url: str, duration_seconds: float) -> Metrics:
    """Insert rows from `CLIENT_COUNT` threads, each with its own connection."""

    def time_inserts(client_index: int) -> list[float]:
        statement = "INSERT INTO baseline VALUES (%s, %s, %s)"
        durations: list[float] = []
        with connections[client_index] as connection:
            while time.monotonic() < deadline:
                version = len(durations) * CLIENT_COUNT + client_index
                row = random.randrange(TASK_COUNT), version, b"x" * 200
                durations.append(time_call(connection.execute, statement, row))
        return durations

    connections = [psycopg.connect(url, autocommit=True) for _ in range(CLIENT_COUNT)]
    create_baseline_table(url, connections[0])
    deadline = time.monotonic() + duration_seconds
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        all_durations = list(itertools.chain(*pool.map(time_inserts, range(CLIENT_COUNT))))
    return _summarize_throughput(all_durations, duration_seconds)


def _summarize_throughput(durations: list[float], elapsed_seconds: float) -> Metrics:
    per_second = round(len(durations) / elapsed_seconds)
    return {"count": len(durations), "per_second": per_second, **summarize_durations(durations)}


def _get_cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def run_soak_test(context: BenchmarkContext) -> Metrics:
    task_count = context.scale_count(TASK_COUNT)
    duration_seconds = context.scale_count(DURATION_SECONDS, 1)
    with context.create_database("Postgres") as url, Memory(url, sync=False) as memory:
        insert_metrics = _measure_raw_inserts(url, duration_seconds / 10)
        for index in range(task_count):
            create_task(memory, ITEM_COUNT, str(index))
        token = memory.create_token("soak")
        command = *servers.ATMEM_COMMAND, "serve", "--db", url, "--port", 0
        with servers.run_server(*command) as (pid, server_url):
            server = psutil.Process(pid)
            load = LoadGenerator(urlsplit(server_url).port or 80, token, task_count)
            start_time, initial_cpu_seconds = time.monotonic(), _get_cpu_seconds(server)
            resident_sizes = asyncio.run(load.run_clients(server, duration_seconds))
            elapsed_seconds = time.monotonic() - start_time
            cpu_seconds = _get_cpu_seconds(server) - initial_cpu_seconds
        new_entry_count = sum(info.version - 1 for info in memory.tasks())
    return {
        "clients": CLIENT_COUNT,
        "tasks": task_count,
        "seconds": round(elapsed_seconds),
        "errors": sum(count for status, count in load.status_counts.items() if status >= 300),
        "logged": new_entry_count,
        "writes": _summarize_throughput(load.durations["POST"].tolist(), elapsed_seconds),
        "reads": _summarize_throughput(load.durations["GET"].tolist(), elapsed_seconds),
        "cpu_per_request": float(f"{cpu_seconds / load.status_counts.total():.3g}"),
        "resident": resident_sizes,
        "inserts": insert_metrics,
    }
