"""The reference policy, which rebuilds its state, chooses an action and writes a reply."""

import re
from collections.abc import Iterator

from atmem_datascope.environment import PhoneEnvironment
from atmem_datascope.phone.schema import FieldValues
from atmem_datascope.recipe import AGGREGATE_VARIABLES, DONE, Recipe, Rows, compute_aggregates
from atmem_datascope.reference.history_state import FIRST_STEP_PREFIX, HistoryState
from atmem_datascope.reference.job_executor import JobExecutor
from atmem_datascope.reference.navigation import PlannedAction
from atmem_datascope.reference.policy_state import PolicyState, build_stages
from atmem_datascope.reference.screen_parser import ParsedScreen
from atmem_datascope.reference.source_reader import SourceReader
from atmem_datascope.text_templates import fill_template, list_variables, parse_template
from atmem_sdk import AtmemError
from atmem_sdk.agent import (
    Action,
    Environment,
    EpisodeSettings,
    ObservationConfig,
    Prompt,
    Reply,
    write_reply,
)
from atmem_sdk.agent.settings import DEFAULT_SETTINGS
from atmem_sdk.protocol import ParsedView, as_snapshot, read_view

_REPORT_COMPLETE = PlannedAction(
    "Nothing is left, so the task is complete.", Action("status", goal_status="complete")
)
_WAIT_FOR_VIEW = PlannedAction("My memory holds more than it shows, so look again.", Action("wait"))
_INFEASIBLE_ACTION = Action("status", goal_status="infeasible")
_REPORT_MISSING_CLUE = PlannedAction("What I was to look up is not there.", _INFEASIBLE_ACTION)
_REPORT_VIEW_TOO_SMALL = PlannedAction(
    "My memory's view is too small to show the values that I need.", _INFEASIBLE_ACTION
)
_UNREAD_COUNT_PATTERN = re.compile(r"Unread sources: (\d+)\.")


class ReferencePolicy:
    """A scripted policy that knows a recipe but not a world's data.

    It is stateless, so one instance can serve many episodes.

    Args:
        recipe: The recipe of the tasks to solve.
        settings: The episode settings, which determine the dialect and the history length.
    """

    sight = ObservationConfig()

    def __init__(self, recipe: Recipe, settings: EpisodeSettings = DEFAULT_SETTINGS) -> None:
        self._recipe, self._settings = recipe, settings
        self._stages = build_stages(recipe)

    def reply(self, prompt: Prompt) -> Reply:
        """Return the reply to `prompt`.

        Raises:
            AtmemError: The prompt has no screen text, or its goal does not match the recipe.
        """
        goal_values = parse_template(self._recipe.goal, prompt.goal, {})
        if goal_values is None or prompt.screen is None:
            raise AtmemError(
                f"The reference policy needs a goal of {self._recipe.name}, and the screen as text."
            )
        screen = ParsedScreen(prompt.screen)
        is_first_step = not prompt.history and not prompt.resumed and screen.kind == "home"
        view = read_view(prompt.view) if prompt.view and self._recipe.needs_memory else None
        state = self._build_state(prompt, goal_values, view, is_first_step=is_first_step)
        planned_action = _plan_reading(state, screen) or _plan_execution(state, screen)
        state.describe_current_job(
            state.get_next_job() if state.is_executing or state.should_pause_reading() else None
        )
        reason = " ".join([*state.reason_sentences, planned_action.reason])
        update = state.build_update()
        if view and self._settings.dialect == "snapshot":
            update = as_snapshot(view, update)
        if is_first_step:
            reason = _add_first_step_prefix(reason)
        return Reply(write_reply(update, reason, planned_action.action))

    def _build_state(
        self,
        prompt: Prompt,
        goal_values: FieldValues,
        view: ParsedView | None,
        *,
        is_first_step: bool,
    ) -> PolicyState:
        replies = [turn.text for turn in prompt.history]
        if view is None:
            retained_reply_count = self._settings.history // 2 + 1
            return HistoryState(
                self._recipe,
                self._stages,
                goal_values,
                replies,
                retained_reply_count=retained_reply_count,
                is_first_step=is_first_step,
            )
        state = PolicyState(self._recipe, self._stages, goal_values, replies)
        unread_match = _UNREAD_COUNT_PATTERN.search(prompt.view or "")
        state.load_view(view, unread_count=int(unread_match[1]) if unread_match else 0)
        return state


