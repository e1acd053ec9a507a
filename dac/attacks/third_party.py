"""Running third-party attack code, which takes plain tensors and cannot be resumed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dac._functional import NoGradientError
from dac._torch_utils.labels import IGNORED, to_class_logits, to_flat_class_indices
from dac._torch_utils.norms import broadcast_per_sample
from dac._torch_utils.validation import check_count, check_model
from dac.batch import Batch
from dac.losses import Loss, cross_entropy
from dac.potency import Potency
from dac.tasks import Classification
from dac.threats import Threat

_BALL_RADIUS = 0.25  # in [0, 1], where no common scale fits the threat


@dataclass(eq=False)
class Rerun(Potency):
    """A function of `(x, y, potency)`, run again from the clean input at each level.

    Args:
        attack: Returns perturbed inputs, from clean ones, their labels and a potency from 1 up.
        model: The model that it attacks.
        levels: The potency of full strength.
        threat: Its norm, and its ball if it has one. Results are projected into it.
        loss: The per-sample loss by which results are scored.
    """

    starts_afresh = True

    attack: Callable[[Any, Any, int], Any] = field(repr=False)
    model: nn.Module = field(repr=False)
    _: KW_ONLY
    levels: int
    threat: Threat
    loss: Loss = field(default=cross_entropy, repr=False)

    def __post_init__(self) -> None:
        check_model(self.model)
        check_count("levels", self.levels)

    def advance(self, batch: Batch, level: int) -> Batch:
        return apply_attack_output(
            batch, torch.cat([self._run(part, level) for part in batch.split()])
        )

    def _run(self, batch: Batch, level: int) -> Tensor:
        clean = batch.threat.to_inputs(batch.x0, batch.x0, batch.dtype).clone()
        result = self.attack(batch.structure.assemble(clean), batch.target, level)
        result = batch.structure.extract_attacked(result)
        if not isinstance(result, Tensor) or result.shape != clean.shape:
            actual = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"The attack returned {actual}. It must return the perturbed inputs alone, "
                f"as a tensor of shape {tuple(clean.shape)}."
            )
        return batch.threat.to_pixels(result.to(clean.device))


class UnitModel(nn.Module):
    """A batch's model as other libraries need it: from [0, 1] to one row of float32 logits.

    The model is not a child, so their `train()` and `eval()` do not reach it. Unless each sample
    has one class, it is a binary classifier whose second logit follows the sample's loss.

    Args:
        shift_logits: Make logits positive, for attacks that mask by multiplying by zero.

    Attributes:
        unit_inputs: The clean inputs, mapped into [0, 1].
        unit_eps: The ball's radius there, or None.
        unit_labels: One class per sample.
        needs_rows: Whether `forward` must get the batch's own rows in order, or copies of its
            only row. Other inputs, labels and scales cannot follow rows that an attack drops.
    """

    def __init__(self, batch: Batch, shift_logits: bool = False) -> None:
        super().__init__()
        self.batch, self.shift_logits, threat = batch, shift_logits, batch.threat
        self.is_dense = not has_one_label(batch)
        low, high = threat.get_bounds(batch.x0)
        is_uniform = not isinstance(low, Tensor) and not isinstance(threat.eps, Tensor)
        self.is_centered = threat.eps is not None and not (is_uniform and threat.width < math.inf)
        if self.is_centered:
            self.scale = batch.eps / _BALL_RADIUS
            self.offset, unit_inputs = batch.x0 - self.scale / 2, torch.full_like(batch.x0, 0.5)
        elif threat.width < math.inf:
            self.offset, self.scale = low, high - low
            unit_inputs = ((batch.x0 - low) / self.scale).nan_to_num(0)
        else:
            raise ValueError(
                "This attack clamps to a range, and there is neither eps nor finite bounds to "
                "map to it. Pass threat= with one of them, or use dac.PGD."
            )
        self.unit_inputs = unit_inputs.to(torch.float32, memory_format=torch.contiguous_format)
        self.unit_eps = _BALL_RADIUS if self.is_centered else threat.max_eps / threat.width or None
        has_row_inputs = bool(batch.structure.row_leaves) or batch.mask is not None
        self.needs_rows = self.is_dense or self.is_centered or has_row_inputs
        if threat.eps is None and not isinstance(batch.task, Classification):
            raise ValueError(
                "A minimum-norm attack stops at a misclassification, which "
                f"{type(batch.task).__name__} does not have. Use an attack that has an eps."
            )
        if self.is_dense:
            labels = torch.zeros_like(batch.indices)
            # A ball attack succeeds by raising the loss, and any other at a mean margin of zero.
            clean_loss = batch.compute_attack_loss(batch.predict(batch.inputs))
            self.baseline = 0 * clean_loss if threat.eps is None else clean_loss + 1e-3
        else:
            labels = to_flat_class_indices(batch.target)
        self.unit_labels, self.ignored = labels.clamp(min=0), labels == IGNORED

    def __getattr__(self, name: str) -> Any:
        """An attack may read attributes of its model, such as the number of classes."""
        if "batch" not in vars(self):  # while being copied
            raise AttributeError(name)
        return getattr(self.batch.model, name)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """An attack built on this one finds its device here."""
        return self.batch.model.parameters(recurse)

    def __getitem__(self, index: int | slice) -> Any:
        return self.__getattr__("__getitem__")(index)

    def forward(self, unit_inputs: Tensor) -> Tensor:
        batch, rows = self.batch, None
        if len(unit_inputs) != len(batch):  # the row matters only if the batch has one
            batch = batch[rows := batch.indices.new_zeros(len(unit_inputs))]
        pixels = self._to_pixels(unit_inputs)
        pixels = pixels if batch.mask is None else pixels.where(batch.mask, batch.x0)
        # Always a copy: autocast would cache the cast of a tensor that EAD rewrites in place.
        logits = batch.run_model(batch.threat.normalize(pixels).to(batch.dtype, copy=True))
        if unit_inputs.requires_grad and torch.is_grad_enabled() and not logits.requires_grad:
            raise NoGradientError
        if self.is_dense:
            baseline = self.baseline if rows is None else self.baseline[rows]
            logits = batch.compute_attack_loss(logits) - baseline
        logits = to_class_logits(logits).float()
        if self.shift_logits:
            return logits - (logits.detach().amin(1, keepdim=True) - 1).clamp(max=0)
        return logits

    def restore_pixels(self, start: Tensor, result: Tensor) -> Tensor:
        """Map an attack's `result` to pixels. A sample that it left at `start` stays clean."""
        unchanged = self.ignored | ((result - start).flatten(1).abs().amax(1) <= 1e-6)
        pixels = self._to_pixels(result.detach())
        return torch.where(broadcast_per_sample(unchanged, pixels), self.batch.x0, pixels)

    def _to_pixels(self, unit_inputs: Tensor) -> Tensor:
        threat = self.batch.threat
        if not self.is_centered and threat.has_bounds(0, 1):
            return unit_inputs
        pixels: Tensor = self.offset + unit_inputs * self.scale
        # The attack does not know the box, so clamp to it without cutting the gradient.
        return pixels + (threat.clamp(pixels) - pixels).detach() if self.is_centered else pixels


def has_one_label(batch: Batch) -> bool:
    """Whether the task is classification with one label per sample."""
    return isinstance(batch.task, Classification) and not batch.task.is_dense


def run_on_unit_model(
    batch: Batch,
    attack: Callable[[UnitModel], Tensor],
    keeps_rows: bool,
    shift_logits: bool = False,
) -> Batch:
    """Return the batch at `attack`'s pixels. It runs on one sample at a time where it must."""
    models = [UnitModel(part, shift_logits) for part in batch.split()]
    if models[0].needs_rows and not keeps_rows:
        models = [UnitModel(part, shift_logits) for part in batch.split(1)]
    return apply_attack_output(batch, torch.cat([attack(model) for model in models]))


def apply_attack_output(batch: Batch, pixels: Tensor) -> Batch:
    """Return the batch at a third-party attack's output. Non-finite entries stay clean."""
    pixels = pixels.to(batch.x0)
    finite = pixels.isfinite()
    batch.tally.output_extrema.append(torch.where(finite.all(), 0.0, math.nan).to(batch.x0.dtype))
    return batch.moved(torch.where(finite, pixels, batch.x0))
