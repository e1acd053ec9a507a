"""The geometry of each norm, on tensors whose first dimension is the batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from dac._torch_utils.rng import RandomSource

type NormName = Literal["linf", "l2", "l1", "patch"]
type Radius = (
    float | Tensor
)  # a number; one per row; or, in L-infinity, one per feature at full rank
_BISECTION_STEPS = 16
_LOG2_SCALE_RANGE = (-2.0, 12.0)


def flatten_samples(x: Tensor) -> Tensor:
    """`x` as a matrix with one row per sample."""
    return x.flatten(1) if x.ndim > 1 else x[:, None]


def broadcast_per_sample(values: Tensor, like: Tensor) -> Tensor:
    """One value per sample, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.sum(*_with_feature_dims(a * b))


def clamp_divisor(divisor: Tensor) -> Tensor:
    return divisor.clamp(min=torch.finfo(divisor.dtype).tiny)


def _broadcast_radius(radius: Radius, like: Tensor) -> Radius:
    per_row = isinstance(radius, Tensor) and radius.ndim == 1
    return broadcast_per_sample(radius, like) if per_row else radius  # type: ignore[arg-type]


class Norm(ABC):
    """The operations that an attack needs on a ball centred on zero."""

    order: float
    dual_order: float

    def size(self, delta: Tensor) -> Tensor:
        return _compute_norm(delta, self.order)

    def dual(self, gradient: Tensor) -> Tensor:
        return _compute_norm(gradient, self.dual_order)

    def unit(self, delta: Tensor) -> Tensor:
        return delta / broadcast_per_sample(clamp_divisor(self.size(delta)), delta)

    @abstractmethod
    def project(self, delta: Tensor, radius: Any) -> Tensor:
        """The nearest point of the ball."""

    @abstractmethod
    def steepest(self, gradient: Tensor, lower: Tensor, upper: Tensor, radius: Radius) -> Tensor:
        """The point of the ball, from `lower` to `upper`, that is furthest along `gradient`."""

    def noise(self, like: Tensor, radius: Any, random: RandomSource) -> Tensor:
        """A random point of the ball."""
        direction = self.unit(random.normal(like))
        length = random.uniform(like.new_empty(len(like))) * radius
        return direction * broadcast_per_sample(length, direction)


class Linf(Norm):
    order, dual_order = math.inf, 1

    def project(self, delta: Tensor, radius: Any) -> Tensor:
        return delta.clamp(-radius, radius)

    def steepest(self, gradient: Tensor, lower: Tensor, upper: Tensor, radius: Radius) -> Tensor:
        return gradient.sign().mul_(_broadcast_radius(radius, gradient)).clamp_(lower, upper)

    def noise(self, like: Tensor, radius: Any, random: RandomSource) -> Tensor:
        if isinstance(radius, Tensor):
            return random.uniform(like, -1, 1).mul_(radius)
        return random.uniform(like, -radius, radius)


class L2(Norm):
    order, dual_order = 2, 2

    def project(self, delta: Tensor, radius: Any) -> Tensor:
        return delta * broadcast_per_sample(
            (radius / clamp_divisor(self.size(delta))).clamp(max=1), delta
        )

    def steepest(self, gradient: Tensor, lower: Tensor, upper: Tensor, radius: Radius) -> Tensor:
        # Each move is min(scale * weight, max_move). Assuming that any set of coordinates is
        # saturated can only underestimate scale, and the true set is a prefix in saturation order.
        weights, max_moves = (
            flatten_samples(self.unit(gradient)).abs(),
            _compute_max_moves(gradient, lower, upper, radius),
        )
        order = (max_moves / clamp_divisor(weights)).argsort(1)
        squared_weights, squared_moves = (
            weights.gather(1, order).square(),
            max_moves.gather(1, order).square(),
        )
        remaining_budget = _broadcast_radius(radius, weights) ** 2 - (
            squared_moves.cumsum(1) - squared_moves
        )
        remaining_weight = squared_weights.flip(1).cumsum(1).flip(1)
        scale = (remaining_budget / remaining_weight.clamp(min=1e-30)).amax(1, keepdim=True).sqrt()
        return gradient.sign() * torch.minimum(scale * weights, max_moves).reshape(gradient.shape)


