"""The MobileWorld environment: a client for MobileWorld's `core/server.py`."""

import io
import time
from typing import Any
from xml.etree.ElementTree import ParseError

from msgspec import Struct
from PIL import Image

from atmem_adapters.devices import (
    DeviceClient,
    DeviceEnvironment,
    DeviceError,
    InternalServerError,
    Pool,
    ScoreResponse,
)
from atmem_adapters.mobile_world.elements import ScreenElement, parse_elements
from atmem_sdk import AtmemError
from atmem_sdk.agent import Action, Screen

DEVICE_ID = "emulator-5554"
ACTION_DELAY_SECONDS = 1.0
"""The delay between an action and the next observation, as in MobileWorld's own client."""
NO_ELEMENTS_MESSAGE = "The elements of this screen could not be listed."

_UNSUPPORTED_FEATURES_BY_TAG = {
    "agent-mcp": "MCP tools",
    "agent-user-interaction": "a dialogue with its user",
}
_SWIPE_DIRECTION_BY_SCROLL = {"up": "down", "down": "up", "left": "right", "right": "left"}


class _HealthResponse(Struct):
    ok: bool


class _TaskDescription(Struct):
    name: str
    tags: list[str]

    @property
    def unsupported_features(self) -> str:
        return " and ".join(
            _UNSUPPORTED_FEATURES_BY_TAG[tag]
            for tag in self.tags
            if tag in _UNSUPPORTED_FEATURES_BY_TAG
        )


class _ViewportResponse(Struct):
    viewport_size: tuple[int, int]


class _ScreenshotResponse(Struct):
    b64_png: bytes


class _XmlDumpResponse(Struct):
    content: str


class _StepResponse(Struct):
    result: str


class MobileWorld(DeviceEnvironment):
    """One of MobileWorld's GUI-only tasks. Each task has one instance, so the seed is ignored."""

    BENCHMARK, URLS = "MobileWorld", "ATMEM_MOBILE_WORLD_URLS"

    @classmethod
    def tasks(cls, pool: Pool | None = None) -> list[str]:
        """Return the names of the GUI-only tasks, from `pool` or the default pool."""
        pool = pool or Pool.named_by(cls.URLS)
        tasks = pool.query_any_server("GET /task/list", list[_TaskDescription])
        return [task.name for task in tasks if not task.unsupported_features]

    def _set_up_task(self, client: DeviceClient) -> None:
        tasks = {
            task.name: task for task in client.fetch_json("GET /task/list", list[_TaskDescription])
        }
        self._check_task_exists(tasks)
        if features := tasks[self._task_name].unsupported_features:
            raise AtmemError(
                f"{self._task_name} needs {features}, but an episode has only GUI actions."
            )
        # This request also restarts an unhealthy emulator.
        if not client.fetch_json("GET /health", _HealthResponse).ok:
            raise DeviceError(f"{client.redacted_url} reports that its device is not healthy.")
        self._screen_size = _fetch_viewport_size(client)
        self.goal = client.fetch_json("GET /task/goal", str, task_name=self._task_name)
        client.send_request("POST /task/init", self._build_task_request())
        self._elements: list[ScreenElement] = []
        self._screen_ready_time = time.monotonic() + ACTION_DELAY_SECONDS

    def _fetch_screen(self, screenshot: bool) -> Screen:
        self._wait_for_screen()
        try:
            dump = self._client.fetch_json(
                "GET /xml", _XmlDumpResponse, device=DEVICE_ID, return_content=True
            )
            self._elements = list(parse_elements(dump.content))
        except (InternalServerError, ParseError):
            # uiautomator also fails on a screen that is never idle, so check the device's health.
            _fetch_viewport_size(self._client)
            self._elements = []
        lines = [f"[{index}] {element.text}" for index, element in enumerate(self._elements)]
        image = self._fetch_screenshot() if screenshot else None
        return Screen(
            "\n".join(lines) or NO_ELEMENTS_MESSAGE,
            image.size if image else self._screen_size,
            image,
        )

    def _fetch_screenshot(self) -> Image.Image:
        route = "GET /screenshot"
        png = self._client.fetch_json(
            route, _ScreenshotResponse, device=DEVICE_ID, return_b64=True
        ).b64_png
        try:
            return Image.open(io.BytesIO(png), formats=["PNG"]).convert("RGB")
        except (OSError, Image.DecompressionBombError):
            raise self._client.build_response_error(
                route, "b64_png is not a complete PNG"
            ) from None

    def _perform_action(self, action: Action) -> str | None:
        # The server ignores `index` and `clear_text`, and scrolls down for left and right.
        x, y = action.x, action.y
        if action.index is not None:
            if not 0 <= action.index < len(self._elements):
                return f"There is no element {action.index} on this screen."
            x, y = self._elements[action.index].center
        match action.action_type:
            case "input_text" if action.clear_text:
                return 'This device has no "clear_text". Select any old text, and type over it.'
            case "input_text":
                if x is not None:
                    self._send_step("click", x=x, y=y)
                    self._wait_for_screen()
                self._send_step("input_text", text=action.text)
            case "scroll" if action.direction:
                self._send_step(
                    "swipe", x=x, y=y, direction=_SWIPE_DIRECTION_BY_SCROLL[action.direction]
                )
            case "open_app":
                return self._open_app(action.app_name)
            case action_type:
                self._send_step(action_type, x=x, y=y, text=action.text, direction=action.direction)
        return None

    def _open_app(self, name: str | None) -> str | None:
        # The server returns 500 for an unknown name, and an empty result for a failed launch.
        try:
            if self._send_step("open_app", app_name=name):
                return None
        except InternalServerError:
            _fetch_viewport_size(self._client)
        return "That app could not be opened by name. Look for its icon."

    def _send_step(self, action_type: str, **fields: Any) -> str:
        action = {key: value for key, value in fields.items() if value is not None}
        body = {"device": DEVICE_ID, "action": {"action_type": action_type, **action}}
        result = self._client.fetch_json("POST /step", _StepResponse, body).result
        self._screen_ready_time = time.monotonic() + ACTION_DELAY_SECONDS
        return result

    def _wait_for_screen(self) -> None:
        time.sleep(max(0, self._screen_ready_time - time.monotonic()))

    def _fetch_score(self) -> ScoreResponse:
        self._wait_for_screen()
        return self._client.fetch_json("GET /task/eval", ScoreResponse, self._build_task_request())

    def _tear_down_task(self) -> None:
        self._client.send_request("POST /task/tear_down", self._build_task_request())

    def _build_task_request(self) -> dict[str, str]:
        return {"task_name": self._task_name, "req_device": DEVICE_ID}


def _fetch_viewport_size(client: DeviceClient) -> tuple[int, int]:
    """Return the screen's size. The request fails if the device is not healthy."""
    return client.fetch_json("POST /init", _ViewportResponse, {"device": DEVICE_ID}).viewport_size
