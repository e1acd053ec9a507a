"""Converting stored images to the square RGB batch that a model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal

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


@dataclass(frozen=True)
class ImageTransform:
    """open_clip's resize and centre crop, with optional random augmentations.

    Attributes:
        crop: Take a random crop that covers at least this fraction of the area.
        shift: Translate each image by up to this many pixels.
        flip: Flip each image horizontally with probability 0.5.
        augment: Apply TrivialAugment: one warp or change of colour, of a random strength.
        resize_mode: Without `crop`, how an image becomes square, as in open_clip: "shortest" crops
            the centre, "longest" pads with `fill_color`, and "squash" changes the aspect ratio.
    """

    size: int
    crop: float = 1.0
    shift: int = 0
    flip: bool = False
    augment: bool = False
    resize_mode: Literal["shortest", "longest", "squash"] = "shortest"
    interpolation: Image.Resampling = Image.Resampling.BICUBIC
    fill_color: int = 0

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
        if isinstance(images, ImageArray) and images.array.shape[2:] == (self.size, self.size):
            return images.load_tensor(indices).expand(-1, 3, -1, -1).contiguous()
        return torch.cat(self._load_cached(images, indices))

    def _load_cached(self, images: Images, indices: Sequence[int]) -> list[Tensor]:
        """Return `resize` of each image. Cache misses are decoded in parallel."""
        key = self.size, self.crop, self.resize_mode, self.interpolation, self.fill_color
        cached = {index: images.cache.get((index, key)) for index in indices}
        found = {index: image for index, image in cached.items() if image is not None}
        missing = [index for index in cached if index not in found]
        decoded = map_in_threads(lambda i: self.resize(images.load_image(i, self.size)), missing)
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
        if self.resize_mode != "shortest":
            return _to_tensor(self._resize_without_crop(image)).contiguous()
        width, height = (int(self.size * side / min(image.size)) for side in image.size)
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        if max(width, height) <= _MAX_EXACT_ASPECT_RATIO * self.size:
            image = image.resize((width, height), self.interpolation)
            image = image.crop((left, top, left + self.size, top + self.size))
        else:  # resizing only the crop bounds the memory, and differs by rounding
            x0, x1 = (x * image.width / width for x in (left, left + self.size))
            y0, y1 = (y * image.height / height for y in (top, top + self.size))
            image = image.resize((self.size, self.size), self.interpolation, (x0, y0, x1, y1))
        return torch.from_numpy(np.asarray(image).transpose(2, 0, 1)[None].copy())

    def _resize_without_crop(self, image: Image.Image) -> Image.Image:
        if self.resize_mode == "squash":
            return image.resize((self.size, self.size), self.interpolation)
        width, height = (max(1, round(side / (max(image.size) / self.size))) for side in image.size)
        square = Image.new("RGB", (self.size, self.size), (self.fill_color,) * 3)
        offset = (self.size - width) // 2, (self.size - height) // 2
        square.paste(image.resize((width, height), self.interpolation), offset)
        return square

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
