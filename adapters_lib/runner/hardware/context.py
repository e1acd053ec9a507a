"""The device, the precision and the rank of this process, and its collective operations."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor, distributed

import dac
from adapters_lib.runner.hardware.accelerate_adapter import init_process_group
from adapters_lib.runner.hardware.precision import disable_tf32, should_use_bf16
from adapters_lib.runner.options import HardwareOptions


@dataclass(frozen=True)
class ExecutionContext:
    device: torch.device
    bf16: bool = False
    rank: int = 0
    process_count: int = 1

    @classmethod
    def from_options(cls, options: HardwareOptions) -> Self:
        """Resolve `options`, and join the process group if a launcher started several."""
        name, rank, process_count = _resolve_device_name(options.device), 0, 1
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            device_type = name.partition(":")[0]
            state = init_process_group(use_cpu=device_type == "cpu")
            rank, process_count = state.process_index, state.num_processes
            name = f"{device_type}:{state.device.index or 0}"
        device = select_device(name)  # allocates on it, so it must be this rank's own
        return cls(device, should_use_bf16(options.precision, device), rank, process_count)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def __str__(self) -> str:
        name, thread_count = str(self.device), torch.get_num_threads()
        if self.device.type == "cpu":
            name = f"{thread_count} CPU {'thread' if thread_count == 1 else 'threads'}"
        elif self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        prefix = f"{self.process_count} x " if self.process_count > 1 else ""
        return f"{prefix}{name} in {'bf16' if self.bf16 else 'fp32'}"

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make `device` the current GPU, and turn TF32 off in fp32, until the block exits."""
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
            if not self.bf16:
                stack.enter_context(disable_tf32())
            yield

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def fork_rng(self, *keys: int) -> AbstractContextManager[None]:
        """Fork the generators and seed them from `keys`, so that no RNG state needs saving."""
        return dac.fork_rng(self.device, seed=hash(keys) % 2**63)

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        if self.process_count > 1 and tensors:
            flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.process_count
            distributed.all_reduce(flat)
            for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def all_gather[T](self, value: T) -> list[T]:
        """Return every process's `value`, in rank order."""
        values = [value] * self.process_count
        if self.process_count > 1:
            distributed.all_gather_object(values, value)
        return values

    def run_on_main_process(self, function: Callable[[], Any]) -> None:
        """Call `function` on rank 0 while the others wait. All raise its ValueError or OSError."""
        try:
            if self.is_main_process:
                function()
        except (ValueError, OSError) as error:
            self.all_gather(error)
            raise
        if main_error := cast(Exception | None, self.all_gather(None)[0]):
            raise main_error


def select_device(name: str = "auto") -> torch.device:
    """Return the named device. "auto" is the accelerator if one is available, else the CPU."""
    name = _resolve_device_name(name)
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise ValueError(f"Cannot use device {name!r}: {reason}. Pass --device cpu.") from error


def _resolve_device_name(name: str) -> str:
    if name != "auto":
        return name
    force_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator and not force_cpu else "cpu"
