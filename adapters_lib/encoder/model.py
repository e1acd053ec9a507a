"""A trainable encoder beside its frozen original, new or from a run."""

import copy

import torch
from torch import Tensor, nn

from adapters_lib.encoder.config import EncoderConfig
from adapters_lib.models import lora, wrapping
from adapters_lib.models.encoders import ImageEncoder, load_encoder
from adapters_lib.runner import storage

WEIGHTS_FILE = "encoder.safetensors"


def copy_for_training(original: ImageEncoder, config: EncoderConfig) -> ImageEncoder:
    """Return a copy that trains the weights on which the embedding depends, or their adapters.

    It shares all other weights with `original`, such as those of a text encoder or a head.
    """
    wrapping.run_example(original)
    wrapping.select_memory_format(original)
    parameters = [*original.requires_grad_().parameters()]
    with torch.enable_grad():
        total = original(original.create_example()).sum()
    gradients = torch.autograd.grad(total, parameters, allow_unused=True)
    used = {p for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None}
    shared = [
        p for p in original.requires_grad_(False).parameters() if config.lora or p not in used
    ]
    encoder = copy.deepcopy(
        original,
        {
            id(item): item
            for item in (*shared, original.tokenizer, original.source, original.transform)
        },
    )
    for name, parameter in original.named_parameters():
        module_name, _, weight_name = name.rpartition(".")
        is_layer = not isinstance(original.get_submodule(module_name), nn.Embedding)
        if parameter in used and not config.lora:
            encoder.get_parameter(name).requires_grad_()
        elif parameter in used and is_layer and name.endswith("weight") and parameter.ndim > 1:
            lora.add_adapter(encoder, module_name, weight_name, config.rank)
    return encoder


def compute_features(encoder: ImageEncoder, images: Tensor, with_tokens: bool) -> Tensor:
    """Return rows whose squared distance is the embedding's, plus any token's on average."""
    embeddings, tokens = encoder.encode(encoder.normalize_images(images), with_tokens)
    if not with_tokens:
        return embeddings.float()
    scale = (embeddings.shape[1] / tokens[0].numel()) ** 0.5
    return torch.cat([embeddings, tokens.flatten(1) * scale], 1).float()


def load_encoders(run: storage.Run, weights: str | None) -> tuple[ImageEncoder, ImageEncoder]:
    """Return (the run's trained encoder, the original)."""
    config, path = EncoderConfig.parse(run.manifest.config), run.folder / WEIGHTS_FILE
    state = storage.load_tensors(path)
    original = load_encoder(config.model, config.weights, config, weights)
    run.check_weights(storage.compute_weights_fingerprint(original))
    encoder = copy_for_training(original, config)
    storage.restore_trainable_state(encoder, state, path)
    lora.merge_adapters(encoder.eval())
    return encoder.requires_grad_(False), original
