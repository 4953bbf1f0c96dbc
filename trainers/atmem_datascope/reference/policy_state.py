"""The reference policy's state for one step, and the memory update built during that step.

The state is parsed from the view, or from recent replies in history_state.py, and is discarded
after the step.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from atmem_datascope.phone import Table
from atmem_datascope.phone.schema import FieldValues
from atmem_datascope.recipe import Add, Operation, Recipe
from atmem_datascope.text_templates import fill_template
from atmem_sdk.protocol import ParsedView
from atmem_sdk.state import Update

TERMINAL_STATUSES = ("finished", "skipped")
_ORDINALS = ("", "second ", "third ")
_VERB_FORMS = {
    "add": ("adding", "added"),
    "send": ("sending", "sent"),
    "write": ("writing", "written"),
    "edit": ("editing", "edited"),
    "delete": ("deleting", "deleted"),
    "export": ("exporting", "exported"),
    "give": ("giving", "given"),
}


@dataclass(frozen=True, eq=False)
class OperationStage:
    """One operation of a recipe, with the verb and noun that describe it in replies.

    Its jobs are memory items whose IDs start with `id_prefix`. `is_final` marks an operation in
    `Recipe.then`.
    """

    operation: Operation
    table: Table
    index: int
    is_final: bool
    verb: str
    noun: str
    id_prefix: str

    def format_status(self, status: str, key: str) -> str:
        present_participle, past_participle = _VERB_FORMS[self.verb]
        subject = f'{self.noun} "{key}"'
        return {
            "remaining": f"I need to {self.verb} the {subject}.",
            "started": f"I am {present_participle} the {subject}.",
            "in_doubt": f"I must check whether the {subject} was {past_participle}.",
            "finished": f"The {subject} is {past_participle}.",
            "skipped": f"The {subject} was {past_participle} already.",
        }[status]

    def get_job_key(self, values: FieldValues) -> str:
        """Return the key of a final stage's job, given the variables in `values`."""
        fields = self.operation.selector or self.operation.fields
        return fill_template(
            fields.get(self.table.title_field) or self.table.get_group_path(fields)[-1], values
        )


def build_stages(recipe: Recipe) -> list[OperationStage]:
    tables = [recipe.get_table(operation.table_path) for operation in recipe.operations]
    descriptions = [
        _get_verb_and_noun(operation, table)
        for operation, table in zip(recipe.operations, tables, strict=True)
    ]
    noun_counts = Counter(noun for _, noun in set(descriptions))
    stages = []
    for index, (operation, (verb, base_noun)) in enumerate(
        zip(recipe.operations, descriptions, strict=True)
    ):
        previous_count = descriptions[:index].count((verb, base_noun))
        noun = (
            _ORDINALS[previous_count]
            if previous_count < len(_ORDINALS)
            else f"{previous_count + 1}th "
        ) + base_noun
        label = noun if noun_counts[base_noun] == 1 else f"{verb} {noun}"
        id_prefix = f"{label}: " if len(descriptions) > 1 or not recipe.each else ""
        stages.append(
            OperationStage(
                operation, tables[index], index, operation in recipe.then, verb, noun, id_prefix
            )
        )
    return stages


def _get_verb_and_noun(operation: Operation, table: Table) -> tuple[str, str]:
    if isinstance(operation, Add) and table.composer:
        return ("send", "message") if table.noun == "message" else ("write", "line")
    return operation.verb, "list" if operation.verb == "export" else table.noun


def format_fact(name: str, value: str) -> str:
    return f'The {name.replace("_", " ")} is "{value}".'


@dataclass(eq=False)
class OperationJob:
    """One operation on one target. A job without a stage is a target that is only counted."""

    stage: OperationStage | None
    key: str
    values: FieldValues
    status: str = "remaining"

    @property
    def id(self) -> str:
        return (self.stage.id_prefix if self.stage else "") + self.key


