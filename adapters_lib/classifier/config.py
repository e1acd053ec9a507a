"""The options of `dac train`."""

import math
from collections.abc import Container
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from adapters_lib.runner.options import (
    AttackSteps,
    Count,
    Eps,
    ModelInputOptions,
    Presets,
    RecipeOptions,
    Requirement,
    Source,
    Suite,
    require_choice,
)

_IF_ATTACKING = require_choice("method", "dac", "pgd")
_IF_LORA = Requirement("lora", "", bool)
_IF_NO_STEPS = Requirement("steps", "left out", lambda steps: steps is None)

_MIN_DEFAULT_STEPS = 400
_SMALL_IMAGE_SIZE = 64
_SMALL_IMAGE_MICRO_BATCH = 128
_EPOCHS = frozendict(cpu=10, gpu=50)
# By (is_pretrained, has_batch_norm). Batch norm makes a network tolerate much larger updates.
_LEARNING_RATES = frozendict(
    {(False, True): 0.012, (False, False): 3e-3, (True, True): 1e-3, (True, False): 1e-4}
)
_LORA_LR = 1.5e-3


class ClassifierConfig(ModelInputOptions, RecipeOptions):
    """Train any image classifier to be robust: from timm, from Hugging Face, or your own."""

    kind: ClassVar[str] = "classifier"
    presets: ClassVar[Presets] = frozendict(gpu={"test_samples": "all"})

    preset: Literal["auto", "cpu", "gpu"] = "auto"
    """Default values that the other options override. By default the preset for the device."""
    micro_batch: PositiveInt = 32
    """The maximum number of images per forward pass. Up to 64 px, 128 unless given."""

    model: Source
    """A timm name, a Hugging Face id or directory, or module:function, given the class count."""
    weights: Source | None = None
    """A state dict to start from, as safetensors or from torch.save."""
    from_scratch: bool = False
    """Start a timm or Hugging Face architecture from random weights."""
    lora: bool = False
    """Train only low-rank adapters and the head."""
    rank: Annotated[int, Field(gt=0, le=1024), _IF_LORA] = 16
    """The rank of each adapter."""

    method: Literal["dac", "pgd", "clean"] = "dac"
    """The curriculum, or a baseline: the attack at full strength, or no attack."""
    eps: Eps = 8 / 255
    """The L-infinity budget, in pixels from 0 to 1."""
    attack: Annotated[str, _IF_ATTACKING] = "pgd"
    """pgd is dac's own. Or a torchattacks class, such as PGD, APGD or CW."""
    attack_steps: Annotated[AttackSteps | None, _IF_ATTACKING] = None
    """The attack's full strength. By default 10 for pgd, and a torchattacks class's own."""
    objective: Annotated[Literal["at", "trades", "mart"], _IF_ATTACKING] = "at"
    """Cross-entropy on attacked images, or a loss that also takes the clean ones."""
    beta: Annotated[NonNegativeFloat, require_choice("objective", "trades", "mart")] = 6.0
    """The weight of the divergence between clean and attacked predictions."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The probability mass that each label spreads over all classes."""

    steps: PositiveInt | None = None
    """Optimiser steps. By default 10 epochs (cpu preset) or 50 (gpu), and at least 400 steps."""
    epochs: Annotated[PositiveFloat | None, _IF_NO_STEPS] = None
    """The length of training, in passes over the training images."""
    batch_size: PositiveInt | None = None
    """Images per step, over all processes. By default 128, or 32 for a pretrained model."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon on the hidden weights and AdamW on the rest, or AdamW on all."""
    lr: PositiveFloat | None = None
    """The peak learning rate. By default from 0.0001 to 0.012, by the model: see docs/train.md."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled weight decay."""
    average: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The window of the weight average, as a fraction of the steps. 0 turns it off."""
    awp: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """The size of the weight perturbation, relative to each weight. 0 turns it off."""
    crop: Annotated[float, Field(gt=0, le=1)] | None = None
    """The minimum fraction of the area in a random crop. By default 0.5, or 1 up to 64 px."""
    shift: Annotated[int, Field(ge=0)] | None = None
    """The maximum random translation in pixels. By default 1/16 of the size, up to 64 px."""
    flip: bool | None = None
    """Flip training images at random. By default on, if a test on the images allows it."""
    augment: bool | None = None
    """Apply TrivialAugment. By default on for a pretrained model over 64 px, if a test allows."""

    validation_share: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    """The fraction held out to select a checkpoint, without a val split. 0 keeps the last."""
    suite: Suite = "default"
    """The attacks of the final evaluation."""
    test_samples: Count = 500
    """The maximum number of test images in the final evaluation."""

    def resolve_defaults(
        self,
        image_count: int,
        image_size: int,
        is_pretrained: bool,
        has_batch_norm: bool,
        explicit_names: Container[str],
    ) -> Self:
        """Fill the options whose defaults depend on the model and the data."""
        is_small = image_size <= _SMALL_IMAGE_SIZE
        defaults: dict[str, Any] = {
            "batch_size": 32 if is_pretrained else 128,
            "lr": _LORA_LR if self.lora else _LEARNING_RATES[is_pretrained, has_batch_norm],
            "crop": 1.0 if is_small else 0.5,
            "shift": image_size // 16 if is_small else 0,
            "image_size": image_size,
            # Fine-tuning soon memorises its images. None leaves it to the test on the images.
            "augment": None if is_pretrained and not is_small else False,
        }
        batch_size = min(self.batch_size or defaults["batch_size"], image_count)
        steps = math.ceil((self.epochs or _EPOCHS[self.preset]) * image_count / batch_size)
        defaults["steps"] = steps if self.epochs else max(steps, _MIN_DEFAULT_STEPS)
        changes = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        if is_small and "micro_batch" not in explicit_names:
            changes["micro_batch"] = _SMALL_IMAGE_MICRO_BATCH
        return self.model_copy(update=changes)
