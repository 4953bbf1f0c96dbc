"""The methods of `Task` that read its state and its log."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgspec.structs import replace

from atmem_sdk.state import (
    Blocker,
    Entry,
    Item,
    Stage,
    State,
)
from atmem_sdk.store import archive
from atmem_sdk.store.catalog import TaskCatalog
from atmem_sdk.store.replica import TaskReplica

if TYPE_CHECKING:
    from atmem_sdk.item_type import ItemType

T = TypeVar("T")


class TaskReader(Generic[T]):
    """The base of `Task` that reads it. Every read first catches up with the log."""

    def __init__(
        self,
        catalog: TaskCatalog,
        replica: TaskReplica,
        item_type: "ItemType[Any] | None",
        run: str,
    ) -> None:
        self.uid, self.namespace, self.name = replica.log.address
        self.run = run
        self._catalog, self._replica, self._item_type = catalog, replica, item_type

    @property
    def state(self) -> State[T]:
        """The latest state, which includes every acknowledged write of any process."""
        return self._attach_item_type(self._replica.read_state())

    def at(self, version: int) -> State[T]:
        """Return the state at `version`.

        Raises:
            Refused: The task has no such version.
        """
        return self._attach_item_type(self._replica.get_head_at(version).state)

    def history(self, after: int = 0, *, limit: int | None = None) -> list[Entry]:
        """Return a list of log entries, oldest first.

        Args:
            after: Include only later versions.
            limit: The maximum number of entries. The default is all of them.
        """
        latest_version = self._replica.read_state().version
        after = min(max(after, 0), latest_version)
        to = latest_version if limit is None else min(after + max(limit, 0), latest_version)
        return [row.entry for row in self._replica.log.read_rows(after, to)]

    def iter_history(
        self, after: int = 0, *, before: int | None = None, newest_first: bool = False
    ) -> Iterator[Entry]:
        """Iterate over the log as it is now, reading it in pages of bounded size.

        Args:
            after: Include only later versions.
            before: Include only earlier versions.
            newest_first: Iterate in descending order of version.
        """
        end = self._replica.read_state().version + 1
        versions = range(max(after, 0) + 1, end if before is None else min(before, end))
        return self._replica.log.iter_entries(versions[::-1] if newest_first else versions)

    def export(self) -> Iterator[bytes]:
        """Return the whole log as JSON Lines, which `Memory.restore` imports into any database."""
        version = self._replica.read_state().version
        _, created = self._catalog.find_task(self.name)
        return archive.write_archive(self._replica.log, created, version)

    def now(self) -> float:
        """Return the database's time in seconds since the epoch. Leases use this clock."""
        return self._replica.log.database.now()

    def blockers(self) -> list[Blocker]:
        """Return the unread sources and the remaining items."""
        return list(self.state.blockers())

    def in_doubt(self) -> list[Item[T]]:
        """Return the unsettled items whose lease has expired, or that another run started."""
        return self._list_items("in_doubt")

    def list_failed(self) -> list[Item[T]]:
        """Return the failed items, each with its `error`."""
        return self._list_items("failed")

    def list_awaiting_approval(self) -> list[Item[T]]:
        """Return the items that wait for approval, each with the call in its `approval`."""
        return self._list_items("awaiting_approval")

    def _list_items(self, stage: Stage) -> list[Item[T]]:
        state = self.state
        records = state.select_records(stage=stage, run=self.run, now=self.now())
        return list(map(state.build_item, records))

    def _attach_item_type(self, state: State[Any]) -> State[T]:
        return replace(state, read_values=self._item_type.read_values) if self._item_type else state
