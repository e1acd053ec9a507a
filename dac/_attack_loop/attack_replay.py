"""Replaying the unscored attack as a CUDA graph, or through `torch.compile`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dac._functional import run_pgd
from dac._torch_utils.freezing import FrozenScope
from dac.batch import Batch
from dac.potency import StepPlan
from dac.replay import Replay
from dac.threats import Threat

_MAX_COMPILATION_COUNT = 64  # one for each step count and input shape

type _Result = tuple[Tensor, Tensor, list[Tensor]]


@dataclass(frozen=True)
class _FrozenAttack:
    """`run_pgd` with its constants and its scope. Those with equal keys share a graph."""

    key: tuple[Any, ...]
    run: Callable[..., _Result] = field(compare=False)


class AttackReplay:
    """The graphs of one attack object."""

    def __init__(self) -> None:
        self._replay = Replay[_Result](lambda attack, *tensors: attack.run(*tensors))

    def __call__(
        self, batch: Batch, plan: StepPlan, scope: FrozenScope, threat: Threat, compiles: bool
    ) -> _Result:
        """Return the result of `run_pgd`. `threat` is unscaled, and `scope` not yet entered."""
        call, structure = (
            replace(batch.call, channels_last=False),
            replace(batch.structure, leaves=()),
        )
        constants = call, batch.loss, threat, batch.dtype
        function = self._compiled if compiles else run_pgd

        # The scope copies buffers and fills caches, which a graph must repeat.
        def run(leaves: Sequence[Any], *tensors: Any) -> _Result:
            with scope:
                return function(*constants, replace(structure, leaves=leaves), *tensors)

        noise, planned_sizes = plan
        eps, *step_sizes = (
            size if isinstance(size, Tensor) else batch.x0.new_full((), size)
            for size in (batch.eps, *planned_sizes)
        )
        tensors = batch.structure.leaves, batch.x0, batch.y, batch.mask, eps, noise, step_sizes
        if compiles:
            return run(*tensors)
        # A graph holds the weights' addresses, so moved or replaced weights need a new one.
        groups = (g for module in scope.modules for g in (module._parameters, module._buffers))
        addresses = hash(tuple(t.data_ptr() for g in groups for t in g.values() if t is not None))
        key = id(call.task), call.layer, *constants[1:], repr(structure.template), addresses
        return self._replay(_FrozenAttack(key, run), *tensors)

    @cached_property
    def _compiled(self) -> Callable[..., _Result]:
        # The overloads of torch.compile omit these two parameters.
        options: dict[str, Any] = {
            "recompile_limit": _MAX_COMPILATION_COUNT,
            "isolate_recompiles": True,
        }
        return torch.compile(run_pgd, fullgraph=True, **options)
