"""Each sample's gradient, as a direction and a size.

Rows are backpropagated at unit scale, so that fp16 does not flush them to zero.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


def run_forward(
    run_model: Callable[[Tensor], Tensor], threat: Threat, dtype: torch.dtype, x0: Tensor, x: Tensor
) -> tuple[Tensor, Backward]:
    """Return the output at the pixels `x`, as the model receives them in `dtype`."""

    def compute_output(pixels: Tensor) -> Tensor:
        inputs = threat.normalize(pixels).to(dtype, copy=True)  # a model may write to its input
        if dtype != pixels.dtype:  # round into the ball, and keep the graph
            inputs = threat.to_inputs(x0, x, dtype) + (inputs - inputs.detach())
        return run_model(inputs)

    return _differentiate(compute_output, threat.representable(x0, x))


def compute_output_gradient(loss: Loss, output: Tensor, target: Any) -> OutputGradient:
    """Return the gradient of each sample's `loss` with respect to its `output`."""
    has_logits = loss is cross_entropy and output.ndim == 2 and output.shape[1] > 1
    if has_logits and target.ndim == 1 and target.dtype == torch.long:
        return _compute_cross_entropy_gradient(output, target.unsqueeze(1))
    losses, backward = _differentiate(lambda output: loss(output, target), output)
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


def run_backward(
    backward: Backward, ascent: Tensor, threat: Threat, x: Tensor, mask: Tensor | None
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Return the attack's direction at `x`, and its extrema before NaN entries are zeroed."""
    (direction,) = backward(-ascent if threat.targeted else ascent)
    if direction.stride() != x.stride():
        direction = torch.empty_like(x).copy_(direction)
    finite = direction.nan_to_num(0.0, 0.0, 0.0)
    return finite if mask is None else finite * mask, direction.aminmax()


def _differentiate(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Backward]:
    """Return `function(x)`, detached, and its backward pass."""
    if torch.compiler.is_compiling():  # Dynamo does not trace autograd.grad
        return torch.func.vjp(function, x)  # type: ignore[return-value]
    with torch.enable_grad():
        output = function(source := x.detach().requires_grad_())
    return output.detach(), partial(_backpropagate, output, source)


def _backpropagate(output: Tensor, source: Tensor, weights: Tensor) -> tuple[Tensor]:
    if output.requires_grad:
        try:
            (gradient,) = torch.autograd.grad(output, source, weights, allow_unused=True)
        except RuntimeError as error:
            if "derivative for" in str(error):  # is not implemented, as for floor division
                raise NoGradientError from error
            raise
        if gradient is not None:
            return (gradient,)
    raise NoGradientError


def _compute_cross_entropy_gradient(logits: Tensor, labels: Tensor) -> OutputGradient:
    """Use the closed form, because autograd would cost as much as a small model's pass."""
    column = labels.clamp(0, logits.shape[1] - 1)
    other_logits = logits.scatter(1, column, -math.inf)

    def compute_size() -> Tensor:
        log_odds = other_logits.logsumexp(1) - logits.gather(1, column).squeeze(1)
        return log_odds.clamp_(MIN_LOG_ODDS).sigmoid_()

    direction = other_logits.softmax(1).scatter_(1, column, -1)
    return OutputGradient(direction.masked_fill_(labels < 0, 0), compute_size)  # ignored labels