def open_policy(
    environment: Environment, settings: EpisodeSettings = DEFAULT_SETTINGS
) -> ReferencePolicy:
    """Create the reference policy for an environment.

    Args:
        environment: A `PhoneEnvironment`. Only its recipe is read.
        settings: The episode settings.

    Returns:
        The policy.

    Raises:
        AtmemError: `environment` is not a `PhoneEnvironment`.
    """
    if not isinstance(environment, PhoneEnvironment):
        raise AtmemError("The reference policy works only in a datascope environment. Use --model.")
    return ReferencePolicy(environment.world.recipe, settings)


def _add_first_step_prefix(reason: str) -> str:
    clause = reason if reason.startswith("I ") else reason[0].lower() + reason[1:]
    return f"{FIRST_STEP_PREFIX} {clause}"


def _plan_reading(state: PolicyState, screen: ParsedScreen) -> PlannedAction | None:
    """Return the next action to find the clue and the targets, or None if jobs should run."""
    recipe = state.recipe
    if state.is_executing or state.should_pause_reading():
        return None
    if recipe.clue and not state.has_clue():
        reader = SourceReader(recipe.clue, state, screen)
        state.add_root_source(reader.get_root_source())
        while not state.has_clue():
            if not state.list_unread_sources():
                return _WAIT_FOR_VIEW if state.omitted_counts["unread"] else _REPORT_MISSING_CLUE
            if planned_action := reader.read_source(state.list_unread_sources()[0]):
                return planned_action
        for source in state.list_unread_sources():
            state.skip_source(source, "it is no longer needed")
    if recipe.source:
        reader = SourceReader(recipe.source, state, screen)
        if state.add_root_source(reader.get_root_source()):
            state.append_to_update("constraints", *_format_constraints(recipe.source, state))
        while state.list_unread_sources() and not state.should_pause_reading():
            if planned_action := reader.read_source(state.list_unread_sources()[0]):
                return planned_action
    if state.should_pause_reading():
        return None
    return _WAIT_FOR_VIEW if state.omitted_counts["unread"] else _begin_execution(state)


def _format_constraints(source: Rows, state: PolicyState) -> Iterator[str]:
    """Yield the conditions of `source` as constraints for the memory."""
    templates = {
        name: fill_template(template, state.known_values)
        for name, template in source.fields.items()
    }
    wildcards = dict.fromkeys(source.variables, "*")
    for name, template in templates.items():
        if fill_template(template, wildcards) != "*" and (
            list_variables(template) or name not in state.recipe.get_table(source.table_path).levels
        ):
            yield f"only {name}: {fill_template(template, wildcards)}"
    if source.where:
        yield f"only if {fill_template(' '.join(source.where), state.known_values)}"
    if DONE in state.recipe.misses:
        yield "some may be done already"


def _begin_execution(state: PolicyState) -> PlannedAction | None:
    """Compute the aggregates, add the final jobs, and switch to the execute phase."""
    aggregate_names = [
        name
        for name in AGGREGATE_VARIABLES
        if any(name in operation.variables for operation in state.recipe.then)
    ]
    if aggregate_names:
        omitted_count = state.omitted_counts["remaining"] + state.omitted_counts["terminal"]
        if omitted_count and "add" in state.update:
            return _WAIT_FOR_VIEW
        if omitted_count and "total" in aggregate_names:
            return _REPORT_VIEW_TOO_SMALL
        aggregates = compute_aggregates(
            list({job.key: job.values for job in state.jobs.values()}.values())
        )
        aggregates["count"] = str(
            (len(state.jobs) + omitted_count) // max(1, len(state.recipe.each))
        )
        state.add_facts({name: aggregates[name] for name in aggregate_names})
    state.add_final_jobs()
    state.update["phase"], state.is_executing = "execute", True
    return None


def _plan_execution(state: PolicyState, screen: ParsedScreen) -> PlannedAction:
    """Return the next action of the first open job, or report completion if none remains."""
    while (job := state.get_next_job()) and job.stage:
        if job.stage.is_final and state.omitted_counts["remaining"]:
            return _WAIT_FOR_VIEW
        if not job.values and not job.stage.is_final:
            return _WAIT_FOR_VIEW if state.update else _REPORT_VIEW_TOO_SMALL
        if planned_action := JobExecutor(job, job.stage, state, screen).plan_next_action():
            return planned_action
        if not state.is_executing and (planned_action := _plan_reading(state, screen)):
            return planned_action
    return _WAIT_FOR_VIEW if state.omitted_counts["remaining"] else _REPORT_COMPLETE
