"""Random crops and TrivialAugment, from a generator that the caller owns.

torchvision's transform classes draw from the global generator, which threads cannot share
reproducibly. These sample from the same distributions, and call its functional API.
"""

import math
from collections.abc import Callable
from random import Random
from typing import Any

from PIL import Image
lazy from torchvision.transforms.v2 import functional

_MAX_ASPECT_RATIO = 4 / 3
_CROP_ATTEMPTS = 10
_MAX_STRENGTH = 30
_WARP_OPTIONS = frozendict(interpolation=Image.Resampling.BILINEAR, fill=128)

# (image, signed strength from -1 to 1) -> image
_OPERATIONS: tuple[Callable[[Image.Image, float], Any], ...] = (
    lambda image, s: image,
    lambda image, s: _warp(image, shear=(math.degrees(math.atan(0.99 * s)), 0)),
    lambda image, s: _warp(image, shear=(0, math.degrees(math.atan(0.99 * s)))),
    lambda image, s: _warp(image, translate=(int(32 * s), 0)),
    lambda image, s: _warp(image, translate=(0, int(32 * s))),
    lambda image, s: functional.rotate(image, 135 * s, **_WARP_OPTIONS),
    lambda image, s: functional.adjust_brightness(image, 1 + 0.99 * s),
    lambda image, s: functional.adjust_saturation(image, 1 + 0.99 * s),
    lambda image, s: functional.adjust_contrast(image, 1 + 0.99 * s),
    lambda image, s: functional.adjust_sharpness(image, 1 + 0.99 * s),
    lambda image, s: functional.posterize(image, 8 - round(6 * abs(s))),
    lambda image, s: functional.solarize(image, 255 * (1 - abs(s))),
    lambda image, s: functional.autocontrast(image),
    lambda image, s: functional.equalize(image),
)


def apply_trivial_augment(image: Image.Image, random: Random) -> Image.Image:
    """Apply one of `TrivialAugmentWide`'s operations, at a uniformly random strength."""
    strength = random.choice((-1, 1)) * random.randint(0, _MAX_STRENGTH) / _MAX_STRENGTH
    augmented: Image.Image = random.choice(_OPERATIONS)(image, strength)
    return augmented


def sample_crop(height: int, width: int, min_area: float, random: Random) -> tuple[slice, slice]:
    """Return the (rows, columns) of a `RandomResizedCrop` with `scale=(min_area, 1)`."""
    for _ in range(_CROP_ATTEMPTS):
        area = height * width * random.uniform(min_area, 1)
        ratio = _MAX_ASPECT_RATIO ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            break
    else:
        rows = min(height, round(width * _MAX_ASPECT_RATIO))
        columns = min(width, round(height * _MAX_ASPECT_RATIO))
        top, left = (height - rows) // 2, (width - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)


def _warp(
    image: Image.Image, translate: tuple[int, int] = (0, 0), shear: tuple[float, float] = (0, 0)
) -> Any:
    return functional.affine(image, 0, translate, 1, shear, center=[0, 0], **_WARP_OPTIONS)
