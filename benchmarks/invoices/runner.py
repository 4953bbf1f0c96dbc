"""Runs one condition on one list in a child process, and restarts it after each SIGKILL."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from benchmarks.invoices import ledger
from benchmarks.invoices.job import Job, generate_invoices
from benchmarks.invoices.metering import Meter, Usage, serve_meter
from benchmarks.invoices.scoring import Score, score_payments

_REPOSITORY_ROOT = Path(__file__).parents[2]


class RunConfig(msgspec.Struct, frozen=True, order=True):
    """The identity of a run. A new result replaces a stored one that has the same config."""

    model: str
    condition: str
    row_count: int
    crash_count: int
    seed: int


class RunResult(msgspec.Struct):
    """The measurements of a run.

    Attributes:
        seconds: Wall-clock time, including every process start.
        kill_count: The SIGKILLs that occurred. It is below `config.crash_count` if the agent
            stopped before it made enough payments.
        exit_code: The exit status of the last process.
    """

    config: RunConfig
    score: Score
    usage: Usage
    seconds: float
    kill_count: int
    exit_code: int


def run_condition(config: RunConfig, base_url: str, run_directory: Path) -> RunResult:
    """Run `config` against the model at `base_url`, and score its ledger.

    Args:
        config: The condition, the list and the number of crashes.
        base_url: The model server's OpenAI-compatible URL.
        run_directory: An empty directory. It receives `job.json`, `invoices.csv`, `ledger.jsonl`,
            `transcript.jsonl`, `output.log` and the condition's own files.

    Raises:
        ConnectionError: The model server was unavailable, so the run measured nothing.
    """
    invoices = generate_invoices(config.row_count, config.seed)
    ledger_path = run_directory.resolve() / "ledger.jsonl"
    meter = Meter(
        base_url,
        max_model_calls=4 * config.row_count + 10,
        max_output_tokens=80 * config.row_count + 500,
        transcript_path=run_directory / "transcript.jsonl",
    )
    with serve_meter(meter) as meter_url:
        job = Job(invoices, meter_url, config.model)
        (run_directory / "job.json").write_bytes(msgspec.json.encode(job))
        (run_directory / "invoices.csv").write_text(job.format_csv(), "utf-8")
        start_time = time.monotonic()
        exit_codes = _run_workers(config, run_directory, ledger_path)
        seconds = round(time.monotonic() - start_time, 1)
    if meter.server_error:
        raise ConnectionError(f"The model at {base_url} is unavailable: {meter.server_error}")
    score = score_payments(invoices, ledger.read_payments(ledger_path))
    kill_count = exit_codes.count(-signal.SIGKILL)
    return RunResult(config, score, meter.usage, seconds, kill_count, exit_codes[-1])


def _run_workers(config: RunConfig, run_directory: Path, ledger_path: Path) -> list[int]:
    command = [sys.executable, "-m", "benchmarks.invoices.worker", config.condition]
    environment = _build_environment(config, ledger_path)
    exit_codes = []
    with (run_directory / "output.log").open("ab") as log:
        for _ in range(config.crash_count + 1):
            process = subprocess.run(
                command, cwd=run_directory, env=environment, stdout=log, stderr=log, check=False
            )
            exit_codes.append(process.returncode)
            if process.returncode != -signal.SIGKILL:
                break
    return exit_codes


def _build_environment(config: RunConfig, ledger_path: Path) -> dict[str, str]:
    interval_count = config.crash_count + 1
    crash_at = [config.row_count * index // interval_count for index in range(1, interval_count)]
    import_paths = filter(None, [str(_REPOSITORY_ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {
        ledger.LEDGER_PATH_VARIABLE: str(ledger_path),
        ledger.CRASH_AT_VARIABLE: ",".join(map(str, crash_at)),
        "PYTHONPATH": os.pathsep.join(import_paths),
    }
