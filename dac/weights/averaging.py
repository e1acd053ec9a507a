"""A moving average of a model's weights, with batch-norm statistics that match it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dac.tasks import call_model
from dac.weights.optimizer_hooks import StepObserver, restore_names


class WeightAverage(StepObserver):
    """Averages the trainable parameters after each optimiser step.

    The window grows with the run, so no duration or decay needs tuning.

    Args:
        model: The model in training. It changes only in `apply` and inside `applied`.
        optimizer: If given, it must update `model`. The steps of any optimiser that does so count.
        horizon: The window, as a fraction of the steps so far. At 1 all steps count equally.
    """

    def __init__(self, model: nn.Module, optimizer: Any = None, horizon: float = 0.1) -> None:
        if not 0 < horizon <= 1:
            raise ValueError(f"horizon must be in (0, 1], got {horizon!r}.")
        self._horizon, self._averages = horizon, dict[str, Tensor]()
        self._step_count = torch.zeros((), dtype=torch.long)  # a CUDA graph can increment it
        super().__init__(model, optimizer)
        self._norms: dict[str, Any] = {
            name: module
            for name, module in self._model.named_modules()
            if isinstance(module, _BatchNorm) and module.track_running_stats
        }

    @torch.no_grad()
    def apply(self, batches: Iterable[Any] = ()) -> None:
        """Copy the average into the model.

        Args:
            batches: Model inputs as `Curriculum` takes them, ideally a few hundred attacked
                training images, on which the batch-norm statistics are re-estimated. Without
                them, the statistics are averaged like the weights, which is approximate. Frozen
                norms keep theirs.
        """
        changed_names = set()
        for name, tensor in self._get_tensors().items():
            if not tensor.equal(average := self._averages.get(name, tensor).to(tensor)):
                changed_names.add(name)
                tensor.copy_(average)
        # Statistics that training never changes equal their average.
        if norms := [m for n, m in self._norms.items() if f"{n}.running_mean" in changed_names]:
            estimate_norm_statistics(self._model, norms, batches)

    @contextmanager
    def applied(self, batches: Iterable[Any] = ()) -> Iterator[None]:
        """`apply(batches)` until the block exits, to validate or save during training."""
        counters = (norm.num_batches_tracked for norm in self._norms.values())
        tensors = [*self._get_tensors().values(), *(c for c in counters if c is not None)]
        originals = [tensor.detach().clone() for tensor in tensors]
        try:
            self.apply(batches)
            yield
        finally:
            with torch.no_grad():
                for tensor, original in zip(tensors, originals, strict=True):
                    tensor.copy_(original)

    def state_dict(self) -> dict[str, Any]:
        return {"step_count": int(self._step_count), "averages": self._averages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step_count = torch.tensor(state["step_count"])
        self._averages = restore_names(state["averages"], [*self._get_tensors()])

    def _get_tensors(self) -> dict[str, Tensor]:
        """Layers may be unfrozen, and moving a model replaces its buffers, so this is not kept."""
        return {
            name: parameter
            for name, parameter in self._parameters.items()
            if parameter.requires_grad or name in self._averages
        } | {
            f"{name}.{key}": norm._buffers[key]
            for name, norm in self._norms.items()
            for key in ("running_mean", "running_var")
        }

    @torch.no_grad()
    def _update(self) -> None:
        pairs_by_device = defaultdict(list)
        for name, tensor in self._get_tensors().items():
            # In half precision, the increments would round to zero.
            value = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
            average = self._averages[name].to(value) if name in self._averages else value.clone()
            self._averages[name] = average
            pairs_by_device[value.device].append((average, value))
        for device, pairs in pairs_by_device.items():
            self._step_count = self._step_count.to(device)
            averages, values = zip(*pairs, strict=True)
            increments = torch._foreach_sub(values, averages)
            torch._foreach_div_(increments, 1 + self._horizon * self._step_count)
            torch._foreach_add_(averages, increments)
        self._step_count.add_(1)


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
            call_model(model, x)
    finally:
        for module, mode in modes.items():
            module.training = mode
        for norm, momentum in momenta.items():
            norm.momentum = momentum
