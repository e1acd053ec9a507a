"""The tasks' networks. Each builder takes the shape of one image and the number of outputs."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
lazy import timm

type LayerFactory = Callable[..., nn.Module]


def build_cnn(
    shape: Sequence[int],
    output_count: int,
    width: int = 8,
    activation: LayerFactory = nn.ReLU,
    norm: LayerFactory = nn.Identity,
) -> nn.Module:
    """Two convolutions, which reduce the image to 4 x 4, and two linear layers."""
    channels, size, _ = shape
    return nn.Sequential(
        *(nn.Conv2d(channels, width, 3, size // 8, 1), norm(width), activation()),
        *(nn.Conv2d(width, 2 * width, 3, 2, 1), norm(2 * width), activation()),
        *(nn.Flatten(), nn.Linear(32 * width, 8 * width), activation()),
        nn.Linear(8 * width, output_count),
    )


def build_mlp(
    shape: Sequence[int],
    output_count: int,
    widths: Sequence[int] = (128,),
    activation: LayerFactory = nn.ReLU,
    norm: LayerFactory = nn.Identity,
) -> nn.Module:
    model = nn.Sequential(nn.Flatten())
    for input_width, width in pairwise([math.prod(shape), *widths]):
        model.extend([nn.Linear(input_width, width), norm(width), activation()])
    return model.append(nn.Linear(widths[-1], output_count))


def build_segmenter(shape: Sequence[int], class_count: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 8, 3, padding=1), nn.ELU()),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.ELU()),
        nn.Conv2d(8, class_count, 1),
    )


class PrototypeDistances(nn.Module):
    """Returns the squared distance to each class's prototype: lower is more probable."""

    def __init__(self, shape: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.encoder = build_mlp(shape, 16)
        self.prototypes = nn.Parameter(0.3 * torch.randn(class_count, 16))

    def forward(self, x: Tensor) -> Any:
        return (self.encoder(x)[:, None] - self.prototypes).square().sum(2)


class PretrainedResNet(nn.Module):
    """The first `stage_count` of an ImageNet ResNet-18's four stages, with a new head."""

    def __init__(
        self, shape: Sequence[int], class_count: int, *, stage_count: int, freeze_norms: bool
    ) -> None:
        super().__init__()
        self.freeze_norms = freeze_norms
        self.resnet: Any = timm.create_model("resnet18.tv_in1k", pretrained=True)
        for stage in range(stage_count + 1, 5):
            setattr(self.resnet, f"layer{stage}", nn.Identity())
        self.resnet.fc = nn.Linear(32 * 2**stage_count, class_count)
        self.mean, self.std = (
            nn.Buffer(torch.tensor(self.resnet.pretrained_cfg[key]).view(3, 1, 1))
            for key in ("mean", "std")
        )
        self.resnet.to(memory_format=torch.channels_last)
        self.train()

    def forward(self, x: Tensor) -> Any:
        return self.resnet((x - self.mean) / self.std)

    def train(self, mode: bool = True) -> Self:
        # An override, because torchattacks calls train() after every attack. The norms are the
        # only layers of a ResNet-18 that depend on the mode.
        self.training = mode
        self.resnet.train(mode and not self.freeze_norms)
        return self


class LogitsAdapter(nn.Module):
    """Converts a model's outputs to class logits, which the baselines' attacks require."""

    def __init__(self, model: nn.Module, compute_logits: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.compute_logits = model, compute_logits

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_logits(self.model(x))
