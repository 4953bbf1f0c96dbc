"""Tests of the adapters' pages, with a fake provider API and fake emulators."""

import asyncio
import json
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from mcp import Client, StdioServerParameters

from atmem_adapters.android_world import AndroidWorld, agents
from atmem_adapters.mobile_world import MobileWorld
from atmem_datascope.reference import open_policy
from atmem_sdk import Memory
from atmem_sdk.agent import Action, EpisodeSettings, run_episode, write_reply
from atmem_sdk.protocol import TOOL_NAME

from .blocks import ROOT, parse_blocks
from .substitutions import apply_substitutions

FINISH_ITEM_CALLS = [
    (TOOL_NAME, {"add": [{"id": "a", "values": {"payee": "Acme"}}], "finish": ["a"]})
]


def import_adapter_test_objects(path, *names):
    return map(runpy.run_path(str(ROOT / "tests/adapters" / path)).__getitem__, names)


provider_server, model = import_adapter_test_objects(
    "clients/conftest.py", "provider_server", "model"
)
start_emulators, FAKE_SERVERS = import_adapter_test_objects(
    "devices/conftest.py", "start_emulators", "FAKE_SERVERS"
)
[offline_chromium] = import_adapter_test_objects("browser_use/conftest.py", "offline_chromium")


@pytest.fixture
def openai(reader, model):
    """Point the OpenAI SDK at the scripted provider server instead of `endpoint`."""
    reader.terminal.run_script(f"export OPENAI_BASE_URL={model.url} OPENAI_API_KEY={model.api_key}")
    return model


@pytest.fixture
def phones(start_emulators, reader, monkeypatch):
    """Start fake emulators. Their task is a training template, as `synth` rejects DataScope's."""
    monkeypatch.setitem(FAKE_SERVERS["create_android_world_app"].__globals__, "TASK", "AddTask")
    emulators = [*start_emulators(AndroidWorld, 2), *start_emulators(MobileWorld)]
    for port, emulator in zip([5000, 5001, 6800], emulators, strict=True):
        reader.hosts[f"localhost:{port}"] = urlsplit(emulator.url).netloc
    reader.terminal.run_script("export ATMEM_DEVICE_LOCKS=$PWD/locks")
    return emulators


def get_finished_ids():
    with Memory("tasks.db", create=False) as memory:
        states = [memory.task(info.name).state for info in memory.tasks()]
    return [id for state in states if state.complete for id in state.items]


def test_index(reader):
    with Memory("tasks.db") as memory:
        task = memory.task("march")
        task.add({"amount": "12.50"}, id="007")
        task.skip("007", reason="It is disputed")
        reader.follow("adapters/index.md")
        assert "It is disputed" in reader.output and task.state.items["007"].status == "remaining"


def test_clients(reader, openai):
    openai.queue_replies(
        openai.ScriptedReply(calls=FINISH_ITEM_CALLS), openai.ScriptedReply("Paid.")
    )
    reader.follow("adapters/clients.md")
    reply = reader.namespace["reply"]
    assert (reply.choices[0].message.content, get_finished_ids()) == ("Paid.", ["a"])


def test_langgraph_first_example_updates_the_memory(reader, openai):
    openai.queue_replies(
        openai.ScriptedReply(calls=FINISH_ITEM_CALLS), openai.ScriptedReply("Paid.")
    )
    blocks = parse_blocks("adapters/langgraph.md")
    first_block = next(block for block in blocks if block.language == "python")
    reader.run_python(first_block.text, first_block.location)
    result = reader.namespace["agent"].invoke({"messages": [("user", "Pay.")]})
    assert (result["messages"][-1].text, get_finished_ids()) == ("Paid.", ["a"])


def test_proxy(reader, endpoint):
    endpoint.answers[:] = [write_reply(FINISH_ITEM_CALLS[0][1], "Paid.", Action("wait"))]
    reader.run_shell("export TOKEN=$(atmem-sdk tokens create agent --namespace finance)")
    reader.follow("adapters/proxy.md")
    with Memory("tasks.db") as memory:
        for namespace in "default", "finance":
            assert memory.in_namespace(namespace).task("march").state.counts.finished == 1


