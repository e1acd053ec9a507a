"""Loading batches ahead of an accelerator, in worker threads.

`DataLoader`'s workers are processes. They would import the user's script again, which fails
without a main guard, and each would need its own cache. Pillow and torch release the GIL.
"""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

type Batch = tuple[Tensor, Tensor]

_MAX_DEFAULT_WORKERS = 8


def prefetch_batches(
    load_functions: Iterable[Callable[[], Batch]], device: torch.device | str
) -> Generator[Batch]:
    """Yield each function's (pixels, labels) on `device`, in order, with pixels in [0, 1]."""
    device = torch.device(device)
    # On the CPU the model uses every core, so there is no idle time to load in.
    default = 0 if device.type == "cpu" else min(_MAX_DEFAULT_WORKERS, os.cpu_count() or 1)
    worker_count = read_count_variable("DAC_WORKERS", default)

    def load_batch(load: Callable[[], Batch]) -> list[Tensor]:
        return [_pin_memory(tensor, device) for tensor in load()]

    with ThreadPoolExecutor(worker_count or 1, "dac-loader") as pool:
        batches = (
            pool.map(load_batch, load_functions, buffersize=worker_count)
            if worker_count
            else map(load_batch, load_functions)
        )
        for x, y in batches:  # uint8 pixels are a quarter of the bytes to transfer
            yield to_unit_range(move_tensor(x, device)), move_tensor(y, device)


def move_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device` without waiting for its queued work."""
    # MPS can read the source of a non-blocking copy after it has been freed.
    return _pin_memory(tensor, device).to(device, non_blocking=device.type != "mps")


def to_unit_range(pixels: Tensor) -> Tensor:
    """Return a contiguous batch in [0, 1]. Floating-point pixels are in that range already."""
    pixels = pixels.contiguous()
    return pixels if pixels.is_floating_point() else pixels.float().div_(255)


def read_count_variable(name: str, default: int) -> int:
    if not (value := os.environ.get(name) or str(default)).isdecimal():
        raise ValueError(f"The environment variable {name} must be an integer >= 0, got {value!r}.")
    return int(value)


def _pin_memory(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):  # a new thread's current device is GPU 0
        return tensor.contiguous().pin_memory()
