import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atmem_adapters.android_world import AndroidWorld
from atmem_adapters.android_world.environment import _decode_pixel_rows
from atmem_adapters.devices import DeviceError
from atmem_datascope.environment import open_environment
from atmem_sdk import AtmemError
from atmem_sdk.agent import Action

TASK = "SmsDavidTodoToTasks"


@pytest.fixture
def emulator(start_emulators):
    return start_emulators(AndroidWorld)[0]


@pytest.fixture
def device(emulator):
    with closing(AndroidWorld(TASK, seed=3)) as device:
        yield device


def test_episode_calls_routes_in_same_order_as_benchmark_runner(emulator, device):
    assert device.goal == open_environment(f"{TASK}:V1", seed=3).goal
    device.observe(screenshot=True)
    assert device.act(Action("open_app", app_name="Tasks")) is None
    assert device.score() == 0
    device.close()
    device.close()
    assert emulator.calls == [
        "GET /suite/task_list",
        "GET /suite/reinitialize",
        "POST /reset",
        "POST /task/initialize",
        "GET /task/goal",
        "POST /reset",
        "GET /screenshot",
        "POST /execute_action",
        "GET /task/score",
        "POST /task/tear_down",
    ]


def test_screenshot_matches_device_pixels(emulator, device):
    screen = device.observe(screenshot=True)
    assert screen.size == (72, 160)
    assert screen.screenshot == emulator.phone.observe(screenshot=True).screenshot.reduce(10)
    assert device.observe().size == screen.size


def test_text_only_observation_raises(device):
    with pytest.raises(AtmemError, match="--sees screenshot"):
        device.observe()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (Action("click", index=0), "lists no elements"),
        (Action("click", x=72, y=0), "outside the screen"),
        (Action("input_text", text=""), "empty text"),
        (Action("open_app", app_name="Tasks; echo"), "no such app"),
        *[
            (Action("answer", text=text), "No answer was given")
            for text in ('a"; echo "b', "`echo`", "$(echo)", "${a}", "a\\")
        ],
    ],
)
def test_unsupported_or_unsafe_action_is_not_sent(emulator, device, action, message):
    assert message in device.act(action)
    assert emulator.actions == []


def test_action_is_sent_as_json(emulator, device):
    device.act(Action("input_text", x=1, y=2, text='é "x"', clear_text=True))
    expected = {"action_type": "input_text", "x": 1, "y": 2, "text": 'é "x"', "clear_text": True}
    assert emulator.actions == [expected]


def test_answer_may_contain_prices_and_punctuation(emulator, device):
    assert device.act(Action("answer", text="Ann's (2); $12.50 & more")) is None
    assert emulator.actions == [{"action_type": "answer", "text": "Ann's (2); $12.50 & more"}]


def test_failed_action_returns_feedback_and_failed_device_raises(emulator, device):
    assert "reported an error" in device.act(Action("open_app", app_name="Nothing"))
    emulator.is_healthy = False
    with pytest.raises(DeviceError, match="GET /screenshot with 500"):
        device.act(Action("wait"))
    assert len(emulator.actions) == 2


def test_tasks_are_listed_and_unknown_task_does_not_reset_device(emulator):
    assert AndroidWorld.tasks() == [TASK]
    with pytest.raises(AtmemError, match=f"The closest: {TASK}"):
        AndroidWorld("SmsDavid")
    assert set(emulator.calls) == {"GET /suite/task_list"}


@given(st.integers(1, 4), st.integers(1, 4), st.sampled_from([None, 1]), st.data())
def test_pixel_rows_round_trip(width, height, indent, data):
    channels = data.draw(st.binary(min_size=3 * width * height, max_size=3 * width * height))
    pixels = [list(channels[offset : offset + 3]) for offset in range(0, len(channels), 3)]
    rows = [pixels[offset : offset + width] for offset in range(0, len(pixels), width)]
    image = _decode_pixel_rows(json.dumps(rows, indent=indent).encode())
    assert (image.size, image.tobytes()) == ((width, height), channels)


@pytest.mark.parametrize("rows", ["[]", "null", "[[1,2,3]]", "[[[1,2,3,4]]]", "[[[1,2,256]]]"])
def test_malformed_pixel_rows_raise(rows):
    with pytest.raises(ValueError):
        _decode_pixel_rows(rows.encode())
