"""Per-sample losses for an attack to maximise: `(logits, y) -> one value per sample`.

With a label per pixel or token, each is the mean over the labels that are not -100.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dac._attack_loop.norms import flatten_samples
from dac._torch_utils.labels import IGNORED, align_labels, to_class_indices

type Loss = Callable[[Tensor, Tensor], Tensor]

MIN_LOG_ODDS = -20.0  # a loss of 2e-9


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy, with a gradient that keeps its direction at any confidence."""
    logits, y = align_labels(logits, y)
    true_logit, other_logits = split(logits, y)
    log_odds = other_logits.logsumexp(1) - true_logit
    value = log_odds.detach()
    loss = functional.softplus(value.clamp(min=MIN_LOG_ODDS) + (log_odds - value))
    if y.is_floating_point():
        soft = functional.cross_entropy(logits, y, reduction="none")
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


def takes_class_labels(loss: Loss) -> bool:
    """Whether labels can be checked against the logits. A user's loss may accept any labels."""
    function: Any = loss
    while isinstance(function := inspect.unwrap(function), partial):
        if function.keywords.get("ignore_index", IGNORED) != IGNORED:
            return False
        function = function.func
    if isinstance(function, nn.CrossEntropyLoss):
        return function.ignore_index == IGNORED
    return function in (cross_entropy, stock_cross_entropy, margin, functional.cross_entropy)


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
