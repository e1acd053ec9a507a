"""A network behind the interface that attacks use: RGB images in [0, 1]."""

from typing import Any

import torch
from torch import Tensor, nn

from adapters_lib.models.preprocessing import InputFormat
from adapters_lib.runner.data import ImageTransform

# Pillow's grey conversion. They sum to 1, so the worst case within eps is that of one channel.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class ImageModel(nn.Module):
    """`network`, behind its normalisation.

    Attributes:
        arguments: Keyword arguments for each call of the network.
        preprocessing: The library's own settings, or None if dac resizes the images.
        transform: The resizing of images for this model.
    """

    def __init__(self, network: nn.Module, input_format: InputFormat) -> None:
        super().__init__()
        self.network, self.input_format = network, input_format
        self.image_size, self.channels_last = input_format.image_size, False
        self.arguments: dict[str, Any] = {}
        self.preprocessing: dict[str, Any] | None = None
        self.transform = ImageTransform(self.image_size)
        self.mean, self.std, self.luma_weights = (
            nn.Buffer(torch.tensor(values, dtype=torch.float32).view(-1, 1, 1), persistent=False)
            for values in (input_format.mean, input_format.std, _LUMA_WEIGHTS)
        )

    def normalize_images(self, images: Tensor) -> Tensor:
        if self.input_format.channels == 1 and images.shape[1] == 3:
            images = (images * self.luma_weights).sum(1, keepdim=True)
        if (order := self.input_format.channel_order) != "RGB":
            images = torch.stack([images[:, "RGB".index(colour)] for colour in order], 1)
        x = (images - self.mean) / self.std
        # torch.vmap does not support the memory_format argument.
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else x

    def describe_preprocessing(self) -> str:
        geometry = self.transform.measure_geometry()
        sides = {
            "shortest": "the shorter side",
            "longest": "the longer side",
            "squash": "each side",
        }
        side, size = sides[geometry["resize_mode"]], geometry["resize_size"]
        return f"{self.input_format}, after resizing {side} to {size} px"

    def create_example(self) -> Tensor:
        """Return a batch of two black images."""
        return self.mean.new_zeros(2, 3, self.image_size, self.image_size)
