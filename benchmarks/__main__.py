"""Run benchmarks, store their results and write the performance page from all stored results."""

import argparse
import pkgutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks import report, results
from benchmarks.context import BenchmarkContext
from benchmarks.suite import SUITE


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    choices = ", ".join(name + " (slow)" * entry.is_slow for name, entry in SUITE.items())
    parser.add_argument("names", nargs="*", help=f"default: all but the slow ones of {choices}")
    parser.add_argument("--tiny", action="store_true", help="run a smoke test with minimal sizes")
    parser.add_argument(
        "--out", type=Path, help="write the results and the page here instead of the repository"
    )
    parser.add_argument("--page", action="store_true", help="run nothing, and write the page")
    options = parser.parse_args()
    if unknown_names := [name for name in options.names if name not in SUITE]:
        parser.error(f"there is no benchmark {unknown_names[0]!r}. Choose from {choices}")
    if options.tiny and not options.out:
        options.out = Path(tempfile.mkdtemp(prefix="benchmarks-"))
    if not options.names and not options.page:
        options.names = [
            name
            for name, entry in SUITE.items()
            if (entry.runs_in_smoke_test if options.tiny else not entry.is_slow)
        ]
    return options


def run_benchmarks(names: list[str], is_tiny: bool, results_directory: Path) -> None:
    with ExitStack() as stack:
        scratch_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        context = BenchmarkContext(is_tiny, scratch_directory, stack)
        for name in names:
            start_time = time.monotonic()
            metrics = pkgutil.resolve_name(f"benchmarks.{SUITE[name].function_path}")(context)
            command = f"python -m benchmarks {name}" + " --tiny" * is_tiny
            results.save_result(name, metrics, command, results_directory)
            print(f"{name}: {time.monotonic() - start_time:.0f} s", flush=True)


def main() -> None:
    options = parse_arguments()
    results_directory = options.out or results.RESULTS_DIRECTORY
    results_directory.mkdir(parents=True, exist_ok=True)
    try:
        run_benchmarks(options.names, options.tiny, results_directory)
    finally:  # The page also includes the results that were stored before an error or SIGINT.
        stored_results = results.load_results() | results.load_results(results_directory)
        print(report.write_page(stored_results, options.out or report.DOCS_DIRECTORY))


if __name__ == "__main__":
    main()
