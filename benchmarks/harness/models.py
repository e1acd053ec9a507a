"""Small networks to train, and the recipes' models with random weights, which need no download."""

from typing import Any

from torch import Tensor, nn
lazy import open_clip
lazy import timm

from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.d3.config import AdapterName, D3Config
from adapters_lib.runner.training.networks import build_conv_block, build_small_cnn
lazy from adapters_lib.clip_lora import classifier
lazy from adapters_lib.d3.adapter_setup import build_adapter
lazy from adapters_lib.d3.model.backbone import Backbone
lazy from adapters_lib.d3.model.system import D3
lazy from adapters_lib.models.clip import backbone

CLASSES = [f"thing {index}" for index in range(10)]
CLIP_DEFAULTS = ClipConfig.parse({"data": "", "out": ""})
D3_DEFAULTS = D3Config.parse({"data": "", "out": ""})


class _ResidualBlock(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x.add(super().forward(x))


def build_small_resnet(channels: int, class_count: int) -> nn.Module:
    return nn.Sequential(
        build_conv_block(channels, 16, stride=2),
        _ResidualBlock(build_conv_block(16, 16), build_conv_block(16, 16)),
        build_conv_block(16, 32, stride=2),
        _ResidualBlock(build_conv_block(32, 32), build_conv_block(32, 32)),
        nn.AdaptiveAvgPool2d(8),
        nn.Flatten(),
        nn.Linear(32 * 64, class_count),
    )


NETWORKS = frozendict(small_cnn=build_small_cnn, small_resnet=build_small_resnet)


def get_clip_architecture(depth: int) -> dict[str, Any]:
    """Return open_clip's ViT-B/32 with `depth` blocks. The real model has 12."""
    architecture: dict[str, Any] = open_clip.get_model_config("ViT-B-32-quickgelu")
    architecture["vision_cfg"]["layers"] = architecture["text_cfg"]["layers"] = depth
    return architecture


def build_stock_clip(depth: int) -> Any:
    clip = open_clip.CLIP(**get_clip_architecture(depth)).requires_grad_(False).eval()
    clip.visual.preprocess_cfg = vars(open_clip.transform.PreprocessCfg())
    return clip


def build_adapted_clip(depth: int) -> nn.Module:
    pretrained = backbone.Backbone(
        build_stock_clip(depth), get_clip_architecture(depth), open_clip.tokenize
    )
    model = classifier.ClipClassifier(pretrained, CLASSES, CLIP_DEFAULTS.prompt)
    model.add_adapters(CLIP_DEFAULTS)
    return model


def build_d3_adapter() -> nn.Module:
    shared = Backbone(timm.create_model("resnet18"), "imagenet")
    return build_adapter("ra-ce", shared, len(CLASSES), D3_DEFAULTS)


def build_d3_system(names: tuple[AdapterName, ...], stem: str) -> D3:
    config = D3_DEFAULTS.model_copy(update={"adapters": names})
    shared = Backbone(timm.create_model("resnet18"), stem)
    return D3({n: build_adapter(n, shared, len(CLASSES), config) for n in names}, config, CLASSES)
