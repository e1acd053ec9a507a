"""Converting stored images to the square RGB batch that a model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from adapters_lib.runner.data.augmentation import apply_trivial_augment, sample_crop
from adapters_lib.runner.data.image_array import ImageArray
from adapters_lib.runner.data.image_files import ImageFiles, map_in_threads

type Images = ImageArray | ImageFiles

_MAX_EXACT_ASPECT_RATIO = 16
_FULL_RESOLUTION = 2**24


class LibraryResize(Protocol):
    """A library's own resizing of an image, to 1 x 3 x size x size uint8 pixels.

    `keeps_size` says whether it leaves an image of that size unchanged.
    """

    keeps_size: bool
    interpolation: int

    def __call__(self, image: Image.Image, /) -> Tensor: ...


@dataclass(frozen=True)
class ImageTransform:
    """Resizing to a square, with optional random augmentations.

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
        return _FULL_RESOLUTION if self.library and self.crop == 1 else self.size

    def __call__(self, images: Images, indices: Sequence[int]) -> Tensor:
        """Return a batch in [0, 1], augmented with seeds from torch's global generator."""
        return to_unit_range(self.load_pixels(images, indices))

    def load_pixels(
        self, images: Images, indices: Sequence[int], seeds: Tensor | None = None
    ) -> Tensor:
        """Return a batch for `to_unit_range`. Image i's augmentation depends only on `seeds[i]`."""
        if self.crop == 1 and not (self.shift or self.flip or self.augment):
            return self._load_centre_crops(images, indices)
        seeds = draw_seeds(len(indices)) if seeds is None else seeds
        if self.crop < 1 or self.augment:
            pairs = zip(self._load_cached(images, indices), seeds.tolist(), strict=True)
            x = torch.cat([self._augment_image(image, Random(seed)) for image, seed in pairs])
        else:
            x = self._load_centre_crops(images, indices)
            if self.flip:
                x = torch.where(seeds.view(-1, 1, 1, 1) % 2 == 1, x.flip(3), x)
        if not self.shift:
            return x
        padded, count = functional.pad(x, [self.shift] * 4, mode="reflect"), 2 * self.shift + 1
        # The flip and the two offsets are separate digits of the seed.
        windows = padded.unfold(2, self.size, 1).unfold(3, self.size, 1)
        return windows[torch.arange(len(x)), :, seeds // 2 % count, seeds // 2 // count % count]

    def _load_centre_crops(self, images: Images, indices: Sequence[int]) -> Tensor:
        keeps_size = not self.library or self.library.keeps_size
        if (
            keeps_size
            and isinstance(images, ImageArray)
            and images.array.shape[2:] == (self.size,) * 2
        ):
            return images.load_tensor(indices).expand(-1, 3, -1, -1).contiguous()
        return torch.cat(self._load_cached(images, indices))

    def _load_cached(self, images: Images, indices: Sequence[int]) -> list[Tensor]:
        """Return `resize` of each image. Cache misses are decoded in parallel."""
        key = self.size, self.crop, self.library, self.squash
        cached = {index: images.cache.get((index, key)) for index in indices}
        found = {index: image for index, image in cached.items() if image is not None}
        missing = [index for index in cached if index not in found]
        size = self.decoding_size
        decoded = map_in_threads(lambda i: self.resize(images.load_image(i, size)), missing)
        for index, image in zip(missing, decoded, strict=True):
            images.cache.add((index, key), image)
            found[index] = image
        return [found[index] for index in indices]

    def resize(self, image: Image.Image) -> Tensor:
        """Do the work that is the same in every epoch. Return a 1 x 3 x H x W uint8 tensor."""
        if self.crop < 1:
            # The smallest random crop still has about `size` x `size` pixels.
            scale = self.size / math.sqrt(self.crop * image.width * image.height)
            if scale < 1:
                width, height = (math.ceil(side * scale) for side in image.size)
                image = image.resize((width, height), Image.Resampling.BICUBIC)
            return _to_tensor(image)  # channels last, which torch resizes fastest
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

    def _augment_image(self, image: Tensor, random: Random) -> Tensor:
        if self.crop < 1:
            rows, columns = sample_crop(image.shape[2], image.shape[3], self.crop, random)
            crop = image[:, :, rows, columns].contiguous(memory_format=torch.channels_last)
            image = functional.interpolate(crop, self.size, mode="bicubic", antialias=True)
        if self.augment:
            pixels = image[0].permute(1, 2, 0).contiguous().numpy()
            image = _to_tensor(apply_trivial_augment(Image.fromarray(pixels), random))
        return image.flip(3) if self.flip and random.random() < 0.5 else image


def draw_seeds(count: int, generator: torch.Generator | None = None) -> Tensor:
    return torch.randint(2**62, (count,), generator=generator)


def to_unit_range(pixels: Tensor) -> Tensor:
    """Return a contiguous batch in [0, 1]. Floating-point pixels are in that range already."""
    pixels = pixels.contiguous()
    return pixels if pixels.is_floating_point() else pixels.float().div_(255)


def _to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
