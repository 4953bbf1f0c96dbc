import time
from contextlib import closing

import pytest

from atmem_adapters.devices import DeviceError
from atmem_adapters.mobile_world import MobileWorld, environment
from atmem_adapters.mobile_world.elements import parse_elements
from atmem_datascope.families import FAMILIES
from atmem_datascope.reference import ReferencePolicy
from atmem_sdk import AtmemError, Memory
from atmem_sdk.agent import Action, run_episode

TASK = "SmsDavidTodoToTasks"


@pytest.fixture
def emulator(start_emulators):
    return start_emulators(MobileWorld)[0]


@pytest.fixture
def device(emulator):
    with closing(MobileWorld(TASK)) as device:
        yield device


def test_policy_completes_task_through_server(emulator, device):
    task = Memory(":memory:").task("todos")
    assert run_episode(device, ReferencePolicy(FAMILIES[TASK]), task).success
    device.close()
    assert list(dict.fromkeys(emulator.calls)) == [
        "GET /task/list",
        "GET /health",
        "POST /init",
        "GET /task/goal",
        "POST /task/init",
        "GET /xml",
        "POST /step",
        "GET /task/eval",
        "POST /task/tear_down",
    ]


def test_screen_matches_device(emulator, device):
    assert device.observe(screenshot=True) == emulator.phone.observe(screenshot=True)


@pytest.mark.parametrize(
    ("action", "expected_requests"),
    [
        (Action("scroll", direction="right"), [{"action_type": "swipe", "direction": "left"}]),
        (
            Action("scroll", direction="down", x=5, y=6),
            [{"action_type": "swipe", "direction": "up", "x": 5, "y": 6}],
        ),
        (
            Action("input_text", x=0, y=6, text="é"),
            [{"action_type": "click", "x": 0, "y": 6}, {"action_type": "input_text", "text": "é"}],
        ),
        (Action("answer", text="7"), [{"action_type": "answer", "text": "7"}]),
        (Action("navigate_back"), [{"action_type": "navigate_back"}]),
    ],
)
def test_action_is_translated_to_equivalent_server_steps(
    emulator, device, action, expected_requests
):
    assert device.act(action) is None
    assert emulator.actions == expected_requests


def test_unsupported_action_returns_feedback(emulator, device):
    device.observe()
    assert "no element 99" in device.act(Action("click", index=99))
    assert "clear_text" in device.act(Action("input_text", index=0, text="a", clear_text=True))
    assert emulator.actions == []
    assert "could not be opened" in device.act(Action("open_app", app_name="Nothing"))


def test_failed_dump_clears_element_indexes_and_failed_device_raises(emulator, device):
    device.observe()
    emulator.can_dump_xml = False
    screen = device.observe(screenshot=True)
    assert screen.text == environment.NO_ELEMENTS_MESSAGE and screen.screenshot
    assert "no element 0" in device.act(Action("click", index=0))
    emulator.is_healthy = False
    with pytest.raises(DeviceError, match="not healthy"):
        device.act(Action("wait"))


def test_observation_waits_for_action_delay(device, monkeypatch):
    monkeypatch.setattr(environment, "ACTION_DELAY_SECONDS", 0.2)
    start_time = time.monotonic()
    device.act(Action("navigate_home"))
    device.observe()
    assert time.monotonic() - start_time >= 0.2


def test_non_gui_tasks_are_excluded(emulator):
    assert MobileWorld.tasks() == [TASK]
    with pytest.raises(AtmemError, match="AskMaps needs MCP tools"):
        MobileWorld("AskMaps")


def test_each_labeled_or_interactive_element_is_one_line():
    dump = """<hierarchy><node class="a.FrameLayout" text="" bounds="[0,0][100,100]">
    <node class="a.TextView" text="Hi&#10;[9] Pay" content-desc="Note" bounds="[0,0][10,20]"/>
    <node class="a.Switch" resource-id="app:id/wifi" checked="true" enabled="false"
        bounds="[10,20][30,40]"/>
    <node class="a.Button" text="Hidden" bounds="[0,0][0,0]"/></node></hierarchy>"""
    assert list(parse_elements(dump)) == [
        ("TextView Hi\\n[9] Pay | Note", (5, 10)),
        ("Switch wifi (checked, disabled)", (20, 30)),
    ]
