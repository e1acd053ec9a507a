"""One adapter: a branch parallel to each convolution of the backbone, and a head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from adapters_lib.d3.model.backbone import Backbone

_FOLDED_BUFFERS = ("down_weight", "down_bias", "up_weight", "up_bias")


class Branch(nn.Module):
    """Norm, 1 x 1 convolution, ReLU, 1 x 1 convolution, norm. Its initial output is zero."""

    def __init__(self, conv: Any, size: int) -> None:
        super().__init__()
        out_channels, in_channels = conv.weight.shape[:2]
        self.stride = conv.stride[0]
        self.norm_in, self.norm_out = nn.BatchNorm2d(in_channels), nn.BatchNorm2d(out_channels)
        self.down = nn.Linear(in_channels, size, bias=False)
        self.up = nn.Linear(size, out_channels, bias=False)
        nn.init.zeros_(self.norm_out.weight)
        for name in _FOLDED_BUFFERS:
            self.register_buffer(name, None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, :, :: self.stride, :: self.stride] if self.stride > 1 else x
        folded: Any = [getattr(self, name) for name in _FOLDED_BUFFERS]
        # With the channels last, a 1 x 1 convolution is a plain matrix product.
        if folded[0] is not None and not self.training:
            pixels = x.movedim(1, 3)
            hidden = functional.linear(pixels.flatten(0, 2), *folded[:2]).relu_()
            flat = functional.linear(hidden, *folded[2:])
            return flat.view(*pixels.shape[:3], flat.shape[1]).movedim(3, 1)
        hidden = self.down(self.norm_in(x).movedim(1, 3)).relu()
        return cast(Tensor, self.norm_out(self.up(hidden).movedim(3, 1)))

    def fold_batch_norms(self) -> None:
        """Fold the norms into copies of the weights, which eval mode then uses."""
        no_autocast = torch.autocast(self.up.weight.device.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), no_autocast:
            (scale_in, shift_in), (scale_out, shift_out) = map(
                _get_scale_and_shift, (self.norm_in, self.norm_out)
            )
            down, up = self.down.weight, self.up.weight
            folded = down * scale_in, down @ shift_in, up * scale_out[:, None], shift_out
        self._buffers.update(zip(_FOLDED_BUFFERS, folded, strict=True))

    @contextmanager
    def while_frozen(self) -> Iterator[None]:
        if self._buffers[_FOLDED_BUFFERS[0]] is not None:
            yield
            return
        self.fold_batch_norms()
        try:
            yield
        finally:
            self._buffers.update(dict.fromkeys(_FOLDED_BUFFERS))


class Adapter(nn.Module):
    """A classifier on the shared backbone. Its logits are oriented: argmax is the label."""

    def __init__(self, backbone: Backbone, class_count: int, size: int, reverse: bool) -> None:
        super().__init__()
        self.backbone, self.reverse = backbone, reverse
        self.branches = nn.ModuleList(Branch(conv, size) for conv in backbone.convs)
        self.head = nn.Linear(512, class_count)
        with torch.no_grad():
            self.head.weight.mul_(0.1)

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_logits(self.compute_features(self.backbone.apply_stem(images)))

    def compute_features(self, stem: Tensor) -> Tensor:
        return self.backbone.compute_features(stem, list(self.branches))

    def compute_logits(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            raw: Tensor = self.head(features)
        return -raw if self.reverse else raw


def _get_scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale
