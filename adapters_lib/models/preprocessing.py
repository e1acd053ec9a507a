"""Splitting a library's preprocessing into resizing and a differentiable normalisation.

Attacks work on pixels in [0, 1], which lie between the two. The normalisation is measured from the
library's own transform, and inverting it gives that transform's resizing, exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from adapters_lib.runner.options import ModelInputOptions
from adapters_lib.runner.terminal import summarize_error

_PROBE_COLOUR = 200, 120, 40
_MAX_PROBE_ERROR = 0.51  # in 8-bit levels, since a library may resize in floating point
_MAX_ASPECT_RATIO = 100  # bounds the memory of resizing by the shorter side


@dataclass(frozen=True)
class InputFormat:
    """What a network takes: `(pixels[channel_order] - mean) / std`, from pixels in [0, 1].

    `mean` and `std` have one value, or one per channel.
    """

    image_size: int
    channels: int = 3
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channel_order: str = "RGB"

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise ValueError(f"The model takes {self.channels} channels, expected 1 or 3.")
        for name, values in ("mean", self.mean), ("std", self.std):
            if len(values) not in (1, self.channels):
                raise ValueError(
                    f"--{name} has {len(values)} values for a model with {self.channels} input "
                    "channels. Pass one value, or one per channel."
                )

    def to_options(self) -> ModelInputOptions:
        """Return the options under which a library applies this format to the centre square."""
        values: Any = {"image_size": self.image_size, "mean": self.mean, "std": self.std}
        return ModelInputOptions.model_construct(resize="square", **values)

    def __str__(self) -> str:
        mean, std = (" ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        colours = self.channel_order if self.channels == 3 else "grey"
        return f"{colours} images at {self.image_size} px, mean {mean} and std {std}"


class LibraryTransform:
    """The resizing of `transform`, which maps an image to a normalised C x H x W tensor.

    Attributes:
        interpolation: The filter that it resizes with, which an ONNX export records.
        input_format: The normalisation that follows the resizing.
    """

    def __init__(
        self, transform: Callable[[Image.Image], Tensor], channels: int, interpolation: int
    ) -> None:
        self._transform, self._mode = transform, "L" if channels == 1 else "RGB"
        self.interpolation = interpolation
        colours = ["white"] if channels == 1 else ["red", "lime", "blue"]
        try:
            outputs = [self._apply(Image.new("RGB", (96, 64), c)) for c in ["black", *colours]]
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"The model's preprocessing fails on an image with {channels} channels: "
                f"{summarize_error(error)}. Check --mean and --std, and its config."
            ) from error
        *_, height, width = outputs[0].shape
        if outputs[0].shape != (channels, height, height):
            raise ValueError(
                f"The model's preprocessing gives {width} x {height} images, and dac requires "
                "square ones of a fixed size. Pass --resize square with an --image-size."
            )
        offset, *responses = (output[:, height // 2, height // 2].double() for output in outputs)
        matrix = torch.stack(responses, 1) - offset[:, None]
        scale, self._order = matrix.max(1)
        mean, std = (tuple(float(f"{v:.6g}") for v in t) for t in (-offset / scale + 0, 1 / scale))
        self._mean, self._std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
        order = "".join("RGB"[index] for index in self._order) if channels == 3 else "RGB"
        self.input_format = InputFormat(height, channels, mean, std, order)
        self._check_probes()
        square = _create_noise(height, height)
        self.keeps_size = np.array_equal(self(square)[0].permute(1, 2, 0), np.asarray(square))

    def __call__(self, image: Image.Image) -> Tensor:
        """Return 1 x 3 x size x size RGB pixels, as uint8."""
        margins = [max(0, side - _MAX_ASPECT_RATIO * min(image.size)) // 2 for side in image.size]
        if any(margins):
            image = image.crop((*margins, image.width - margins[0], image.height - margins[1]))  # type: ignore[arg-type]
        levels = self._to_levels(self._apply(image)).round_().clamp_(0, 255).to(torch.uint8)
        return levels.expand(1, 3, -1, -1).contiguous()

    def _apply(self, image: Image.Image) -> Tensor:
        return self._transform(image.convert(self._mode)).float()

    def _to_levels(self, normalized: Tensor) -> Tensor:
        return (normalized * self._std).add_(self._mean).mul_(255)[self._order.argsort()]

    def _check_probes(self) -> None:
        """Raise ValueError unless the resizing and the normalisation add up to the transform."""
        centre = self.input_format.image_size // 2
        plain, noise = Image.new("RGB", (96, 64), _PROBE_COLOUR), _create_noise(67, 101)
        colour = torch.tensor(plain.convert(self._mode).getpixel((0, 0)))
        errors = (
            self._to_levels(self._apply(plain))[:, centre, centre] - colour,
            self._to_levels(self._apply(noise)) - self(noise),
        )
        if not all(error.abs().max() <= _MAX_PROBE_ERROR for error in errors):
            raise ValueError(
                "The model's preprocessing is more than a resizing and a normalisation by channel, "
                "so dac cannot attack through it. Pass --model module:function, with a module that "
                "applies those steps to pixels in [0, 1]."
            )


def _create_noise(width: int, height: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(64, 192, (height, width, 3), np.uint8))
