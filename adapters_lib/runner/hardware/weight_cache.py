"""A cache of frozen weights in autocast's dtype, which autocast would convert on every pass."""

from collections.abc import Callable

import torch
from torch import Tensor


class WeightCache:
    """Caches `transform(weight.to(autocast dtype))` until the weight is moved or modified."""

    def __init__(self, transform: Callable[[Tensor], Tensor] = torch.positive) -> None:
        self._transform = transform
        # One entry for each dtype, so that an fp32 pass does not free what a CUDA graph reads.
        self._entries: dict[torch.dtype, tuple[object, Tensor]] = {}

    def __call__(self, weight: Tensor) -> Tensor:
        device_type = weight.device.type
        if weight.requires_grad or torch.compiler.is_compiling() or weight.is_inference():
            return self._transform(weight)
        uses_autocast = torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if uses_autocast else weight.dtype
        key = weight.data_ptr(), weight._version
        if dtype not in self._entries or self._entries[dtype][0] != key:
            with torch.inference_mode(False):
                self._entries[dtype] = key, self._transform(weight.to(dtype))
        return self._entries[dtype][1]
