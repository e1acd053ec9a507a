"""Images in an array."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from adapters_lib.runner.data.fingerprints import compute_fingerprints

_CHUNK_SIZE = 2**20  # values, which bounds the memory of a conversion


@dataclass(frozen=True)
class ImageArray:
    """An N x C x H x W array with pixels from 0 to `max_value`, which is 1 or 255."""

    array: Any
    max_value: float = 1
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.array)

    @property
    def sizes(self) -> torch.Tensor:
        return torch.tensor(self.array.shape[2:]).expand(len(self), 2)

    def load_pixels(self, indices: Sequence[int]) -> torch.Tensor:
        """Return uint8 pixels, or fractions if `max_value` is 1."""
        pixels = self.array[indices].astype(np.float32 if self.max_value == 1 else np.uint8)
        return torch.from_numpy(pixels)

    def load_image(self, index: int, size: int) -> Image.Image:
        return Image.fromarray(self._load_rgb([index])[0])

    def read_bytes(self, index: int) -> bytes:
        return bytes(self.array[index].tobytes())

    @cached_property
    def fingerprints(self) -> list[str]:
        chunks = np.array_split(range(len(self)), self.array.size // _CHUNK_SIZE + 1)
        return [*compute_fingerprints(self._load_rgb(chunk)) for chunk in chunks if len(chunk)]

    def _load_rgb(self, indices: Any) -> Any:
        pixels = self.load_pixels(indices)
        pixels = (pixels * 255).round().byte() if self.max_value == 1 else pixels
        return pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous().numpy()
