"""The servers that the benchmarks call. Each runs in its own process and listens on loopback."""

import base64
import json
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import tenacity

from benchmarks.postgres import find_unused_port

ATMEM_COMMAND = (sys.executable, "-m", "atmem_sdk")
PROGRAMS_DIRECTORY = Path(__file__).parent / "programs"
LITELLM_ROUTES = ("openai", "hosted_vllm")
# LiteLLM downloads each of these at startup, unless it is told to use its bundled copy.
_LITELLM_RESOURCES = (
    "MODEL_COST_MAP",
    "BLOG_POSTS",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "POLICY_TEMPLATES",
)
_LITELLM_ENVIRONMENT = {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_RESOURCES} | {
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
    "HF_HUB_OFFLINE": "1",
}


@contextmanager
def _run_process(command: Sequence[object], **kwargs: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), text=True, **kwargs) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def run_server(*command: object) -> Iterator[tuple[int, str]]:
    """Run a server that prints its URL on its first line, and yield its process ID and URL."""
    with _run_process(command, stdout=subprocess.PIPE) as process:
        if not (process.stdout and (url := process.stdout.readline().strip())):
            raise ChildProcessError(f"{command} did not print its URL.")
        yield process.pid, url


@contextmanager
def run_fake_model() -> Iterator[str]:
    """Yield the base URL of `programs/fake_model_server.py`."""
    with run_server(sys.executable, PROGRAMS_DIRECTORY / "fake_model_server.py") as (_, url):
        yield url


def encode_scripted_replies(*replies: dict[str, str], is_streamed: bool = False) -> str:
    """Return the message text that makes the fake model send `replies`, one per request."""
    return f"REPLIES({base64.b64encode(json.dumps([is_streamed, replies]).encode()).decode()})"


def format_memory_block(update: dict[str, Any]) -> str:
    return f"<task_memory>{json.dumps(update)}</task_memory>"


@contextmanager
def run_proxy(database_url: str, model_url: str) -> Iterator[str]:
    """Yield the URL of `atmem-sdk proxy`, in which `TASK` is a placeholder for the task name."""
    options = "--db", database_url, "--upstream", model_url, "--port", 0
    with run_server(*ATMEM_COMMAND, "proxy", *options) as (_, url):
        yield url


@contextmanager
def run_service(database_url: str) -> Iterator[httpx.Client]:
    """Yield an authenticated client of `atmem-sdk serve`."""
    with run_server(*ATMEM_COMMAND, "serve", "--db", database_url, "--port", 0) as (_, login_url):
        url, token = login_url.split("#token=")
        with create_http_client(f"{url}v1", token) as client:
            yield client


def create_http_client(base_url: str, token: str = "none") -> httpx.Client:
    headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
    return httpx.Client(base_url=base_url, headers=headers, timeout=60, trust_env=False)


@contextmanager
def run_litellm(model_url: str, working_directory: Path) -> Iterator[httpx.Client]:
    """Yield a client of LiteLLM's proxy, with no database, logging, callbacks or telemetry."""
    if not (program := shutil.which("litellm")):
        raise FileNotFoundError("litellm is not on PATH. Install 'litellm[proxy]' in another venv.")
    master_key, port = f"sk-{secrets.token_hex(32)}", find_unused_port()
    upstream = {"api_base": model_url, "api_key": "k"}
    config = {
        "model_list": [
            {"model_name": route, "litellm_params": {"model": f"{route}/m", **upstream}}
            for route in LITELLM_ROUTES
        ],
        "litellm_settings": {"turn_off_message_logging": True},
        "general_settings": {"master_key": master_key, "disable_spend_logs": True},
    }
    (config_path := working_directory / "litellm.yaml").write_text(json.dumps(config))
    command = [program, "--config", config_path, "--host", "127.0.0.1", "--port", port]
    retry = tenacity.Retrying(wait=tenacity.wait_fixed(0.5), stop=tenacity.stop_after_delay(180))
    with (
        _run_process(
            command, env=_LITELLM_ENVIRONMENT, cwd=working_directory, stdout=subprocess.DEVNULL
        ),
        create_http_client(f"http://127.0.0.1:{port}/v1", master_key) as client,
    ):
        retry(client.get, "models")
        yield client
