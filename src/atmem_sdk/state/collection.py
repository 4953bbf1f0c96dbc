"""An immutable, ordered collection of records that shares its pages between versions."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count
from operator import attrgetter
from typing import Self

from rpds import HashTrieMap

from atmem_sdk.state import values
from atmem_sdk.state.index import PersistentIndex
from atmem_sdk.state.record import NO_EXECUTION, Record

OPEN, ATTEMPTED, FINISHED, SKIPPED, FAILED, REQUEUED, AWAITING_APPROVAL = _STATUS_CODES = range(7)
"""Status codes. A remaining record is ATTEMPTED while it has an attempt, REQUEUED once it has been
moved behind the others, AWAITING_APPROVAL, or else OPEN."""

PAGE_SIZE = 128
_SETTLED_CODES = {"finished": FINISHED, "skipped": SKIPPED, "failed": FAILED}
_HAS_STATUS_TABLES = [
    bytes(mask >> status_code & 1 for mask in range(256)) for status_code in _STATUS_CODES
]
"""For each status code, a `bytes.translate` table from a page's status mask to 1 or 0."""


def _get_status_code(record: Record) -> int:
    if record.attempt:
        return ATTEMPTED
    if record.status != "remaining":
        return _SETTLED_CODES[record.status]
    if record.execution is NO_EXECUTION:
        return OPEN
    if record.execution.is_awaiting_approval:
        return AWAITING_APPROVAL
    return OPEN if record.execution.available_at is None else REQUEUED


_get_available_at: Callable[[Record], float] = attrgetter("execution.available_at")
"""For a REQUEUED record, which always has one."""


class RecordPage:
    """Consecutive records. A page from a snapshot is unpacked when it is first read.

    Attributes:
        status_codes: The status code of each record.
        packed: The records in their snapshot encoding, cached for the next snapshot.
    """

    __slots__ = ("_records", "_reservations", "ids", "packed", "status_codes")

    def __init__(
        self,
        ids: list[str],
        status_codes: bytearray,
        records: list[Record] | Callable[[], list[Record]],
        packed: bytes | None = None,
    ) -> None:
        self.ids, self.status_codes, self._records, self.packed = ids, status_codes, records, packed
        self._reservations: list[Record] | None = None

    def get_records(self) -> list[Record]:
        records = self._records
        if callable(records):
            records = self._records = records()
        return records

    def get_status_mask(self) -> int:
        """Return a bit mask of the status codes that occur in this page."""
        codes = self.status_codes
        low_bits = (0 in codes) | (1 in codes) << 1 | (2 in codes) << 2 | (3 in codes) << 3
        return low_bits | (4 in codes) << 4 | (5 in codes) << 5 | (6 in codes) << 6

    def list_records(self, status_code: int) -> list[Record]:
        """Return the records that have a status code."""
        pairs = zip(self.get_records(), self.status_codes, strict=True)
        return [record for record, code in pairs if code == status_code]

    def list_reservations(self) -> list[Record]:
        """Return the records whose attempt is a reservation. The list is cached."""
        if self._reservations is None:
            records = self.get_records()
            self._reservations = [
                record
                for record in records
                if record.attempt and record.attempt.kind == "reservation"
            ]
        return self._reservations


def _paginate(records: list[Record]) -> list[RecordPage]:
    ids = [record.id for record in records]
    status_codes = bytearray(map(_get_status_code, records))
    spans = (slice(start, start + PAGE_SIZE) for start in range(0, len(records), PAGE_SIZE))
    return [RecordPage(ids[span], status_codes[span], records[span]) for span in spans]


