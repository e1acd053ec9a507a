"""Making all processes take the same passes, for a model whose passes communicate, as under FSDP2.

Before each pass, the processes agree on its kind. One that needs another kind, or has finished,
repeats its latest forward pass or backpropagates through it, and discards the result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, distributed, nn

from dac._torch_utils.freezing import FrozenScope
from dac._torch_utils.model_wrappers import is_distributed, is_sharded, reshard_modules, unwrap_ddp

_FINISHED, _BACKWARD, _FORWARD = range(3)  # the highest request goes first
_active: ContextVar[Lockstep | None] = ContextVar("lockstep", default=None)

type _Function = Callable[[Tensor], Tensor]


class Lockstep:
    """Attributes:
    is_in_pass: Whether the model may be called directly, because all processes are calling it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.is_in_pass = model, False
        self._modules = list(model.modules())
        self._latest: tuple[_Function, Tensor] | None = None
        self._graph: tuple[Tensor, Tensor] | None = None  # the output and the input of `_latest`

    def __call__(self, function: _Function, x: Tensor) -> Tensor:
        """Return `function(x)`, which takes one pass and is differentiable."""
        result: Tensor = _SynchronizedPass.apply(self, function, x)
        return result

    def run_forward(self, function: _Function, x: Tensor) -> Tensor:
        self._latest = function, x
        self.wait_for_turn(_FORWARD)
        return self._repeat_forward()

    def run_backward(self, function: _Function, weights: Tensor) -> Tensor | None:
        # FSDP2 takes a forward pass inside a backward pass for a checkpoint's recomputation.
        if self._latest is None or self._latest[0] is not function:
            raise ValueError(
                "With a sharded model, an attack may differentiate only its latest forward pass. "
                "Use dac.PGD."
            )
        self.wait_for_turn(_BACKWARD)
        return self._backpropagate(weights)

    def wait_for_turn(self, request: int) -> None:
        """Accompany the passes of other processes until `request` is the highest."""
        while self._latest:  # an unscored call has none, and nothing to wait for
            kind = torch.full((), request, device=self._latest[1].device)
            distributed.all_reduce(kind, distributed.ReduceOp.MAX)
            if kind == request:
                return
            _ = self._repeat_forward() if kind == _FORWARD else self._backpropagate(None)

    def _repeat_forward(self) -> Tensor:
        """Always build the graph, because another process may request a backward pass."""
        assert self._latest is not None
        (function, x), self._graph = self._latest, None
        with self.allow_passes(), torch.enable_grad():
            source = x.detach().requires_grad_(x.is_floating_point())
            self._graph = function(source.clone()), source
        return self._graph[0]

    def _backpropagate(self, weights: Tensor | None) -> Tensor | None:
        assert self._graph is not None
        output, source = self._graph
        weights = torch.zeros_like(output) if weights is None else weights
        with self.allow_passes():
            return torch.autograd.grad(output, source, weights, True, allow_unused=True)[0]

    @contextmanager
    def allow_passes(self) -> Iterator[None]:
        reshard_modules(self._modules)  # FSDP2 skips the all-gather of a module that is gathered
        self.is_in_pass = True
        try:
            yield
        finally:
            self.is_in_pass = False

    def check_in_pass(self, module: nn.Module, arguments: Any) -> None:
        if not self.is_in_pass:
            raise ValueError(
                "An attack called the sharded model directly, which would hang other processes. "
                "Use dac.PGD, a torchattacks object, or a Potency that reads batch.gradient."
            )


class _SynchronizedPass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, lockstep: Lockstep, function: _Function, x: Tensor) -> Tensor:
        context.lockstep, context.function = lockstep, function
        result = (output := lockstep.run_forward(function, x)).detach()
        if not output.requires_grad:
            context.mark_non_differentiable(result)
        return result

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[None, None, Tensor | None]:
        return None, None, context.lockstep.run_backward(context.function, weights)


def get_lockstep(model: nn.Module) -> Lockstep | None:
    lockstep = _active.get()
    return lockstep if lockstep and lockstep.model is model else None


@contextmanager
def run_in_lockstep(scope: FrozenScope, has_collectives: bool) -> Iterator[Lockstep | None]:
    """Synchronise the block's passes if the model is sharded or `has_collectives`.

    Yield the new `Lockstep`, or None if none is needed or an outer block has one.
    """
    if _active.get() or not is_distributed() or not (has_collectives or is_sharded(scope.modules)):
        yield None
        return
    lockstep = Lockstep(unwrap_ddp(scope.modules[0]))
    hook = lockstep.model.register_forward_pre_hook(lockstep.check_in_pass, prepend=True)
    with hook, _active.set(lockstep):
        yield lockstep
        with torch.inference_mode(False), scope:
            lockstep.wait_for_turn(_FINISHED)
