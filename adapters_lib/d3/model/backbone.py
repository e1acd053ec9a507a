"""The frozen ResNet-18 that every adapter shares."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval
lazy import timm

import dac
from adapters_lib.models import create_source
from adapters_lib.models.checkpoints import Checkpoint
from adapters_lib.runner.hardware import WeightCache
from adapters_lib.runner.storage import (
    compute_weights_fingerprint,
    resolve_weights_path,
    split_weights_entry,
)

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

type BranchFunction = Callable[[Tensor], Tensor]


class FrozenConv(nn.Module):
    """A convolution with its batch norm folded in, so that no running statistics can change."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        fused: Any = fuse_conv_bn_eval(conv, norm)
        weight = fused.weight.contiguous(memory_format=torch.channels_last)
        self.weight, self.bias = (nn.Parameter(t.detach(), False) for t in (weight, fused.bias))
        self.stride, self.padding = fused.stride, fused.padding
        self.weight_cache, self.matrix_cache = WeightCache(), WeightCache(_build_2x2_matrix)

    def forward(self, x: Tensor) -> Tensor:
        if self.stride == self.padding == (1, 1) and x.shape[2:] == (2, 2) and _prefers_matrix(x):
            matrix, bias = self.matrix_cache(self.weight), self.bias.repeat(4)
            flat = functional.linear(x.movedim(1, 3).flatten(1), matrix, bias)
            return flat.view(x.shape[0], 2, 2, len(self.bias)).movedim(3, 1)
        return functional.conv2d(
            x, self.weight_cache(self.weight), self.bias, self.stride, self.padding
        )


def _prefers_matrix(x: Tensor) -> bool:
    """On a 2 x 2 map most of a kernel multiplies padding, which a matrix product avoids."""
    # A traced graph would rebuild the matrix on every call, and cuDNN's fp32 kernels use TF32.
    is_eager_cpu = x.is_cpu and not torch.compiler.is_compiling()
    return is_eager_cpu or torch.is_autocast_enabled(x.device.type)


def _build_2x2_matrix(kernel: Tensor) -> Tensor:
    """A padded 3 x 3 convolution as a linear layer, on maps flattened with their channels last."""
    windows = kernel.unfold(2, 2, 1).unfold(3, 2, 1).flip(2, 3)
    return windows.permute(2, 3, 0, 4, 5, 1).flatten(3).flatten(0, 2)


class Backbone(nn.Module):
    """A frozen ResNet-18 without its classifier.

    Attributes:
        convs: The sixteen 3 x 3 convolutions. An adapter has a branch parallel to each.
        parameter_count: As the paper counts them, before the norms are folded.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, resnet: Any, stem: str) -> None:
        super().__init__()
        resnet.eval().reset_classifier(0)
        self.fingerprint, self.upsamples = compute_weights_fingerprint(resnet), stem == "imagenet"
        if stem == "cifar":
            # Pooled from 7 x 7 and rescaled, to approximate the original stem on a larger image.
            stem_weight = functional.adaptive_avg_pool2d(resnet.conv1.weight, 3) * (7 / 3) ** 2
            resnet.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False).eval()
            resnet.conv1.weight = nn.Parameter(stem_weight.detach())
        self.parameter_count = sum(parameter.numel() for parameter in resnet.parameters())
        blocks = [*resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4]
        pairs = [pair for b in blocks for pair in ((b.conv1, b.bn1), (b.conv2, b.bn2))]
        self.stem_conv = FrozenConv(resnet.conv1, resnet.bn1)
        self.convs = nn.ModuleList(FrozenConv(*pair) for pair in pairs)
        self.shortcuts = nn.ModuleList(
            FrozenConv(*block.downsample) if block.downsample else nn.Identity() for block in blocks
        )
        for name, values in (("mean", _MEAN), ("std", _STD)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def apply_stem(self, images: Tensor) -> Tensor:
        """Return the stem's output, the only activation that the adapters share."""
        x = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if not self.upsamples:
            return functional.relu(self.stem_conv(x), inplace=True)
        x = functional.interpolate(x, scale_factor=2, mode="bilinear")
        return functional.relu(functional.max_pool2d(self.stem_conv(x), 3, 2, 1))

    def compute_features(self, x: Tensor, branches: Sequence[BranchFunction]) -> Tensor:
        """Map the stem's output `x` to 512 features."""
        for block, shortcut in enumerate(self.shortcuts):
            first, second = 2 * block, 2 * block + 1
            inner = self.convs[first](x).add_(branches[first](x)).relu_()
            x = self.convs[second](inner).add_(branches[second](inner)).add_(shortcut(x)).relu_()
        return x.mean((2, 3), dtype=self.mean.dtype)


def resolve_weights(weights: str) -> str:
    return resolve_weights_path(weights, not split_weights_entry(weights)[0].is_file())


def load_backbone(weights: str, stem: str) -> Backbone:
    name, is_file = weights.removeprefix("timm/"), split_weights_entry(weights)[0].is_file()
    names = timm.list_pretrained("resnet18.*")
    if not is_file and name not in names:
        raise ValueError(f"{weights!r} is not a file, or one of timm's {', '.join(names)}.")
    with dac.fork_rng(torch.device("cpu")):
        source = create_source("timm", "resnet18" if is_file else name)
        resnet: Any = source.create_network(None, None, pretrained=not is_file)
        if is_file:
            checkpoint = Checkpoint(weights)
            candidates = checkpoint.find_candidates(resnet, [resnet.fc])
            state = candidates[checkpoint.select_entry(candidates, is_timm_model=True)]
            source.load_state(resnet, state, weights, [resnet.fc])
        return Backbone(resnet, stem)
