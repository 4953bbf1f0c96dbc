"""The progress bar of `run_items`, and its clean stop on SIGINT."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from atmem_sdk.state import State

ShowProgress = Callable[[State[Any], str], None]
"""Takes the current state, and a note on what the run is waiting for."""


@contextmanager
def open_progress_bar(is_enabled: bool | None) -> Iterator[ShowProgress | None]:
    """Show a bar on standard error. In a log, each tenth of the task and each wait is a line."""
    if not (sys.stderr.isatty() if is_enabled is None else is_enabled):
        yield None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    last_logged: tuple[int, str] | None = None
    with progress.Progress(
        *columns,
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        bar_id = bar.add_task("", total=None)

        def show_progress(state: State[Any], note: str) -> None:
            nonlocal last_logged
            counts, total = state.counts, len(state.items)
            settled = total - counts.remaining
            text = f"{counts.finished:,} finished, {counts.failed:,} failed, "
            text += f"{counts.skipped:,} skipped. {note}"
            bar.update(bar_id, completed=settled, total=total, description=text)
            position = 10 * settled // max(total, 1), note
            if not console.is_terminal and position != last_logged:
                last_logged = position
                console.out(f"{settled:,}/{total:,}: {text}".rstrip(), highlight=False)

        yield show_progress


@contextmanager
def stop_on_sigint(on_interrupt: Callable[[], None]) -> Iterator[None]:
    """Make the first SIGINT call `on_interrupt`, which must take no lock. A second one raises."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (is_main_thread and callable(previous := signal.getsignal(signal.SIGINT))):
        yield
        return

    def request_stop(*_: object) -> None:
        signal.signal(signal.SIGINT, previous)
        on_interrupt()

    signal.signal(signal.SIGINT, request_stop)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is request_stop:
            signal.signal(signal.SIGINT, previous)
