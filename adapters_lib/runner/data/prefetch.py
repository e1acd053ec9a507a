"""Loading batches ahead of an accelerator, in worker threads.

`DataLoader`'s workers are processes. They would import the user's script again, which fails
without a main guard, and each would need its own cache. Pillow and torch release the GIL.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch
from torch import Tensor

from adapters_lib.runner.data.cache import read_count_variable
from adapters_lib.runner.data.transforms import to_unit_range

type Batch = tuple[Tensor, Tensor]
type LoadFunction = Callable[[], Batch]  # returns (pixels, labels) on the CPU

_MAX_DEFAULT_WORKERS = 8


def prefetch_batches(
    load_functions: Iterable[LoadFunction], device: torch.device | str
) -> Generator[Batch]:
    """Yield each function's (images in [0, 1], labels) on `device`, in order."""
    device = torch.device(device)
    # On the CPU the model uses every core, so there is no idle time to load in.
    default = 0 if device.type == "cpu" else min(_MAX_DEFAULT_WORKERS, os.cpu_count() or 1)
    if not (worker_count := read_count_variable("DAC_WORKERS", default)):
        yield from (move_batch(load(), device) for load in load_functions)
        return
    pool = ThreadPoolExecutor(worker_count, "dac-loader")
    try:
        futures = (pool.submit(_load_pinned, load, device) for load in load_functions)
        pending = deque(islice(futures, worker_count))
        while pending:
            pending.extend(islice(futures, 1))
            yield move_batch(pending.popleft().result(), device)
    finally:
        pool.shutdown(cancel_futures=True)


def move_batch(batch: Batch, device: torch.device) -> Batch:
    """Copy uint8 pixels before converting them, which transfers a quarter of the bytes."""
    # MPS can read the source of a non-blocking copy after it has been freed.
    x, y = (tensor.to(device, non_blocking=device.type != "mps") for tensor in batch)
    return to_unit_range(x), y


def _load_pinned(load: LoadFunction, device: torch.device) -> Batch:
    x, y = load()
    if device.type != "cuda":
        return x, y
    with torch.cuda.device(device):  # a new thread's current device is GPU 0
        return x.pin_memory(), y.pin_memory()
