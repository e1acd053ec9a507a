"""Support for data-parallel, sharded and compiled models, and sums over processes."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from itertools import chain
from typing import Any

import torch
from torch import Tensor, compiler, distributed, nn
from torch.nn.parallel import DistributedDataParallel


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def unwrap_ddp(model: nn.Module) -> nn.Module:
    """The module inside DDP. Ranks stop at different levels, so the wrapper would hang."""
    wrapper = getattr(model, "_orig_mod", model)  # torch.compile goes on the outside
    return wrapper.module if isinstance(wrapper, DistributedDataParallel) else model


def is_sharded(modules: Iterable[nn.Module]) -> bool:
    """Whether FSDP2 shards any of `modules`. Importing its class would take a second."""
    return any(hasattr(type(module), "reshard") for module in modules)


def reshard_modules(modules: Iterable[Any]) -> None:
    for module in modules:
        if is_sharded([module]):
            module.reshard()


def get_model_device(model: nn.Module, default: torch.device) -> torch.device:
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors), default)


def disable_compilation[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Keep `function` out of a caller's graph, where its counters would force recompilation."""

    @wraps(function)
    def eager(*arguments: P.args, **options: P.kwargs) -> T:
        run = compiler.disable(function) if compiler.is_compiling() else function
        result: T = run(*arguments, **options)
        return result

    # compiler.disable imports Dynamo, which takes a second.
    wrapped: Callable[P, T] = (
        compiler.disable(function) if "torch._dynamo" in sys.modules else eager
    )
    return wrapped


def gather_statistics(statistics: Mapping[str, Tensor], all_reduce: bool) -> dict[str, Tensor]:
    """Return float32 copies on the CPU, with one host sync and at most one collective."""
    if not statistics:
        return {}
    statistics = {name: torch.as_tensor(value) for name, value in statistics.items()}
    values = statistics.values()
    device = next((value.device for value in values if not value.is_cpu), None)
    flat = torch.cat(
        [value.flatten().to(device, torch.float32, non_blocking=True) for value in values]
    )
    if all_reduce and is_distributed():
        distributed.all_reduce(flat)
    parts = zip(statistics.items(), flat.cpu().split([v.numel() for v in values]), strict=True)
    return {name: part.view(value.shape) for (name, value), part in parts}
