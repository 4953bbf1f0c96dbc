"""The routes that change a task. Each calls the corresponding method of `Task`."""

from msgspec.structs import asdict, astuple

from atmem_sdk.server import schemas
from atmem_sdk.server.errors import HttpError
from atmem_sdk.server.queries import (
    TaskQuery,
    WorkerQuery,
)
from atmem_sdk.server.routing import RequestContext, RouteTable
from atmem_sdk.server.task_presenter import TaskPresenter
from atmem_sdk.state import Add, Amend, Update

routes = RouteTable()


@routes.add_route("PUT", "task")
def open_task(
    context: RequestContext, query: TaskQuery, body: schemas.OpenTaskRequest
) -> schemas.TaskSummary:
    """Open a task, or create it."""
    if query.uid is None:
        context.memory.task(query.task)
    task = context.open_task(query)
    task.update(Update(goal=body.goal))
    return TaskPresenter.from_task(task).build_summary()


@routes.add_route("DELETE", "task")
def delete_task(context: RequestContext, query: TaskQuery) -> None:
    """Delete a task and its history. Its forks are not affected."""
    if query.uid is not None:  # Otherwise it is not opened, so a corrupt task can be deleted.
        context.open_task(query)
    context.memory.delete(query.task)


@routes.add_route("POST", "task/fork", operation_id="fork", status_code=201)
def fork_task(
    context: RequestContext, query: TaskQuery, body: schemas.ForkRequest
) -> schemas.TaskSummary:
    """Copy a task under a new name."""
    return TaskPresenter.from_task(
        context.open_task(query).fork(body.name, version=body.version)
    ).build_summary()


@routes.add_route("POST", "task/update", operation_id="update", accepts_key=True)
def update_task(context: RequestContext, query: TaskQuery, body: Update) -> None:
    """Apply an update atomically.

    `start`, `claim`, `begin`, `renew`, `finish`, `fail`, `release` and `request_approval` need a
    `run`. `item_schema` is set only from Python.
    """
    if body.item_schema is not None:  # Validation could fetch its URLs and run its regexes.
        message = 'An item type is set only from Python. Use "fields" and "lock".'
        raise HttpError("bad_request", message)
    holds_item = body.start or body.claim or body.begin or body.renew
    ends_attempt = body.finish or body.fail or body.release or body.request_approval
    if query.run is None and (holds_item or ends_attempt):
        message = "To start, renew or end an attempt, pass the worker's `run` in the query."
        raise HttpError("bad_request", message)
    context.open_task(query).update(
        body, key=context.get_run_scoped_key(query.run) if holds_item else context.key
    )


@routes.add_route("POST", "task/add", operation_id="add", accepts_key=True)
def add_item(context: RequestContext, query: TaskQuery, body: Add) -> None:
    """Add an item. Adding it again with the same values has no effect."""
    context.open_task(query).add(body.values, id=body.id, key=context.key)


@routes.add_route("POST", "task/add-many", operation_id="add_many", accepts_key=True)
def add_items(context: RequestContext, query: TaskQuery, body: schemas.AddManyRequest) -> None:
    """Add items atomically."""
    context.open_task(query).add_many(body.rows, id_field=body.id_field, key=context.key)


@routes.add_route("POST", "task/amend", operation_id="amend", accepts_key=True)
def amend_item(context: RequestContext, query: TaskQuery, body: Amend) -> None:
    """Change some of an item's values."""
    context.open_task(query).amend(body.id, body.values, key=context.key)


@routes.add_route("POST", "task/claim", operation_id="claim", accepts_key=True)
def claim_item(
    context: RequestContext, query: WorkerQuery, body: schemas.ClaimRequest
) -> schemas.ClaimResponse:
    """Claim the next available item."""
    item = context.open_task(query).claim(
        lease=body.seconds, key=context.get_run_scoped_key(query.run)
    )
    return schemas.ClaimResponse(schemas.ItemResponse(*astuple(item)) if item else None)


@routes.add_route("POST", "task/renew", operation_id="renew", accepts_key=True)
def renew_lease(context: RequestContext, query: WorkerQuery, body: schemas.RenewRequest) -> None:
    """Extend this run's lease to `seconds` from now."""
    task, key = context.open_task(query), context.get_run_scoped_key(query.run)
    task.renew(body.id, lease=body.seconds, attempt_token=body.attempt_token, key=key)


@routes.add_route("POST", "task/start", operation_id="start", accepts_key=True)
def start_item(context: RequestContext, query: WorkerQuery, body: schemas.ItemIdRequest) -> None:
    """Record that this run is about to attempt an item."""
    context.open_task(query).start(body.id, key=context.get_run_scoped_key(query.run))


@routes.add_route("POST", "task/finish", operation_id="finish", accepts_key=True)
def finish_item(context: RequestContext, query: WorkerQuery, body: schemas.FinishRequest) -> None:
    """Mark an item finished. Repeating this has no effect."""
    context.open_task(query).finish(**asdict(body), key=context.key)


@routes.add_route("POST", "task/skip", operation_id="skip", accepts_key=True)
def skip_item(context: RequestContext, query: TaskQuery, body: schemas.StatusChangeRequest) -> None:
    """Mark an item skipped, with a reason."""
    context.open_task(query).skip(**asdict(body), key=context.key)


@routes.add_route("POST", "task/reopen", operation_id="reopen", accepts_key=True)
def reopen_item(
    context: RequestContext, query: TaskQuery, body: schemas.StatusChangeRequest
) -> None:
    """Make an item remaining again, so that it can be claimed."""
    context.open_task(query).reopen(**asdict(body), key=context.key)


@routes.add_route("POST", "task/resolve", operation_id="resolve", accepts_key=True)
def resolve_item(context: RequestContext, query: TaskQuery, body: schemas.ResolveRequest) -> None:
    """Resolve an item in doubt, after checking whether its attempt took effect."""
    context.open_task(query).resolve(**asdict(body), key=context.key)


@routes.add_route("POST", "task/complete", operation_id="complete", accepts_key=True)
def complete_task(context: RequestContext, query: TaskQuery) -> schemas.TaskProgress:
    """Mark the task complete. This is refused while the task has blockers.

    The `outcome` says whether every item finished.
    """
    task = context.open_task(query)
    task.complete(key=context.key)
    return TaskPresenter.from_task(task).build_progress()


@routes.add_route("POST", "task/observe", operation_id="observe", accepts_key=True)
def observe_reply(
    context: RequestContext, query: WorkerQuery, body: schemas.ObserveRequest
) -> schemas.ObserveResponse:
    """Apply the update in a model's reply. A refusal is a field of the response, not an error."""
    view_id = None
    if body.dialect == "snapshot":
        if body.shown is None:  # A diff against the latest state would revert concurrent updates.
            raise HttpError("bad_request", "A snapshot requires the `shown` of its view.")
        view_id = body.shown.version, body.shown.at
    task, key = context.open_task(query), context.get_run_scoped_key(query.run)
    result = task.observe(body.reply, dialect=body.dialect, key=key, view_id=view_id)
    find = result.update.find if result.update else None
    view = TaskPresenter.from_task(task).build_view(body.budget, body.dialect, find)
    return schemas.ObserveResponse(
        result.text, result.refusal, result.refusal_code, result.update, view
    )
