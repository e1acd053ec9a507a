"""The fast path for open_clip's plain transformers, which computes no unused outputs.

An encoder with any other setting runs open_clip's own code.
"""

from typing import Any, cast

import open_clip
import torch
from torch import Tensor, nn
from torch.nn import functional

from adapters_lib.models.lora import FrozenLinear

_SIZE_KEYS = frozenset({"width", "layers", "mlp_ratio", "ls_init_value"})
_IMAGE_KEYS = _SIZE_KEYS | {"image_size", "patch_size", "head_width", "patch_dropout"}
_TEXT_KEYS = _SIZE_KEYS | {"context_length", "vocab_size", "heads"}


class Attention(nn.Module):
    """open_clip's attention, with its packed q, k and v tensor split into replaceable layers."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.head_count = original.num_heads
        parts = zip(original.in_proj_weight.chunk(3), original.in_proj_bias.chunk(3), strict=True)
        self.q, self.k, self.v = (FrozenLinear(weight, bias) for weight, bias in parts)
        self.out_proj = original.out_proj

    def forward(self, x: Tensor, causal: bool, class_token_only: bool) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # once, not three times
        q, k, v = (
            part.unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for part in (self.q(x[:, :1] if class_token_only else x), self.k(x), self.v(x))
        )
        if x.is_cpu and x.dtype == torch.bfloat16 and not causal:
            # The fused kernel's backward pass would take a quarter of the encoder's time.
            attended = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v
        else:
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return cast(Tensor, self.out_proj(attended.transpose(1, 2).flatten(2)))


def enable_fast_path(clip: Any, architecture: dict[str, Any]) -> set[str]:
    """Prepare the encoders that this module implements. Return "image", "text", both or neither."""
    image_config, text_config = architecture["vision_cfg"], architecture.get("text_cfg", {})
    transformers = {}
    if isinstance(clip.visual, open_clip.transformer.VisionTransformer) and _overrides_only(
        _IMAGE_KEYS, image_config, open_clip.CLIPVisionCfg
    ):
        transformers["image"] = clip.visual.transformer
    if type(clip) is open_clip.CLIP and _overrides_only(
        _TEXT_KEYS, text_config, open_clip.CLIPTextCfg
    ):
        transformers["text"] = clip.transformer
    for transformer in transformers.values():
        for block in transformer.resblocks:
            _replace_linear_layers(block)
    return set(transformers)


def _overrides_only(keys: frozenset[str], config: dict[str, Any], defaults: type) -> bool:
    return all(key in keys or value == getattr(defaults, key) for key, value in config.items())


def _replace_linear_layers(block: Any) -> None:
    block.attn = Attention(block.attn)
    for name in ("attn.out_proj", "mlp.c_fc", "mlp.c_proj"):
        layer = block.get_submodule(name)
        block.set_submodule(name, FrozenLinear(layer.weight, layer.bias))


def get_open_clip_state(clip: nn.Module) -> dict[str, Tensor]:
    state = clip.state_dict()
    for name, module in clip.named_modules():
        for parameter_name in ("weight", "bias") if isinstance(module, Attention) else ():
            parts = [state.pop(f"{name}.{part}.{parameter_name}") for part in "qkv"]
            state[f"{name}.in_proj_{parameter_name}"] = torch.cat(parts)
    return state


def encode_images(visual: Any, images: Tensor) -> Tensor:
    """`visual(images)`, with only the class token going through the last block."""
    height, width = visual.patch_size
    # As a matrix product, whose gradient costs a fraction of the convolution's.
    patches = images.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    x = functional.linear(patches.flatten(3).flatten(1, 2), visual.conv1.weight.flatten(1))
    x = torch.cat([visual.class_embedding.expand(x.shape[0], 1, -1), x], 1)
    x = visual.ln_pre(x + visual.positional_embedding)
    *blocks, last = visual.transformer.resblocks
    for block in blocks:
        x = _run_block(block, x)
    x = _run_block(last, x, class_token_only=True)
    return cast(Tensor, visual.ln_post(x[:, 0]) @ visual.proj)


def encode_prompts(clip: Any, tokens: Tensor) -> Tensor:
    """`clip.encode_text(tokens)`, for tokens that may be truncated after their last end token."""
    x = clip.token_embedding(tokens) + clip.positional_embedding[: tokens.shape[1]]
    for block in clip.transformer.resblocks:
        x = _run_block(block, x, causal=True)
    end_features = x[torch.arange(len(x), device=x.device), tokens.argmax(1)]
    return cast(Tensor, clip.ln_final(end_features) @ clip.text_projection)


def _run_block(
    block: Any, x: Tensor, *, causal: bool = False, class_token_only: bool = False
) -> Tensor:
    attended = block.attn(block.ln_1(x), causal, class_token_only)
    x = (x[:, :1] if class_token_only else x) + block.ls_1(attended)
    return cast(Tensor, x + block.ls_2(block.mlp(block.ln_2(x))))
