"""The routes for bound tools, failed attempts and approvals."""

from typing import Any

from msgspec.structs import astuple

from atmem_sdk.errors import Refused
from atmem_sdk.server import schemas
from atmem_sdk.server.queries import (
    TaskQuery,
    WorkerQuery,
)
from atmem_sdk.server.routing import RequestContext, RouteTable
from atmem_sdk.state import AttemptStart, Failure, RetryPolicy, State, ToolBinding, Update
from atmem_sdk.state.arguments import check_arguments
from atmem_sdk.state.record import Record
from atmem_sdk.state.tool_calls import get_item_id, plan_tool_call
from atmem_sdk.state.values import quote

routes = RouteTable()


@routes.add_route("POST", "task/bind", accepts_key=True)
def bind_tool(context: RequestContext, query: TaskQuery, body: ToolBinding) -> None:
    """Bind a tool to the task's items, or replace the binding that has its name."""
    context.open_task(query).update(Update(bind=[body]), key=context.key)


@routes.add_route("POST", "task/unbind", accepts_key=True)
def unbind_tool(context: RequestContext, query: TaskQuery, body: schemas.UnbindRequest) -> None:
    """Remove a tool's binding, if it has one."""
    context.open_task(query).update(Update(unbind=[body.name]), key=context.key)


@routes.add_route("POST", "task/retry-policy", accepts_key=True)
def set_retry_policy(context: RequestContext, query: TaskQuery, body: RetryPolicy) -> None:
    """Replace the task's retry policy. An omitted field gets its default."""
    context.open_task(query).update(Update(retry_policy=body), key=context.key)


@routes.add_route("POST", "task/call", accepts_key=True)
def begin_tool_call(
    context: RequestContext, query: WorkerQuery, body: schemas.ToolCallRequest
) -> schemas.ToolCallResponse:
    """Check a call of a bound tool, and start its attempt or request its approval.

    Run the tool only if `status` is `started`. Then renew, finish or fail the item with its
    `attempt_token`.
    """
    task, key = context.open_task(query), context.get_run_scoped_key(query.run)

    def build_update(state: "State[Any]", now: float) -> Update:
        id = get_item_id(_get_tool(state, body.tool), body.arguments)
        start = AttemptStart(id, body.seconds, "call", body.tool, call_id=key)
        token = _find_claim_token(state.get_record(id), body.attempt_token, query.run, now)
        return plan_tool_call(
            state, now, start, body.arguments, run=query.run, held_token=token
        ).update

    update, state = task.transact(build_update, key=key, request=["call", body])
    id = (update.begin or update.request_approval)[0].id
    record = state.get_record(id)
    assert record, "items are never removed"
    # A repeated key returns the earlier update with the latest state.
    attempt = record.attempt
    if update.begin and not (attempt and (attempt.run, attempt.call_id) == (query.run, key)):
        raise Refused(
            f"The attempt that this call started on item {quote(id)} has ended or was superseded. "
            "Do not run the tool.",
            "attempt_superseded",
        )
    corrections = check_arguments(record, body.arguments, _get_tool(state, body.tool).id_argument)
    return schemas.ToolCallResponse(
        "started" if update.begin else "approval_requested",
        schemas.ItemResponse(*astuple(state.build_item(record))),
        body.arguments | corrections,
    )


def _get_tool(state: State[Any], name: str) -> ToolBinding:
    if tool := state.get_tool(name):
        return tool
    bound_names = quote([tool.name for tool in state.tools])
    message = f"No tool named {quote(name)} is bound to this task. Its tools: {bound_names}."
    raise Refused(message, "not_permitted")


def _find_claim_token(record: Record | None, token: int | None, run: str, now: float) -> int | None:
    """Return `token` if it names a live claim. A call's own token must not allow a second call."""
    if record and record.attempt and record.attempt.kind == "claim":
        return token if record.get_stage(run, now) == "started" else None
    return None


@routes.add_route("POST", "task/fail", operation_id="fail", accepts_key=True)
def fail_item(context: RequestContext, query: WorkerQuery, body: schemas.FailRequest) -> None:
    """Record an unsuccessful attempt. The item is retried, fails or is in doubt, by `kind`."""
    failure = Failure(body.id, body.error, body.kind, body.retry_after_seconds)
    tokens = {} if body.attempt_token is None else {body.id: body.attempt_token}
    update = Update(fail=[failure], attempt_tokens=tokens, expected_version=body.expected_version)
    context.open_task(query).update(update, key=context.key)


@routes.add_route("POST", "task/retry-failed", accepts_key=True)
def retry_failed(
    context: RequestContext, query: TaskQuery, body: schemas.RetryFailedRequest
) -> schemas.RetryFailedResponse:
    """Make every failed item remaining, and reset its failure count."""
    count = context.open_task(query).retry_failed(
        expected_version=body.expected_version, key=context.key
    )
    return schemas.RetryFailedResponse(count)


@routes.add_route("POST", "task/approve", accepts_key=True)
def approve_item(context: RequestContext, query: TaskQuery, body: schemas.ApproveRequest) -> None:
    """Allow the call in the item's `approval`. It runs when it is next made."""
    context.open_task(query).approve_item(
        body.id, expected_version=body.expected_version, key=context.key
    )


@routes.add_route("POST", "task/reject", accepts_key=True)
def reject_item(context: RequestContext, query: TaskQuery, body: schemas.RejectRequest) -> None:
    """Refuse the call in the item's `approval`, and skip the item."""
    task = context.open_task(query)
    task.reject_item(body.id, body.reason, expected_version=body.expected_version, key=context.key)
