"""A cache of frozen weights in autocast's dtype, which autocast would convert on every pass."""

from collections.abc import Callable

import torch
from torch import Tensor


class WeightCache:
    """Caches `transform(weight.to(autocast dtype))` until the weight is moved or modified."""

    def __init__(self, transform: Callable[[Tensor], Tensor] = torch.positive) -> None:
        self._transform = transform
        self._key: object = None
        self._cached = torch.empty(0)

    def __call__(self, weight: Tensor) -> Tensor:
        device_type = weight.device.type
        if weight.requires_grad or torch.compiler.is_compiling() or weight.is_inference():
            return self._transform(weight)
        uses_autocast = torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if uses_autocast else weight.dtype
        key = dtype, weight.data_ptr(), weight._version
        if key != self._key:
            with torch.inference_mode(False):
                self._key, self._cached = key, self._transform(weight.to(dtype))
        return self._cached
