"""Bound tools: each call checks its item, starts an attempt, runs, and records the outcome."""

from collections.abc import Callable
from functools import partial
from typing import Any

from atmem_sdk.errors import Refused
from atmem_sdk.runtime.attempts import (
    ToolNotice,
    begin_attempts,
    build_failure,
    end_attempt,
    verify_item,
)
from atmem_sdk.runtime.flow import Flow, arun_flow, is_async_callable, run_flow
from atmem_sdk.runtime.json_values import convert_result
from atmem_sdk.runtime.leases import LEASES, HeldAttempt
from atmem_sdk.runtime.options import BindOptions, check_option_names, get_lease_seconds
from atmem_sdk.runtime.scope import WorkerScope, get_scope
from atmem_sdk.runtime.tool_signature import ToolSignature
from atmem_sdk.state import AttemptStart, Failure, State, ToolBinding, Update, Values
from atmem_sdk.state.record import Record
from atmem_sdk.state.tool_calls import get_item_id, plan_tool_call
from atmem_sdk.state.values import quote
from atmem_sdk.task import Task

_BINDING_ATTRIBUTE = "__atmem_binding__"


def bind_tool(
    task: Task[Any], function: Callable[..., Any], id_argument: str, options: BindOptions
) -> Callable[..., Any]:
    """Store the binding, and return the bound function. See `Task.bind_tool`."""
    check_option_names("bind_tool", options, BindOptions)
    signature, verify = ToolSignature(function, id_argument), options.get("verify")
    if verify and is_async_callable(verify) and not is_async_callable(function):
        raise TypeError(f"verify is async, so {signature.name} must be async too.")
    if not (verify is None or callable(verify)):
        raise TypeError(f"verify must be a function, not {verify!r:.80}.")
    binding = ToolBinding(
        signature.name,
        id_argument,
        options.get("step"),
        options.get("requires_approval", False),
        tuple(options.get("allow_model", ())),
        options.get("success_prefix"),
    )
    tool = _BoundTool(task, binding, signature, options)
    task.update(Update(bind=[binding]))
    task.verifiers[binding.name] = verify

    def call_tool(*args: Any, **kwargs: Any) -> Any:
        return run_flow(tool.call(args, kwargs))

    async def acall_tool(*args: Any, **kwargs: Any) -> Any:
        return await arun_flow(tool.call(args, kwargs))

    wrapper = acall_tool if is_async_callable(function) else call_tool
    signature.copy_metadata(wrapper)
    setattr(wrapper, _BINDING_ATTRIBUTE, binding)
    return wrapper


def is_bound_function(function: object) -> bool:
    """Return whether `bind_tool` made this function, or one that it `functools.wraps`."""
    return hasattr(function, _BINDING_ATTRIBUTE)


