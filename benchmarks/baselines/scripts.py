"""The recipes' models as a user would build them from open_clip, loralib and timm.

In CLIP, text is encoded once, only the adapters are trained, `eval()` merges them for the attack,
and the copy that computes the clean features is stored in the autocast dtype.
"""

import copy
from typing import Any

import loralib
import open_clip
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.runner.hardware import ExecutionContext
from benchmarks.harness import models


class Attention(nn.Module):
    """The stock attention stores q, k and v in one parameter, which loralib cannot wrap."""

    def __init__(self, stock: Any, rank: int) -> None:
        super().__init__()
        self.heads = stock.num_heads
        parts = zip(stock.in_proj_weight.chunk(3), stock.in_proj_bias.chunk(3), strict=True)
        self.projections = nn.ModuleList(
            _build_lora_linear(weight, bias, rank) for weight, bias in parts
        )
        self.out = _build_lora_linear(stock.out_proj.weight, stock.out_proj.bias, rank)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        q, k, v = (f(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in self.projections)
        return self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class ScriptedClip(nn.Module):
    text: Tensor
    mean: Tensor
    std: Tensor

    def __init__(
        self, clip: Any, names: list[str], config: ClipConfig, context: ExecutionContext
    ) -> None:
        super().__init__()
        prompts = [config.prompt.format(name.replace("_", " ")) for name in names]
        rank, dtype = config.rank, torch.bfloat16 if context.bf16 else torch.float32
        text = clip.encode_text(open_clip.tokenize(prompts, clip.context_length), normalize=True)
        self.register_buffer("text", clip.logit_scale.exp() * text, persistent=False)
        for name in ("mean", "std"):
            values = torch.tensor(clip.visual.preprocess_cfg[name]).view(3, 1, 1)
            self.register_buffer(name, values, persistent=False)
        self.visual, self.pretrained = clip.visual, copy.deepcopy(clip.visual).to(dtype)
        for block in self.visual.transformer.resblocks:
            block.attn = Attention(block.attn, rank)
            for name in ("c_fc", "c_proj"):
                layer = block.mlp.get_submodule(name)
                block.mlp.set_submodule(name, _build_lora_linear(layer.weight, layer.bias, rank))
        loralib.mark_only_lora_as_trainable(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_logits(self.compute_features(images))

    def compute_features(self, images: Tensor) -> Any:
        return self.visual((images - self.mean) / self.std)

    @torch.no_grad()
    def compute_pretrained_features(self, images: Tensor) -> Any:
        return self.pretrained((images - self.mean) / self.std)

    def compute_logits(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return functional.normalize(features.float(), dim=1) @ self.text.T


def _build_lora_linear(weight: Tensor, bias: Tensor, rank: int) -> Any:
    layer = loralib.Linear(weight.shape[1], weight.shape[0], rank, rank**0.5)
    layer.load_state_dict({"weight": weight, "bias": bias}, strict=False)
    return layer


def build_scripted_clip(depth: int, context: ExecutionContext) -> ScriptedClip:
    return ScriptedClip(
        models.build_stock_clip(depth), models.CLASSES, models.CLIP_DEFAULTS, context
    )


class _ConvWithBranch(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv, size = conv, models.D3_DEFAULTS.size
        self.branch = nn.Sequential(
            nn.BatchNorm2d(conv.in_channels),
            nn.Conv2d(conv.in_channels, size, 1, conv.stride[0], bias=False),
            nn.ReLU(inplace=True),
            nn.Conv2d(size, conv.out_channels, 1, bias=False),
            nn.BatchNorm2d(conv.out_channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.conv(x), self.branch(x))


def build_plain_adapter(stem: str = "imagenet") -> nn.Module:
    """Return one D3 adapter: timm's ResNet-18, with branches of stock layers."""
    resnet = timm.create_model("resnet18", num_classes=len(models.CLASSES)).requires_grad_(False)
    for name, layer in list(resnet.named_modules()):
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            resnet.set_submodule(name, _ConvWithBranch(layer))
    if stem == "cifar":
        resnet.conv1, resnet.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    resize = nn.Upsample(scale_factor=2, mode="bilinear") if stem == "imagenet" else nn.Identity()
    return nn.Sequential(resize, resnet.to(memory_format=torch.channels_last)).eval()
