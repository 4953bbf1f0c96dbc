import runpy
import socket
import threading
from pathlib import Path

import pytest
import uvicorn

from atmem_adapters.android_world import AndroidWorld
from atmem_adapters.mobile_world import MobileWorld, environment

FAKE_SERVERS = runpy.run_path(Path(__file__).with_name("fake_servers.py"))
APP_FACTORIES = {
    AndroidWorld: FAKE_SERVERS["create_android_world_app"],
    MobileWorld: FAKE_SERVERS["create_mobile_world_app"],
}


@pytest.fixture
def start_emulators(monkeypatch, tmp_path):
    """Return a function that starts a benchmark's servers and sets its URL variable."""
    monkeypatch.setenv("ATMEM_DEVICE_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setattr(environment, "ACTION_DELAY_SECONDS", 0)
    running_servers = []

    def start_servers(benchmark, count=1):
        create_app = APP_FACTORIES[benchmark]
        emulators = [FAKE_SERVERS["Emulator"]() for _ in range(count)]
        for emulator in emulators:
            listener = socket.create_server(("127.0.0.1", 0))
            emulator.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            server = uvicorn.Server(
                uvicorn.Config(create_app(emulator), log_config=None, ws="none")
            )
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            running_servers.append((server, thread))
        monkeypatch.setenv(benchmark.URLS, ", ".join(emulator.url for emulator in emulators))
        return emulators

    yield start_servers
    for server, _ in running_servers:
        server.should_exit = True
    for _, thread in running_servers:
        thread.join()