class RecordCollection:
    """Records in insertion order. A change copies only the page that it affects.

    Attributes:
        counts: The number of records that have each status code.
    """

    __slots__ = (
        "_ids_by_fingerprint",
        "_indexes",
        "_last_read",
        "_pages",
        "_requeue_times",
        "_status_masks",
        "counts",
    )

    def __init__(self, pages: Sequence[RecordPage] = ()) -> None:
        self._pages = HashTrieMap(dict(enumerate(pages)))
        self._status_masks = bytearray(page.get_status_mask() for page in pages)
        ids = chain.from_iterable(page.ids for page in pages)
        self._indexes = PersistentIndex(dict(zip(ids, count())))
        self._ids_by_fingerprint: PersistentIndex[bytes, str] | None = None
        self._last_read: Record | None = None
        self._requeue_times: dict[int, float] | None = None
        status_codes = b"".join(page.status_codes for page in pages)
        self.counts = [status_codes.count(status_code) for status_code in _STATUS_CODES]

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> Self:
        return cls(_paginate(list(records)))

    def iter_pages(self) -> Iterator[RecordPage]:
        return map(self._pages.__getitem__, range(len(self._status_masks)))

    def __len__(self) -> int:
        return sum(self.counts)

    def __iter__(self) -> Iterator[Record]:
        return chain.from_iterable(map(RecordPage.get_records, self.iter_pages()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RecordCollection) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<RecordCollection of {len(self)}>"

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[list[Record]]]:
        return self.from_records, (list(self),)

    @property
    def remaining_count(self) -> int:
        counts = self.counts
        return counts[OPEN] + counts[ATTEMPTED] + counts[REQUEUED] + counts[AWAITING_APPROVAL]

    def get(self, id: str) -> Record | None:
        if (record := self._last_read) and record.id == id:  # One write reads it several times.
            return record
        if (index := self._indexes.get(id)) is None:
            return None
        record = self._last_read = self._pages[index // PAGE_SIZE].get_records()[index % PAGE_SIZE]
        return record

    def get_index(self, id: str) -> int:
        if (index := self._indexes.get(id)) is None:
            raise KeyError(id)
        return index

    def iter_by_status(self, status_code: int, *, reverse: bool = False) -> Iterator[Record]:
        """Yield the records that have `status_code`, reading only the pages that contain one."""
        for page_number in self._iter_page_numbers(status_code, reverse):
            page = self._pages[page_number]
            offsets = _iter_offsets(page.status_codes, status_code, reverse)
            yield from map(page.get_records().__getitem__, offsets)

    def _iter_page_numbers(self, status_code: int, reverse: bool = False) -> Iterator[int]:
        has_status = self._status_masks.translate(_HAS_STATUS_TABLES[status_code])
        return _iter_offsets(has_status, 1, reverse)

    def find_first(self, status_code: int) -> Record | None:
        if not self.counts[status_code]:
            return None
        page = self._pages[self._status_masks.translate(_HAS_STATUS_TABLES[status_code]).index(1)]
        return page.get_records()[page.status_codes.index(status_code)]

    def iter_reservations(self) -> Iterator[Record]:
        """Yield the reserved records, without reading each of the other ATTEMPTED records."""
        for page_number in self._iter_page_numbers(ATTEMPTED):
            yield from self._pages[page_number].list_reservations()

    def find_next_requeued(self) -> Record | None:
        """Return the requeued record that is available first."""
        return next(self.iter_requeued(), None)

    def iter_requeued(self) -> Iterator[Record]:
        """Yield the requeued records in order of `available_at`, reading pages lazily."""
        if not self.counts[REQUEUED]:
            return
        if (requeue_times := self._requeue_times) is None:
            numbers = self._iter_page_numbers(REQUEUED)
            requeue_times = self._requeue_times = self._index_requeue_times({}, numbers)
        page_numbers = sorted(requeue_times, key=requeue_times.__getitem__)
        heap: list[tuple[float, int, int, Record]] = []
        for page_number in page_numbers:
            while heap and heap[0][0] <= requeue_times[page_number]:
                yield heapq.heappop(heap)[-1]
            for index, record in enumerate(self._pages[page_number].list_records(REQUEUED)):
                heapq.heappush(heap, (_get_available_at(record), page_number, index, record))
        while heap:
            yield heapq.heappop(heap)[-1]

    def _index_requeue_times(
        self, requeue_times: dict[int, float], page_numbers: Iterable[int]
    ) -> dict[int, float]:
        for page_number in page_numbers:
            if self._status_masks[page_number] >> REQUEUED & 1:
                records = self._pages[page_number].list_records(REQUEUED)
                requeue_times[page_number] = min(map(_get_available_at, records))
            else:
                requeue_times.pop(page_number, None)
        return requeue_times

    def find_duplicate(self, fingerprint: bytes) -> Record | None:
        """Return a record that has or had these values. The index is built on first use."""
        if self._ids_by_fingerprint is None:
            self._ids_by_fingerprint = PersistentIndex(_index_fingerprints(self))
        id = self._ids_by_fingerprint.get(fingerprint)
        return None if id is None else self.get(id)

    def with_records(self, records: dict[str, Record]) -> "RecordCollection":
        """Return a collection in which `records` replace those with their IDs, or are appended."""
        updated = RecordCollection.__new__(RecordCollection)
        updated._pages, updated._indexes = self._pages, self._indexes
        updated._ids_by_fingerprint = self._ids_by_fingerprint
        updated._status_masks, updated.counts = self._status_masks.copy(), self.counts.copy()
        updated._last_read = next(iter(records.values()), None)
        changed_pages: dict[int, RecordPage] = {}
        added, amended, get_index = [], [], self._indexes.get
        for id, record in records.items():
            if (index := get_index(id)) is None:
                added.append(record)
            elif updated._replace_record(index, record, changed_pages).values is not record.values:
                amended.append(record)
        if added:
            updated._append_records(added, changed_pages)
        for page_number, page in changed_pages.items():
            updated._pages = updated._pages.insert(page_number, page)
            updated._status_masks[page_number] = page.get_status_mask()
        requeue_times = self._requeue_times
        updated._requeue_times = (
            updated._index_requeue_times(requeue_times.copy(), changed_pages)
            if requeue_times
            else None
        )
        if updated._ids_by_fingerprint and (added or amended):
            updated._ids_by_fingerprint = updated._ids_by_fingerprint.with_entries(
                _index_fingerprints(amended + added)
            )
        return updated

    def _replace_record(
        self, index: int, record: Record, changed_pages: dict[int, RecordPage]
    ) -> Record:
        page_number, slot = divmod(index, PAGE_SIZE)
        if not (page := changed_pages.get(page_number)):
            page = self._pages[page_number]
            page = changed_pages[page_number] = RecordPage(
                page.ids, page.status_codes.copy(), page.get_records().copy()
            )
        records, status_code = page.get_records(), _get_status_code(record)
        self.counts[page.status_codes[slot]] -= 1
        self.counts[status_code] += 1
        previous, records[slot], page.status_codes[slot] = records[slot], record, status_code
        return previous

    def _append_records(self, records: list[Record], changed_pages: dict[int, RecordPage]) -> None:
        record_count = len(self)
        last_page_number, used_slot_count = divmod(record_count, PAGE_SIZE)
        last_page = changed_pages.get(last_page_number) or self._pages.get(last_page_number)
        existing = last_page.get_records() if last_page else []
        pages = _paginate(existing + records)
        changed_pages.update(enumerate(pages, last_page_number))
        self._status_masks[last_page_number:] = bytes(len(pages))
        status_codes = b"".join(page.status_codes for page in pages)[used_slot_count:]
        self.counts = [
            old_count + status_codes.count(status_code)
            for status_code, old_count in enumerate(self.counts)
        ]
        indexes = dict(zip([record.id for record in records], count(record_count)))
        self._indexes = self._indexes.with_entries(indexes)


def _iter_offsets(data: bytearray, value: int, reverse: bool) -> Iterator[int]:
    """Yield each offset at which `data` contains `value`."""
    offset = len(data) if reverse else -1
    while (
        offset := data.rfind(value, 0, offset) if reverse else data.find(value, offset + 1)
    ) >= 0:
        yield offset


def _index_fingerprints(records: Iterable[Record]) -> dict[bytes, str]:
    """Return the ID of the first record that has or had each fingerprint."""
    ids: dict[bytes, str] = {}
    for record in records:
        current = values.compute_fingerprint(values.decode(record.values))
        for fingerprint in (*record.former_fingerprints, current):
            ids.setdefault(fingerprint, record.id)
    return ids