class L1(Norm):
    order, dual_order = 1, math.inf

    def project(self, delta: Tensor, radius: Any) -> Tensor:
        # Soft-thresholding (Duchi et al. 2008).
        largest = flatten_samples(delta).abs().sort(1, descending=True).values
        counts = torch.arange(1, largest.shape[1] + 1, device=delta.device)
        shrinkage = ((largest.cumsum(1) - radius) / counts).amax(1).clamp(min=0)
        return delta.sign() * (delta.abs() - broadcast_per_sample(shrinkage, delta)).clamp(min=0)

    def steepest(self, gradient: Tensor, lower: Tensor, upper: Tensor, radius: Radius) -> Tensor:
        # Saturate the coordinates with the largest gradient first.
        order = flatten_samples(gradient).abs().argsort(dim=1, descending=True, stable=True)
        max_moves = _compute_max_moves(gradient, lower, upper, radius).gather(1, order)
        filled = torch.minimum(
            max_moves,
            (_broadcast_radius(radius, max_moves) - (max_moves.cumsum(1) - max_moves)).clamp(min=0),
        )
        return gradient.sign() * max_moves.scatter(1, order, filled).reshape(gradient.shape)


class Patch(Norm):
    """Any change inside one square of an N x C x H x W image. The radius is the square's side."""

    order, dual_order = 2, 1  # the side grows as the square root of the feature count

    def size(self, delta: Tensor) -> Tensor:
        spans = (delta.ne(0).any((1, dim)) for dim in (2, 3))
        lengths = [(s.cumsum(1).bool() & s.flip(1).cumsum(1).flip(1).bool()).sum(1) for s in spans]
        return torch.maximum(*lengths).to(delta.dtype)

    def project(self, delta: Tensor, radius: Any) -> Tensor:
        return delta * _select_square(delta.square(), radius)

    def steepest(self, gradient: Tensor, lower: Tensor, upper: Tensor, radius: Radius) -> Tensor:
        vertex = upper.where(gradient > 0, lower) * gradient.ne(0)
        return vertex * _select_square(vertex * gradient, radius)


def create_square_mask(corners: Tensor, side: int, like: Tensor) -> Tensor:
    """Return N x 1 x H x W booleans, from each square's (top, left), which is moved to fit."""
    rows, columns = (
        (torch.arange(length, device=like.device) - start.clamp(0, length - side)[:, None]) // side
        for start, length in zip(corners.unbind(1), like.shape[2:], strict=True)
    )
    return (rows == 0)[:, None, :, None] & (columns == 0)[:, None, None, :]


def _select_square(values: Tensor, side: Any) -> Tensor:
    """Return the mask of the square with the largest sum of `values`."""
    side = max(1, min(math.ceil(side), *values.shape[2:]))
    sums = functional.avg_pool2d(values.sum(1, keepdim=True), side, stride=1)
    corners = torch.unravel_index(sums.flatten(1).argmax(1), sums.shape[2:])
    return create_square_mask(torch.stack(corners, 1), side, values)


def _compute_max_moves(gradient: Tensor, lower: Tensor, upper: Tensor, radius: Radius) -> Tensor:
    """How far each coordinate could move by itself, one row per sample."""
    return flatten_samples(Linf().steepest(gradient, lower, upper, radius)).abs()


def _compute_norm(x: Tensor, order: float) -> Tensor:
    size, features = _with_feature_dims(x.abs())
    if order == 1:
        return size.sum(features)
    max_entry = size.amax(features)
    if order == math.inf:
        return max_entry
    # A confident model's gradients would underflow when squared.
    return max_entry.mul(
        torch.linalg.vector_norm(flatten_samples(size) / clamp_divisor(max_entry)[:, None], dim=1)
    )


def _with_feature_dims(x: Tensor) -> tuple[Tensor, list[int]]:
    """`x` and the dimensions to reduce. Flattening would copy a channels-last image."""
    return (x, [*range(1, x.ndim)]) if x.ndim > 1 else (x[:, None], [1])


# Dynamo cannot trace a frozendict.
NORMS: Mapping[str, Norm] = {"linf": Linf(), "l2": L2(), "l1": L1(), "patch": Patch()}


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
