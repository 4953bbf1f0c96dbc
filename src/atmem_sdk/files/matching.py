"""Which of a file's rows a task has already. Where that is in doubt, the user must say."""

from collections import Counter, defaultdict
from functools import cached_property
from typing import Any, Literal, NoReturn, TypeAlias

from atmem_sdk.errors import Refused
from atmem_sdk.files import likeness
from atmem_sdk.files.identity import digest, digest_in, numbered, plain
from atmem_sdk.files.rows import Rows, brief
from atmem_sdk.files.spelling import option
from atmem_sdk.state import Add, Values, values
from atmem_sdk.state.record import Record
from atmem_sdk.task import Task

Overlap: TypeAlias = Literal["same", "new"]


class Matching:
    """A file's rows beside a task's items.

    Args:
        rows: As the file has them.
        adds: As the task would store them, in the same order.
    """

    def __init__(
        self, task: Task[Any], rows: Rows, adds: list[Add], overlap: Overlap | None
    ) -> None:
        self._task, self._rows, self._adds, self._overlap = task, rows, adds, overlap
        self._state = task.state
        self._new = dict(enumerate(adds))
        self._absent = {record.id: record for record in self._state.select_records()}

    def by_id(self, field: str) -> list[Add]:
        """The rows whose IDs are new."""
        found = {index: add.id for index, add in self._new.items() if add.id in self._absent}
        records = {index: self._pair(index, id) for index, id in found.items()}
        if self._new:  # The task may know a row by another ID.
            known = {plain(held.get(field)): id for id, held in self._held().items()}
            for index, add in list(self._new.items()):
                if (id := known.pop(plain(add.id), None)) is not None:
                    records[index] = self._pair(index, id)
        if self._overlap != "same":
            for index, record in sorted(records.items()):
                self._require_unchanged(index, record)
        if self._new and self._overlap != "new":
            self._settle(likeness.respelled(self._unpaired(), self._held(), self._rows.columns))
        return list(self._new.values())

    def by_values(self) -> list[Add]:
        """The rows beyond those that equal an item, one for one."""
        for index, add in enumerate(self._adds):
            if add.id in self._absent:
                self._pair(index, add.id)
        if self._new and self._absent:
            self._pair_equals()
        if self._overlap == "new":
            return self._all_again()
        if self._new and self._absent:
            columns = self._rows.columns
            self._settle(likeness.respelled(self._unpaired(), self._held(), columns))
            self._settle(likeness.revised(self._unpaired(), self._untouched(), columns))
            if self._overlap is None:
                self._refuse_partial()
        return list(self._new.values())

    def list_absent_ids(self) -> list[str]:
        """Return the items that no row has been matched with."""
        return list(self._absent)

    def _pair(self, index: int, id: str) -> Record:
        del self._new[index]
        return self._absent.pop(id)

    def _held(self) -> dict[str, Values]:
        return {id: values.decode(record.values) for id, record in self._absent.items()}

    def _unpaired(self) -> dict[int, Values]:
        return {index: add.values for index, add in self._new.items()}

    def _require_unchanged(self, index: int, record: Record) -> None:
        row, fitted = self._rows.values[index], self._adds[index].values
        held = values.decode(record.values)
        if held == row or (
            record.former_fingerprints
            and values.compute_fingerprint(fitted) in record.former_fingerprints
        ):
            return
        for field, value in row.items():
            if plain(held.get(field)) not in (plain(value), plain(fitted.get(field))):
                raise Refused(
                    f"Item {brief(record.id)} has {brief(held.get(field))} for {brief(field)}, but "
                    f"{self._rows.where(index)} has {brief(value)}. Correct the row or amend the "
                    f"item, or use {option('overlap', 'same')} to keep such items as they are "
                    "and add the rest.",
                    "invalid_file",
                )

    def _pair_equals(self) -> None:
        """With items that came another way, or that were amended to what the file now says."""
        typed, columns = self._state.schema.json_schema, self._rows.columns

        def key(row: Values) -> str:  # A type's defaults are no part of the file.
            return digest({name: row.get(name) for name in columns} if typed else row)

        waiting: defaultdict[str, list[str]] = defaultdict(list)
        for id, held in reversed(self._held().items()):
            waiting[key(held)].append(id)
        for index, add in list(self._new.items()):
            equal = waiting.get(digest_in(add.id) or "") or (typed and waiting.get(key(add.values)))
            if equal:
                self._pair(index, equal.pop())

    @cached_property
    def _batches(self) -> list[list[str]]:
        """The IDs that each update added: an earlier file's new rows are one batch."""
        return [[add.id for add in e.update.add] for e in self._task.iter_history() if e.update.add]

    def _untouched(self) -> list[dict[str, Values]]:
        held = self._held()
        whole = (batch for batch in self._batches if all(id in held for id in batch))
        return [{id: held[id] for id in batch} for batch in whole]

    def _all_again(self) -> list[Add]:
        """Every row as an item of its own, unless this very file was imported."""
        digests = [digest_in(add.id) or "" for add in self._adds]
        counted = Counter(digests)
        if not self._new and not self._absent:
            return []
        if any(Counter(map(digest_in, batch)) == counted for batch in self._batches):
            return []
        ids = numbered(digests, self._state.get_record)
        return [Add(id, add.values) for id, add in zip(ids, self._adds, strict=True)]

    def _settle(self, alike: dict[int, str]) -> None:
        if alike and self._overlap is None:
            index = min(alike)
            record = self._absent[alike[index]]
            raise Refused(
                f"Item {brief(record.id)}, which is {record.status}, is nearly the same as "
                f"{self._rows.where(index)}: {brief(values.decode(record.values))} and "
                f"{brief(self._rows.values[index])}. Use {option('overlap', 'same')} if such rows "
                f"are the items already there, or {option('overlap', 'new')} if they are "
                "other work.",
                "invalid_file",
            )
        for index, id in alike.items():
            self._pair(index, id)

    def _refuse_partial(self) -> None:
        """A file that extends another has all of its rows, and an unrelated one has none."""
        for batch in self._batches:
            absent = [id for id in batch if id in self._absent]
            if 0 < len(absent) < len(batch):
                self._refuse_edited(self._absent[absent[0]])

    def _refuse_edited(self, absent: Record) -> NoReturn:
        equal = next(index for index in range(len(self._adds)) if index not in self._new)
        raise Refused(
            f"It has some of an earlier import's rows, such as {self._rows.where(equal)}, but "
            f"lacks {brief(values.decode(absent.values))}, which is {absent.status}, and has new "
            f"ones, such as {self._rows.where(min(self._new))}. A new row could be that item "
            "edited, and an equal row could be other work. Name a column of IDs with "
            f"{option('id_field')}, or use {option('overlap', 'same')} to add only the rows that "
            f"differ, or {option('overlap', 'new')} to add all.",
            "invalid_file",
        )
