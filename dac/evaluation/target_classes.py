"""The wrong classes that targeted attacks aim at. Each function returns a stage's batch state."""

import math

import torch
from torch import Tensor

from dac._torch_utils.labels import to_class_logits
from dac._torch_utils.norms import clamp_divisor
from dac.batch import Batch
from dac.evaluation.stages import compute_margins

MOST_PROBABLE_COUNT = 9  # as in AutoAttack
NEAREST_COUNT = 5
SCREENED_COUNT = 48
_PROBE_COUNT = 16


def select_probable_classes(batch: Batch) -> dict[str, Tensor]:
    """The most probable wrong classes of each label, in dimension 1 of `targets`."""
    margins = batch.state.get("margins")
    if margins is None:
        margins = compute_margins(batch.predict(batch.inputs), batch.y)
    return {"targets": _select_lowest(margins, MOST_PROBABLE_COUNT)}


def select_screened_classes(batch: Batch) -> dict[str, Tensor]:
    """The classes nearest by margin over sensitivity: an improbable class may be sensitive."""
    margins, logits = batch.state["margins"], to_class_logits(batch.predict(batch.inputs))
    column, changes = batch.y[:, None], []
    for _ in range(_PROBE_COUNT):
        direction = batch.threat.geometry.unit(batch.random.normal(batch.x0))
        noisy = batch.moved(batch.x0 + batch.eps * direction)
        changes.append((to_class_logits(batch.predict(noisy.inputs)) - logits).nan_to_num(0, 0, 0))
    change = torch.stack(changes)
    own_variance = (change - change.gather(2, column.expand(_PROBE_COUNT, -1, -1))).square().mean(0)
    # A sample's own probes are few, so also rank by the variance over the whole batch.
    pooled = change.flatten(0, 1)
    with torch.autocast(pooled.device.type, enabled=False):
        covariance = pooled[:, batch.y].T @ pooled / len(pooled)
    variance = pooled.square().mean(0)
    pooled_variance = variance + variance[column] - 2 * covariance
    distances = (margins / clamp_divisor(v).sqrt() for v in (own_variance, pooled_variance))
    own_rank, pooled_rank = (d.nan_to_num(math.inf).argsort(1).argsort(1) for d in distances)
    rank = torch.minimum(own_rank, pooled_rank).float().scatter(1, column, math.inf)
    return {"targets": _select_lowest(rank, SCREENED_COUNT)}


def select_probable_and_nearest_classes(batch: Batch) -> dict[str, Tensor]:
    """The most probable classes, then those whose margin the earlier iterates reduced most."""
    probable = select_probable_classes(batch)["targets"]
    ratio = _compute_margin_ratios(batch)
    return {
        "targets": _select_lowest(
            ratio.scatter(1, probable, -math.inf), MOST_PROBABLE_COUNT + NEAREST_COUNT
        )
    }


def select_nearest_classes(batch: Batch) -> dict[str, Tensor]:
    """The classes whose margin the earlier iterates reduced most."""
    return {"targets": _select_lowest(_compute_margin_ratios(batch), NEAREST_COUNT)}


def _compute_margin_ratios(batch: Batch) -> Tensor:
    return batch.state["min_margins"] / clamp_divisor(batch.state["margins"])


def _select_lowest(values: Tensor, count: int) -> Tensor:
    count = min(count, values.shape[1] - 1)
    return values.nan_to_num(math.inf, math.inf).topk(count, dim=1, largest=False).indices
