"""Real SDK clients that reach a fake provider through the wrapper or the proxy, on loopback."""

import asyncio
import runpy
import socket
import ssl
import threading
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest
import uvicorn

from atmem_adapters.clients import wrap
from atmem_adapters.clients.session import SessionOptions
from atmem_adapters.proxy.app import create_app
from atmem_sdk import Memory

TEST_DIRECTORY = Path(__file__).parent
FAKE_PROVIDERS = runpy.run_path(TEST_DIRECTORY / "fake_providers.py")
AGENTS = runpy.run_path(TEST_DIRECTORY / "agents.py")["AGENTS"]
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading them is most of a test's time.
API_KEY = "sk-test-5f1c0ffee"


@pytest.fixture(scope="session")
def provider_server():
    with FAKE_PROVIDERS["FakeProviderServer"]() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def model(provider_server):
    """Return the fake provider. The test must consume every reply that it queues."""
    provider_server.script.clear()
    provider_server.requests.clear()
    provider_server.ScriptedReply = FAKE_PROVIDERS["ScriptedReply"]
    provider_server.RawResponse = FAKE_PROVIDERS["RawResponse"]
    provider_server.api_key = API_KEY
    yield provider_server
    assert not provider_server.script


@pytest.fixture(scope="session")
def shared_memory(tmp_path_factory):
    with Memory(tmp_path_factory.mktemp("clients") / "tasks.db", sync=False) as memory:
        yield memory


@pytest.fixture
def task(shared_memory):
    task = shared_memory.task(uuid.uuid4().hex)
    task.add_many([{"n": "a"}, {"n": "b"}], id_field="n")
    return task


@contextmanager
def serve_app(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", date_header=False, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session")
def start_proxy(shared_memory, provider_server):
    with ExitStack() as stack:

        def start_server(upstream=f"{provider_server.url}/base", **kwargs):
            app = create_app(shared_memory, upstream, SessionOptions(), **kwargs)
            return stack.enter_context(serve_app(app))

        yield start_server


@pytest.fixture(scope="session")
def proxy_url(start_proxy):
    return start_proxy()


@pytest.fixture
def factory(model, task, proxy_url):
    """Return a client and agent factory. `route` is `wrapper`, `async`, `proxy` or `direct`."""
    with asyncio.Runner() as runner, ExitStack() as stack:

        def create_client(api, route="wrapper", *, retries=0, **options):
            sdk, name = (anthropic, "Anthropic") if api == "messages" else (openai, "OpenAI")
            prefix = "Async" * (route == "async")
            http = getattr(httpx2, f"{prefix}Client")(verify=NO_CERTIFICATES, trust_env=False)
            stack.callback(lambda: runner.run(http.aclose()) if prefix else http.close())
            url = f"{proxy_url}/t/{task.name}/v1" if route == "proxy" else f"{model.url}/base"
            client = getattr(sdk, prefix + name)(
                base_url=url, api_key=API_KEY, http_client=http, max_retries=retries
            )
            return client if route in ("proxy", "direct") else wrap(client, task, **options)

        def create_agent(api, route="wrapper", *, settings=None, **options):
            run_until_complete = runner.get_loop().run_until_complete
            return AGENTS[api](
                create_client(api, route, **settings or {}), run_until_complete, **options
            )

        yield SimpleNamespace(create_client=create_client, create_agent=create_agent)


@pytest.fixture(params=AGENTS)
def api(request):
    return request.param


@pytest.fixture(params=["wrapper", "async", "proxy"])
def route(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["buffered", "streamed"])
def stream(request):
    return request.param
