"""`atmem-sdk process`: a model calls the user's tool exactly once for each row of a file."""

import inspect
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace
from rich.console import Console

from atmem_sdk.agent import plugins
from atmem_sdk.cli.agent_options import EndpointOptions
from atmem_sdk.cli.file_options import FileOptions
from atmem_sdk.cli.options import Db, Json, Namespace, flatten_option_groups
from atmem_sdk.cli.output import format_line, print_json
from atmem_sdk.errors import AtmemError, Refused
from atmem_sdk.files import ImportResult, export_csv, write_export
from atmem_sdk.memory import Memory
from atmem_sdk.runtime.chat_handler import ChatHandler
from atmem_sdk.runtime.options import DEFAULT_LEASE_SECONDS
from atmem_sdk.runtime.report import RunReport
from atmem_sdk.runtime.tool_signature import ToolSignature
from atmem_sdk.state import Update
from atmem_sdk.state.arguments import normalize_name
from atmem_sdk.task import Task

app = typer.Typer(add_completion=False)

_MAX_LISTED_ITEMS = 10
_tool_option = partial(typer.Option, rich_help_panel="Tool")
_runner_option = partial(typer.Option, rich_help_panel="Run")


@dataclass(frozen=True)
class ToolOptions:
    tool: Annotated[
        str, _tool_option(help="The function to call for each row, as module:function.")
    ]
    verify: Annotated[
        str | None,
        _tool_option(help="A module:function that checks whether an interrupted call took effect."),
    ] = None
    id_field: Annotated[
        str | None,
        _tool_option(help="The column of IDs.", show_default="named like the ID argument"),
    ] = None
    id_argument: Annotated[
        str | None,
        _tool_option(
            help="The tool's ID argument.", show_default="named like the column, or the first"
        ),
    ] = None
    requires_approval: Annotated[
        bool, _tool_option("--requires-approval", help="Each call waits for `tasks approve`.")
    ] = False

    def choose_id_argument(self, function: Callable[..., Any]) -> str:
        """Return the parameter that receives an item's ID. A tool with only an `Item` gains one."""
        if self.id_argument:
            return self.id_argument
        for name in inspect.signature(function).parameters:
            is_match = normalize_name(name) == normalize_name(self.id_field or name)
            if is_match and not ToolSignature(function, name).has_added_id:
                return name
        return "id"


@dataclass(frozen=True)
class RunnerOptions:
    instructions: Annotated[
        str | None, _runner_option(help="The model's instructions for a row.")
    ] = None
    concurrency: Annotated[
        int, _runner_option(help="The number of concurrent conversations.", min=1)
    ] = 1
    batch_size: Annotated[
        int, _runner_option(help="The number of rows per conversation.", min=1)
    ] = 1
    rate: Annotated[float | None, _runner_option(help="The maximum rows per second.", min=1e-6)] = (
        None
    )
    max_attempts: Annotated[
        int | None, _runner_option(help="The maximum attempts per row.", min=1, show_default="3")
    ] = None
    retry_failed: Annotated[bool, _runner_option("--retry-failed", help="Retry failed rows.")] = (
        False
    )
    lease_seconds: Annotated[
        float, _runner_option(help="The lease on each claimed row.", min=0.1)
    ] = DEFAULT_LEASE_SECONDS


@app.command("process")
@flatten_option_groups
def process_file(
    file: Annotated[Path, typer.Argument(help="CSV, xlsx, JSON or JSON Lines.")],
    tool: ToolOptions,
    endpoint: EndpointOptions,
    runner: RunnerOptions,
    file_options: FileOptions,
    results: Annotated[
        Path | None, typer.Option(help="The results file.", show_default="NAME.results.csv")
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="The task's name.", show_default="the file's name")
    ] = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
) -> None:
    """Have a model call your Python tool exactly once for each row of a file.

    Run it again to resume. The exit status is 0 only if every row is finished.
    """
    if not endpoint.model:
        raise typer.BadParameter("Specify --model, and --base-url unless the model is OpenAI's.")
    results_path = _choose_results_path(results, file, db)
    function, verify = _load_function(tool.tool), tool.verify and _load_function(tool.verify)
    try:
        id_argument = tool.choose_id_argument(function)
        tool_name = ToolSignature(function, id_argument).name
    except TypeError as error:
        raise AtmemError(f"{error} Check --tool and --id-argument.") from None
    with Memory(db, namespace=namespace) as memory:
        import_result = file_options.import_rows(
            memory, file, task or file.stem, tool.id_field or id_argument
        )
        typer.echo("\n".join([str(import_result), *import_result.notes]), err=True)
        _check_absent_items(import_result, file)
        if task is None:
            _check_other_tasks(memory, import_result.task, tool_name)
        try:
            bound_tool = import_result.task.bind_tool(
                function,
                id_argument=id_argument,
                verify=verify or None,
                requires_approval=tool.requires_approval,
                lease_seconds=runner.lease_seconds,
            )
        except TypeError as error:
            raise AtmemError(str(error)) from None
        try:
            report = _run_items(import_result.task, bound_tool, endpoint, runner)
        finally:
            write_export(export_csv(import_result.task), results_path)
        if json:
            print_json(report)
        else:
            _print_report(import_result.task, report, results_path)
    raise typer.Exit(
        0 if report.all_finished else 130 if report.stop_reason == "interrupted" else 1
    )


