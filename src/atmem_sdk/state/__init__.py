"""A task's state, and the pure functions that change it. No I/O."""

from atmem_sdk.state.apply import apply_entry
from atmem_sdk.state.diff import Snapshot, SnapshotItem, SnapshotSource, diff_snapshot
from atmem_sdk.state.record import Stage, Status
from atmem_sdk.state.state import (
    Approval,
    Blocker,
    Constraint,
    Counts,
    Item,
    Schema,
    Source,
    State,
    TaskOutcome,
)
from atmem_sdk.state.update import (
    Add,
    Amend,
    ApprovalRequest,
    AttemptStart,
    Entry,
    Failure,
    IdWithReason,
    Lease,
    Resolve,
    RetryPolicy,
    ToolBinding,
    Update,
    Widen,
)
from atmem_sdk.state.values import Values

__all__ = [
    "Add",
    "Amend",
    "Approval",
    "ApprovalRequest",
    "AttemptStart",
    "Blocker",
    "Constraint",
    "Counts",
    "Entry",
    "Failure",
    "IdWithReason",
    "Item",
    "Lease",
    "Resolve",
    "RetryPolicy",
    "Schema",
    "Snapshot",
    "SnapshotItem",
    "SnapshotSource",
    "Source",
    "Stage",
    "State",
    "Status",
    "TaskOutcome",
    "ToolBinding",
    "Update",
    "Values",
    "Widen",
    "apply_entry",
    "diff_snapshot",
]
