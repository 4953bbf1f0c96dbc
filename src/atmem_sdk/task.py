"""A handle on one task: its forks, bound tools and exchanges with a model."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from msgspec import Struct

from atmem_sdk.errors import RefusalCode, Refused
from atmem_sdk.protocol import Dialect, read_block, render_view, scan
from atmem_sdk.request_key import build_request_key
from atmem_sdk.state import (
    Item,
    Snapshot,
    State,
    Update,
    diff_snapshot,
)
from atmem_sdk.state.update import Author
from atmem_sdk.store.catalog import TaskCatalog, require_name
from atmem_sdk.store.replica import TaskReplica
from atmem_sdk.store.tool_calls import ToolCallRecord, ToolCallStore
from atmem_sdk.task_writer import TaskWriter
from atmem_sdk.worker import create_run_id, create_worker_id

if TYPE_CHECKING:
    from atmem_sdk.item_type import ItemType
    from atmem_sdk.runtime.agent_handler import AgentHandler
    from atmem_sdk.runtime.options import BindOptions, RunOptions
    from atmem_sdk.runtime.report import RunReport

T = TypeVar("T")
R = TypeVar("R")


class ObserveResult(Struct, frozen=True):
    """The result of `Task.observe`.

    Attributes:
        text: The reply without its block.
        refusal: Why the update was refused. Show it to the model, and do not run the reply's
            action.
        update: The update that was accepted, if the reply had one.
        refusal_code: The `code` of the refusal.
    """

    text: str
    refusal: str | None = None
    update: Update | None = None
    refusal_code: RefusalCode | None = None


class Task(TaskWriter[T]):
    """One task, safe to share between threads. Get one from `Memory.task`.

    A call that changes the task is durable when it returns, and raises `Refused` if it breaks a
    rule. Each takes an idempotency `key`: repeating a call with its key changes nothing more.

    A call about an attempt takes the `attempt_token` of the claimed item, which is needed only
    where the claim was handed to another thread or process. An operator's call takes the
    `expected_version` that the operator saw, and is refused if the item has changed since.

    Attributes:
        name: The task's name.
        uid: An ID that is never reused in a database, even by a later task of the same name.
        run: The run that this handle writes as. What another run started is in doubt here.
        actor: The person or service that each entry of this handle records.
        releasing_runs: The runs whose adapter has released a bound call through this `Memory`.
        verifiers: The `verify` function of each tool that was bound through this `Memory`.
    """

    def __init__(
        self,
        catalog: TaskCatalog,
        replica: TaskReplica,
        item_type: "ItemType[Any] | None",
        run: str,
        model_author: Author,
        actor: str | None,
    ) -> None:
        super().__init__(catalog, replica, item_type, run, actor)
        self._model_author = model_author
        self._last_view: tuple[State[Any], float] | None = None
        self._find_query: str | None = None
        self.verifiers, self.releasing_runs = replica.verifiers, replica.releasing_runs

    def __repr__(self) -> str:
        return f"<Task {self.name!r}>"

    def fork(self, name: str, *, version: int | None = None) -> "Task[T]":
        """Copy the task under a new name.

        Args:
            name: The name of the copy.
            version: The last version to copy. The default is the latest.

        Returns:
            A handle on the copy, in a new run.

        Raises:
            Refused: `name` is in use, or the task has no such version.
        """
        version = self.state.version if version is None else version
        replica = self._catalog.fork_task(self._replica, name, version)
        fork = self._create_handle(replica)
        if self._item_type:
            fork.update(Update(item_schema=self._item_type.json_schema))
        return fork

    # Running items

    def bind_tool(
        self, function: Callable[..., R], *, id_argument: str, **options: "Unpack[BindOptions]"
    ) -> Callable[..., R]:
        """Return `function` as a tool that takes effect at most once for each item.

        Args:
            function: Sync or async. A parameter annotated `Item` is injected.
            id_argument: The tool's argument that holds the item's ID.
            **options: See `BindOptions`.

        Returns:
            A function with the same name, docstring and signature. It returns the result of
            `function`, or else a `ToolNotice` that says why there is none.
        """
        from atmem_sdk.runtime.item_tools import bind_tool

        return bind_tool(self, function, id_argument, options)

    def unbind_tool(self, name: str) -> None:
        """Remove the stored binding of the tool `name`."""
        self.update(Update(unbind=[name]))

    def run_items(
        self, handler: "Callable[[Item[T]], Any] | AgentHandler", **options: "Unpack[RunOptions]"
    ) -> "RunReport":
        """Call `handler` for each item until none is left, and complete the task if it can be.

        Args:
            handler: A sync or async function of one item, or an `AgentHandler`.
            **options: See `RunOptions`.

        Returns:
            The counts of the whole task once this run has stopped.
        """
        from atmem_sdk.runtime.item_runner import ItemRunner

        return ItemRunner(self, handler, options).run()

    # Calls of tools that are not bound. An adapter records them, so that none runs twice.

    def record_tool_call(self, call_key: str) -> ToolCallRecord | None:
        """Record durably that a tool call is about to run. This adds no entry to the log.

        Args:
            call_key: Identifies the call within this task.

        Returns:
            The new attempt's record, or None if the call must not run because an earlier attempt
            may have taken effect.

        Raises:
            Refused: `call_key` is not 1 to 512 printable characters.
            TaskNotFound: The task has been deleted.
        """
        return ToolCallStore(self._replica.log).begin_attempt(require_name("call_key", call_key))

    def pause_tool_call(self, record: ToolCallRecord) -> None:
        """Allow one more attempt after `record`, unless a repeat has been refused meanwhile."""
        ToolCallStore(self._replica.log).end_attempt(record, "paused")

    def get_tool_call_sequence(self) -> int:
        """Return a number that increases whenever a tool-call record of this task is written."""
        return ToolCallStore(self._replica.log).get_sequence()

    # Runs and workers

    def new_run(self) -> "Task[T]":
        """Return a handle in a new run, in which items that were started earlier are in doubt."""
        return self._create_handle(self._replica)

    def pin_worker(self) -> "Task[T]":
        """Return a handle in this run whose calls belong to one worker, from any thread."""
        pinned = copy.copy(self)
        pinned._pinned_worker_id = create_worker_id()
        return pinned

    def _create_handle(self, replica: TaskReplica) -> "Task[T]":
        return Task(
            self._catalog, replica, self._item_type, create_run_id(), self._model_author, self.actor
        )

    # Working with a model

    def view(
        self, budget: int = 1500, *, dialect: Dialect = "delta", find: str | None = None
    ) -> str:
        """Render the task as text for a prompt.

        Args:
            budget: The maximum number of tokens.
            dialect: The form in which the model writes its updates.
            find: Text whose matches are shown first. The default is the `find` of the model's last
                reply.

        Raises:
            ValueError: `budget` is too small even for the counts.
        """
        state, now = self._last_view = self._replica.read_state(), self.now()
        find = find or self._find_query
        return render_view(state, budget=budget, dialect=dialect, find=find, run=self.run, now=now)

    @property
    def last_view_id(self) -> tuple[int, float] | None:
        """The version and time of this handle's last `view`."""
        return self._last_view and (self._last_view[0].version, self._last_view[1])

    def observe(
        self,
        reply: str | Mapping[str, Any],
        *,
        dialect: Dialect = "delta",
        key: str | None = None,
        view_id: tuple[int, float] | None = None,
    ) -> ObserveResult:
        """Apply the update in a model's reply.

        Args:
            reply: The reply's text, or the arguments of its call to the memory tool.
            dialect: The form of the update.
            key: An idempotency key.
            view_id: The `last_view_id` of the view that a snapshot rewrites. The default is this
                handle's last `view`.

        Returns:
            The remaining text, and either the update or its refusal. `Refused` is not raised for a
            bad reply.
        """
        if view_id:
            self._last_view = self._replica.get_head_at(view_id[0]).state, view_id[1]
        scanned = scan(reply if isinstance(reply, str) else "")
        try:
            block = scanned.body() if isinstance(reply, str) else reply
            update = None if block is None else self._write_block(block, dialect, key)
        except Refused as refusal:
            return ObserveResult(scanned.text(), refusal=str(refusal), refusal_code=refusal.code)
        self._find_query = update.find if update else None
        return ObserveResult(scanned.text(), update=update)

    def _write_block(
        self, block: str | Mapping[str, Any], dialect: Dialect, key: str | None
    ) -> Update:
        parsed = read_block(block, dialect)
        if isinstance(parsed, Snapshot):
            viewed_state, now = self._last_view or (self._replica.read_state(), self.now())
            update = diff_snapshot(viewed_state, parsed, run=self.run, now=now)
        else:
            update = parsed
        entry, _ = self._write(
            lambda *_: update, self._model_author, build_request_key(key, parsed)
        )
        return entry.update
