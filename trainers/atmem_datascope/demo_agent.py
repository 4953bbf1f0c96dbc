"""The demo's agent subprocess.

It reports each step on stdout and then waits for a line on stdin, so that the parent can kill it at
a deterministic point.
"""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from atmem_datascope.environment import PhoneEnvironment, open_environment
from atmem_datascope.reference import open_policy
from atmem_sdk import AtmemError, Memory
from atmem_sdk.agent import Step, run_episode
from atmem_sdk.agent.action import extract_reason
from atmem_sdk.protocol import scan

TASK_SPEC, TASK_NAME = "FilesDatedReimburseTxtToExpense:V3", "reimburse"
SAVES_BEFORE_KILL = 2


class AgentConfig(msgspec.Struct):
    """Arguments of the agent subprocess. Memory is off if `database_path` is None."""

    state_directory: str
    seed: int
    environment_identity: str
    database_path: str | None

    def resume_environment(self) -> PhoneEnvironment:
        return open_environment(
            TASK_SPEC,
            seed=self.seed,
            state_directory=Path(self.state_directory),
            resume=self.environment_identity,
        )


class StepReport(msgspec.Struct):
    """One step's reason, whether it updated the memory, and the record that the phone saved."""

    reason: str
    has_memory_update: bool
    saved_record: str | None


def run_agent_process(
    config: AgentConfig, on_step: Callable[[int, StepReport], None], *, should_kill: bool
) -> int:
    """Run the agent in a subprocess until it finishes or is killed.

    Args:
        config: The subprocess's arguments.
        on_step: Called with the number and the report of each step.
        should_kill: Whether to kill the subprocess after `SAVES_BEFORE_KILL` saved records.

    Returns:
        The number of steps that the agent took.

    Raises:
        AtmemError: The subprocess exited with a nonzero status.
    """
    step_count = save_count = 0
    command = [sys.executable, "-P", "-m", __name__, msgspec.json.encode(config).decode()]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdin and process.stdout
        for step_count, line in enumerate(process.stdout, 1):
            report = msgspec.json.decode(line, type=StepReport)
            on_step(step_count, report)
            save_count += bool(report.saved_record)
            if should_kill and save_count == SAVES_BEFORE_KILL:
                process.kill()
                return step_count
            process.stdin.write(b"\n")
    if process.returncode:
        raise AtmemError(f"The agent subprocess exited with status {process.returncode}.")
    return step_count


def _run_agent(config: AgentConfig) -> None:
    environment = config.resume_environment()

    def report_step(step: Step) -> None:
        scanned, last_widget = scan(step.reply.text), environment.phone.tree.widgets[-1]
        reason = extract_reason(scanned.text())
        has_acted = step.action and step.action.action_type != "status"
        saved_record = (
            last_widget.text.removeprefix("Saved: ")
            if has_acted and last_widget.kind == "toast"
            else None
        )
        print(
            msgspec.json.encode(StepReport(reason, bool(scanned.blocks), saved_record)).decode(),
            flush=True,
        )
        if not sys.stdin.readline():
            sys.exit("The demo's parent process has exited.")

    task = Memory(config.database_path).task(TASK_NAME) if config.database_path else None
    run_episode(environment, open_policy(environment), task, on_step=report_step)


if __name__ == "__main__":
    _run_agent(msgspec.json.decode(sys.argv[1], type=AgentConfig))
