"""A moving average of a model's weights, with batch-norm statistics that match it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dac._torch_utils.model_wrappers import unwrap_ddp
from dac._torch_utils.validation import check_model
from dac.weights.optimizer_hooks import call_after_step


class WeightAverage:
    """Averages the trainable parameters after each step of `optimizer`.

    The window grows with the run, so no duration or decay needs tuning.

    Args:
        model: The model in training. It changes only in `apply` and inside `applied`.
        optimizer: The optimiser that updates it.
        horizon: The window, as a fraction of the steps so far. At 1 all steps count equally.
    """

    def __init__(self, model: nn.Module, optimizer: Any, horizon: float = 0.1) -> None:
        check_model(model)
        if not 0 < horizon <= 1:
            raise ValueError(f"horizon must be in (0, 1], got {horizon!r}.")
        self._model, self._horizon = unwrap_ddp(model), horizon
        self._norms = [
            module
            for module in self._model.modules()
            if isinstance(module, _BatchNorm) and module.track_running_stats
        ]
        self._averages: list[Tensor] = []
        self._step_count = 0
        self._parameters = [p for p in self._model.parameters() if p.requires_grad]
        call_after_step(optimizer, self._update)

    @torch.no_grad()
    def apply(self, batches: Iterable[Any] = ()) -> None:
        """Copy the average into the model.

        Args:
            batches: Model inputs, ideally a few hundred attacked training images, on which the
                batch-norm statistics are re-estimated. Without them, the statistics are averaged
                like the weights, which is approximate. Frozen norms keep theirs.
        """
        if not self._averages:
            return
        averaged = dict(zip(self._get_tensors(), self._averages, strict=True))
        # Statistics that training never changes equal their average.
        norms = [m for m in self._norms if not m.running_mean.equal(averaged[m.running_mean])]  # type: ignore[union-attr, index]
        torch._foreach_copy_(list(averaged), self._averages)
        if norms:
            estimate_norm_statistics(self._model, norms, batches)

    @contextmanager
    def applied(self, batches: Iterable[Any] = ()) -> Iterator[None]:
        """`apply(batches)` until the block exits, to validate or save during training."""
        tensors = self._get_tensors()
        tensors += [m.num_batches_tracked for m in self._norms if m.num_batches_tracked is not None]
        originals = [tensor.detach().clone() for tensor in tensors]
        try:
            self.apply(batches)
            yield
        finally:
            with torch.no_grad():
                for tensor, original in zip(tensors, originals, strict=True):
                    tensor.copy_(original)

    def state_dict(self) -> dict[str, Any]:
        return {"step_count": self._step_count, "averages": dict(enumerate(self._averages))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step_count, saved = state["step_count"], state["averages"]
        tensors = self._get_tensors() if saved else []
        self._averages = [saved[i].to(t.device, copy=True) for i, t in enumerate(tensors)]

    def _get_tensors(self) -> list[Tensor]:
        """Moving a model replaces its buffers, so they are looked up on each use."""
        statistics: list[Any] = [t for m in self._norms for t in (m.running_mean, m.running_var)]
        return [*self._parameters, *statistics]

    @torch.no_grad()
    def _update(self) -> None:
        # In half precision, the increments would round to zero.
        values = [t.to(torch.promote_types(t.dtype, torch.float32)) for t in self._get_tensors()]
        if self._averages:
            torch._foreach_lerp_(self._averages, values, 1 / (1 + self._horizon * self._step_count))
        else:
            self._averages = [value.clone() for value in values]
        self._step_count += 1


def estimate_norm_statistics(
    model: nn.Module, norms: list[_BatchNorm], batches: Iterable[Any]
) -> None:
    """Set the statistics of `norms` to their mean over `batches`, with dropout off."""
    modes = {module: module.training for module in model.modules()}
    momenta = {norm: norm.momentum for norm in norms}
    try:
        # The statistics are never reset, because `batches` may attack the model as it is read.
        for count, x in enumerate(batches, 1):
            for module in modes:
                module.training = module in momenta
            for norm in norms:
                norm.momentum = 1 / count
            if isinstance(x, Mapping):
                model(**x)
            else:
                model(*x) if isinstance(x, tuple) else model(x)
    finally:
        for module, mode in modes.items():
            module.training = mode
        for norm, momentum in momenta.items():
            norm.momentum = momentum
