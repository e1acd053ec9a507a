"""The progress of a long stage, on standard error."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

lazy from rich.console import Console
lazy from rich.progress import Progress

_BAR_INTERVAL, _LINE_INTERVAL = 0.25, 20.0  # seconds
_is_active = ContextVar("is_active", default=False)


@dataclass
class StageProgress:
    """Assign to its fields: a thread displays them, also in the middle of a slow batch."""

    description: str
    total: int | None = None
    unit: str = "samples"
    completed: int = 0

    def __str__(self) -> str:
        of_total = "" if self.total is None else f" of {self.total}"
        return f"{self.description}: {self.completed}{of_total} {self.unit} done"


@contextmanager
def show_progress(progress: StageProgress, enabled: bool = True) -> Iterator[StageProgress]:
    """Display a bar in a terminal, and otherwise periodic lines. A nested stage shows nothing."""
    if not enabled or _is_active.get():
        yield progress
        return
    finished = threading.Event()
    display = _update_bar if sys.stderr and sys.stderr.isatty() else _print_lines
    thread = threading.Thread(target=display, args=(progress, finished), daemon=True)
    with ExitStack() as stack:
        stack.enter_context(_is_active.set(True))
        thread.start()
        stack.callback(thread.join)
        stack.callback(finished.set)
        yield progress


def _print_lines(progress: StageProgress, finished: threading.Event) -> None:
    start_time = time.perf_counter()
    while not finished.wait(_LINE_INTERVAL):
        seconds = time.perf_counter() - start_time
        print(f"{progress} after {seconds:.0f} s", file=sys.stderr, flush=True)


def _update_bar(progress: StageProgress, finished: threading.Event) -> None:
    if finished.wait(_BAR_INTERVAL):
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(progress.description, total=progress.total)
        while not finished.wait(_BAR_INTERVAL):
            bar.update(task, description=progress.description, completed=progress.completed)
