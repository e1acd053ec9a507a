"""Finding the weights that `--layers` names in any open_clip encoder, and adding adapters."""

import re
from collections.abc import Iterator
from typing import Literal

from torch import nn

from adapters_lib.clip_lora.config import ClipConfig, Layer
from adapters_lib.models.lora import FrozenLinear, add_adapter

type Encoder = Literal["image", "text"]

# A packed weight has one role for each equal group of its rows.
_ATTENTION_ROLES: frozendict[str, tuple[Layer, ...]] = frozendict(
    {
        **dict.fromkeys(("in_proj", "qkv", "Wqkv"), ("q", "k", "v")),
        **dict.fromkeys(("q", "q_proj", "query"), ("q",)),
        **dict.fromkeys(("k", "k_proj", "key"), ("k",)),
        **dict.fromkeys(("v", "v_proj", "value"), ("v",)),
        "kv": ("k", "v"),
    }
)
_ATTENTION = re.compile(r"attn|attention|token_mixer", re.IGNORECASE)
_IMAGE_ENCODER = re.compile(r"^(visual\.|attn_pool)|\.vision_model\.")
_BLOCK_INDEX = re.compile(r"\.\d+\.")
# Input embeddings, and the parts that only captioning runs.
_EXCLUDED = re.compile(r"stem|embed|rel_pos|text_decoder|cross_attn|xattn")


def add_adapters(clip: nn.Module, encoder: Encoder, config: ClipConfig) -> None:
    """Add a zero update to each weight of `encoder` that has a role in `config.layers`."""
    targets = list(_iter_weights(clip, encoder))
    available = {*roles for _, _, roles in targets}
    if available.isdisjoint(config.layers):
        raise ValueError(
            f"The {encoder} encoder has no layers of type {', '.join(config.layers)}. "
            f"Pass --layers with some of {', '.join(sorted(available))}."
        )
    settings = config.rank, config.alpha, config.dropout
    for module_name, weight_name, roles in targets:
        if any(selected := [role in config.layers for role in roles]):
            add_adapter(clip, module_name, weight_name, *settings, selected)


def _iter_weights(
    clip: nn.Module, encoder: Encoder
) -> Iterator[tuple[str, str, tuple[Layer, ...]]]:
    """Yield (module_name, weight_name, roles) for the blocks and the attention pooling."""
    for module_name, module in clip.named_modules():
        is_image = bool(_IMAGE_ENCODER.search(module_name))
        in_attention = _ATTENTION.search(module_name) and ".mlp." not in module_name
        if is_image != (encoder == "image") or _EXCLUDED.search(module_name):
            continue
        if not (in_attention or _BLOCK_INDEX.search(module_name)):
            continue
        if isinstance(module, nn.Linear | FrozenLinear | nn.Conv2d):
            if getattr(module, "groups", 1) == 1:  # a depthwise kernel is already small
                roles = _ATTENTION_ROLES.get(module_name.rpartition(".")[2], ("out",))
                yield module_name, "weight", roles if in_attention else ("mlp",)
        else:  # open_clip's attention owns its input projections as bare parameters
            for name, _ in module.named_parameters(recurse=False):
                if name.endswith("_proj_weight"):
                    yield module_name, name, _ATTENTION_ROLES[name.removesuffix("_weight")]
