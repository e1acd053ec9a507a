"""The process group and the experiment trackers. The only module that imports Accelerate."""

import atexit
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

lazy from accelerate import PartialState, tracking

type LogFunction = Callable[[dict[str, float], int], None]


def init_process_group(use_cpu: bool) -> Any:
    # Gloo's threads can abort a process that exits with them running, and they stop only when the
    # group has no references. Imported after the group exists, this module would keep one in its
    # default arguments.
    import torch.distributed.nn  # noqa: F401

    # Processes synchronise only at the end of an evaluation, which they can reach hours apart.
    state = PartialState(cpu=use_cpu, timeout=timedelta(days=1))
    atexit.register(state.destroy_process_group)
    atexit.register(gc.collect)  # runs first: a DDP wrapper in a reference cycle holds the group
    return state


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if name not in (installed := [*map(str, tracking.get_available_trackers())]):
            raise ValueError(
                f"The tracker {name!r} is not installed, or not one of Accelerate's. "
                f"Install it, or choose from {installed}."
            )


@contextmanager
def open_trackers(names: Sequence[str], log_directory: Path) -> Iterator[LogFunction]:
    """Yield a function that logs `(values, step)` to each named tracker."""
    trackers: list[Any] = []

    def log_values(values: dict[str, float], step: int) -> None:
        for tracker in trackers:
            tracker.log(values, step=step)

    with ExitStack() as stack:
        for name in names:
            PartialState()  # trackers read the process index from this singleton
            cls = tracking.LOGGER_TYPE_TO_CLASS[name]
            tracker = (
                cls("dac", str(log_directory)) if cls.requires_logging_directory else cls("dac")
            )
            tracker.start()
            stack.callback(tracker.finish)
            trackers.append(tracker)
        yield log_values
