"""Validation of counts, models, tensors and labels."""

from typing import Any

import torch
from torch import Tensor, nn

from dac._torch_utils.model_wrappers import check_unsharded


def check_count(name: str, value: int, minimum: int = 1) -> None:
    if not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}, got {value!r}.")


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"The model must be a torch.nn.Module, not a {type(model).__name__}, so that its "
            "modes can be restored. Put any preprocessing in a module: nn.Sequential(pre, model)."
        )
    check_unsharded(model)


def check_tensor(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"Inputs must be a tensor, or a tuple or mapping of tensors, not a {type(x).__name__}. "
            "Use torch.as_tensor."
        )
    if not x.is_floating_point():
        raise TypeError(
            f"Inputs are {x.dtype}, which has no gradient. Convert images with x.float() / 255, "
            "or with x.float() and bounds=(0, 255); for tokens, attack the embeddings."
        )
    if x.ndim == 0:
        raise ValueError("Inputs need a batch dimension. Pass x[None] for one sample.")


def as_labels(y: Any, sample_count: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """Convert `y` to a tensor with `sample_count` rows, and floats no wider than `dtype`."""
    try:
        labels = torch.as_tensor(y)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"Labels must be numbers in a tensor, array or list; got a {type(y).__name__}. "
            "Pass class indices, or one column per class for one-hot and mixup labels."
        ) from error
    if labels.ndim == 0 or len(labels) != sample_count:
        raise ValueError(
            f"There are {sample_count} inputs but labels of shape {tuple(labels.shape)}. Pass "
            "one label per input, and keep the batch dimension for a single sample."
        )
    return labels.detach().to(dtype) if labels.dtype == torch.float64 else labels.detach()
