"""A few passes before the attacks, to find out which kind of model they face."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dac._torch_utils.labels import to_class_logits
from dac._torch_utils.straight_through import StraightThrough
from dac.batch import Batch
from dac.evaluation.stages import counts_labels

_PROBE_SIZE = 8
_DRAW_COUNT = 12  # a coin flip per batch gives equal outputs in all of them once in 2,048
_MAX_ROUNDING_LOSS = 0.05


@dataclass(frozen=True)
class ModelTraits:
    """Attributes:
    randomized: Passes over the same inputs differ.
    quantizes: A pass has steps that `StraightThrough` gives a gradient.
    """

    randomized: bool = False
    quantizes: bool = False


def inspect_model(batch: Batch) -> ModelTraits:
    """Probe the model on a few samples. Raise ValueError if no accuracy could be trusted."""
    probe = batch[:_PROBE_SIZE]
    first = _predict(probe)
    draws = [(_predict(probe) - first).abs().amax() for _ in range(_DRAW_COUNT - 1)]
    # The batch size stays the same, so that the kernels and their rounding do too.
    among_copies = _predict(probe[torch.zeros_like(probe.indices)])
    spread = first.abs().amax()
    if counts_labels(batch.task):
        top, runner_up = first.topk(2, dim=1).values.unbind(1)
        spread = (top - runner_up + 1e-2 * top.abs()).amax()  # unaffected by a masked class
    differences = torch.stack(draws).amax(), (first - among_copies)[0].abs().amax()
    spread_value, noise, dependence = torch.stack([spread, *differences]).tolist()
    if dependence > max(5 * noise, 0.02 * spread_value):
        raise ValueError(
            "The model's output for one sample depends on the rest of the batch, so it has no "
            "accuracy per sample. Look for BatchNorm with track_running_stats=False, or a "
            "reduction over dimension 0, and replace it with fixed statistics."
        )
    return ModelTraits(noise > 1e-4 * spread_value, _detect_quantization(probe))


def check_resolution(batch: Batch) -> None:
    """Raise ValueError if the inputs' dtype cannot represent most of `batch.eps`."""
    threat = batch.threat
    if batch.dtype == batch.x0.dtype or not threat.max_eps:
        return
    corner = threat.representable(
        batch.x0, batch.x0 + threat.steepest(batch.x0, torch.ones_like(batch.x0), batch.eps)
    )
    deltas = corner - batch.x0, batch.as_received(corner) - batch.x0
    exact_length, length = (delta.norm(2 if threat.norm == "l2" else 1) for delta in deltas)
    if length < (1 - _MAX_ROUNDING_LOSS) * exact_length:
        raise ValueError(
            f"Inputs in {batch.dtype} are too coarse for {batch.threat}: attacks could use only "
            f"{length / exact_length:.0%} of eps, which would overrate the model. Keep the model "
            "and the inputs in float32, and use torch.autocast for speed."
        )


def _predict(batch: Batch) -> Tensor:
    return to_class_logits(batch.predict(batch.inputs)).nan_to_num(0, 0, 0)


def _detect_quantization(probe: Batch) -> bool:
    modes: list[StraightThrough] = []

    def create_mode(inputs: Tensor) -> StraightThrough:
        modes.append(StraightThrough(inputs))
        return modes[-1]

    _ = probe.configure(context=create_mode).split()[0].output
    return any(mode.applied for mode in modes)
