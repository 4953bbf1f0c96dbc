"""Chromium in front of the real service. Each test has a namespace of its own."""

import threading
import uuid
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from atmem_adapters.chromium import launch_chromium
from atmem_sdk import Memory
from atmem_sdk.server.app import create_app
from atmem_sdk.server.listening import listen, server_for

PREFIX = "/ops/atmem/"
PATIENCE = 30_000


class Service:
    """Served under a prefix that a proxy takes off, so any absolute address would fail."""

    def __init__(self, path):
        self.path, self.memory, self.port = path, Memory(path, sync=False), 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}{PREFIX}"

    def start(self):
        app = create_app(self.memory)

        async def proxied(scope, receive, send):
            if scope["type"] == "http":
                _, found, rest = scope["path"].partition(PREFIX)
                scope = scope | {"path": f"/{rest}" if found else "/outside"}
            await app(scope, receive, send)

        listener = listen("127.0.0.1", self.port)
        self.port, self._server = listener.getsockname()[1], server_for(proxied)
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()

    def token(self, namespace, name="on-call", **rights):
        return self.memory.in_namespace(namespace).create_token(name, **rights)

    def stop(self):
        self._server.should_exit = True
        self._thread.join()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    service = Service(tmp_path_factory.mktemp("inspector") / "tasks.db")
    with service.memory:
        yield service
        service.stop()


@pytest.fixture(scope="module")
def browser(chromium):
    expect.set_options(timeout=PATIENCE)
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def memory(service):
    return service.memory.in_namespace(uuid.uuid4().hex[:8])


@pytest.fixture
def token(service, memory):
    return service.token(memory.namespace)


@pytest.fixture
def page(browser, service):
    """Fails the test if a script throws, the CSP blocks something, or a request leaves the app."""
    faults = []

    def logged(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", logged)
        context.on("request", lambda r: r.url.startswith(service.url) or faults.append(r.url))
        yield context.new_page()
    assert not faults


@pytest.fixture
def visit(page, service, token):
    """Signs in by a link to a place, such as `task="invoices", tab="timeline"`."""

    def visit(token=token, **place):
        page.goto(f"{service.url}#{urlencode({'token': token, **place})}")

    return visit


@pytest.fixture
def invoices(memory):
    """A task with an item at each stage, named after it."""
    task = memory.task("invoices", goal="Pay the invoices", run="worker-1")
    ids = ["doubted", "claimed", "finished", "skipped", "remaining"]
    task.add_many([{"id": id, "amount": amount} for amount, id in enumerate(ids)], id_field="id")
    task.claim(lease=1e-6)
    task.claim(lease=3600)
    task.finish("finished")
    task.skip("skipped", "Paid by hand")
    return task


@pytest.fixture
def row(page):
    """The table's row for an ID."""
    return lambda id: page.get_by_role("row").filter(
        has=page.get_by_role("rowheader", name=id, exact=True)
    )