class _BoundTool:
    def __init__(
        self, task: Task[Any], binding: ToolBinding, signature: ToolSignature, options: BindOptions
    ) -> None:
        self._task, self._binding, self._signature = task, binding, signature
        self._lease_seconds: float = get_lease_seconds(options)
        self._is_behind_proxy = options.get("behind_proxy", False)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flow[Any]:
        """Make one call. Returns the function's result, or a `ToolNotice`."""
        task, scope = self._task, get_scope(self._task)
        try:
            arguments = self._signature.bind_arguments(args, kwargs)
            json_arguments = self._signature.convert_arguments(arguments)
            id = get_item_id(self._binding, json_arguments)
            if scope and id not in scope.ids:
                raise Refused(f"Item {quote(id)[:600]} is not one of your items.", "unknown_item")
            try:
                attempts, state, corrections = self._begin(id, json_arguments, scope)
            except Refused as refusal:
                if refusal.code != "item_in_doubt":
                    raise
                if (yield from verify_item(task, id, None)):
                    text = f"An earlier call for item {quote(id)} succeeded. It was not repeated."
                    return ToolNotice(text, "verified_done")
                attempts, state, corrections = self._begin(id, json_arguments, scope)
        except Refused as refusal:
            return ToolNotice(f"Refused. {refusal}", refusal.code)
        if scope and (reservation := scope.attempts.pop(id, None)):
            LEASES.release(reservation)
        if not attempts:
            text = f"The call for item {quote(id)} waits for a person's approval. Go on without it."
            return ToolNotice(text, "approval_requested")
        attempt = attempts[0]
        try:
            if error := state.find_validation_error(id):
                return self._fail(attempt, Failure(id, error))
            if corrections:
                arguments |= {k: v for k, v in corrections.items() if type(arguments.get(k)) is str}
            call = self._signature.build_call(arguments, lambda: state.items[id])
            return (yield from self._run(attempt, call, scope))
        finally:
            LEASES.release(attempt)

    def _begin(
        self, id: str, arguments: Values, scope: WorkerScope | None
    ) -> tuple[list[HeldAttempt], State[Any], Values]:
        """Begin the call's attempt, or else request its approval and return no attempt."""
        start = AttemptStart(id, self._lease_seconds, "call", self._binding.name)
        corrections: Values = {}

        def build_update(state: "State[Any]", now: float) -> Update:
            nonlocal corrections
            record = state.item_records.get(id)
            token = self._find_held_token(record, now, scope) if record and record.attempt else None
            plan = plan_tool_call(
                state, now, start, arguments, run=self._task.run, held_token=token
            )
            corrections = plan.corrections
            return plan.update

        return *begin_attempts(self._task, build_update), corrections

    def _find_held_token(self, record: Record, now: float, scope: WorkerScope | None) -> int | None:
        """Return the token by which the caller holds the item, or that was begun for this call."""
        if scope:
            scope_attempt = scope.attempts.get(record.id)
            return scope_attempt.token if scope_attempt else None
        attempt, run = record.attempt, self._task.run
        if attempt and attempt.kind == "claim" and record.get_stage(run, now) == "started":
            return attempt.token if attempt.worker == self._task.worker_id else None
        if attempt and (attempt.kind, attempt.tool) == ("external_call", self._binding.name):
            # Another process may have released the call to an agent that is running it now.
            is_ours = self._is_behind_proxy or attempt.run in self._task.releasing_runs
            return attempt.token if is_ours and record.get_stage(run, now) != "in_doubt" else None
        return None

    def _run(
        self, attempt: HeldAttempt, call: Callable[[], Any], scope: WorkerScope | None
    ) -> Flow[Any]:
        try:
            result = yield call
        except BaseException as error:
            failure = build_failure(attempt.id, error)
            if failure and failure.kind != "in_doubt":
                return self._fail(attempt, failure)
            end_attempt(attempt, failure)
            if scope and failure:
                scope.errors.append(error)
            raise
        id, stored_result = attempt.id, convert_result(result)
        if scope and self._binding.step and id in scope.ids:
            build_update = partial(self._build_step_finish, attempt, stored_result)
            for reservation in begin_attempts(self._task, build_update)[0]:
                scope.advanced_ids.add(id)
                scope.attempts[id] = reservation
        else:
            self._task.update(_build_finish(attempt, stored_result))
        return result

    def _build_step_finish(
        self, attempt: HeldAttempt, result: Any, state: State[Any], now: float
    ) -> Update:
        """A handler keeps its item between steps, so that no second conversation begins."""
        update, record = _build_finish(attempt, result), state.item_records.get(attempt.id)
        if record and record.attempt and record.attempt.token == attempt.token:
            finished_steps = {self._binding.step, *dict(record.execution.steps)}
            if not finished_steps.issuperset(state.steps):
                update.begin.append(AttemptStart(attempt.id, self._lease_seconds, "reservation"))
        return update

    def _fail(self, attempt: HeldAttempt, failure: Failure) -> ToolNotice:
        end_attempt(attempt, failure)
        text = f"The call for item {quote(attempt.id)} failed: {quote(failure.error[:1000])}."
        return ToolNotice(f"{text} Go on with the other items.", "attempt_failed")


def _build_finish(attempt: HeldAttempt, result: Any) -> Update:
    results = {} if result is None else {attempt.id: result}
    return Update(finish=[attempt.id], results=results, attempt_tokens={attempt.id: attempt.token})
