"""Two-button environments served over HTTP, and a client that pools them like Android devices."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from two_buttons import TwoButtons

from atmem_adapters.devices import DeviceEnvironment, ScoreResponse
from atmem_sdk.agent import Action, Screen


class ButtonServer(ThreadingHTTPServer):
    """One device that accepts any caller. `observations` records each request's rank and seed."""

    def __init__(self, is_healthy=True):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url, self.is_healthy = f"http://127.0.0.1:{self.server_port}", is_healthy
        self.world, self.seed, self.observations = None, None, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def reset(self, seed):
        self.world = TwoButtons(int(seed))
        self.seed = int(seed)
        return self.world.goal

    def look(self, rank):
        self.observations.append((rank, self.seed))
        return self.world.observe().text

    def press(self, index):
        self.world.act(Action("click", index=json.loads(index)))

    def score(self):
        return {"score": self.world.score()}


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        url = urlsplit(self.path)
        response = getattr(self.server, url.path[1:])(**dict(parse_qsl(url.query)))
        self.send_response(200 if self.server.is_healthy else 500)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *_):
        pass


class ButtonsEnvironment(DeviceEnvironment):
    """The client. It kills its process on an action if the file `kill-SEED` exists."""

    BENCHMARK, URLS = "Buttons", "BUTTON_URLS"

    def _set_up_task(self, server):
        self.goal = server.fetch_json("POST /reset", str, seed=self._seed)
        self.max_steps = 1 + self._seed % 3

    def _fetch_screen(self, screenshot):
        return Screen(
            self._client.fetch_json("POST /look", str, rank=os.getenv("RANK", "-")), (64, 96)
        )

    def _perform_action(self, action):
        if (kill_marker := Path(f"kill-{self._seed}")).exists():
            kill_marker.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        self._client.send_request("POST /press", index=json.dumps(action.index))

    def _fetch_score(self):
        return self._client.fetch_json("POST /score", ScoreResponse)

    def _tear_down_task(self):
        pass


open_world = ButtonsEnvironment.open
