"""A network behind the interface that attacks and `load` use: images in [0, 1] to logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import dac

# Pillow's grey conversion. They sum to 1, so the worst case within eps is that of one channel.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class InputFormat:
    """What a network takes. `mean` and `std` have one value, or one per channel."""

    image_size: int
    channels: int = 3
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise ValueError(f"The model takes {self.channels} channels, expected 1 or 3.")
        for name, values in ("mean", self.mean), ("std", self.std):
            if len(values) not in (1, self.channels):
                raise ValueError(
                    f"--{name} has {len(values)} values for a model with {self.channels} input "
                    "channels. Pass one value, or one per channel."
                )

    def __str__(self) -> str:
        mean, std = (" ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return f"{self.channels} channels at {self.image_size} px, mean {mean} and std {std}"


class ImageClassifier(nn.Module):
    """`network`, behind its normalisation. `arguments` are passed to each of its calls."""

    def __init__(
        self,
        network: nn.Module,
        input_format: InputFormat,
        class_names: list[str],
        arguments: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.input_format, self.class_names = network, input_format, class_names
        self.image_size, self.arguments = input_format.image_size, arguments or {}
        self.channels_last = False
        self.mean, self.std, self.luma_weights = (
            nn.Buffer(torch.tensor(values, dtype=torch.float32).view(-1, 1, 1), persistent=False)
            for values in (input_format.mean, input_format.std, _LUMA_WEIGHTS)
        )

    def forward(self, images: Tensor) -> Tensor:
        if self.input_format.channels == 1 and images.shape[1] == 3:
            images = (images * self.luma_weights).sum(1, keepdim=True)
        x = (images - self.mean) / self.std
        if self.channels_last:  # torch.vmap does not support the memory_format argument
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        output = self.network(x, **self.arguments)
        return dac.extract_logits(output, images.shape[0])
