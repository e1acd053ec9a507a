"""Finding the logits in a model's output, and rejecting outputs that are not logits."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_VIEW_NODES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "ToCopy")
_TRANSPARENT_NODES = (*_VIEW_NODES, "Clone", "Permute", "Transpose", "Alias", "Clamp")
_ARITHMETIC_NODES = ("AddBackward", "Sub", "Mul", "Div", "Neg")
_AVERAGING_NODES = (*_TRANSPARENT_NODES, *_ARITHMETIC_NODES, "Mean", "Sum", "Stack")
_LINEAR_NODES = ("Addmm", "Mm", "Bmm", "Linear")
_SATURATED_LOG_PROBABILITY = -18.0
_PROBABILITY_MESSAGE = (
    "The model's output is {0} probabilities, not logits. They saturate, which weakens attacks "
    "and overrates the model. Remove the final {0}, as model[:-1] does for an nn.Sequential; "
    "for an ensemble, return the logsumexp of its members' log_softmax."
)


def extract_logits(output: Any, sample_count: int | None = None) -> Tensor:
    """The logits in a model's output for `sample_count` inputs, in float32 or float64."""
    logits = output
    if not isinstance(logits, Tensor):
        logits = getattr(output, "logits", output)
        if isinstance(logits, Mapping):
            logits = logits.get("logits")
        elif isinstance(logits, tuple | list) and logits:
            logits = next(iter(_list_candidates(logits)), logits[0])
    if not isinstance(logits, Tensor):
        raise TypeError(
            f"Found no logits in the model's output, a {type(output).__name__}. Return a tensor, "
            "a tuple that starts with one, or an object or dict with `logits`."
        )
    if sample_count == 1 and logits.shape[:1] != (1,):
        logits = logits[None]  # a bare squeeze() in the model, on a batch of one
    return logits if logits.dtype in (torch.float32, torch.float64) else logits.float()


def check_is_logits(output: Any, logits: Tensor, y: Tensor) -> None:
    """Raise ValueError if `logits`, extracted from `output`, is probabilities or features."""
    last_operation = _get_last_operation(logits, _TRANSPARENT_NODES)
    if last_operation.startswith("Sigmoid") or _has_sigmoid_range(logits):
        raise ValueError(_PROBABILITY_MESSAGE.format("sigmoid"))
    if last_operation.startswith("Softmax") or _sums_to_one(logits) or _is_saturated_log(logits):
        raise ValueError(_PROBABILITY_MESSAGE.format("softmax"))
    if isinstance(output, tuple | list) and not hasattr(output, "logits"):
        first, *others = _list_candidates(output) or [logits]
        if any(_is_likelier_logits(other, first, y) for other in others):
            shapes = [tuple(item.shape) for item in (first, *others)]
            raise ValueError(
                f"The model returns a tuple of outputs with shapes {shapes}, and the first is not "
                "the logits. Wrap the model so that it returns the logits first, or alone."
            )


def is_linear_output(logits: Tensor) -> bool:
    """Whether `logits` comes from a linear layer, which puts the classes last."""
    return _get_last_operation(
        logits, (*_VIEW_NODES, *_ARITHMETIC_NODES, "LogSoftmax", "Tanh", "MaskedFill", "Clamp")
    ).startswith(_LINEAR_NODES)


def _list_candidates(output: Any) -> list[Tensor]:
    """Skips a scalar loss and integer predictions."""
    return [t for t in output if isinstance(t, Tensor) and t.is_floating_point() and t.ndim]


def _get_last_operation(tensor: Tensor, skipped: tuple[str, ...]) -> str:
    node = tensor.grad_fn
    while node is not None and node.name().startswith(skipped):
        node = node.next_functions[0][0]
    return "" if node is None else node.name()


def _sums_to_one(logits: Tensor) -> bool:
    if logits.ndim < 2 or logits.shape[1] < 2 or not logits.numel():
        return False
    values = logits.detach()
    # Half-precision sums are coarse, so they count only where chance cannot explain them.
    is_half = (values == values.bfloat16()).all() | (values == values.half()).all()
    tolerance = torch.where(is_half & (values.numel() >= 16), 1e-2, 1e-5)
    low, high = values.aminmax()
    return bool((low >= 0) & (high > low) & ((values.sum(1) - 1).abs().amax() < tolerance))


def _has_sigmoid_range(logits: Tensor) -> bool:
    """For an average of sigmoids, or a single output whose graph is opaque, as when compiled."""
    is_average = _get_last_operation(logits, _AVERAGING_NODES).startswith("Sigmoid")
    is_opaque = logits.numel() == len(logits) >= 32 and not is_linear_output(logits)
    if not (is_average or is_opaque):
        return False
    low, high = logits.detach().aminmax()
    return bool((low >= 0) & (high <= 1) & (high - low > (0 if is_average else 0.5)))


def _is_saturated_log(logits: Tensor) -> bool:
    """Whether `logits` is log(softmax) on which the softmax has already underflowed."""
    if not _get_last_operation(logits, _TRANSPARENT_NODES).startswith("LogBackward"):
        return False
    if not _get_last_operation(logits, (*_AVERAGING_NODES, "LogBackward")).startswith("Softmax"):
        return False
    return bool(logits.detach().topk(2, dim=1).values.amin() < _SATURATED_LOG_PROBABILITY)


def _is_likelier_logits(other: Tensor, first: Tensor, y: Tensor) -> bool:
    if len(other) != len(y):
        return False
    if other.ndim <= first.ndim and _find_layers(first) < _find_layers(other):
        return True  # `first` is an intermediate result on the way to `other`
    if other.ndim != 2 or first.ndim != 2 or y.ndim != 1:
        return False
    gains = (other.argmax(1) == y).int() - (first.argmax(1) == y).int()
    gain, discordant_count = torch.stack([gains.sum(), gains.abs().sum()]).tolist()
    # McNemar's test at four sigma, or a difference on two thirds of a small batch.
    return bool(gain > 4 * math.sqrt(discordant_count) or gain >= max(6, 2 * len(y) / 3))


def _find_layers(tensor: Tensor) -> set[Any]:
    """The linear and convolution nodes of the autograd graph that `tensor` depends on."""
    visited, stack = set(), [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in visited:
            visited.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return {node for node in visited if node.name().startswith((*_LINEAR_NODES, "Convolution"))}
