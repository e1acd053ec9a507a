"""Projected gradient descent as a pure function. The scored loop shares its step and projection."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dac._functional.gradients import build_loss_gradient, differentiate, to_pixel_direction
from dac._functional.model_call import ModelCall
from dac._torch_utils.inputs import InputStructure
from dac._torch_utils.labels import ignore_invalid_labels
from dac.losses import Loss
from dac.tasks import Classification
from dac.threats import PerFeature, Threat


@torch.enable_grad()
def run_pgd(
    call: ModelCall,
    loss: Loss,
    threat: Threat,
    dtype: torch.dtype,
    structure: InputStructure,
    x0: Tensor,
    y: Any,
    mask: Tensor | None,
    eps: PerFeature,
    noise: Tensor | None,
    step_sizes: Sequence[PerFeature],
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Take one step from `x0 + noise` for each of `step_sizes`, inside a ball of radius `eps`.

    Shapes are static, and there is no host sync, random draw or mutation, so it can be compiled or
    captured. `eps` and the step sizes may then be tensors. The caller freezes the model.

    Return the pixels and, for the caller's checks, the last output and the extrema of the first
    and the last gradient.
    """
    threat = threat if eps is threat.eps else threat.replace_eps(eps)
    run_model, project = partial(call, structure, y), build_projection(threat, x0, mask)
    x, extrema = x0 if noise is None else project(x0 + noise), []
    for index, step_size in enumerate(step_sizes):
        output, backward = differentiate(run_model, threat.to_inputs(x0, x, dtype))
        if index == 0:
            target = (
                ignore_invalid_labels(y, output) if isinstance(call.task, Classification) else y
            )
            compute_loss_gradient = build_loss_gradient(loss, target)
        (gradient,) = backward(compute_loss_gradient(output).direction)
        direction = to_pixel_direction(gradient, threat, x, mask)
        if index in (0, len(step_sizes) - 1):
            extrema += direction.aminmax()
        x = project(take_step(threat, x0, x, direction.nan_to_num(0.0, 0.0, 0.0), step_size))
    return x, output, extrema


def take_step(threat: Threat, x0: Tensor, x: Tensor, direction: Tensor, size: Any) -> Tensor:
    """Return `x` after one step of steepest ascent in the norm of `threat`, before projection."""
    if threat.norm == "l1":
        # The steepest L1 step is one coordinate, which the box clips. A Frank-Wolfe step
        # spreads over as many as it needs.
        eps: Any = threat.eps
        weight = size / (eps + 1e-30)
        weight = weight.clamp(max=1) if isinstance(weight, Tensor) else min(weight, 1.0)
        return x.lerp(x0 + threat.steepest(x0, direction, eps), weight)
    unit = direction.sign() if threat.norm == "linf" else threat.geometry.unit(direction)
    return x.addcmul(unit, size) if isinstance(size, Tensor) else x.add(unit, alpha=size)


def build_projection(threat: Threat, x0: Tensor, mask: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return the projection into the ball around `x0`, the bounds and the entries of `mask`."""
    if threat.norm != "linf" or threat.eps is None:
        return lambda x: threat.project(x0, x if mask is None else x.where(mask, x0))
    eps = threat.broadcast(threat.eps, x0)
    radius = eps if mask is None else mask.to(x0.dtype) * eps
    return partial(torch.clamp, min=threat.clamp(x0 - radius), max=threat.clamp(x0 + radius))
