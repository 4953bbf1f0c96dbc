"""The AndroidWorld environment: a client for android_world's `server/android_server.py`."""

import re

import msgspec
from msgspec import Raw, Struct
from PIL import Image

from atmem_adapters.devices import DeviceClient, DeviceEnvironment, Pool, ScoreResponse
from atmem_sdk import AtmemError
from atmem_sdk.agent import Action, Screen

NO_ELEMENTS_MESSAGE = 'This device lists no elements. Aim with "x" and "y".'

_TASK_LIST_ROUTE = "GET /suite/task_list"
_SAFE_APP_NAME = re.compile(r"\w[\w .+-]*")
_SHELL_METACHARACTERS = re.compile(r'["`\\]|\$[({]')


class _TaskListResponse(Struct):
    task_list: list[str]


class _GoalResponse(Struct):
    goal: str


class _ScreenshotResponse(Struct):
    pixels: Raw


class AndroidWorld(DeviceEnvironment):
    """The first instance of a task that `run.py --task_random_seed SEED` generates."""

    BENCHMARK, URLS = "AndroidWorld", "ATMEM_ANDROID_WORLD_URLS"

    @classmethod
    def tasks(cls, pool: Pool | None = None) -> list[str]:
        """Return the names of the suite's tasks, from `pool` or the default pool."""
        pool = pool or Pool.named_by(cls.URLS)
        return pool.query_any_server(_TASK_LIST_ROUTE, _TaskListResponse, max_index=-1).task_list

    def _set_up_task(self, client: DeviceClient) -> None:
        self._check_task_exists(
            client.fetch_json(_TASK_LIST_ROUTE, _TaskListResponse, max_index=-1).task_list
        )
        # This also discards a task that a killed run left initialized, which would block setup.
        client.send_request("GET /suite/reinitialize", n_task_combinations=1, seed=self._seed)
        client.send_request("POST /reset", go_home=True)
        client.send_request("POST /task/initialize", task_type=self._task_name, task_idx=0)
        self.goal = client.fetch_json(
            "GET /task/goal", _GoalResponse, task_type=self._task_name, task_idx=0
        ).goal
        # android_world's own runner starts an agent from the home screen, after the setup.
        client.send_request("POST /reset", go_home=True)

    def _fetch_screen(self, screenshot: bool) -> Screen:
        if not screenshot and any(self._screen_size):
            return Screen(NO_ELEMENTS_MESSAGE, self._screen_size)
        if not screenshot:
            raise AtmemError(
                "AndroidWorld's server returns only screenshots. Use --sees screenshot."
            )
        route = "GET /screenshot"
        response = self._client.fetch_json(route, _ScreenshotResponse, wait_to_stabilize=True)
        try:
            image = _decode_pixel_rows(bytes(response.pixels))
        except ValueError as error:
            raise self._client.build_response_error(route, error) from None
        return Screen(NO_ELEMENTS_MESSAGE, image.size, image)

    def _perform_action(self, action: Action) -> str | None:
        if action.index is not None:
            return NO_ELEMENTS_MESSAGE
        # The server passes an unknown app name to the device's shell.
        if action.action_type == "open_app" and not _SAFE_APP_NAME.fullmatch(action.app_name or ""):
            return "There is no such app."
        # It also passes an answer to the shell, in double quotes, to display it.
        if action.action_type == "answer" and _SHELL_METACHARACTERS.search(action.text or ""):
            return (
                "No answer was given. Leave out double quotes, backticks, backslashes, $( and ${."
            )
        self._client.send_request("POST /execute_action", msgspec.to_builtins(action))
        return None

    def _fetch_score(self) -> ScoreResponse:
        return self._client.fetch_json(
            "GET /task/score", ScoreResponse, task_type=self._task_name, task_idx=0
        )

    def _tear_down_task(self) -> None:
        self._client.send_request("POST /task/tear_down", task_type=self._task_name, task_idx=0)


def _decode_pixel_rows(rows: bytes) -> Image.Image:
    """Decode JSON rows of [r, g, b] as one flat list, to avoid allocating a list per pixel."""
    rows = rows.translate(None, b" \t\r\n")
    height = rows.count(b"]]")
    pixel_count = rows.count(b"[") - height - 1
    channels = bytes(msgspec.json.decode(b"[%b]" % rows.translate(None, b"[]"), type=list[int]))
    if not (height and pixel_count > 0) or pixel_count % height or len(channels) != 3 * pixel_count:
        raise ValueError("pixels must be rows of [red, green, blue]")
    return Image.frombytes("RGB", (pixel_count // height, height), channels)
