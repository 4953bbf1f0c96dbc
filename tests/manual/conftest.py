"""Fixtures that run pages in an empty directory, with access to only the test's own servers."""

import os
import shutil
import socket
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest
from benchmarks import postgres

from atmem_sdk.agent import Action, write_reply

from .blocks import ROOT, parse_blocks
from .reader import PageReader
from .substitutions import MODEL_HOSTS
from .terminal import Terminal

TEST_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "LANGSMITH_TRACING_V2": "false",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "COLUMNS": "200",
}


@pytest.fixture
def endpoint(chat_endpoint):
    """Return a fake model endpoint that replies that the task is complete."""
    return chat_endpoint(write_reply(None, "Done.", Action("status", goal_status="complete")))


@pytest.fixture
def block_external_http(monkeypatch):
    """Route requests for external hosts, such as SDK defaults, to a proxy port that is closed."""
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        for name in "http_proxy", "https_proxy":
            monkeypatch.setenv(name, "http://{}:{}".format(*closed_socket.getsockname()))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture
def reader(block_external_http, endpoint, capsys, monkeypatch, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "clone/examples")
    monkeypatch.chdir(tmp_path / "clone")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    credentials = {"OPENAI_API_KEY": "key", "OPENAI_BASE_URL": endpoint.url}
    for name, value in (TEST_ENVIRONMENT | credentials).items():
        monkeypatch.setenv(name, value)
    with closing(Terminal(tmp_path)) as terminal:
        hosts = dict.fromkeys(MODEL_HOSTS, urlsplit(endpoint.url).netloc)
        yield PageReader(terminal, capsys, hosts)


@pytest.fixture
def run_sql(reader):
    """Start a dedicated Postgres as the host `db`, because pages create server-wide roles."""
    if not postgres.find_pg_ctl():
        pytest.skip("Postgres is not installed")
    with postgres.run_server() as url, psycopg.connect(url, autocommit=True) as admin:
        reader.hosts["db"] = url.partition("@")[2]
        yield lambda statements: [admin.execute(line) for line in statements.splitlines()]


@pytest.fixture
def agents_db(reader, run_sql):
    """Create the database that operations.md sets up, and return its URL."""
    blocks = parse_blocks("operations.md")
    run_sql(next(block.text for block in blocks if block.language == "sql"))
    reader.run_shell("export PGUSER=owner")
    return f"postgresql://owner@{reader.hosts['db']}/agents"
