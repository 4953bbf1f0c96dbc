"""An environment that runs one MiniWoB page in its own Chromium."""

import difflib
import importlib.util
import io
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

from PIL import Image

from atmem_adapters.chromium import launch_chromium
from atmem_sdk import AtmemError, EnvironmentGone, MissingExtra
from atmem_sdk.agent import Action, Screen

SCREEN_SIZE = (160, 210)
TASK_ENDED_MESSAGE = "The page has ended the task. Nothing more can be done on it."

_Point = tuple[float, float]
_SCROLL_VECTORS = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}


class MiniWob:
    """A page of the `miniwob` package, such as `social-media-all`, without its time limit.

    Args:
        name: The page's name.
        seed: The seed of the page's random data.

    Raises:
        MissingExtra: The `miniwob` extra is not installed.
        AtmemError: The page does not exist, or Chromium failed to start.
    """

    def __init__(self, name: str, *, seed: int = 0) -> None:
        url = _find_page_path(name).as_uri()
        self.identity = f"miniwob:{name}:{uuid.uuid4().hex}"
        self._element_centers: list[_Point] = []
        self._exit_stack = ExitStack()
        # Playwright is bound to the thread that starts it, and uses that thread's event loop.
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="miniwob")
        self._is_closed = False
        try:
            self.goal = self._executor.submit(self._open_page, url, seed).result()
        except BaseException:
            self.close()
            raise

    def observe(self, *, screenshot: bool = False) -> Screen:
        return self._executor.submit(self._read_screen, screenshot).result()

    def act(self, action: Action) -> str | None:
        return self._executor.submit(self._handle_action, action).result()

    def score(self) -> float:
        """Return the page's reward without its time penalty. A failure's -1 becomes 0."""
        reward = self._executor.submit(self._page.evaluate, "WOB_RAW_REWARD_GLOBAL").result()
        return min(1.0, max(0.0, float(reward)))

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._executor.submit(self._exit_stack.close).result()
            self._executor.shutdown()

    def _open_page(self, url: str, seed: int) -> str:
        browser = self._exit_stack.enter_context(launch_chromium())
        self._page = browser.new_page(
            viewport={"width": SCREEN_SIZE[0], "height": SCREEN_SIZE[1]}, offline=True
        )
        self._page.goto(url)
        script = (files(__package__) / "page.js").read_text("utf-8")
        goal = str(self._page.evaluate(script, seed))
        self._page.wait_for_function(
            "WOB_TASK_READY && [...document.images].every(i => i.complete)"
        )
        return goal

    def _read_screen(self, screenshot: bool) -> Screen:
        image = None
        if screenshot:
            image = Image.open(io.BytesIO(self._page.screenshot())).convert("RGB")
        if (snapshot := self._page.evaluate("atmem.readScreen()")) is None:
            return Screen(TASK_ENDED_MESSAGE, SCREEN_SIZE, image)
        self._element_centers = [tuple(element["center"]) for element in snapshot["elements"]]
        lines = [
            f"[{index}] {element['text']}" for index, element in enumerate(snapshot["elements"])
        ]
        lines += [f"(more {side})" for side in ("above", "below") if snapshot[side]]
        return Screen("\n".join(lines), SCREEN_SIZE, image)

    def _handle_action(self, action: Action) -> str | None:
        if self._page.evaluate("WOB_DONE_GLOBAL"):
            return TASK_ENDED_MESSAGE
        point: _Point | None = None
        if action.index is not None:
            if not 0 <= action.index < len(self._element_centers):
                return f"There is no element {action.index} on this screen."
            point = self._element_centers[action.index]
        elif action.x is not None and action.y is not None:
            if not (0 <= action.x < SCREEN_SIZE[0] and 0 <= action.y < SCREEN_SIZE[1]):
                return "That point is outside the screen."
            point = action.x, action.y
        return self._perform_action(action, point)

    def _perform_action(self, action: Action, point: _Point | None) -> str | None:
        page = self._page
        match action.action_type:
            case "click" if point:
                page.mouse.click(*point)
            case "double_tap" if point:
                page.mouse.dblclick(*point)
            case "long_press" if point:
                page.mouse.click(*point, delay=600)
            case "input_text":
                return self._type_text(action, point)
            case "keyboard_enter":
                page.keyboard.press("Enter")
            case "scroll" | "swipe" if action.direction:
                # A swipe's direction is that of the finger, which is opposite to the scroll.
                sign = 1 if action.action_type == "scroll" else -1
                x, y = _SCROLL_VECTORS[action.direction]
                args = [point and list(point), sign * x, sign * y]
                if not page.evaluate("args => atmem.scrollElement(args)", args):
                    return "There is nothing more in that direction."
            case "wait":
                page.wait_for_timeout(500)
            case _:
                return f"A web page cannot take this {action.action_type} action."
        return None

    def _type_text(self, action: Action, point: _Point | None) -> str | None:
        page, text = self._page, action.text or ""
        is_selected = page.evaluate(
            "args => atmem.selectOption(args)", [point and list(point), text]
        )
        if is_selected is not None:
            return None if is_selected else "The list has no such option."
        if point:
            page.mouse.click(*point)
        page.keyboard.press("ControlOrMeta+A" if action.clear_text else "End")
        if action.clear_text:
            page.keyboard.press("Delete")
        page.keyboard.type(text)
        return None


def _find_page_path(name: str) -> Path:
    package = importlib.util.find_spec("miniwob")  # Importing it would load Gymnasium and Selenium.
    if package is None or package.origin is None:
        raise MissingExtra("miniwob")
    pages = {path.stem: path for path in Path(package.origin).parent.glob("html/miniwob/*.html")}
    if name not in pages:
        closest_names = difflib.get_close_matches(name, pages) or ["social-media-all"]
        raise AtmemError(f"MiniWoB has no page {name!r}. Try {' or '.join(closest_names)}.")
    return pages[name]


def open_environment(
    spec: str, *, seed: int, state_directory: Path | None = None, resume: str | None = None
) -> MiniWob:
    """Open the page that `spec` names. This is the `miniwob` entry point.

    Raises:
        EnvironmentGone: `resume` is set. A page's state is lost when its browser closes.
    """
    if resume is not None:
        raise EnvironmentGone(
            "A MiniWoB page ends with its browser, so its state cannot be restored."
        )
    return MiniWob(spec, seed=seed)
