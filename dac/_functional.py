"""Internal: PGD as a pure function, with the model call, gradient and step that `Batch` shares.

Rows are backpropagated at unit scale, so that fp16 does not flush them to zero.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward

from dac._torch_utils.hooks import edit_output
from dac._torch_utils.inputs import InputStructure
from dac._torch_utils.labels import ignore_invalid_labels
from dac._torch_utils.norms import broadcast_per_sample, clamp_divisor, flatten_samples
from dac.losses import MIN_LOG_ODDS, Loss, cross_entropy
from dac.memory_format import call_channels_last
from dac.tasks import Classification, Task
from dac.threats import PerFeature, Threat

type Backward = Callable[[Tensor], tuple[Tensor]]
"""Maps a gradient at a function's output to the gradient at its input."""


@dataclass(frozen=True, eq=False)
class ModelCall:
    """How the model runs in one attack call.

    Attributes:
        layer: The module whose output is attacked. None attacks an input.
        micro_batch_size: The most rows of one pass.
        channels_last: Convert the attacked tensor to that memory format.
        build_graphs: False while an attack reads only outputs, to save the activations' memory.
        context: Takes the attacked tensor, and is entered around each pass.
        lockstep: The `Lockstep` through which a sharded model's passes go.
    """

    model: nn.Module
    task: Task
    layer: nn.Module | None = None
    micro_batch_size: int | None = None
    channels_last: bool = False
    build_graphs: bool = True
    context: Callable[[Tensor], AbstractContextManager[Any]] = nullcontext
    lockstep: Any = None

    def __call__(self, structure: InputStructure, y: Any, attacked: Tensor) -> Tensor:
        """Return the task's output, with one row per sample, in float32 or float64."""
        if self.lockstep and not self.lockstep.is_in_pass:
            return cast(Tensor, self.lockstep(partial(self, structure, y), attacked))
        if self.channels_last:
            call = partial(replace(self, channels_last=False), structure, y)
            return call_channels_last(self.model, call, attacked).contiguous()
        inputs = structure.assemble(attacked)
        structure.mark_batch_dynamic(attacked)
        if self.layer is None and self.context is nullcontext:
            output = self.task.compute_output(self.model, inputs, y)
        else:
            with self.context(attacked), _replace_output(self.layer, attacked):
                output = self.task.compute_output(self.model, inputs, y)
        output = output if self.task.is_per_sample else output.expand(len(attacked))
        if not isinstance(output, Tensor) or output.shape[:1] != attacked.shape[:1]:
            raise ValueError(
                f"{type(self.task).__name__}.compute_output must return a tensor with one row for "
                f"each of {len(attacked)} samples, got {getattr(output, 'shape', type(output))}."
            )
        return output if output.dtype in (torch.float32, torch.float64) else output.float()


def _replace_output(layer: nn.Module | None, value: Tensor) -> AbstractContextManager[None]:
    if layer is None:
        return nullcontext()
    values = [value]

    def pop_value(output: Tensor) -> Tensor:
        if not values:
            raise ValueError("layer= is called twice in one pass. Choose a module that runs once.")
        return values.pop()

    return edit_output(layer, pop_value)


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
    x = x0 if noise is None else project(x0 + noise)
    extrema: list[Tensor] = []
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
    if threat.norm in ("l1", "patch"):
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
