"""Images in an array."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from adapters_lib.runner.data.cache import ImageCache
from adapters_lib.runner.data.fingerprints import compute_fingerprints

_CHUNK_SIZE = 2**20  # values, which bounds the memory of a conversion


@dataclass(frozen=True)
class ImageArray:
    """An N x C x H x W array with pixels from 0 to `max_value`."""

    array: Any
    max_value: float = 1
    cache: ImageCache = field(default_factory=ImageCache, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.array)

    def load_tensor(self, indices: Sequence[int]) -> torch.Tensor:
        return (
            torch.from_numpy(np.ascontiguousarray(self.array[indices], np.float32)) / self.max_value
        )

    def load_image(self, index: int, size: int) -> Image.Image:
        return Image.fromarray(self._load_rgb([index])[0])

    def read_bytes(self, index: int) -> bytes:
        return bytes(self.array[index].tobytes())

    @cached_property
    def fingerprints(self) -> list[str]:
        chunks = np.array_split(range(len(self)), self.array.size // _CHUNK_SIZE + 1)
        return [*compute_fingerprints(self._load_rgb(chunk)) for chunk in chunks if len(chunk)]

    def _load_rgb(self, indices: Any) -> Any:
        pixels = (self.load_tensor(indices) * 255).round().byte().expand(-1, 3, -1, -1)
        return pixels.permute(0, 2, 3, 1).contiguous().numpy()
