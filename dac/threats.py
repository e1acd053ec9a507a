"""What an attacker may do, and the space in which that is measured."""

import copy
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dac._torch_utils.norms import NORMS, Norm, NormName, Radius, round_within_radius
from dac._torch_utils.transfers import upload_constant

type PerFeature = float | Tensor
"""A number, or a tensor that broadcasts over one sample."""
type Bounds = tuple[PerFeature, PerFeature] | None
type Normalization = tuple[Sequence[float] | PerFeature, Sequence[float] | PerFeature] | None

PIXEL_BOUNDS = (0.0, 1.0)
_MIN_GREY_LEVELS = frozendict(eps=0.5, alpha=0.05)  # smaller values are fractions of 255 by mistake


@dataclass(frozen=True, eq=False)
class Threat:
    """A ball around each input, inside a box of valid values.

    Args:
        eps: The ball's radius, in pixels. None means no ball: a minimum-norm attack. In
            L-infinity it may be a tensor that broadcasts over one sample; zero fixes a feature.
        norm: "linf", "l2", "l1", or "patch" for any change in one square of `eps` pixels a side.
        bounds: The lowest and highest valid pixel, as numbers or as tensors that broadcast over
            one sample, or None for unbounded inputs.
        targeted: The attack moves towards the labels that it is given, not away from them.
        normalization: Per-channel `(mean, std)`, when the model and the caller both work on
            `(pixels - mean) / std`. `eps` and `bounds` are still in pixels.
        eight_bit: Pixels move by whole grey levels, so an example survives being saved as a PNG.
    """

    eps: PerFeature | None = None
    norm: NormName = "linf"
    _: KW_ONLY
    bounds: Bounds = (0.0, 1.0)
    targeted: bool = False
    normalization: Normalization = None
    eight_bit: bool = False

    def __post_init__(self) -> None:
        if self.norm not in NORMS:
            raise ValueError(f"Unknown norm {self.norm!r}. Use one of {', '.join(NORMS)}.")
        settings = vars(self)  # the dataclass is frozen
        if self.bounds is not None:
            low, high = _parse_pair("bounds", self.bounds, "(lowest, highest)")
            if all(find_max(bound) == -find_max(-bound) for bound in (low, high)):
                low, high = find_max(low), find_max(high)  # constant, so the unit checks apply
            settings["bounds"] = low, high
            if not (find_max(high - low) > 0 and find_max(low - high) <= 0):
                raise ValueError(f"bounds={self.bounds} is empty. Pass (lowest, highest).")
        if self.normalization is not None:
            settings["normalization"] = _parse_normalization(self.normalization)
        if self.eps is not None:
            self.check_length("eps", self.eps)
            settings["eps"] = parse_per_feature("eps", self.eps)

    def check_length(self, name: str, length: PerFeature) -> None:
        """Raise ValueError if `length` is not a valid radius or step size."""
        length = parse_per_feature(name, length)
        largest, per_feature = find_max(length), isinstance(length, Tensor)
        if not (find_max(-length) <= 0 and largest < math.inf):
            raise ValueError(f"{name} must be a finite number >= 0, such as 8 / 255, got {length}.")
        if per_feature and self.norm != "linf":
            raise ValueError(f"{name} can be per feature only with norm='linf'. Pass one number.")
        if self.norm == "patch" and (largest % 1 or self.bounds is None):
            raise ValueError(
                f"A patch needs bounds, and its side in pixels as {name}, got {length}."
            )
        # An eps may equal the width, for a patch. A call refuses that unless it has a mask.
        if self.norm == "linf" and largest > self.width:
            raise ValueError(
                f"{name}={largest:g} exceeds the input range, which is {self.width:g} wide. "
                f"For {largest:g} grey levels of 255, pass {name}={largest:g}/255."
            )
        if self.has_bounds(0, 255) and 0 < largest < _MIN_GREY_LEVELS.get(name, 0):
            raise ValueError(describe_unit_error(name, largest))

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON data, with tensors as nested lists."""
        return {setting.name: _to_plain(getattr(self, setting.name)) for setting in fields(self)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Threat) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.max_eps, self.norm))

    def __str__(self) -> str:
        if self.eps is None:
            return f"minimum {self.norm}"
        if isinstance(self.eps, Tensor):
            return f"{self.norm}, eps per feature from {self.eps.min():g} to {self.max_eps:g}"
        grey_levels = round(self.eps * 255, 4)
        is_integer = self.norm == "linf" and self.width == 1 and grey_levels.is_integer()
        return f"{self.norm}, eps={f'{grey_levels:g}/255' if is_integer else f'{self.eps:g}'}"

    @property
    def geometry(self) -> Norm:
        return NORMS[self.norm]

    @cached_property
    def width(self) -> float:
        """The length of the box's longest side."""
        return math.inf if self.bounds is None else find_max(self.bounds[1] - self.bounds[0])

    @property
    def max_eps(self) -> float:
        """The largest `eps` of any feature, or zero with no ball."""
        return 0.0 if self.eps is None else find_max(self.eps)

    @property
    def grey_level(self) -> float:
        """The spacing of 8-bit pixels: they range over [0, 255], [-1, 1] or [0, 1]."""
        return 1.0 if 2 < self.width < math.inf else 2 / 255 if self.has_bounds(-1, 1) else 1 / 255

    def has_bounds(self, low: float, high: float) -> bool:
        return all(isinstance(b, float) for b in self.bounds or ()) and self.bounds == (low, high)

    def scale_eps(self, factor: float) -> Threat:
        """Return a copy with eps multiplied by `factor`, exempt from the checks on its unit."""
        return self if self.eps is None or factor == 1 else self.replace_eps(self.eps * factor)

    def replace_eps(self, eps: PerFeature) -> Threat:
        replaced = copy.copy(self)
        vars(replaced)["eps"] = eps
        return replaced

    def diameter(self, features: int) -> float:
        """The distance between opposite corners of the box."""
        return float(self.width * features ** (1 / self.geometry.order))

    def radius(self, x0: Tensor, x: Tensor) -> Radius:
        """`eps`, or each sample's own distance when there is no ball."""
        return self.geometry.size(x - x0) if self.eps is None else self.broadcast(self.eps, x0)

    def broadcast(self, value: Any, like: Tensor) -> PerFeature:
        """A number as it is, or per-feature values with the rank, dtype and device of `like`."""
        is_number = isinstance(value, int | float)
        return value if is_number else upload_constant(value, like.ndim, like)

    def get_bounds(self, like: Tensor) -> tuple[Any, Any]:
        """The bounds, as two numbers or as two tensors that broadcast against `like`."""
        low, high = self.bounds or (-math.inf, math.inf)
        if not isinstance(low, Tensor):
            return low, high
        return self.broadcast(low, like), self.broadcast(high, like)

    def unmoved(self, x0: Tensor, x: Tensor) -> Tensor:
        """Which samples are unchanged. C&W's tanh round trip alone moves them by 5e-7."""
        return NORMS["linf"].size(x - x0) <= 1e-6 * min(self.width, 1)

    def clamp(self, x: Tensor) -> Tensor:
        return x if self.bounds is None else x.clamp(*self.get_bounds(x))

    def project(self, x0: Tensor, x: Tensor) -> Tensor:
        """`x`, projected into the ball around `x0` and into the box."""
        if self.eps is None:
            return self.clamp(x)
        x = self.geometry.project(x - x0, self.broadcast(self.eps, x0)).add_(x0)
        return x if self.bounds is None else x.clamp_(*self.get_bounds(x))

    def steepest(self, x0: Tensor, gradient: Tensor, radius: Radius) -> Tensor:
        """The perturbation, in both ball and box, that gains most along `gradient`."""
        low, high = self.get_bounds(x0)
        return self.geometry.steepest(gradient, low - x0, high - x0, radius)

    def to_pixels(self, inputs: Tensor) -> Tensor:
        """The caller's tensor as pixels, in float32 or float64."""
        x = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        if self.normalization is None:
            return x
        mean, std = (self.broadcast(values, x) for values in self.normalization)
        return x * std + mean

    def normalize(self, pixels: Tensor) -> Tensor:
        if self.normalization is None:
            return pixels
        mean, std = (self.broadcast(values, pixels) for values in self.normalization)
        return (pixels - mean) / std

    def round_to_grey_levels(self, pixels: Tensor) -> Tensor:
        if self.grey_level == 1:
            return pixels.round()
        if self.has_bounds(-1, 1):
            return ((pixels + 1) * 127.5).round() / 127.5 - 1
        return (pixels * 255).round() / 255

    def representable(self, x0: Tensor, x: Tensor) -> Tensor:
        """`x`, rounded to grey levels inside the ball if pixels are 8-bit."""
        if not self.eight_bit:
            return x
        if self.eps is None or self.norm == "patch":
            return self.round_to_grey_levels(x)
        if self.norm != "linf":
            return round_within_radius(
                x0,
                x,
                lambda p: self.round_to_grey_levels(self.clamp(p)),
                self.geometry,
                self.eps,
            )
        limit = (self.broadcast(self.eps, x0) / self.grey_level + 1e-3) // 1 * self.grey_level
        return self.round_to_grey_levels(x0 + self.geometry.project(x - x0, limit))

    def to_inputs(self, x0: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Pixels as the model takes them, rounded to values of `dtype` inside the ball."""
        if dtype == x.dtype and self.normalization is None and not self.eight_bit:
            return x
        x = self.representable(x0, x)
        if dtype == x.dtype or self.eps is None or self.norm == "patch":
            return self.normalize(x).to(dtype)

        def quantize(pixels: Tensor) -> Tensor:
            return self.to_pixels(self.normalize(self.clamp(pixels)).to(dtype))

        if self.norm != "linf":
            rounded = round_within_radius(x0, x, quantize, self.geometry, self.eps)
            return self.normalize(rounded).to(dtype)
        nearest = self.normalize(x).to(dtype)
        outside = (self.to_pixels(nearest) - x0).abs() > self.broadcast(self.eps, x0) * (1 + 1e-5)
        return torch.where(outside, nearest.nextafter(self.normalize(x0).to(dtype)), nearest)


def build_union(eps: Any, norm: Any, **settings: Any) -> list[Threat]:
    """Return the threat of one `norm`, or one threat for each of several, each with its `eps`."""
    if isinstance(norm, str):
        eps, norm = [eps], [norm]
    if not isinstance(eps, Sequence) or not len(eps) == len(norm) > 0:
        raise ValueError(f"eps must have one value for each norm of {norm!r}, got {eps!r}.")
    return [Threat(*pair, **settings) for pair in zip(eps, norm, strict=True)]


def resolve_bounds(bounds: Bounds, layer: object) -> Bounds:
    """The default bounds are those of pixels, so they do not apply to a layer's output."""
    return None if layer is not None and bounds is PIXEL_BOUNDS else bounds


def parse_per_feature(name: str, value: Any) -> PerFeature:
    """Convert a number to a float, and a sequence, array or tensor to a copy on the CPU."""
    if isinstance(value, int | float):
        return float(value)
    try:
        with torch.inference_mode(False):
            tensor = (
                torch.as_tensor(value).detach().cpu()
                if isinstance(value, Tensor)
                else torch.tensor(value, dtype=torch.float64)
            )
            return tensor.to(torch.float64, copy=True) if tensor.ndim else float(tensor)
    except TypeError, ValueError, RuntimeError:
        raise ValueError(
            f"{name} must be a finite number, such as 8 / 255, or a tensor of them, got {value!r}."
        ) from None


def find_max(value: PerFeature) -> float:
    return float(value.max()) if isinstance(value, Tensor) else value


def describe_unit_error(name: str, length: float) -> str:
    return (
        f"{name}={length:g} is too small to change pixels that range from 0 to 255, and {name} is "
        f"in the unit of bounds. Pass {name}={round(length * 255, 4):g}."
    )


def _parse_pair(name: str, pair: Any, expected: str) -> tuple[PerFeature, PerFeature]:
    """Return two floats or two tensors, which `Tensor.clamp` requires."""
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise ValueError(f"{name} must be {expected}, got {pair!r}.")
    first, second = (parse_per_feature(name, value) for value in pair)
    if isinstance(first, float) and isinstance(second, float):
        return first, second
    try:
        tensors = (torch.as_tensor(value, dtype=torch.float64) for value in (first, second))
        first, second = torch.broadcast_tensors(*tensors)
    except RuntimeError:
        raise ValueError(f"The two parts of {name} differ in shape: {pair!r}.") from None
    return first, second


def _parse_normalization(pair: Any) -> Normalization:
    mean, std = _parse_pair("normalization", pair, "(mean, std)")
    if not (find_max(-std) < 0 and math.isfinite(find_max(mean * mean + std))):
        raise ValueError(f"normalization must be a finite (mean, std) with std > 0, got {pair!r}.")
    if isinstance(mean, Tensor) and isinstance(std, Tensor) and mean.ndim == 1:
        return tuple(mean.tolist()), tuple(std.tolist())  # one value per channel
    return mean, std


def _to_plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_to_plain, value))
    return value.tolist() if isinstance(value, Tensor) else value