class PolicyState:
    """The facts, sources and jobs that the policy knows at one step.

    Methods that change the state also extend `update` and `reason_sentences`, which form the reply.
    """

    def __init__(
        self,
        recipe: Recipe,
        stages: Sequence[OperationStage],
        goal_values: FieldValues,
        replies: Sequence[str],
    ) -> None:
        self.recipe = recipe
        self.stages = stages
        self.goal_values = goal_values
        self.replies = replies
        self.facts: dict[str, str] = {}
        self.sources: dict[str, bool] = {}
        """Whether each source has been read, by source ID."""
        self.jobs: dict[str, OperationJob] = {}
        self.is_executing = False
        self.omitted_counts: Counter[str] = Counter()
        """The numbers of "unread" sources and "remaining" and "terminal" items not in the view."""
        self.update: dict[str, Any] = {}
        self.reason_sentences: list[str] = []
        self._is_schema_locked, self._is_view_complete = False, True

    def load_view(self, view: ParsedView, *, unread_count: int) -> None:
        """Load the state from `view`, whose summary reports `unread_count` unread sources."""
        self.facts = dict(
            constraint.split(" = ", 1) for constraint in view.constraints if " = " in constraint
        )
        self.sources = {source.id: source.status != "unread" for source in view.sources}
        self.is_executing = view.phase == "execute"
        for item in view.items:
            stage = next(
                (stage for stage in self.stages if item.id.startswith(stage.id_prefix)), None
            )
            key = item.id.removeprefix(stage.id_prefix if stage else "")
            self.jobs[item.id] = OperationJob(
                stage, key, item.values or {}, item.status or "remaining"
            )
        terminal_count = sum(job.status in TERMINAL_STATUSES for job in self.jobs.values())
        self.omitted_counts.update(
            unread=unread_count - len(self.list_unread_sources()),
            remaining=view.counts.remaining - (len(self.jobs) - terminal_count),
            terminal=view.counts.finished + view.counts.skipped - terminal_count,
        )
        self._is_schema_locked = view.locked
        self._is_view_complete = not view.omitted_count

    def build_update(self) -> dict[str, Any]:
        """Return the update with its keys in application order. Uniform items lock the schema."""
        if (
            "add" in self.update
            and len(self.stages) == 1
            and self.recipe.each
            and not self._is_schema_locked
        ):
            self.update |= {"fields": list(self.update["add"][0]["values"]), "lock": True}
        return {key: self.update[key] for key in Update.__struct_fields__ if key in self.update}

    def has_clue(self) -> bool:
        return all(name in self.facts for name in self.recipe.clue_variables)

    @property
    def known_values(self) -> dict[str, str]:
        return {**self.goal_values, **self.facts}

    def list_unread_sources(self) -> list[str]:
        return [source for source, is_read in self.sources.items() if not is_read]

    def get_next_job(self) -> OperationJob | None:
        """Return an attempted job, or else one of the earliest stage, to minimize app switches."""
        jobs = [job for job in self.jobs.values() if job.status not in TERMINAL_STATUSES]
        return min(
            jobs,
            key=lambda job: (job.status == "remaining", job.stage and job.stage.index),
            default=None,
        )

    def should_pause_reading(self) -> bool:
        """Return whether the known jobs must be executed before reading continues."""
        return False

    def add_facts(self, facts: FieldValues) -> None:
        self.facts |= facts
        self.append_to_update(
            "constraints", *(f"{name} = {value}" for name, value in facts.items())
        )
        self.reason_sentences += [format_fact(name, value) for name, value in facts.items()]

    def add_root_source(self, source: str) -> bool:
        """Add `source` and return True, unless it is known or a truncated view may omit it."""
        if source in self.sources or not (self._is_view_complete or "constraints" in self.update):
            return False
        self.sources[source] = False
        self.append_to_update("sources", source)
        return True

    def add_sources(self, sources: Sequence[str]) -> None:
        if new_sources := [source for source in sources if source not in self.sources]:
            self.sources |= dict.fromkeys(new_sources, False)
            self.append_to_update("sources", *new_sources)
            self.reason_sentences.append(self.format_new_sources(new_sources))

    def format_new_sources(self, sources: Sequence[str]) -> str:
        return f"I listed {len(sources)} more to read."

    def mark_read(self, source: str) -> None:
        self.sources[source] = True
        self.append_to_update("read", source)

    def skip_source(self, source: str, reason: str) -> None:
        self.sources[source] = True
        self.append_to_update("skip_sources", {"id": source, "reason": reason})

    def add_targets(self, targets: Sequence[FieldValues]) -> None:
        """Add jobs for `targets`, leaving existing jobs unchanged."""
        added_count = sum(self._add_target(values) for values in targets)
        if added_count:
            self.reason_sentences.append(
                "I noted one match." if added_count == 1 else f"I noted {added_count} matches."
            )

    def _add_target(self, values: FieldValues) -> bool:
        key, bindings = values[self.recipe.key_variable], {**self.facts, **values}
        jobs = [
            OperationJob(stage, key, self._select_job_values(stage, bindings))
            for stage in self.stages
            if not stage.is_final
        ]
        added = [
            self._add_job(job) for job in jobs or [OperationJob(None, key, values, "finished")]
        ]
        return any(added)

    def add_final_jobs(self) -> None:
        for stage in self.stages:
            if stage.is_final:
                self._add_job(
                    OperationJob(
                        stage,
                        stage.get_job_key(self.known_values),
                        self._select_job_values(stage, self.facts),
                    )
                )

    def _select_job_values(self, stage: OperationStage, values: FieldValues) -> FieldValues:
        return {
            name: values[name] for name in stage.operation.variables if name not in self.goal_values
        } or {"do": stage.verb}

    def _add_job(self, job: OperationJob) -> bool:
        if job.id in self.jobs:
            return False
        new_ids = {item["id"] for item in self.update.get("add", ())}
        is_duplicate = any(
            other_job.values == job.values and other_job.id not in new_ids
            for other_job in self.jobs.values()
        )
        is_distinct = is_duplicate or (self.recipe.repeats and self.omitted_counts.total())
        self.jobs[job.id] = job
        self.append_to_update(
            "add",
            {"id": job.id, "values": job.values} | ({"distinct": True} if is_distinct else {}),
        )
        if job.status == "finished":
            self.append_to_update("finish", job.id)
        return True

    def start_job(self, job: OperationJob) -> None:
        if job.status == "in_doubt":
            self.append_to_update("reopen", {"id": job.id, "reason": "it was not done"})
        if job.status != "started":
            job.status = "started"
            self.append_to_update("start", job.id)

    def close_job(self, job: OperationJob, stage: OperationStage, reason: str) -> None:
        """Mark `job` as finished if it was attempted, and otherwise as skipped for `reason`."""
        if job.status == "in_doubt":
            self.reason_sentences.append(f'I was not sure of "{job.key}", so I checked the screen.')
        if job.status == "remaining":
            job.status = "skipped"
            self.append_to_update("skip", {"id": job.id, "reason": reason})
        else:
            job.status = "finished"
            self.append_to_update("finish", job.id)
        self.reason_sentences.append(stage.format_status(job.status, job.key))

    def describe_current_job(self, job: OperationJob | None) -> None:
        """Add the status of `job` to the reason, unless a reply in the history already has it."""
        sentence = job.stage.format_status(job.status, job.key) if job and job.stage else ""
        if sentence and not any(sentence in reply for reply in self.replies):
            self.reason_sentences.append(sentence)

    def append_to_update(self, key: str, *entries: object) -> None:
        if entries:
            self.update.setdefault(key, []).extend(entries)
