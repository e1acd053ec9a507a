"""Converting stored images to the square RGB batch that a model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from adapters_lib.runner.data.image_array import ImageArray
from adapters_lib.runner.data.image_files import ImageFiles, map_in_threads
from adapters_lib.runner.data.prefetch import read_count_variable

type Images = ImageArray | ImageFiles

_MAX_EXACT_ASPECT_RATIO = 16
_FULL_RESOLUTION = 2**24
_DEFAULT_CACHE_MIB = 2048


class LibraryResize(Protocol):
    """A library's own resizing of an image, to 1 x 3 x size x size uint8 pixels.

    `keeps_size` says whether it leaves an image of that size unchanged.
    """

    keeps_size: bool
    interpolation: int

    def __call__(self, image: Image.Image, /) -> Tensor: ...


@dataclass(frozen=True)
class ImageTransform:
    """Resizing to a square, and the random augmentations that `augment_batch` applies.

    Attributes:
        crop: Take a random crop that covers at least this fraction of the area.
        shift: Translate each image by up to this many pixels.
        flip: Flip each image horizontally with probability 0.5.
        augment: Apply TrivialAugment: one warp or change of colour, of a random strength.
        library: Without `crop`, how an image becomes square. By default its shorter side is
            resized, bicubically, and its centre is cropped.
        squash: Resize both sides instead, which keeps all of the image.
    """

    size: int
    crop: float = 1.0
    shift: int = 0
    flip: bool = False
    augment: bool = False
    library: LibraryResize | None = None
    squash: bool = False

    @property
    def decoding_size(self) -> int:
        """The size that decoding must allow for. A library reads every pixel of a large image."""
        return _FULL_RESOLUTION if self.library else self.size

    def get_stored_form(self, images: Images) -> ImageTransform:
        """Return the part that is the same in every epoch.

        For random crops it keeps the whole image, with about `size` x `size` pixels in the
        smallest crop, but no more than the source has.
        """
        if self.crop == 1:
            return ImageTransform(self.size, library=self.library, squash=self.squash)
        side = min(math.ceil(self.size / math.sqrt(self.crop)), int(images.sizes.max()))
        return ImageTransform(side, squash=True)

    def load_pixels(self, images: Images, indices: Sequence[int]) -> Tensor:
        """Return `resize` of each image, for `to_unit_range`. Cache misses are decoded in parallel.

        The cache never evicts: every epoch reads each image once, so no other policy has more hits.
        """
        if (
            isinstance(images, ImageArray)
            and images.array.shape[2:] == (self.size, self.size)
            and (not self.library or self.library.keeps_size)
        ):
            return images.load_pixels(indices).expand(-1, 3, -1, -1)
        cache, size = images.cache.setdefault(self, {}), self.decoding_size
        missing = [index for index in indices if index not in cache]
        pairs = map_in_threads(lambda i: (i, self.resize(images.load_image(i, size))), missing)
        capacity = read_count_variable("DAC_CACHE_MIB", _DEFAULT_CACHE_MIB) * 2**20
        cache.update(pairs[: max(0, capacity // (3 * self.size**2) - len(cache))])
        decoded = dict(pairs)
        return torch.cat([decoded[i] if i in decoded else cache[i] for i in indices])

    def resize(self, image: Image.Image) -> Tensor:
        """Return a 1 x 3 x size x size uint8 tensor."""
        if self.library:
            return self.library(image)
        sides = (1, 1) if self.squash else image.size
        width, height = (int(self.size * side / min(sides)) for side in sides)
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        if max(width, height) <= _MAX_EXACT_ASPECT_RATIO * self.size:
            image = image.resize((width, height), Image.Resampling.BICUBIC)
            image = image.crop((left, top, left + self.size, top + self.size))
        else:  # resizing only the crop bounds the memory, and differs by rounding
            x0, x1 = (x * image.width / width for x in (left, left + self.size))
            y0, y1 = (y * image.height / height for y in (top, top + self.size))
            image = image.resize((self.size, self.size), Image.Resampling.BICUBIC, (x0, y0, x1, y1))
        return torch.from_numpy(np.asarray(image).transpose(2, 0, 1)[None].copy())

    def measure_geometry(self) -> dict[str, Any]:
        """Describe `resize` for a program that has neither dac nor the model's library."""
        image = Image.new("RGB", (2048, 1024), (64, 64, 64))
        plain = self.resize(image)[0].float()
        image.paste((192, 192, 192), (768, 256, 1280, 768))
        # Resizing preserves the rectangle's share of each side: a half and a quarter.
        coverage, centre = (self.resize(image)[0, 0] - plain[0]) / 128, self.size // 2
        height, width = 2 * float(coverage[:, centre].sum()), 4 * float(coverage[centre].sum())
        mode = "shortest" if width > 1.5 * self.size else "longest"
        mode = "squash" if width < 1.5 * height else mode
        return {
            "size": self.size,
            "resize_mode": mode,
            "resize_size": round(width if mode == "longest" else height),
            "interpolation": self.library.interpolation
            if self.library
            else Image.Resampling.BICUBIC,
            "fill_color": plain[:, 0, 0].int().tolist() if height < self.size - 1 else [0, 0, 0],
        }
