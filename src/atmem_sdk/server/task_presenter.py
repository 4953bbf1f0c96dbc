"""Conversion of a task's state to response bodies."""

from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, astuple, replace

from atmem_sdk.protocol import Dialect, render_view
from atmem_sdk.server import schemas
from atmem_sdk.state import Stage, State, Values
from atmem_sdk.state.record import Record
from atmem_sdk.state.state import RecordKind
from atmem_sdk.task import Task

_MAX_LISTED_GOAL_CHARS = 300


class TaskPresenter(NamedTuple):
    """Builds responses from one state of a task. Item stages depend on `task.run` and `now`."""

    task: Task[Values]
    state: State[Values]
    now: float

    @classmethod
    def from_task(cls, task: Task[Values], version: int | None = None) -> "TaskPresenter":
        """Read the latest state, or the state and time of `version`, so its leases are as then."""
        if version is None:
            return cls(task, task.state, task.now())
        state = task.at(version)
        return cls(task, state, task.history(version - 1, limit=1)[0].at if version else 0.0)

    def build_progress(self) -> schemas.TaskProgress:
        task, state, now = self
        counts = schemas.StageCounts(**state.count_stages(task.run, now))
        goal = state.goal and state.goal[:_MAX_LISTED_GOAL_CHARS]
        return schemas.TaskProgress(goal, state.phase, state.complete, state.outcome, counts)

    def build_summary(self) -> schemas.TaskSummary:
        task, state, now = self
        return schemas.TaskSummary(
            **asdict(replace(self.build_progress(), goal=state.goal)),
            name=task.name,
            uid=task.uid,
            version=state.version,
            now=now,
            environment=state.environment,
            constraints=state.constraints,
            schema=state.schema,
            sources=schemas.SourceCounts(**state.count_sources()),
            retry_policy=schemas.RetryPolicyResponse(*astuple(state.retry_policy)),
            tools=[schemas.ToolBindingResponse(*astuple(tool)) for tool in state.tools],
        )

    def build_item_row(self, record: Record) -> schemas.ItemRow:
        stage, attempt_response = record.get_stage(self.task.run, self.now), None
        if attempt := record.attempt:
            attempt_response = schemas.AttemptResponse(
                attempt.run, attempt.expires_at, attempt.tool, attempt.step
            )
        return schemas.ItemRow(
            *astuple(replace(self.state, read_values=msgspec.Raw).build_item(record)),
            stage=stage,
            attempt=attempt_response,
            available_at=record.execution.available_at if stage == "backoff" else None,
            version=record.version,
        )

    def build_view(self, budget: int, dialect: Dialect, find: str | None) -> schemas.ViewResponse:
        task, state, now = self
        text = render_view(state, budget=budget, dialect=dialect, find=find, run=task.run, now=now)
        return schemas.ViewResponse(text, schemas.ViewId(state.version, now))

    def find_records(self, kind: RecordKind, stage: Stage | None, find: str | None) -> list[Record]:
        """Return the records at `stage` that contain `find`, in insertion order."""
        task, state, now = self
        return list(state.select_records(kind, stage=stage, containing=find, run=task.run, now=now))
