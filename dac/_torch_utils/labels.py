"""Conversion of logits and labels to one format, and validation of the labels."""

import torch
from torch import Tensor

from dac._torch_utils.outputs import TASK_REMEDY
from dac._torch_utils.transfers import Check

IGNORED = -100  # the label that torch's cross-entropy ignores


def to_class_logits(logits: Tensor) -> Tensor:
    """Logits with one column per class: a binary model's single logit becomes two."""
    if logits.ndim == 1:
        logits = logits[:, None]
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def align_labels(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return class logits, and `y` as int64 indices or as probabilities of the logits' shape.

    An ignored label is `IGNORED` as an index, and all zeros as probabilities.
    """
    if logits.ndim > 2 and y.shape[1:] == logits.shape[1:-1] != logits.shape[2:]:
        logits = logits.movedim(-1, 1)  # only N x tokens x classes fits
    binary = logits.ndim == 1 or logits.shape[1] == 1
    logits = to_class_logits(logits)
    if y.shape == logits.shape:
        return logits, y.to(logits.dtype).clamp(min=0)
    y = y.reshape(len(logits), *logits.shape[2:])
    if binary and y.is_floating_point():
        probabilities = torch.stack([1 - y, y], 1).to(logits.dtype)
        return logits, probabilities.masked_fill((y == IGNORED).unsqueeze(1), 0)
    return logits, y.long()


def to_class_indices(aligned: Tensor) -> Tensor:
    """The class of each aligned label; of a soft one, the most probable."""
    if not aligned.is_floating_point():
        return aligned
    probability, index = aligned.max(1)
    return index.masked_fill(probability == 0, IGNORED)


def to_flat_class_indices(y: Tensor) -> Tensor:
    """One class per sample, for attacks that accept only indices."""
    if y.ndim == 2 and y.shape[1] > 1:
        return to_class_indices(y.float().clamp(min=0))
    return (y.round() if y.is_floating_point() else y).long().reshape(len(y))


def find_errors(logits: Tensor, y: Tensor) -> Tensor:
    """Whether each label is misclassified. NaN logits are, and an ignored label never is."""
    logits, y = align_labels(logits, y)
    max_logit, predicted = logits.max(1)
    indices = to_class_indices(y)
    return ((predicted != indices) | max_logit.isnan()) & (indices != IGNORED)


def is_multi_hot(y: Tensor) -> Tensor:
    """Whether `y`, which has the logits' shape, is zeros and ones but not one class per row."""
    return ((y == 0) | (y == 1) | (y == IGNORED)).all() & ~is_distribution(y).all()


def is_distribution(y: Tensor) -> Tensor:
    """Whether each row is probabilities, or is ignored as a whole."""
    return ((y >= 0).all(1) & ((y.float().sum(1) - 1).abs() < 0.02)) | (y == IGNORED).all(1)


def ignore_invalid_labels(y: Tensor, logits: Tensor) -> Tensor:
    """Until a later check reports it, an index that is out of range must not crash a kernel."""
    if y.shape[1:] == logits.shape[1:] and logits.shape[1:].numel() > 1:
        return y
    return y.where(y == y.clamp(0, max(2, logits.shape[1:2].numel()) - 1), IGNORED)


def check_labels(logits: Tensor, y: Tensor, check: Check) -> None:
    """Raise ValueError if `y` does not fit the classes of `logits`. The rows may differ."""
    shape = to_class_logits(logits).shape[1:]
    class_count, binary = shape[0], shape != logits.shape[1:]
    if y.shape[1:] == shape:
        return check([is_distribution(y).all() | is_multi_hot(y)], _check_probabilities)
    if y.shape[1:].numel() != shape[1:].numel():
        raise ValueError(
            f"Labels of shape {tuple(y.shape)} do not fit a model with {class_count} classes and "
            f"logits of shape {tuple(logits.shape)}. Pass class indices or one column per class. "
            + TASK_REMEDY
        )

    def check_indices(low: float, high: float, has_fractions: float = False) -> None:
        if not 0 <= low <= high <= class_count - 1:
            raise ValueError(
                f"Labels range from {low:g} to {high:g}, but the model has {class_count} classes. "
                f"Number them from 0 to {class_count - 1}, widen the model's last layer, or pass "
                f"ignore_index={low if low < 0 else high:g} if that value marks unlabelled data. "
                "For real-valued targets, pass task=dac.tasks.Regression()."
            )
        if has_fractions:
            raise ValueError(f"Labels are fractions, not class indices. {TASK_REMEDY}")

    values = y.float()
    values = values.masked_fill(values == IGNORED, 0)
    must_be_integers = y.is_floating_point() and not binary
    fractions = [(values != values.round()).any()] if must_be_integers else []
    return check([*values.aminmax(), *fractions], check_indices)


def _check_probabilities(valid: float) -> None:
    if not valid:
        raise ValueError(
            f"Labels with one column per class must be probabilities that sum to 1. {TASK_REMEDY}"
        )
