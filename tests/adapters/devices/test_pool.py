import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from atmem_adapters.android_world import AndroidWorld
from atmem_adapters.devices import DeviceError, Pool, client, pool
from atmem_adapters.mobile_world import MobileWorld
from atmem_sdk import AtmemError, EnvironmentGone
from atmem_sdk.agent import Action, open_environment

TASK = "SmsDavidTodoToTasks"


def test_six_episodes_use_two_devices_exclusively(start_emulators):
    devices = start_emulators(MobileWorld, 2)

    def run_two_steps(number):
        with closing(open_environment(f"mobile-world:{TASK}")) as device:
            for _ in range(2):
                device.act(Action("answer", text=str(number)))
                time.sleep(0.05)

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(run_two_steps, range(6)))
    answers = [[action["text"] for action in device.actions] for device in devices]
    assert all(
        device_answers and device_answers[::2] == device_answers[1::2] for device_answers in answers
    )
    assert sum(map(len, answers)) == 12


def test_device_lock_is_released_when_holder_process_is_killed(start_emulators, monkeypatch):
    [emulator] = start_emulators(AndroidWorld)
    program = (
        "from atmem_adapters.android_world import AndroidWorld;"
        f"device = AndroidWorld({TASK!r}); print(flush=True); input()"
    )
    monkeypatch.setattr(pool, "IDLE_TIMEOUT_SECONDS", 0.3)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as holder:
        assert holder.stdout.readline()
        with pytest.raises(DeviceError, match="Every working device is locked"):
            AndroidWorld(TASK, pool=Pool([emulator.url.replace("127.0.0.1", "localhost") + "/"]))
        holder.kill()
    AndroidWorld(TASK).close()
    assert emulator.calls.count("POST /task/initialize") == 2


def test_holder_heartbeat_extends_wait_timeout(start_emulators, monkeypatch):
    start_emulators(MobileWorld)
    monkeypatch.setattr(pool, "IDLE_TIMEOUT_SECONDS", 1.5)
    with ThreadPoolExecutor(1) as executor:
        with closing(MobileWorld(TASK)) as locked_device:
            future = executor.submit(MobileWorld, TASK)
            for _ in range(20):
                locked_device.observe()
                time.sleep(0.1)
            assert not future.done()
        future.result().close()


@pytest.mark.parametrize("benchmark", [AndroidWorld, MobileWorld])
def test_failing_devices_are_skipped_until_none_remains(
    start_emulators, benchmark, free_port, caplog
):
    unhealthy_emulator, healthy_emulator = start_emulators(benchmark, 2)
    unhealthy_emulator.is_healthy = False
    devices = Pool(
        [
            f"http://me:secret@127.0.0.1:{free_port}",
            unhealthy_emulator.url,
            healthy_emulator.url,
            healthy_emulator.url,
        ]
    )
    assert benchmark.tasks(devices) == [TASK]
    with closing(benchmark(TASK, pool=devices)) as device:
        assert healthy_emulator.phone and not unhealthy_emulator.phone and device.pool_size == 3
        assert any(device.pool_locks.glob("*.lock"))
        healthy_emulator.is_healthy = False
    assert "was skipped" in caplog.text and "not torn down" in caplog.text
    with pytest.raises(DeviceError, match="Every device failed.*did not answer") as error:
        benchmark(TASK, pool=devices)
    assert "secret" not in f"{error.value} {caplog.text}"
    unhealthy_emulator.is_healthy = True
    benchmark(TASK, pool=devices).close()


def test_wrong_server_type_and_oversized_response_raise(start_emulators, monkeypatch):
    [emulator] = start_emulators(MobileWorld)
    with pytest.raises(DeviceError, match="GET /suite/task_list with 404"):
        AndroidWorld(TASK, pool=Pool([emulator.url]))
    monkeypatch.setattr(client, "MAX_RESPONSE_BYTES", 10)
    with pytest.raises(DeviceError, match="over 10 bytes"):
        MobileWorld(TASK)


@pytest.mark.parametrize(
    ("urls", "message"),
    [(" ", "Set ATMEM_ANDROID_WORLD_URLS"), ("localhost:5000", "server 1 must have the form")],
)
def test_missing_or_malformed_server_url_raises(monkeypatch, urls, message):
    monkeypatch.setenv("ATMEM_ANDROID_WORLD_URLS", urls)
    with pytest.raises(AtmemError, match=message):
        open_environment(f"android-world:{TASK}")


def test_task_is_never_resumed_on_device(start_emulators):
    [emulator] = start_emulators(MobileWorld)
    with closing(MobileWorld(TASK)) as first:
        pass
    with pytest.raises(EnvironmentGone, match="whether its device was reset"):
        open_environment(f"mobile-world:{TASK}", resume=first.identity)
    assert emulator.calls.count("POST /task/init") == 1
