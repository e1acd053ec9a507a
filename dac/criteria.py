"""Scores of an attack's strength: one per sample, never negative, lower when stronger."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dac import losses
from dac._torch_utils.norms import dot
from dac.batch import Batch


@dataclass(frozen=True, kw_only=True)
class FOSC:
    """The loss that the attack can still gain, to first order (Wang et al. 2019).

    `c = eps * ||g||_dual - <x - x0, g>`, for `g` the gradient of the sample's own loss. With no
    ball, `eps` is the sample's own `||x - x0||`. A sample whose gradient is zero scores infinity:
    its attack has not converged, but cannot proceed.

    Args:
        relative: Divide by the first term, giving 1 at the clean input and 0 at a stationary
            point, whatever the scale of the loss.
        box: Count only the gain that the input bounds allow. Without it, images with many
            black or white pixels never seem to converge.
    """

    relative: bool = False
    box: bool = False

    def __call__(self, batch: Batch) -> Tensor:
        threat, gradient = batch.threat, batch.gradient
        radius = threat.radius(batch.x0, batch.x)
        if self.box:
            attainable = dot(threat.steepest(batch.x0, gradient, radius), gradient)
        elif isinstance(threat.eps, Tensor):
            attainable = threat.geometry.dual(radius * gradient)
        else:
            attainable = radius * threat.geometry.dual(gradient)
        gap = (attainable - dot(batch.x - batch.x0, gradient)).clamp(min=0)
        return torch.where(attainable > 0, gap / attainable if self.relative else gap, math.inf)


def margin(batch: Batch) -> Tensor:
    """The true class's probability against the top wrong class: below 0.5 once misclassified."""
    if batch.threat.targeted:
        return losses.margin(batch.output, batch.target).sigmoid()
    return (-losses.margin(batch.output, batch.y)).sigmoid()


def misclassified(batch: Batch) -> Tensor:
    """Zero once the attack has succeeded, and infinity until then (Zhang et al. 2020)."""
    return torch.where(batch.fooled, 0.0, math.inf)
