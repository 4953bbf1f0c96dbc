"""Tests that the benchmarks run and that the page matches the results. No timing is asserted."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.report import DOCS_DIRECTORY, render_page
from benchmarks.results import FORMAT_VERSION, load_results
from benchmarks.suite import SUITE
from benchmarks.targets import evaluate_targets

ROOT = Path(__file__).parents[2]
SMOKE_TEST_NAMES = {name for name, spec in SUITE.items() if spec.runs_in_smoke_test}


def run_suite(*arguments):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_tiny_run_measures_every_benchmark_and_writes_the_page(tmp_path):
    stored_results = load_results()
    process = run_suite("--tiny", "--out", tmp_path)
    assert process.returncode == 0, process.stderr
    new_results, page = load_results(tmp_path), (tmp_path / "performance.md").read_text()
    assert (set(new_results), load_results()) == (SMOKE_TEST_NAMES, stored_results)
    assert all(result.metrics and result.hardware for result in new_results.values())
    assert page == render_page(stored_results | new_results) != render_page(stored_results)
    plot_paths = re.findall(r"\((assets/performance-.*\.png)\)", page)
    assert plot_paths and all((tmp_path / path).stat().st_size for path in plot_paths)


def test_published_page_matches_the_stored_results():
    assert (DOCS_DIRECTORY / "performance.md").read_text() == render_page(load_results())


def test_main_suite_has_full_size_stored_results():
    stored_results = load_results()
    assert not any("--tiny" in result.command for result in stored_results.values())
    assert {name for name, spec in SUITE.items() if not spec.is_slow} <= set(stored_results)


@pytest.mark.parametrize(
    ("postgres_seconds", "measured", "is_met"),
    [(1, "4.00 / 2.00", True), (1.1, "4.00 / 1.82", False)],
)
def test_target_compares_each_backend_with_its_fastest_baseline(postgres_seconds, measured, is_met):
    metrics = {
        "SQLite": {"ours": 1, "a": 9, "b": 4},
        "Postgres": {"ours": postgres_seconds, "a": 2, "b": 9},
    }
    [target] = evaluate_targets({"add": metrics})["add"]
    assert (target.measured, target.is_met) == (measured, is_met)


@pytest.mark.parametrize(("seconds", "is_missed"), [(1, False), (3, True)])
def test_page_explains_a_target_only_if_it_is_missed(seconds, is_missed):
    results = load_results()
    for medians in results["start"].metrics.values():
        medians.update(ours=seconds, saver=2)
    assert ("import of SQLAlchemy" in render_page(results)) == is_missed


def test_result_with_a_newer_format_is_rejected(tmp_path):
    (tmp_path / "add.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    with pytest.raises(ValueError, match="has format 2"):
        load_results(tmp_path)


def test_unknown_benchmark_error_lists_the_choices():
    process = run_suite("nothing")
    assert process.returncode == 2
    assert "no benchmark 'nothing'. Choose from write" in process.stderr
