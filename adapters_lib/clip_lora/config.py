"""The options of `dac clip train`."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from adapters_lib.runner.options import (
    AttackSteps,
    BudgetOptions,
    Count,
    Presets,
    Prompt,
    Radii,
    RecipeOptions,
    Requirement,
    Seed,
    Source,
    Suite,
    UnitInterval,
    require_choice,
    require_positive,
)

Layer = Literal["q", "k", "v", "out", "mlp"]

_IF_TRAINING = require_choice("method", "dac", "clean", "pgd")
_IF_ATTACKING = require_choice("method", "dac", "pgd")
_IF_CURRICULUM = require_choice("method", "dac")
_IF_NO_ARCHITECTURE_FILE = Requirement(
    "weights",
    "as a tag or a file",
    lambda weights: not Path(weights, "open_clip_config.json").expanduser().is_file(),
)


class ClipConfig(BudgetOptions, RecipeOptions):
    """Make any CLIP model robust, by training LoRA adapters on your images."""

    kind: ClassVar[str] = "clip"
    presets: ClassVar[Presets] = frozendict(
        {
            "cpu without bf16": {"steps": 180, "test_samples": 32},
            "gpu": {"batch_size": 64, "attack_steps": 10, "test_samples": "all"},
            "gpu on cuda": {"micro_batch": 64},
            "tecoa": {
                **{"method": "pgd", "attack_steps": 10, "beta": 0},
                **{"keep": 1, "overshoot": 1, "augment": False},
            },
            "paper": {
                **{"encoders": "both", "layers": ("q", "k", "v"), "rank": 2, "dropout": 0.25},
                **{"steps": 500, "batch_size": 128, "lr": 2e-4, "warm_up": 0, "clip_norm": 0},
                **{"crop": 0.08, "beta": 1, "attack_steps": 10, "rule": "paper", "eps_ramp": 0},
                **{"anchor": "adapted", "overshoot": 1, "keep": 1, "augment": False},
                **{"shots": 4, "suite": "pgd20", "test_samples": "all"},
            },
        }
    )

    preset: Literal["auto", "cpu", "gpu", "paper", "tecoa"] = "auto"
    """Default values that the other options override: the device's, DAC-LoRA's or TeCoA's."""
    seed: Annotated[Seed, _IF_TRAINING] = 0
    """Seeds image sampling, adapter initialisation, batch order and the attacks' random starts."""
    replay: Annotated[bool, _IF_TRAINING] = False
    """On an NVIDIA GPU, replay each step as CUDA graphs. See docs/scaling.md."""
    save_every: Annotated[NonNegativeFloat, _IF_TRAINING] = 30
    """Seconds between checkpoints."""
    log_with: Annotated[tuple[str, ...], _IF_TRAINING] = ()
    """Accelerate trackers for each step's statistics, such as tensorboard or wandb."""

    method: Literal["dac", "clean", "pgd", "zero-shot"] = "dac"
    """The curriculum, or a baseline: no attack, a fixed full-strength attack, or no training."""
    model: Annotated[str, _IF_NO_ARCHITECTURE_FILE] = "ViT-B-32"
    """An open_clip architecture, or hf-hub:NAME, or a transformers id or directory."""
    weights: Source = "openai"
    """A tag, a file, or a directory with open_clip_config.json. For a model with one tag, that."""
    prompt: Prompt = "a photo of a {}."
    """The text for each class, with {} for its name."""
    shots: Annotated[Count, _IF_TRAINING] = "all"
    """Training images per class, or all."""

    extra_data: Annotated[
        Path | None, _IF_ATTACKING, require_choice("encoders", "image", "both")
    ] = None
    """A directory of unlabelled images. Each step also holds a batch of their embeddings."""

    encoders: Annotated[Literal["image", "text", "both"], _IF_TRAINING] = "image"
    """Which encoders get adapters."""
    layers: Annotated[tuple[Layer, ...], Field(min_length=1), _IF_TRAINING] = (
        "q",
        "k",
        "v",
        "out",
        "mlp",
    )
    """Which layers of each block get adapters. Convolutions count as mlp."""
    rank: Annotated[int, Field(gt=0, le=1024), _IF_TRAINING] = 16
    """The rank of each adapter."""
    alpha: Annotated[PositiveFloat, _IF_TRAINING] = 1.0
    """Adapters are scaled by alpha / sqrt(rank)."""
    dropout: Annotated[float, Field(ge=0, lt=1), _IF_TRAINING] = 0.0
    """Dropout on the adapters' inputs."""

    eps: Radii = 2 / 255
    """The budget in each norm, for pixels from 0 to 1."""
    overshoot: Annotated[float, Field(ge=1, le=4), _IF_CURRICULUM] = 2.0
    """While most attacked training images are correct, eps grows up to this multiple."""
    attack: Annotated[
        Literal["pgd", "torchattacks-pgd", "torchattacks-cw", "torchattacks-ead"], _IF_ATTACKING
    ] = "pgd"
    """The training attack. C&W and EAD are projected into the budget."""
    attack_steps: Annotated[AttackSteps, _IF_ATTACKING] = 2
    """The number of attack steps at full strength. For --method pgd, 10 unless given."""
    rule: Annotated[Literal["default", "paper"], _IF_CURRICULUM] = "default"
    """Checks against the full attack, or absolute FOSC with a threshold that decays to zero."""
    c_max: Annotated[NonNegativeFloat, require_choice("rule", "paper")] = 0.1
    """The paper rule's initial threshold, on the FOSC of the batch's mean loss."""
    eps_ramp: Annotated[UnitInterval | None, _IF_CURRICULUM] = None
    """Grow eps linearly over this fraction of the steps. By default the rule controls eps."""
    beta: Annotated[
        NonNegativeFloat, _IF_ATTACKING, require_choice("encoders", "image", "both")
    ] = 10.0
    """The weight of the cosine loss between clean and attacked features."""
    anchor: Annotated[Literal["pretrained", "adapted"], require_positive("beta")] = "pretrained"
    """Which model gives the clean features. The paper's is the adapted one."""

    steps: Annotated[PositiveInt, _IF_TRAINING] = 500
    """Optimiser steps. The cpu preset takes fewer without bf16."""
    batch_size: Annotated[PositiveInt, _IF_TRAINING] = 16
    """Images per step, over all processes."""
    optimizer: Annotated[Literal["adamw", "muon"], _IF_TRAINING] = "adamw"
    """The adapters' optimiser."""
    lr: Annotated[PositiveFloat, _IF_TRAINING] = 1.5e-3
    """The peak learning rate, which decays on a cosine schedule."""
    warm_up: Annotated[UnitInterval, _IF_TRAINING] = 0.05
    """The fraction of the steps for the learning rate's warm-up."""
    weight_decay: Annotated[NonNegativeFloat, _IF_TRAINING] = 0.01
    """The decoupled weight decay."""
    clip_norm: Annotated[NonNegativeFloat, _IF_TRAINING] = 1.0
    """The maximum gradient norm, or 0 for no clipping."""
    average: Annotated[UnitInterval, _IF_TRAINING] = 0.0
    """Average the adapters over this last fraction of the steps, or 0 for no averaging."""
    awp: Annotated[UnitInterval, _IF_TRAINING] = 0.0
    """The adversarial weight perturbation, relative to each matrix's norm, or 0 for none."""
    keep: Annotated[float, Field(gt=0, le=1), _IF_TRAINING] = 0.85
    """The fraction of the trained update to keep. Less than 1 recovers clean accuracy."""
    crop: Annotated[float, Field(gt=0, le=1), _IF_TRAINING] = 0.3
    """The minimum fraction of an image's area that a random crop keeps."""
    flip: Annotated[bool | None, _IF_TRAINING] = None
    """Flip training images at random. By default on, if a test on the images allows it."""
    augment: Annotated[bool | None, _IF_TRAINING] = None
    """Apply TrivialAugment to training images. By default on, if a test on the images allows it."""

    suite: Suite = "default"
    """The attacks of the final evaluation."""
    test_samples: Count = 100
    """The maximum number of test images in the final evaluation."""

    def get_dependent_defaults(self) -> dict[str, Any]:
        if self.attack in ("torchattacks-cw", "torchattacks-ead"):
            return {"attack_steps": 50}
        return super().get_dependent_defaults()
