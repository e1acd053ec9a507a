"""Images in an array."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from adapters_lib.runner.data.cache import ImageCache
from adapters_lib.runner.data.duplicates import compute_pixel_digest


@dataclass(frozen=True)
class ImageArray:
    """An N x C x H x W array, possibly memory-mapped, with pixels from 0 to `max_value`."""

    array: Any
    max_value: float = 1
    cache: ImageCache = field(default_factory=ImageCache, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.array)

    def load_tensor(self, indices: Sequence[int]) -> Tensor:
        return (
            torch.from_numpy(np.ascontiguousarray(self.array[indices], np.float32)) / self.max_value
        )

    def load_image(self, index: int, size: int) -> Image.Image:
        return Image.fromarray(self._load_rgb(index))

    def read_bytes(self, index: int) -> bytes:
        return bytes(self.array[index].tobytes())

    @cached_property
    def digests(self) -> list[str]:
        return [compute_pixel_digest(self._load_rgb(index)) for index in range(len(self))]

    def _load_rgb(self, index: int) -> Any:
        pixels = self.array[index].transpose(1, 2, 0)
        if pixels.dtype != np.uint8 or self.max_value != 255:
            pixels = (pixels.astype(np.float32) / self.max_value * 255).round().astype(np.uint8)
        return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)
