"""Support for data-parallel, sharded and compiled models."""

import sys
from collections.abc import Callable
from functools import wraps
from itertools import chain

import torch
from torch import compiler, distributed, nn
from torch.nn.parallel import DistributedDataParallel

_SHARDED_CLASS_NAMES = {"FullyShardedDataParallel", "FSDPModule", "DTensor"}


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def unwrap_ddp(model: nn.Module) -> nn.Module:
    """The module inside DDP. Ranks stop at different levels, so the wrapper would hang."""
    wrapper = getattr(model, "_orig_mod", model)  # torch.compile goes on the outside
    return wrapper.module if isinstance(wrapper, DistributedDataParallel) else model


def check_unsharded(model: nn.Module) -> None:
    for member in (*model.modules(), *model.parameters()) if is_distributed() else ():
        if _SHARDED_CLASS_NAMES & {base.__name__ for base in type(member).__mro__} or hasattr(
            member, "ds_id"
        ):
            raise ValueError(
                "The model's weights are sharded (FSDP, tensor parallelism or ZeRO-3). Each pass "
                "waits for every process, so attacks of unequal length would hang. Use DDP, with "
                "LoRA or ZeRO-2 if memory is short, or attack an unsharded copy on each process."
            )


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
