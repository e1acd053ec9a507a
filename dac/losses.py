"""Per-sample losses for an attack to maximise: `(logits, y) -> one value per sample`.

With a label per pixel or token, each is the mean over the labels that are not -100.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dac._torch_utils.labels import IGNORED, align_labels, to_class_indices
from dac._torch_utils.norms import flatten_samples
from dac._torch_utils.transfers import upload_constant

type Loss = Callable[[Tensor, Any], Tensor]

MIN_LOG_ODDS = -20.0  # a loss of 2e-9


def cross_entropy(logits: Tensor, y: Tensor, weight: Tensor | None = None) -> Tensor:
    """Cross-entropy, with a gradient that keeps its direction at any confidence.

    `weight` has one factor per class.
    """
    logits, y = align_labels(logits, y)
    true_logit, other_logits = split(logits, y)
    log_odds = other_logits.logsumexp(1) - true_logit
    value = log_odds.detach()
    loss = functional.softplus(value.clamp(min=MIN_LOG_ODDS) + (log_odds - value))
    if weight is not None:
        if weight.shape != logits.shape[1:2]:
            raise ValueError(
                f"weight has shape {tuple(weight.shape)} for {logits.shape[1]} classes."
            )
        weight = upload_constant(weight, 1, logits)
        loss = loss * weight[to_class_indices(y).clamp(min=0)]
    if y.is_floating_point():
        soft = functional.cross_entropy(logits, y, weight, reduction="none")
        loss = torch.where(y.amax(1) == 1, loss, soft)
    return average_over_labels(loss, y)


def stock_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy with torch's own rounding, for reproducing other libraries."""
    logits, y = align_labels(logits, y)
    return average_over_labels(functional.cross_entropy(logits, y, reduction="none"), y)


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """The largest wrong logit minus the true one. Its direction ignores logit scale and sign."""
    logits, y = align_labels(logits, y)
    true_logit, other_logits = split(logits, y)
    return average_over_labels(other_logits.max(1).values - true_logit, y)


CLASS_LOSSES = (cross_entropy, stock_cross_entropy, margin)


def split(logits: Tensor, aligned: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's true-class logit, and all its logits with that one at minus infinity."""
    indices = to_class_indices(aligned)
    column = indices.masked_fill(indices == IGNORED, 0).unsqueeze(1)
    return logits.gather(1, column).squeeze(1), logits.scatter(1, column, -math.inf)


def average_over_labels(values: Tensor, aligned: Tensor) -> Tensor:
    """Each sample's mean of `values` over its labels that are not ignored, or zero."""
    ignored = to_class_indices(aligned) == IGNORED
    values = values.masked_fill(ignored, 0)
    if values.ndim == 1:
        return values
    return flatten_samples(values).sum(1) / flatten_samples(~ignored).sum(1).clamp(min=1)
