"""The checks on one attack call: its inputs, labels, outputs and gradients."""

import math
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dac._torch_utils.inputs import move_tensors
from dac._torch_utils.labels import check_labels, ignore_invalid_labels
from dac._torch_utils.outputs import check_not_probabilities
from dac._torch_utils.transfers import Check, check_now
from dac.batch import CallState
from dac.threats import Threat, describe_unit_error

_MIN_SAMPLES_TO_REJECT = 8  # fewer normalised images could all be brighter than the mean


def check_inputs(
    x: Tensor, threat: Threat, check: Check = check_now, is_masked: bool = False
) -> None:
    """Raise ValueError if `x` is not finite, or does not fit the bounds and eps of `threat`."""
    if x.numel() == 0:
        return
    _check_shapes(x, threat)
    x = x.detach()
    pixels = x if threat.normalization is None else threat.to_pixels(x)
    # Half precision rounds the inputs, and normalisation scales that error.
    tolerance = max(1e-5, torch.finfo(x.dtype).eps) * (
        threat.width if threat.width < math.inf else 1
    )
    low, high = threat.get_bounds(threat.to_pixels(x[:0]))
    scalars = [*pixels.aminmax()]
    if isinstance(low, Tensor):
        scalars.append(torch.maximum(low - pixels, pixels - high).amax())
    check(scalars, partial(_check_range, threat, tolerance))
    if threat.normalization is not None:
        check(x.aminmax(), partial(_check_is_normalized, threat, x.shape))
    if threat.eight_bit:
        parts = (threat.to_pixels(part) for part in x.split(256))
        errors = [(part - threat.round_to_grey_levels(part)).abs().amax() for part in parts]
        check(
            [torch.stack(errors).amax() / threat.grey_level],
            partial(_check_grid_error, max(1e-3, 255 * torch.finfo(x.dtype).eps)),
        )
    if isinstance(threat.eps, float) and not is_masked:  # a patch may take the whole range
        _check_eps_unit(threat, threat.eps, x.shape[1:].numel())


def check_logits(y: Tensor, check: Check, is_first_call: bool, logits: Tensor) -> None:
    """Raise ValueError if the class labels `y` do not fit `logits`."""
    if is_first_call:
        check_not_probabilities(logits)
    check_labels(logits, y, check)
    if not y.is_cpu:
        y.copy_(ignore_invalid_labels(y, logits))


def broadcast_mask(mask: Any, x: Tensor) -> Tensor:
    """Return `mask` as booleans of the shape of `x`, on its device."""
    mask = move_tensors(torch.as_tensor(mask).bool(), x.device, copy=True)
    try:
        return torch.broadcast_to(mask, x.shape)
    except RuntimeError:
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, which does not broadcast to the attacked "
            f"tensor's {tuple(x.shape)}. Shape it as N x 1 x H x W for images, or N x T x 1."
        ) from None


def check_batch_statistics(modules: list[nn.Module]) -> None:
    if any(isinstance(m, _BatchNorm) and not m.track_running_stats for m in modules):
        warnings.warn(
            "The model has BatchNorm with track_running_stats=False, so its output changes as "
            "stopped samples leave the batch, and the others get a weaker attack. Track running "
            "statistics, or use a norm that is per sample.",
            stacklevel=2,
        )


def check_extrema(tally: CallState, check: Check) -> None:
    """Warn if the call's outputs or gradients were not finite, or its gradients all zero."""
    if tally.output_extrema:
        extrema = filter(None, (tally.output_extrema, tally.gradient_extrema))
        check([torch.stack(values).abs().amax() for values in extrema], _warn_of_extrema)


