"""Running a convolutional model in channels-last memory format, which is faster on a CPU."""

from collections.abc import Callable, Iterable
from weakref import WeakSet

import torch
from torch import Tensor, nn

_MIN_ELEMENT_COUNT = 4096  # below this, the conversion costs what it saves
_MIN_CONVOLUTION_COUNT = 2  # a transformer has one, for its patches
_UNSUPPORTED_MODELS: WeakSet[nn.Module] = WeakSet()


def prefers_channels_last(modules: Iterable[nn.Module], inputs: Tensor) -> bool:
    return (
        inputs.is_cpu
        and inputs.ndim == 4
        and inputs.numel() >= _MIN_ELEMENT_COUNT
        and is_convolutional(modules)
    )


def is_convolutional(modules: Iterable[nn.Module]) -> bool:
    return sum(isinstance(module, nn.Conv2d) for module in modules) >= _MIN_CONVOLUTION_COUNT


def call_channels_last[T](model: nn.Module, call: Callable[[Tensor], T], inputs: Tensor) -> T:
    """Return `call(inputs)`, in channels-last format unless `model` rejects it, as `view` does."""
    if model not in _UNSUPPORTED_MODELS:
        try:
            return call(inputs.to(memory_format=torch.channels_last, copy=True))
        except Exception:  # an error with another cause is raised again below
            _UNSUPPORTED_MODELS.add(model)
    return call(inputs)
