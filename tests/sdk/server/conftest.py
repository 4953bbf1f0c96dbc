"""The service on a real socket: on a thread, or as the command in a process of its own."""

import subprocess
import sys
import threading
from contextlib import ExitStack

import httpx
import pytest

from atmem_sdk import Memory
from atmem_sdk.server.app import create_app
from atmem_sdk.server.listening import listen, server_for, url_of
from atmem_sdk.state import values


class Client(httpx.Client):
    """Calls the API with one token, on the task "t" unless told otherwise."""

    def __init__(self, url, secret):
        headers = {"authorization": f"Bearer {secret}"}
        super().__init__(base_url=url, headers=headers, trust_env=False, verify=False, timeout=60)

    def read(self, path="", *, status=200, **query):
        return self.call("GET", path, status=status, **query)

    def write(self, path, body=None, *, status=None, **query):
        return self.call("POST", path, body, status=status, **query)

    def call(self, method, path="", body=None, *, status=None, key=None, **query):
        response = self.request(
            method,
            f"/v1/task/{path}".rstrip("/"),
            params={"task": "t"} | query,
            content=body if body is None or isinstance(body, bytes) else values.encode(body),
            headers={"idempotency-key": key} if key else {},
        )
        assert response.status_code == status if status else response.is_success, response.text
        return values.decode(response.content) if response.content else None


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    """Starts an instance over a memory, and gives its URL."""

    def start(memory, **options):
        listener = listen("127.0.0.1", 0)
        url, server = url_of(listener), server_for(create_app(memory, **options))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        return url

    return start


@pytest.fixture
def launch(stack):
    """Runs a serving command. The process has the `link` that it printed, and its `url`."""

    def start(*arguments, **options):
        command = [sys.executable, "-m", "atmem_sdk", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
        stack.enter_context(process)
        stack.callback(process.kill)
        process.link = process.stdout.readline().strip()
        process.url = "/".join(process.link.split("/")[:3])
        return process

    return start


@pytest.fixture
def connect(stack):
    return lambda url, secret: stack.enter_context(Client(url, secret))


@pytest.fixture
def local(tmp_path, stack):
    """A memory for tests in which the kind of database plays no part."""
    return stack.enter_context(Memory(tmp_path / "local.db", sync=False))


@pytest.fixture
def client_of(serve, connect):
    """Starts an instance over a memory, and gives a client with a new token."""

    def start(memory, name="ana", namespace="default", *, read_only=False, **options):
        secret = memory.in_namespace(namespace).create_token(name, read_only=read_only)
        return connect(serve(memory, **options), secret)

    return start


@pytest.fixture
def task(local):
    """The task "t", with the items a, b and c."""
    task = local.task("t")
    task.add_many([{"n": id} for id in "abc"], id_field="n")
    return task


@pytest.fixture
def api(local, task, client_of):
    return client_of(local)