def test_mcp(reader):
    async def call_update_tool(command, args):
        async with Client(StdioServerParameters(command=command, args=args)) as client:
            return await client.call_tool(TOOL_NAME, {"task": "april", **FINISH_ITEM_CALLS[0][1]})

    def check_server_config(configuration):
        [server] = json.loads(apply_substitutions(configuration, {}))["mcpServers"].values()
        assert "1 finished" in asyncio.run(call_update_tool(**server)).content[0].text

    reader.follow("adapters/mcp.md", check_server_config)


def test_browser_use(offline_chromium, reader, openai):
    reader.terminal.run_script(
        f"export BH_CHROME_PATH={offline_chromium} DISPLAY= WAYLAND_DISPLAY="
    )
    finish, verdict = import_adapter_test_objects(
        "browser_use/test_browser_use.py", "FINISH_CALL", "JUDGE_VERDICT"
    )
    openai.queue_replies(
        openai.ScriptedReply(calls=[*FINISH_ITEM_CALLS, finish]),
        openai.ScriptedReply(json.dumps(verdict)),
    )
    reader.follow("adapters/browser-use.md")
    assert (reader.output.splitlines()[-1], get_finished_ids()) == ("done []", ["a"])


def test_gui_agents(reader, model, monkeypatch):
    """android_world is not on PyPI, so its two classes are stubs."""
    stubs_path = "gui/test_android_world_agents.py"
    agent_class, llm_class, add_reply, wait_reply = import_adapter_test_objects(
        stubs_path, "FakeAgent", "ScriptedLlm", "ADD_REPLY", "WAIT_REPLY"
    )

    class Gpt4Wrapper(llm_class):
        def __init__(self, model_name):
            self.model, self.temperature, self.openai_api_key = model_name, 0.0, model.api_key

    package = SimpleNamespace(
        infer=SimpleNamespace(Gpt4Wrapper=Gpt4Wrapper),
        t3a=SimpleNamespace(T3A=lambda env, llm: agent_class(llm)),
    )
    monkeypatch.setitem(sys.modules, "android_world.agents", package)
    monkeypatch.setattr(agents, "OPENAI_BASE_URL", model.url)
    model.queue_replies(model.ScriptedReply(add_reply))
    reader.namespace["env"] = None
    reader.follow("adapters/gui-agents.md")
    wrapped = reader.namespace["agent"]
    assert wrapped.step("Pay.") == wait_reply and list(wrapped.llm.task.state.items) == ["a"]
    assert model.bodies[0]["model"] == "gpt-4o"


def test_devices(reader, phones):
    reader.follow("adapters/devices.md")
    goal = re.escape(reader.namespace["device"].goal)
    assert re.search(rf"{goal} \(\d+, \d+\) 0.0\n$", reader.output)
    assert "POST /task/tear_down" in phones[-1].calls


def test_synthesis(reader, phones, endpoint, chromium, monkeypatch, tmp_path):
    def reply_as_reference_policy(request):
        phone = phones[0].phone
        settings = EpisodeSettings().for_environment(phone)
        trajectory = run_episode(phone, open_policy(phone, settings), settings=settings)
        return trajectory.steps[-1].reply.text

    def check_dataset_listing(text):
        for name in re.findall(r"^(?!validation)\S+", text, re.MULTILINE):
            assert any(Path("data/screenshots").glob(re.sub(r"\w*\d\w*\.*(?=\W)", "*", name)))

    endpoint.answers[:] = [reply_as_reference_policy]
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    reader.run_shell("export ATMEM_ANDROID_WORLD_URLS=http://localhost:5000")
    reader.follow("synthesis.md", check_dataset_listing)
    assert "data/android: 1 added" in reader.output
