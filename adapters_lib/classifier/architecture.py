"""Identifying a network by what it computes, since two networks can share a name and shapes."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import dac


class _CallRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.digest = hashlib.sha256()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor):
            leaves = tree_leaves([args, kwargs])
            values = [leaf for leaf in leaves if isinstance(leaf, int | float | str)]
            self.digest.update(repr((function.__name__, [*result.shape], values)).encode())
        return result


def compute_architecture_fingerprint(model: nn.Module, image_size: int) -> str:
    """Hash the operations of a forward pass on the CPU, with their shapes and constants."""
    images = torch.zeros(2, 3, image_size, image_size)
    with torch.no_grad(), dac.frozen(model), dac.fork_rng(images.device, seed=0):
        with _CallRecorder() as recorder:
            model(images)
        return str(recorder.digest.hexdigest())
