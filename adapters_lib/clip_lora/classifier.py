"""Any open_clip model as a classifier of [0, 1] images, with LoRA in its encoders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from adapters_lib.clip_lora import encoders, layers
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.models import lora
from adapters_lib.models.clip.backbone import Backbone, Tokenizer

_PROMPT_BATCH_SIZE = 256


class ClipClassifier(nn.Module):
    """Logits are the scaled cosines between an image and each class's prompt."""

    mean: Tensor
    std: Tensor
    tokens: Tensor
    cached_text_features: Tensor | None

    def __init__(self, backbone: Backbone, class_names: Sequence[str], prompt: str) -> None:
        super().__init__()
        self.clip, self.backbone = backbone.clip, backbone
        self.transform, architecture = backbone.transform, backbone.architecture
        self.class_names, self.image_size = list(class_names), self.transform.size
        self._fast_encoders = (
            encoders.enable_fast_path(self.clip, architecture) if architecture else set()
        )
        for name in ("mean", "std"):
            values = torch.tensor(
                getattr(backbone.transform.library.input_format, name), dtype=torch.float32
            )
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)
        tokens = _tokenize(class_names, prompt, backbone.tokenizer)
        if "text" in self._fast_encoders:  # whose mask is causal: drop the padding
            tokens = tokens[:, : int(tokens.argmax(1).max()) + 1]
        self.register_buffer("tokens", tokens, persistent=False)
        self.register_buffer("cached_text_features", None, persistent=False)
        self._text_is_trainable = self._is_frozen = False

    def add_adapters(self, config: ClipConfig) -> None:
        """Add trainable adapters, initialised to a zero update."""
        for encoder in ("image", "text"):
            if config.encoders in (encoder, "both"):
                layers.add_adapters(self.clip, encoder, config)
        self._text_is_trainable, self.cached_text_features = config.encoders != "image", None

    @torch.no_grad()
    def scale_update(self, factor: float) -> None:
        """Multiply the learned update by `factor`, interpolating towards the pretrained weights."""
        for adapter in lora.list_adapters(self):
            adapter.lora_B.mul_(factor)

    def merge_adapters(self) -> None:
        """Fold the adapters into the weights, and encode the prompts, which are now constant."""
        lora.merge_adapters(self.eval().clip)
        self._text_is_trainable, self.cached_text_features = False, None
        self._get_text_features()

    def train(self, mode: bool = True) -> Self:
        """Set the adapters' mode. The backbone's batch norms and dropout stay in eval mode."""
        super().train(False)
        self.training = mode
        for adapter in lora.list_adapters(self):
            adapter.train(mode)
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_logits(self.compute_features(images))

    def compute_features(self, images: Tensor) -> Tensor:
        if images.shape[1:] != (3, self.image_size, self.image_size):
            raise ValueError(
                f"The model takes N x 3 x {self.image_size} x {self.image_size} images, "
                f"not {tuple(images.shape)}. Resize and crop them first."
            )
        images = (images - self.mean) / self.std
        if "image" in self._fast_encoders:
            return encoders.encode_images(self.clip.visual, images)
        return cast(Tensor, self.clip.encode_image(images, normalize=False))

    @torch.no_grad()
    def compute_pretrained_features(self, images: Tensor) -> Tensor:
        with lora.disable_adapters(self):
            return self.compute_features(images)

    def compute_logits(self, features: Tensor) -> Tensor:
        text, bias = self._get_text_features(), self.clip.logit_bias
        # In bf16, logits near 30 have a resolution of 1/8.
        with torch.autocast(features.device.type, enabled=False):
            image = functional.normalize(features.to(text.dtype), dim=1)
            logits = self.clip.logit_scale.exp() * image @ text.T
            return cast(Tensor, logits if bias is None else logits + bias)

    @contextmanager
    def while_frozen(self) -> Iterator[None]:
        was_frozen, self._is_frozen = self._is_frozen, True
        try:
            yield
        finally:
            self._is_frozen = was_frozen
            if self._text_is_trainable and not was_frozen:
                self.cached_text_features = None

    def _get_text_features(self) -> Tensor:
        if self._text_is_trainable and not self._is_frozen:
            return self._encode_text()
        if self.cached_text_features is None:
            if torch.compiler.is_exporting():  # a fake tensor must not enter the cache
                return self._encode_text()
            device_type = self.tokens.device.type
            autocast = self._text_is_trainable and torch.is_autocast_enabled(device_type)
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(
                    device_type, torch.get_autocast_dtype(device_type), enabled=autocast
                ),
            ):
                self.cached_text_features = self._encode_text()
        return self.cached_text_features

    def _encode_text(self) -> Tensor:
        batches = self.tokens.split(_PROMPT_BATCH_SIZE)
        if "text" in self._fast_encoders:
            features = [encoders.encode_prompts(self.clip, tokens) for tokens in batches]
        else:
            features = [self.clip.encode_text(tokens) for tokens in batches]
        return functional.normalize(torch.cat(features).to(self.mean.dtype), dim=1)


def _tokenize(class_names: Sequence[str], prompt: str, tokenizer: Tokenizer) -> Tensor:
    tokens = tokenizer([prompt.replace("{}", name.replace("_", " ")) for name in class_names])
    name_by_tokens: dict[tuple[int, ...], str] = {}
    for name, row in zip(class_names, tokens.tolist(), strict=True):
        if tuple(row) in name_by_tokens:
            raise ValueError(
                f"The classes {name_by_tokens[tuple(row)]!r} and {name!r} get the same prompt, "
                "so CLIP cannot distinguish them. Rename one, or shorten the prompt."
            )
        name_by_tokens[tuple(row)] = name
    return tokens
