"""Each sample's gradient, as a direction and a size.

Rows are backpropagated at unit scale, so that fp16 does not flush them to zero.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from dac._torch_utils.norms import broadcast_per_sample, clamp_divisor, flatten_samples
from dac.losses import MIN_LOG_ODDS, Loss, cross_entropy
from dac.threats import Threat

type Backward = Callable[[Tensor], tuple[Tensor]]
"""Maps a gradient at a function's output to the gradient at its input."""


class NoGradientError(ValueError):
    """The loss does not depend on the input in a way that autograd can follow."""

    def __str__(self) -> str:
        return (
            "The loss has no gradient with respect to the input. Look for torch.no_grad(), "
            ".detach(), NumPy or an integer cast in the model or the loss; to freeze layers, use "
            "requires_grad_(False) instead."
        )


class OutputGradient(NamedTuple):
    direction: Tensor
    compute_size: Callable[[], Tensor]  # lazy, because a step needs only the direction


def differentiate(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Backward]:
    """Return `function(x)`, detached, and its backward pass. Autograd must be enabled.

    `function` may write to its input.
    """
    if torch.compiler.is_compiling():  # Dynamo does not trace autograd.grad
        return torch.func.vjp(lambda x: function(x.clone()), x)  # type: ignore[return-value]
    output = function((source := x.detach().requires_grad_()).clone())
    return output.detach(), partial(_backpropagate, output, source)


def build_loss_gradient(loss: Loss, target: Any) -> Callable[[Tensor], OutputGradient]:
    """Return the function from an output to the gradient of each sample's `loss` there."""
    if loss is cross_entropy and target.ndim == 1 and target.dtype == torch.long:
        labels = target.unsqueeze(1)
        return partial(_compute_cross_entropy_gradient, target, labels.clamp(min=0), labels < 0)
    return partial(_compute_loss_gradient, loss, target)


def to_pixel_direction(gradient: Tensor, threat: Threat, x: Tensor, mask: Tensor | None) -> Tensor:
    """Convert the gradient at the model's input to the attack's direction at the pixels `x`."""
    if gradient.dtype != x.dtype or gradient.stride() != x.stride():
        gradient = torch.empty_like(x).copy_(gradient)
    if threat.normalization is not None:
        gradient = gradient / threat.broadcast(threat.normalization[1], x)
    gradient = gradient if mask is None else gradient.where(mask, 0)
    return -gradient if threat.targeted else gradient


def _backpropagate(output: Tensor, source: Tensor, weights: Tensor) -> tuple[Tensor]:
    if output.requires_grad:
        try:
            # torch.autograd.grad, without argument checks that cost 5% of a small model's step.
            (gradient,) = _engine_run_backward(
                (output,), (weights,), False, False, (source,), True, accumulate_grad=False
            )
        except RuntimeError as error:
            if "derivative for" in str(error):  # is not implemented, as for floor division
                raise NoGradientError from error
            raise
        if gradient is not None:
            return (gradient,)
    raise NoGradientError


def _compute_loss_gradient(loss: Loss, target: Any, output: Tensor) -> OutputGradient:
    losses, backward = differentiate(lambda output: loss(output, target), output)
    if losses.shape[:1] != (len(output),):
        raise ValueError(
            f"loss returned shape {tuple(losses.shape)} for {len(output)} samples. "
            "It must return one value per sample: use reduction='none'."
        )
    # Values per pixel or label are averaged.
    (gradient,) = backward(torch.full_like(losses, 1 / losses.shape[1:].numel()))
    # A power of two changes no other bit of the result.
    size = clamp_divisor(flatten_samples(gradient).abs().amax(1)).log2().floor().exp2()
    return OutputGradient(gradient / broadcast_per_sample(size, gradient), lambda: size)


def _compute_cross_entropy_gradient(
    y: Tensor, column: Tensor, is_ignored: Tensor, logits: Tensor
) -> OutputGradient:
    """Use the closed form, because autograd would cost as much as a small model's pass."""
    if logits.ndim != 2 or logits.shape[1] == 1:
        return _compute_loss_gradient(cross_entropy, y, logits)
    other_logits = logits.scatter(1, column, -math.inf)

    def compute_size() -> Tensor:
        log_odds = other_logits.logsumexp(1) - logits.gather(1, column).squeeze(1)
        return log_odds.clamp_(MIN_LOG_ODDS).sigmoid_()

    direction = other_logits.softmax(1).scatter_(1, column, -1)
    return OutputGradient(direction.masked_fill_(is_ignored, 0), compute_size)
