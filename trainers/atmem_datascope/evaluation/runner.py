"""The evaluation loop, which runs the unfinished trials and writes the summary and report."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from atmem_datascope import files
from atmem_datascope.dependencies import require_datascope_extra
from atmem_datascope.evaluation.concurrency import EpisodeThreadPool
from atmem_datascope.evaluation.plan import (
    Condition,
    Trial,
    build_condition,
    choose_default_seed,
    list_trials,
)
from atmem_datascope.evaluation.results import EpisodeResult, ResultStore
from atmem_datascope.evaluation.summary import EvaluationSummary, summarize_results
from atmem_datascope.evaluation.trial import run_trial
from atmem_sdk import Memory
from atmem_sdk.agent.policy import PolicyFactory

REPORT_FILENAME, SUMMARY_FILENAME = "report.html", "summary.json"


def evaluate(
    open_policy: PolicyFactory,
    tasks: Sequence[str],
    output_directory: Path | str,
    *,
    name: str,
    details: Mapping[str, Any] | None = None,
    conditions: Sequence[Condition | str] = ("delta",),
    seeds: Sequence[int] | None = None,
    workers: int = 1,
    on_result: Callable[[EpisodeResult, bool], object] = lambda result, is_reused: None,
) -> EvaluationSummary:
    """Run each task with each seed under each condition, reusing stored episodes.

    Args:
        open_policy: Returns the policy for an environment and its settings.
        tasks: Environment names that `open_environment` accepts, such as those from `suite()`.
        output_directory: Receives the episodes, `summary.json` and `report.html`.
        name: The agent's name.
        details: Further JSON data that identifies the agent.
        conditions: Conditions or their names. The first is compared with each of the others.
        seeds: The seeds for the tasks' data. The default is one seed that `synth` does not use.
        workers: The number of episodes that run concurrently, each in its own thread.
        on_result: Called with each result and whether it was reused from an earlier run.

    Returns:
        The metrics of each condition and the paired differences between conditions.

    Raises:
        AtmemError: A task or a condition is invalid, or `output_directory` contains unrelated files
            or another agent's episodes.
        EndpointError: The endpoint failed in five consecutive episodes.
    """
    require_datascope_extra()
    from atmem_datascope.evaluation import report

    resolved_conditions = [
        build_condition(condition) if isinstance(condition, str) else condition
        for condition in conditions
    ]
    trials = list_trials(
        tasks, [choose_default_seed(tasks)] if seeds is None else seeds, resolved_conditions
    )
    store = ResultStore(Path(output_directory), {"name": name, **(details or {})})
    stored_results = {trial: result for trial in trials if (result := store.load_result(trial))}
    finished_results = {trial: result for trial, result in stored_results.items() if result.metrics}
    for result in finished_results.values():
        on_result(result, True)
    # Retries of endpoint failures run last and cannot abort the run, because some may always fail.
    pending_trials = sorted(
        (trial for trial in trials if trial not in finished_results),
        key=stored_results.__contains__,
    )
    thread_pool = EpisodeThreadPool(workers)
    with Memory(":memory:") as memory:

        def run_and_save(trial: Trial) -> EpisodeResult:
            result, replay = run_trial(trial, open_policy, memory, thread_pool.raise_if_cancelled)
            store.save_episode(result, replay)
            on_result(result, False)
            if trial not in stored_results:
                thread_pool.record_outcome(result.failure)
            return result

        with closing(
            thread_pool.run_jobs(run_and_save, pending_trials, max_pending=len(pending_trials))
        ) as results:
            finished_results |= zip(pending_trials, results, strict=True)
    summary = summarize_results([finished_results[trial] for trial in trials])
    title = " against ".join(
        [name, *(condition.rival.name for condition in resolved_conditions if condition.rival)]
    )
    files.write_atomic(
        store.output_directory / REPORT_FILENAME,
        report.render_report(title, summary, store).encode(),
    )
    files.write_atomic(
        store.output_directory / SUMMARY_FILENAME, msgspec.json.encode(summary.as_json())
    )
    return summary
