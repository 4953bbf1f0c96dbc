"""State that persists between one agent's requests: which are steps, and which are retries."""

import hashlib
import re
import secrets
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from atmem_adapters.clients.cache import LockedLruCache
from atmem_adapters.clients.content import encode_json
from atmem_adapters.clients.provider import Provider, ReplyCaches, UnsupportedRequestError
from atmem_adapters.clients.step import AgentStep, get_forced_tool
from atmem_adapters.gui.styles import AGENT_S, ANDROID_WORLD, MAI_UI, UI_TARS, Style
from atmem_sdk import AtmemError, Task
from atmem_sdk.protocol.turn import TurnSettings
from atmem_sdk.runtime.external_calls import record_results
from atmem_sdk.runtime.turn_driver import TurnDriver, open_agent_run

MIN_BUDGET = 200
_FINGERPRINT_CHARS = 400
_STYLE_MARKERS = (
    (ANDROID_WORLD, ("goal_status", "Reason: ...\nAction:")),
    (UI_TARS, ("Action:", "finished(")),
    (MAI_UI, ("<thinking>", "<tool_call>", "terminate")),
    (AGENT_S, ("(Grounded Action)", "agent.done()")),
)
"""Substrings of each agent's action prompt. No summary or grounding prompt has all of them."""


class SessionOptions(Struct, frozen=True, kw_only=True):
    """The settings of the wrapper and the proxy. `wrap` documents them."""

    budget: int = 1500
    guard: bool = True
    extra_output_tokens: int = 1024
    steps: str | None = None
    done: str | None = None

    def __post_init__(self) -> None:
        for name, minimum in (("budget", MIN_BUDGET), ("extra_output_tokens", 0)):
            if (value := getattr(self, name)) < minimum:
                raise AtmemError(f"{name} is {value}; it must be at least {minimum}.")
        for name, pattern in (("steps", self.steps), ("done", self.done)):
            try:
                re.compile(pattern or "")
            except re.error as error:
                raise AtmemError(f"{name} is not a regular expression: {error}.") from None


class AgentSession:
    """One agent that works on one task. Threads may share it."""

    def __init__(self, task: Task[Any], options: SessionOptions) -> None:
        self._options = options
        self.driver = self._create_driver(task)
        self.caches = ReplyCaches(LockedLruCache(4096), LockedLruCache(1024))
        self._idempotency_keys = LockedLruCache[str](256)
        self._last_body_digest = ""
        self._style: Style | None = None
        self._is_known_agent = self._had_history = self._has_started = False
        self._first_fingerprint: set[str] | None = None

    def _create_driver(self, task: Task[Any]) -> TurnDriver:
        settings = TurnSettings(guard=self._options.guard)
        return TurnDriver(task, budget=self._options.budget, settings=settings)

    def start_step(self, provider: Provider, step_header: str | None) -> AgentStep | None:
        """Return the request's step, or None for a summary or another request with no action."""
        if step_header not in (None, "yes", "no"):
            raise UnsupportedRequestError("The header atmem-step must be 'yes' or 'no'.")
        is_chained = provider.body.get("previous_response_id")
        style = _detect_style(provider) or (self._style if is_chained else None)
        if step_header == "no":
            return None
        driver, task, state = self.driver, self.driver.task, self.driver.task.state
        can_call_bound_tool = provider.tool_choice != "none" and any(
            state.get_tool(tool.get("name")) for tool in provider.tools
        )
        if not (step_header or self._is_step(provider, style) or can_call_bound_tool):
            return None
        options, has_history = self._options, provider.has_history()
        if not has_history and self._had_history:
            task = task.new_run()  # The agent restarted, so its started items are in doubt.
        elif not (has_history or self._has_started):
            task = open_agent_run(task)
        if task is not driver.task:
            driver = self._create_driver(task)
        prompt = driver.get_tool_prompt(state)
        step = AgentStep(provider, style, prompt, options.done, options.extra_output_tokens)
        if step.tool_results:
            record_results(task, step.tool_results)
        self.driver, self._style = driver, style
        self._had_history, self._has_started = has_history, True
        return step

    def _is_step(self, provider: Provider, style: Style | None) -> bool:
        system_prompt, user_prompt = prompts = provider.get_initial_prompts()
        if pattern := self._options.steps:
            is_chained = provider.body.get("previous_response_id") and not system_prompt
            return bool(is_chained or any(re.search(pattern, prompt) for prompt in prompts))
        if provider.tools and provider.tool_choice == "none":
            return False
        if style or (provider.tools and not get_forced_tool(provider)):
            self._is_known_agent = True
            return True
        if self._is_known_agent:
            return False
        # For an unknown agent, a step is a request that resembles its first request.
        words = (system_prompt or user_prompt)[:_FINGERPRINT_CHARS].split()
        shape = encode_json([provider.response_format, [t.get("name") for t in provider.tools]])
        fingerprint = {f"{hash(shape)} {word}" for word in words}
        first = self._first_fingerprint = self._first_fingerprint or fingerprint
        return provider.has_history() or 2 * len(fingerprint & first) >= len(first)

    def identify_request(self, body: bytes, headers: Mapping[str, str]) -> tuple[bool, str]:
        """Return whether a request may be a retry, and the idempotency key of all its attempts.

        The body alone is not a key, since an agent may send the same body for two steps.
        """
        if key := headers.get("idempotency-key"):
            return False, key
        digest = hashlib.sha256(body).hexdigest()
        retry_count = headers.get("x-stainless-retry-count")
        is_retry = retry_count != "0" if retry_count else digest == self._last_body_digest
        self._last_body_digest = digest
        key = (self._idempotency_keys.get(digest) if is_retry else None) or secrets.token_hex(16)
        self._idempotency_keys.set(digest, key)
        return is_retry, key

    def reset_retry_detection(self) -> None:
        """Treat the next request as a new step, even if it has the same body as the last."""
        self._last_body_digest = ""


def _detect_style(provider: Provider) -> Style | None:
    """Return the known text format that the request's prompt specifies, if any."""
    prompt = "\n".join(provider.get_initial_prompts())
    return next((s for s, markers in _STYLE_MARKERS if all(m in prompt for m in markers)), None)
