"""Wall time and peak memory."""

import resource
import time
from collections.abc import Callable, Mapping
from multiprocessing import Pool
from statistics import median
from typing import Any

from torch import accelerator

from adapters_lib.runner.hardware import configure_allocator


def time_call[T](call: Callable[[], T]) -> tuple[float, T]:
    """Return (seconds, result). The time includes the accelerator work that `call` queues."""
    _synchronize()
    start_time, result = time.perf_counter(), call()
    _synchronize()
    return time.perf_counter() - start_time, result


def _synchronize() -> None:
    if accelerator.is_available():
        accelerator.synchronize()


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], min_seconds: float
) -> dict[str, float]:
    """Return median seconds after a warm-up. Calls alternate, so that load affects all equally."""
    rounds: list[list[float]] = []
    while len(rounds) < 4 or sum(map(sum, rounds[1:])) < min_seconds:
        rounds.append([time_call(call)[0] for call in calls.values()])
    return dict(zip(calls, map(median, zip(*rounds[1:], strict=True)), strict=True))


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Isolate a measurement of peak memory, which never decreases within a process."""
    with Pool(1, configure_allocator) as pool:
        return pool.apply(function, arguments)


def get_peak_mib() -> float:
    """Return the accelerator's peak memory if it is in use, else the process's peak RSS (Linux)."""
    if accelerator.is_available() and (peak_bytes := accelerator.max_memory_allocated()):
        return peak_bytes / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
