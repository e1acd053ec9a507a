"""The options of `dac encoder train`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from adapters_lib.runner.options import (
    AttackSteps,
    BudgetOptions,
    Count,
    ModelInputOptions,
    Presets,
    Prompt,
    Radii,
    RecipeOptions,
    Requirement,
    Source,
    Suite,
    require_choice,
)

_LORA_LR = 1e-3


class EncoderConfig(BudgetOptions, ModelInputOptions, RecipeOptions):
    """Make any image encoder robust, on images that need no labels."""

    kind: ClassVar[str] = "encoder"
    presets: ClassVar[Presets] = frozendict(
        gpu={"steps": 2000, "batch_size": 64, "micro_batch": 64, "test_samples": 500}
    )

    preset: Literal["auto", "cpu", "gpu"] = "auto"
    """Default values that the other options override. By default the preset for the device."""

    model: Source
    """A timm or open_clip name, or a Hugging Face id or directory."""
    weights: Source | None = None
    """A state dict to start from, or an open_clip tag."""
    lora: bool = False
    """Train low-rank adapters, not all weights."""
    rank: Annotated[int, Field(gt=0, le=1024), Requirement("lora", "", bool)] = 16
    """The rank of each adapter."""
    patch_tokens: bool = False
    """Also hold the last layer's tokens, which vision-language models read."""

    method: Literal["dac", "pgd"] = "dac"
    """The curriculum, or FARE's attack at full strength on every step."""
    eps: Radii = 2 / 255
    """The budget in each norm, for pixels from 0 to 1."""
    attack_steps: AttackSteps = 3
    """The number of attack steps at full strength. For --method pgd, 10 unless given."""
    overshoot: Annotated[float, Field(ge=1, le=4), require_choice("method", "dac")] = 1.15
    """Train at this multiple of eps, which makes up for the shorter attack."""

    steps: PositiveInt = 300
    """Optimiser steps."""
    batch_size: PositiveInt = 16
    """Images per step, over all processes."""
    lr: PositiveFloat = 3e-5
    """AdamW's peak learning rate, on a cosine schedule. With --lora, 0.001 unless given."""
    weight_decay: NonNegativeFloat = 1e-4
    """Decoupled weight decay."""
    crop: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The minimum fraction of an image's area that a random crop keeps."""
    flip: bool = True
    """Flip training images at random. The target is the flipped image's own embedding."""

    prompt: Prompt = "a photo of a {}."
    """The text for each class in zero-shot accuracy, with {} for its name."""
    suite: Suite = "default"
    """The attacks of the final evaluation."""
    test_samples: Count = 32
    """The maximum number of held-out images in the final evaluation."""

    def get_dependent_defaults(self) -> dict[str, Any]:
        return super().get_dependent_defaults() | ({"lr": _LORA_LR} if self.lora else {})
