"""Fixtures for real dependencies: both databases, Chromium and the command line."""

import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from benchmarks import postgres as postgres_server
from hypothesis import HealthCheck, settings

from atmem_sdk import Memory

os.environ.pop("ATMEM_DB", None)  # No test may reach the developer's own database.
# A shell's background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def free_port():
    return postgres_server.find_unused_port()


@pytest.fixture(scope="session")
def postgres():
    """The URL of a temporary server, without a database name."""
    if not postgres_server.find_pg_ctl():
        pytest.skip("Postgres is not installed")
    with postgres_server.run_server() as url:
        yield url


@pytest.fixture
def postgres_db(postgres):
    with postgres_server.create_database(postgres) as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    """The URL of an empty database of each kind."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_db")
    return f"sqlite:///{tmp_path / 'tasks.db'}"


@pytest.fixture
def memory(db):
    with Memory(db) as memory:
        yield memory


@pytest.fixture(scope="session")
def chromium():
    """The path of the browser."""
    from atmem_adapters.chromium import find_chromium

    return find_chromium() or pytest.skip("Chromium is not installed")


@pytest.fixture
def cli(tmp_path):
    """Run `atmem-sdk` in a temporary directory, and check its exit status."""

    def run(*arguments, status=0, env=None):
        process = subprocess.run(
            [sys.executable, "-m", "atmem_sdk", *map(str, arguments)],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            env=os.environ | {"COLUMNS": "200"} | (env or {}),
            check=False,
        )
        assert process.returncode == status, process.stdout + process.stderr
        return process

    return run


class _ChatCompletionsHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        first_content, last_content = (
            body["messages"][0]["content"],
            body["messages"][-1]["content"],
        )
        request = {"path": self.path, "key": self.headers["Authorization"], "body": body}
        request |= {
            "system": first_content,
            "text": last_content if isinstance(last_content, str) else last_content[0]["text"],
        }
        server.requests.append(request)
        answer = server.answers.pop(0) if len(server.answers) > 1 else server.answers[0]
        match answer(request) if callable(answer) else answer:
            case None:
                server.closing.wait()
            case str(text):
                usage = {"prompt_tokens": 100, "completion_tokens": 7}
                usage["prompt_tokens_details"] = {"cached_tokens": 60}
                completion = {"choices": [{"message": {"content": text}}], "usage": usage}
                self.send_reply(200, {}, json.dumps(completion))
            case int(status):
                self.send_reply(status, {}, "It failed.")
            case raw_response:
                self.send_reply(*raw_response)

    def send_reply(self, status, headers, body):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def chat_endpoint():
    """Start a chat completions server that returns `answers` in order, and repeats the last.

    An answer is a reply's text, a status, (status, headers, body), None to hang, or a function
    from the request to one of these. The server has its `url`, and keeps its `requests`.
    """
    servers = []

    def start(*answers):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), _ChatCompletionsHandler))
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.answers, server.requests, server.closing = list(answers), [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    yield start
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report
