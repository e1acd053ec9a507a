"""The pretrained model of a CLIP run, in open_clip's format or in transformers'."""

from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.models.clip import backbone, sources
from adapters_lib.models.encoders import ImageEncoder, load_encoder
from adapters_lib.runner.options import ModelInputOptions


class _TransformersClip(nn.Module):
    """A dual encoder of transformers, with the members of an open_clip model that dac uses."""

    def __init__(self, encoder: ImageEncoder) -> None:
        super().__init__()
        self.encoder, self.encode_text = encoder, encoder.encode_text
        self.logit_scale = encoder.network.logit_scale
        self.logit_bias = getattr(encoder.network, "logit_bias", None)

    def encode_image(self, x: Tensor, normalize: bool) -> Tensor:
        return self.encoder.encode(x, with_tokens=False)[0]


class _TransformersBackbone(backbone.Backbone):
    @cached_property
    def transform(self) -> Any:
        return self.clip.encoder.transform

    def save(self, directory: Path, state: dict[str, Tensor]) -> None:
        self.clip.encoder.export(directory)


def load_pretrained(
    config: ClipConfig, moved_weights: str | None = None, is_stored: bool = False
) -> backbone.Backbone:
    if not sources.is_transformers_name(name := moved_weights or config.weights):
        return backbone.load_backbone(config.model, config.weights, moved_weights, is_stored)
    encoder: Any = load_encoder(name, None, ModelInputOptions())
    if not (encoder.tokenizer and hasattr(encoder.network, "logit_scale")):
        raise ValueError(f"{name} has no text encoder. Use `dac encoder train` or `dac train`.")
    return _TransformersBackbone(_TransformersClip(encoder), {}, encoder.tokenizer)
