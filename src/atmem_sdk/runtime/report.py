"""The result of `run_items`."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from atmem_sdk.state import State
from atmem_sdk.state.collection import AWAITING_APPROVAL

StopReason: TypeAlias = Literal["drained", "interrupted", "errors"]


class RunReport(Struct, frozen=True, kw_only=True):
    """The items of the whole task when a run stopped. Each is in one of the first six counts.

    Attributes:
        remaining_count: Items that were not reached, are in backoff, or that another worker holds.
        late_count: Finished or skipped items that may have been handled twice.
        stop_reason: `drained` if nothing was left that this run could do, `interrupted` after
            SIGINT or `stop_event`, or `errors` after `max_consecutive_errors`.
        last_error: The last unexpected exception of a handler or a tool.
    """

    finished_count: int
    failed_count: int
    skipped_count: int
    in_doubt_count: int
    awaiting_approval_count: int
    remaining_count: int
    late_count: int
    stop_reason: StopReason
    last_error: str | None = None

    @property
    def all_finished(self) -> bool:
        """Whether every item is finished, and none of them late."""
        return not any(count for label, count in self._get_counts().items() if label != "finished")

    def _get_counts(self) -> dict[str, int]:
        return {
            "finished": self.finished_count,
            "failed": self.failed_count,
            "skipped": self.skipped_count,
            "in doubt": self.in_doubt_count,
            "awaiting approval": self.awaiting_approval_count,
            "remaining": self.remaining_count,
            "possibly handled twice": self.late_count,
        }

    def __bool__(self) -> bool:
        return self.all_finished

    def __str__(self) -> str:
        counts = self._get_counts().items()
        return ", ".join(f"{n:,} {label}" for label, n in counts if n or label == "finished")


def build_report(
    state: State[Any], run: str, now: float, stop_reason: StopReason, last_error: str | None
) -> RunReport:
    """Count the items of `state` as `run` sees them at the time `now`."""
    collection, counts = state.item_records, state.counts
    in_doubt_count = state.count_stages(run, now)["in_doubt"]
    return RunReport(
        finished_count=counts.finished,
        failed_count=counts.failed,
        skipped_count=counts.skipped,
        in_doubt_count=in_doubt_count,
        awaiting_approval_count=collection.counts[AWAITING_APPROVAL],
        remaining_count=counts.remaining - in_doubt_count - collection.counts[AWAITING_APPROVAL],
        late_count=sum(record.late for record in collection),
        stop_reason=stop_reason,
        last_error=last_error,
    )
