"""Pretrained image encoders of timm, transformers and open_clip, behind one interface."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
lazy import transformers

from adapters_lib import models
from adapters_lib.models import wrapping
from adapters_lib.models.checkpoints import Checkpoint
from adapters_lib.models.image_model import ImageModel
from adapters_lib.runner.options import ModelInputOptions
lazy from adapters_lib.models import hugging_face
lazy from adapters_lib.models.clip import backbone, sources


class ImageEncoder(ImageModel):
    """Maps images in [0, 1] to embeddings. `network` is the whole model, as its library loads it.

    Attributes:
        source: What builds and saves `network`.
        tokenizer: Maps prompts to token ids, if the model has a text encoder.
    """

    source: Any
    tokenizer: Any = None
    class_names: Sequence[str] = ()

    def train(self, mode: bool = True) -> Self:
        """Batch norms keep their statistics and dropout stays off, as in the original."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.encode(self.normalize_images(images), with_tokens=False)[0]

    def encode(self, x: Tensor, with_tokens: bool) -> tuple[Tensor, Any]:
        """Return the embeddings of normalised images and, if asked, their last layer's features."""
        raise NotImplementedError

    def encode_text(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def export(self, directory: Path) -> None:
        """Write the files that the original's stock call opens."""
        self.source.export(self, None, directory)


class TimmEncoder(ImageEncoder):
    def encode(self, x: Tensor, with_tokens: bool) -> tuple[Tensor, Any]:
        network: Any = self.network
        features = network.forward_features(x)
        return network.forward_head(features, pre_logits=True), features


class TransformersEncoder(ImageEncoder):
    def encode(self, x: Tensor, with_tokens: bool) -> tuple[Tensor, Any]:
        network: Any = self.network
        if hasattr(network, "get_image_features"):
            output = network.get_image_features(pixel_values=x, **self.arguments)
        else:  # a classifier's backbone, unless a projection follows it
            module = network if hasattr(network, "visual_projection") else network.base_model
            output = module(pixel_values=x, **self.arguments)
        tokens = output["last_hidden_state"]
        embeddings = output.get("image_embeds", output.get("pooler_output"))
        return (tokens[:, 0] if embeddings is None else embeddings.flatten(1)), tokens

    def encode_text(self, tokens: Tensor) -> Tensor:
        network: Any = self.network
        features: Tensor = network.get_text_features(
            **self.tokenizer.to_inputs(tokens)
        ).pooler_output
        return features

    def export(self, directory: Path) -> None:
        super().export(directory)
        if self.tokenizer:
            self.tokenizer.library_tokenizer.save_pretrained(directory)


class OpenClipEncoder(ImageEncoder):
    def encode(self, x: Tensor, with_tokens: bool) -> tuple[Tensor, Any]:
        clip: Any = self.network
        if not with_tokens:
            return clip.encode_image(x, normalize=False), None
        output = clip.visual.forward_intermediates(x, indices=1)
        return output["image_features"], output["image_intermediates"][0]

    def encode_text(self, tokens: Tensor) -> Tensor:
        return self.network.encode_text(tokens)  # type: ignore[no-any-return,operator]

    def export(self, directory: Path) -> None:
        self.source.save(directory, self.network.state_dict())


class _Tokenizer:
    """A transformers tokenizer, which pads every prompt to the text encoder's length."""

    def __init__(self, name: str, length: int) -> None:
        with hugging_face.translate_errors(name):
            self.library_tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
        self._length = length

    def __call__(self, prompts: list[str]) -> Tensor:
        options = {"padding": "max_length", "max_length": self._length, "truncation": True}
        return torch.tensor(self.library_tokenizer(prompts, **options)["input_ids"])

    def to_inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        tokenizer = self.library_tokenizer
        # CLIP pads with its end token, which must stay visible, and SigLIP takes no mask.
        if (
            tokenizer.pad_token_id == tokenizer.eos_token_id
            or "attention_mask" not in tokenizer.model_input_names
        ):
            return {"input_ids": tokens}
        return {"input_ids": tokens, "attention_mask": tokens != tokenizer.pad_token_id}


def load_encoder(
    name: str, weights: str | None, options: ModelInputOptions, moved_weights: str | None = None
) -> ImageEncoder:
    """Load the model `name`. `moved_weights` is the present path of its weights or directory."""
    if sources.is_open_clip_name(name):
        return _load_open_clip_encoder(name, weights, options, moved_weights)
    if moved_weights and Path(moved_weights).is_dir():
        name, moved_weights = moved_weights, None
    source = models.find_source(name)
    if source.library == "function":
        raise ValueError(f"--model {name} must be a model of timm, transformers or open_clip.")
    if source.library == "transformers":
        source = hugging_face.TransformersEncoderSource(source.name)
    checkpoint = Checkpoint(path) if (path := moved_weights or weights) else None
    network: Any = source.create_network(None, options.image_size, pretrained=not checkpoint)
    encoder_class = TimmEncoder if source.library == "timm" else TransformersEncoder
    model_input = wrapping.resolve_input(source, network, options, None)
    encoder = model_input.wrap_network(source, network, encoder_class)
    encoder.source = source
    if checkpoint:
        wrapping.load_checkpoint(source, encoder, checkpoint, options)
    if hasattr(network, "get_text_features"):
        encoder.tokenizer = _Tokenizer(
            source.name, network.config.text_config.max_position_embeddings
        )
    return encoder.requires_grad_(False).eval()


def _load_open_clip_encoder(
    name: str, weights: str | None, options: ModelInputOptions, moved_weights: str | None
) -> ImageEncoder:
    if options.image_size or options.resize or options.mean or options.std:
        raise ValueError(
            "open_clip's config sets the preprocessing. Remove --image-size, --resize, --mean "
            "and --std."
        )
    pretrained = backbone.load_backbone(*sources.resolve_names(name, weights), moved_weights)
    encoder = OpenClipEncoder(pretrained.clip, pretrained.transform.library.input_format)
    encoder.source, encoder.tokenizer = pretrained, pretrained.tokenizer
    encoder.transform = pretrained.transform
    return encoder.eval()
