"""Asks a model to pay lists of invoices, stores each result and prints the model's table."""

import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

from benchmarks import results
from benchmarks.invoices import report
from benchmarks.invoices.conditions import CONDITIONS
from benchmarks.invoices.runner import RunConfig, run_condition


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.invoices", description=__doc__)
    parser.add_argument("--base-url", help="an OpenAI-compatible URL; the key is OPENAI_API_KEY")
    parser.add_argument("--model", required=True, help="the model's name at that URL")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--rows", type=int, default=12, help="invoices in each list")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="one list each")
    parser.add_argument("--crashes", type=int, default=0, help="SIGKILLs, evenly spaced, per run")
    parser.add_argument(
        "--out", type=Path, default=results.RESULTS_DIRECTORY, help="the results directory"
    )
    parser.add_argument("--table", action="store_true", help="run nothing, and print the table")
    options = parser.parse_args()
    if not options.base_url and not options.table:
        parser.error("--base-url is required, except with --table")
    if not 0 <= options.crashes < options.rows:
        parser.error(f"expected 0 <= --crashes < --rows, got {options.crashes} and {options.rows}")
    return options


def run_conditions(options: argparse.Namespace) -> None:
    for condition, seed in product(options.conditions, options.seeds):
        config = RunConfig(options.model, condition, options.rows, options.crashes, seed)
        # Not removed afterwards, because the transcript and the log explain a score.
        run_directory = Path(tempfile.mkdtemp(prefix=f"invoices-{condition}-"))
        print(f"{condition}, seed {seed}: {run_directory}", file=sys.stderr)
        run = run_condition(config, options.base_url, run_directory)
        report.save_run(run, options.out)
        print(f"  {run.score}, {run.seconds} s, exit code {run.exit_code}", file=sys.stderr)


def main() -> None:
    options = parse_arguments()
    if not options.table:
        try:
            run_conditions(options)
        except ConnectionError as error:
            sys.exit(str(error))
    runs = report.load_runs(options.out)
    print(report.format_table(run for run in runs if run.config.model == options.model))


if __name__ == "__main__":
    main()
