"""Common corruptions of images in [0, 1], at one severity each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional


def _blur_images(x: Tensor) -> Any:
    sigma = max(x.shape[-1] / 40, 0.5)
    size = 2 * min(round(3 * sigma), x.shape[-1] - 1) + 1
    return functional.gaussian_blur(x, [size, size], [sigma, sigma]).clamp(0, 1)


def _compress_images(x: Tensor) -> Any:
    # Through PIL, because torchvision has deprecated its own codec.
    images = map(functional.to_pil_image, (255 * x).round().byte().cpu())
    return (
        torch.stack([functional.pil_to_tensor(functional.jpeg(i, 25)) for i in images]).to(x) / 255
    )


CORRUPTIONS: frozendict[str, Callable[[Tensor], Tensor]] = frozendict(
    noise=lambda x: functional.gaussian_noise(x, sigma=0.08),
    blur=_blur_images,
    JPEG=_compress_images,
    brightness=lambda x: functional.adjust_brightness(x, 1.5),
    contrast=lambda x: functional.adjust_contrast(x, 0.4),
)
