"""The reference policy's state with memory off, parsed from its own recent replies.

The policy repeats the clue, the current job and the last completed job before they leave the
history. It never repeats its whole job list, because that would be equivalent to a memory.
"""

import re
from collections.abc import Sequence
from itertools import chain, product
from operator import itemgetter
from typing import Any

from atmem_datascope.phone.schema import FieldValues
from atmem_datascope.recipe import AGGREGATE_VARIABLES, Recipe
from atmem_datascope.reference.policy_state import (
    TERMINAL_STATUSES,
    OperationJob,
    OperationStage,
    PolicyState,
    format_fact,
)

FIRST_STEP_PREFIX = "First,"
"""The prefix of the first reason. While it is in the history, no reply has been dropped."""

_STATUSES = ("remaining", "in_doubt", "started", "finished", "skipped")
_FACT_PATTERN = re.compile(r'The ([\w ]+) is "([^"]+)"\.')
_TARGET_PATTERN = re.compile(r'I see "([^"]+)" \(([^"]*?)\)\.')
_NEW_SOURCES_PATTERN = re.compile(r'I still have to read ("[^"]+"(?:, "[^"]+")*)\.')
_READ_SOURCE_PATTERN = re.compile(r'I have read "([^"]+)"\.')


class HistoryState(PolicyState):
    """A state parsed from `replies`. A job of unknown status is in doubt and is checked first.

    Args:
        retained_reply_count: The number of replies, including the current one, that are certain to
            be in the next step's history.
        is_first_step: Whether no action has been performed on this phone yet.
    """

    def __init__(
        self,
        recipe: Recipe,
        stages: Sequence[OperationStage],
        goal_values: FieldValues,
        replies: Sequence[str],
        *,
        retained_reply_count: int,
        is_first_step: bool,
    ) -> None:
        super().__init__(recipe, stages, goal_values, replies)
        self._retained_text = "\n".join(replies[max(0, len(replies) - retained_reply_count + 1) :])
        self._is_history_truncated = not (
            is_first_step or any(FIRST_STEP_PREFIX in reply for reply in replies)
        )
        self._reported_statuses: dict[tuple[OperationStage, str], str] = {}
        """The last reported status of each job, in the order of reporting."""
        self._targets: dict[str, FieldValues] = {}
        keys_by_reply = [self._parse_reason(reply.partition("\nAction:")[0]) for reply in replies]
        final_variables = [name for operation in recipe.then for name in operation.variables]
        if any(stage.is_final for stage, _ in self._reported_statuses) and set(
            final_variables
        ) <= set(self.known_values):
            self.is_executing = True
            self.add_final_jobs()
        else:
            for keys in sorted(keys_by_reply, key=len):
                self._restore_jobs(keys)

    def _parse_reason(self, reason: str) -> list[str]:
        """Load one reply's `reason` into the state, and return the keys of the targets it lists."""
        names = {
            name.replace("_", " "): name
            for name in (*self.recipe.clue_variables, *AGGREGATE_VARIABLES)
        }
        self.facts |= {
            names[name]: value for name, value in _FACT_PATTERN.findall(reason) if name in names
        }
        for sources in _NEW_SOURCES_PATTERN.findall(reason):
            self.sources = dict.fromkeys(sources[1:-1].split('", "'), False) | self.sources
        self.sources |= dict.fromkeys(_READ_SOURCE_PATTERN.findall(reason), True)
        mentions = []
        for stage, status in product(self.stages, _STATUSES):
            pattern = '([^"]+)'.join(map(re.escape, stage.format_status(status, "|").split("|")))
            mentions += [
                (match.start(), stage, match[1], status) for match in re.finditer(pattern, reason)
            ]
        for _, stage, key, status in sorted(mentions, key=itemgetter(0)):
            self._reported_statuses.pop((stage, key), None)
            self._reported_statuses[stage, key] = status
        visible_targets = {
            key: dict(pair.split(": ", 1) for pair in pairs.split("; "))
            for key, pairs in _TARGET_PATTERN.findall(reason)
        }
        self._targets |= visible_targets
        return list(visible_targets)

    def _restore_jobs(self, keys: Sequence[str]) -> None:
        stages = [stage for stage in self.stages if not stage.is_final]
        if stages:
            self._infer_job_statuses(
                [
                    OperationJob(stage, key, self._targets[key])
                    for key, stage in product(keys, stages)
                ]
            )
        else:
            self.jobs |= {
                key: OperationJob(None, key, self._targets[key], "finished") for key in keys
            }

    def _infer_job_statuses(self, jobs: Sequence[OperationJob]) -> None:
        """Infer the statuses of `jobs`, which run in order, from the last one that was reported.

        Earlier jobs are finished. Later jobs are remaining, or in doubt if the history is truncated
        and does not show that the reported job was new work.
        """
        statuses = [job.stage and self._reported_statuses.get((job.stage, job.key)) for job in jobs]
        last_reported_index = max(
            (index for index, status in enumerate(statuses) if status), default=-1
        )
        is_uncertain = self._is_history_truncated and (
            last_reported_index < 0 or statuses[last_reported_index] in ("in_doubt", "skipped")
        )
        for index, job in enumerate(jobs):
            default_status = "in_doubt" if is_uncertain else "remaining"
            job.status = (
                "finished" if index < last_reported_index else statuses[index] or default_status
            )
            existing_job = self.jobs.pop(job.id, None)
            self.jobs[job.id] = (
                existing_job if existing_job and existing_job.status in TERMINAL_STATUSES else job
            )

    def get_next_job(self) -> OperationJob | None:
        jobs = [job for job in self.jobs.values() if job.status not in TERMINAL_STATUSES]
        reported_jobs = (
            job for _, key in reversed(self._reported_statuses) for job in jobs if job.key == key
        )
        return next(chain(reported_jobs, jobs), None)

    def build_update(self) -> dict[str, Any]:
        return {}

    def should_pause_reading(self) -> bool:
        return self.get_next_job() is not None

    def format_new_sources(self, sources: Sequence[str]) -> str:
        return "I still have to read " + ", ".join(f'"{source}"' for source in sources) + "."

    def mark_read(self, source: str) -> None:
        self.sources[source] = True
        if self.recipe.source:
            self.reason_sentences.append(f'I have read "{source}".')

    def skip_source(self, source: str, reason: str) -> None:
        self.mark_read(source)

    def add_targets(self, targets: Sequence[FieldValues]) -> None:
        visible_targets = {values[self.recipe.key_variable]: values for values in targets}
        self._targets |= visible_targets
        self._restore_jobs(list(visible_targets))
        self.reason_sentences += map(self._format_target, visible_targets)

    def add_final_jobs(self) -> None:
        self._infer_job_statuses(
            [
                OperationJob(stage, stage.get_job_key(self.known_values), {})
                for stage in self.stages
                if stage.is_final
            ]
        )

    def close_job(self, job: OperationJob, stage: OperationStage, reason: str) -> None:
        """Mark `job` as finished only if it was started, which implies that the next job is new."""
        job.status = "finished" if job.status == "started" else "skipped"
        self.reason_sentences.append(stage.format_status(job.status, job.key))

    def describe_current_job(self, job: OperationJob | None) -> None:
        """Repeat the facts and job statuses that the next step's history would otherwise lose."""
        if self.is_executing and not job:
            return
        repeated_sentences = [format_fact(name, value) for name, value in self.facts.items()]
        if not self.is_executing:
            last_job_by_status = {
                status: stage_and_key
                for stage_and_key, status in self._reported_statuses.items()
                if status in TERMINAL_STATUSES
            }
            repeated_sentences += [
                stage.format_status(status, key)
                for status, (stage, key) in last_job_by_status.items()
            ]
            repeated_sentences += [self._format_target(job.key)] if job else []
        self.reason_sentences[:0] = [
            sentence
            for sentence in repeated_sentences
            if sentence not in self.reason_sentences and sentence not in self._retained_text
        ]
        if job and job.stage:
            sentence = job.stage.format_status(job.status, job.key)
            if (
                sentence not in self._retained_text
                or self._reported_statuses.get((job.stage, job.key)) != job.status
            ):
                self.reason_sentences.append(sentence)

    def _format_target(self, key: str) -> str:
        pairs = "; ".join(f"{name}: {value}" for name, value in self._targets[key].items())
        return f'I see "{key}" ({pairs}).'
