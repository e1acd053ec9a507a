"""Rounding a perturbation to a grid, without leaving the ball or wasting its radius."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dac._torch_utils.norms import Norm, broadcast_per_sample

_BISECTION_STEPS = 16
_LOG2_SCALE_RANGE = (-2.0, 12.0)


def round_within_radius(
    x0: Tensor, x: Tensor, quantize: Callable[[Tensor], Tensor], norm: Norm, eps: Any
) -> Tensor:
    """Return `quantize(x0 + scale * (x - x0))` for the largest scale that keeps the length.

    In L2 this is the grid point that gains most along `x - x0`. Truncating each coordinate
    would discard most of a perturbation that is spread thinly.
    """
    delta = x - x0
    max_length = (norm.size(delta) * (1 + 1e-5)).clamp(max=eps * (1 + 1e-6))
    # Equal coordinates would otherwise all round up at the same scale.
    tie_breaker = torch.linspace(1, 1.001, x0.shape[1:].numel(), dtype=x.dtype, device=x.device)
    delta = delta * tie_breaker.view(x0.shape[1:])
    best, (low, high) = quantize(x0), (torch.full_like(max_length, v) for v in _LOG2_SCALE_RANGE)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        candidate = quantize(x0 + delta * broadcast_per_sample(middle.exp2(), delta))
        fits = norm.size(candidate - x0) <= max_length
        best = torch.where(broadcast_per_sample(fits, best), candidate, best)
        low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
    return best