def _choose_results_path(results: Path | None, file: Path, db: str) -> Path:
    path = results or file.with_name(f"{file.stem}.results.csv")
    if path.resolve() in (file.resolve(), Path(db.removeprefix("sqlite:///")).resolve()):
        raise Refused(f"--results {path} would overwrite the input file or the database.")
    if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
        raise Refused(f"Cannot write the results file {path}. Choose another with --results.")
    return path


def _load_function(name: str) -> Callable[..., Any]:
    module_name, _, function_name = name.rpartition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    try:
        function: Callable[..., Any] = plugins.import_object(f"{module_name}:{function_name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise AtmemError(f"Cannot load {name!r} as module:function: {error}.") from None
    if not callable(function):
        raise AtmemError(f"{name!r} is not a function.")
    return function


def _check_absent_items(import_result: ImportResult, file: Path) -> None:
    """Refuse to run if an unfinished item's row was deleted from the file."""
    items, name = import_result.task.state.items, import_result.task.name
    if open_ids := [
        id for id in import_result.absent_ids if items[id].status in ("remaining", "failed")
    ]:
        raise Refused(
            f"The task {name!r} has unfinished items that {file} lacks: {len(open_ids):,}, "
            f"beginning with {open_ids[:_MAX_LISTED_ITEMS]}. Restore the rows, or skip each item "
            "with `atmem-sdk tasks skip`. For unrelated work, use another --task.",
            "conflict",
        )


def _check_other_tasks(memory: Memory, task: Task[Any], tool_name: str) -> None:
    """Refuse to run if another task has the same tool and IDs, as for a renamed file."""
    state = task.state
    if state.get_tool(tool_name):
        return
    for info in memory.tasks():
        other_state = memory.task(info.name, create=False).state
        if other_state.get_tool(tool_name) and (
            id := next((i for i in state.items if i in other_state.items), None)
        ):
            raise Refused(
                f"The task {info.name!r} already calls {tool_name} for the ID {id!r}. Pass --task "
                f"{info.name!r} to resume it, or --task {task.name!r} if these rows are new work.",
                "conflict",
            )


def _run_items(
    task: Task[Any],
    bound_tool: Callable[..., Any],
    endpoint: EndpointOptions,
    runner: RunnerOptions,
) -> RunReport:
    state = task.state
    policy = replace(
        state.retry_policy, max_attempts=runner.max_attempts or state.retry_policy.max_attempts
    )
    # The command offers the model one tool, so the binding of a renamed one must not remain.
    stale_names = [binding.name for binding in state.tools if binding.name != bound_tool.__name__]
    task.update(Update(retry_policy=policy, unbind=stale_names))
    if runner.retry_failed:
        task.retry_failed()
    stop_event = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    with ChatHandler(
        endpoint.model or "",
        [bound_tool],
        base_url=endpoint.base_url,
        api_key=os.environ.get("OPENAI_API_KEY"),
        batch_size=runner.batch_size,
        instructions=runner.instructions,
        timeout=endpoint.timeout,
        options=endpoint.build_request_options(),
    ) as handler:
        return task.run_items(
            handler,
            max_concurrency=runner.concurrency,
            max_items_per_second=runner.rate,
            lease_seconds=runner.lease_seconds,
            show_progress=True,
            stop_event=stop_event,
        )


def _print_report(task: Task[Any], report: RunReport, results_path: Path) -> None:
    lines = [f"{report}. The results are in {results_path}."]
    state = task.state
    groups = {
        "Failed (--retry-failed tries again)": state.get_failures(),
        "Skipped": state.why_skipped()[0],
        "In doubt (check each, then use `atmem-sdk tasks resolve`, or pass --verify)": {
            item.id: item.error or "The process ended during the call." for item in task.in_doubt()
        },
        "Awaiting approval (use `atmem-sdk tasks approve` or `reject`, then run this again)": {
            item.id: str(item.approval and item.approval.arguments)
            for item in task.list_awaiting_approval()
        },
    }
    for heading, details in groups.items():
        lines += [f"{heading}:"] if details else []
        lines += [f"  {id}: {text}" for id, text in islice(details.items(), _MAX_LISTED_ITEMS)]
    if report.stop_reason == "errors":
        lines.append(f"Stopped after repeated errors. The last was {report.last_error}")
    elif report.stop_reason == "interrupted":
        lines.append("Interrupted. Run the same command again to resume.")
    console = Console()
    for line in lines:
        console.print(format_line(line), soft_wrap=True)