def _warn_of_extrema(max_output: float, max_gradient: float = 1.0) -> None:
    if math.isnan(max_output) or not math.isfinite(max_gradient):
        message = (
            "The attack encountered NaN or infinity, and left the affected pixels unchanged. "
            "Check the model's weights, and prefer bfloat16 to float16."
        )
    elif max_gradient == 0:
        message = (
            "The input gradient was zero for the whole batch, so it was not attacked. Unless "
            "the last layer is still all zeros, look for rounding or saturation in the model."
        )
    else:
        return
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _check_shapes(x: Tensor, threat: Threat) -> None:
    if threat.norm == "patch" and (x.ndim != 4 or threat.max_eps >= min(x.shape[2:])):
        raise ValueError(
            f"A patch of side eps={threat.eps:g} needs larger N x C x H x W images, got shape "
            f"{tuple(x.shape)}."
        )
    settings = {"eps": [threat.eps], "bounds": threat.bounds, "normalization": threat.normalization}
    for name, values in settings.items():
        value = values[0] if values else None
        if isinstance(value, tuple) and len(value) != 1 and x.shape[1:2] != (len(value),):
            raise ValueError(
                f"normalization has {len(value)} channels, but the inputs have shape "
                f"{tuple(x.shape)}. Put the channels in dimension 1, or, for channels last, "
                "pass mean and std as tensors of shape 1 x 1 x C."
            )
        if isinstance(value, Tensor):
            sizes = zip(value.shape[::-1], (*x.shape[:0:-1], 1), strict=False)
            if value.ndim > x.ndim or any(size not in (1, expected) for size, expected in sizes):
                raise ValueError(
                    f"{name} has shape {tuple(value.shape)}, which does not broadcast over one "
                    f"sample of shape {tuple(x.shape[1:])}. Shape per-channel values as C x 1 x 1."
                )


def _check_range(
    threat: Threat, tolerance: float, low: float, high: float, excess: float | None = None
) -> None:
    if not math.isfinite(high - low):
        raise ValueError("Inputs contain NaN or infinity. Check the loading and the augmentations.")
    if threat.bounds is None:
        return
    bounds = threat.bounds if excess is None else "of some features"
    if excess is None:
        excess = float(max(threat.bounds[0] - low, high - threat.bounds[1]))
    if excess > tolerance:
        remedy = (
            "If the batch is normalised, pass normalization=(mean, std), or normalise inside the "
            "model. For pixels from 0 to 255, pass bounds=(0, 255) and eps in grey levels. For "
            "data that has no fixed range, pass bounds=None."
            if threat.normalization is None
            else "The inputs must be (pixels - mean) / std with the given normalization=."
        )
        raise ValueError(
            f"Pixels range from {low:g} to {high:g}, outside the bounds {bounds}. {remedy}"
        )
    if threat.has_bounds(0, 255) and 0 < high <= 1 + 1e-3:
        raise ValueError(
            f"bounds is (0, 255), but no pixel exceeds {high:g}. For pixels from 0 to 1, keep the "
            "default bounds and divide eps by 255."
        )


def _check_is_normalized(threat: Threat, shape: torch.Size, low: float, high: float) -> None:
    """Normalised data has values below its mean, which raw pixels in [0, 1] appear not to."""
    if not (0 <= low < high <= 1 and threat.width < math.inf):
        return
    zeros = torch.zeros(1, *shape[1:], device="cpu")
    mean_height = (threat.to_pixels(zeros) - threat.get_bounds(zeros)[0]).amax() / threat.width
    if mean_height < 0.1:
        return
    message = (
        f"normalization= is set, but the inputs range only from {low:g} to {high:g}, as raw pixels "
        "do. The attack would then use only std times eps. Normalise the "
        "batch, or remove normalization= or set_normalization_used."
    )
    if shape[0] >= _MIN_SAMPLES_TO_REJECT:
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)


def _check_grid_error(tolerance: float, grey_levels: float) -> None:
    if grey_levels > tolerance:
        raise ValueError(
            "eight_bit needs pixels that are whole 255ths of their range. Round the images first."
        )


def _check_eps_unit(threat: Threat, eps: float, feature_count: int) -> None:
    """In L2 and L1, a plausible eps depends on the number of features."""
    fraction = eps / threat.diameter(feature_count)
    if fraction >= 1 or (
        threat.norm == "l2" and threat.width == 1 and eps >= 32 and fraction > 1 / 8
    ):
        raise ValueError(
            f"eps={eps:g} in {threat.norm} can turn an input into nearly any other. "
            f"If it counts grey levels of 255, pass eps={eps:g}/255. For a patch, pass mask=."
        )
    is_small = 0 < eps < 1 or (0 < eps <= 5 and fraction < 0.1 / 255)
    if is_small and threat.norm in ("l1", "l2") and threat.has_bounds(0, 255):
        raise ValueError(describe_unit_error("eps", eps))
