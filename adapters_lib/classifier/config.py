"""The options of `dac train`."""

import math
from collections.abc import Container
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from adapters_lib.runner.options import (
    SMALL_IMAGE_SIZE,
    AttackSteps,
    BudgetOptions,
    Count,
    ModelInputOptions,
    Presets,
    RecipeOptions,
    Requirement,
    Source,
    Suite,
    UnitInterval,
    get_default_eps,
    require_choice,
    require_positive,
)

_IF_ATTACKING = require_choice("method", "dac", "pgd")
_IF_LORA = Requirement("lora", "", bool)
_IF_NO_STEPS = Requirement("steps", "left out", lambda steps: steps is None)

_MIN_DEFAULT_STEPS = 400
_SMALL_IMAGE_MICRO_BATCH = 128
_EPOCHS = frozendict(cpu=10, gpu=50)
# By (is_pretrained, has_batch_norm). Batch norm makes a network tolerate much larger updates.
_LEARNING_RATES = frozendict(
    {(False, True): 0.012, (False, False): 3e-3, (True, True): 1e-3, (True, False): 1e-4}
)
_LORA_LR = 1.5e-3
_SGD_LEARNING_RATES = frozendict({False: 0.1, True: 0.01})  # by is_pretrained
_SGD_WEIGHT_DECAY = 5e-4

# The papers' settings for CIFAR-10.
_SGD = frozendict(
    **{"method": "pgd", "optimizer": "sgd", "lr": 0.1, "weight_decay": 2e-4, "schedule": "step"},
    **{"batch_size": 128, "average": 0, "awp": 0, "augment": False, "validation_share": 0},
)
_PAPER_PRESETS: Presets = frozendict(
    {
        "madry": _SGD | {"attack_steps": 7, "epochs": 205},
        "trades": _SGD | {"objective": "trades", "epochs": 100, "milestones": (0.75, 0.9)},
        "mart": _SGD | {"objective": "mart", "epochs": 100, "milestones": (0.75, 0.9)},
        "awp": _SGD
        | {"awp": 0.005, "awp_gradient": "current", "epochs": 200, "weight_decay": 5e-4},
        "n-fgsm": _SGD
        | {"method": "n-fgsm", "schedule": "cyclic", "lr": 0.2, "epochs": 30, "weight_decay": 5e-4},
    }
)


class ClassifierConfig(BudgetOptions, ModelInputOptions, RecipeOptions):
    """Train any image classifier to be robust: from timm, from Hugging Face, or your own."""

    kind: ClassVar[str] = "classifier"
    presets: ClassVar[Presets] = frozendict(_PAPER_PRESETS, gpu={"test_samples": "all"})

    preset: Literal["auto", "cpu", "gpu", "madry", "trades", "mart", "awp", "n-fgsm"] = "auto"
    """Default values that the other options override: the device's, or a paper's baseline."""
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

    extra_data: Source | None = None
    """More labelled images, such as generated ones, to train on and never to validate or test."""
    extra_ratio: Annotated[float, Field(gt=0, lt=1), Requirement("extra_data", "", bool)] = 0.5
    """The fraction of each batch that --extra-data gives."""

    method: Literal["dac", "pgd", "n-fgsm", "clean"] = "dac"
    """The curriculum, full strength, N-FGSM or no attack. The weight update stays the same."""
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
    optimizer: Literal["muon", "adamw", "sgd"] = "muon"
    """Muon on the hidden weights and AdamW on the rest, AdamW, or SGD with momentum 0.9."""
    schedule: Literal["cosine", "step", "cyclic"] = "cosine"
    """The learning rate: a cosine, a tenth at each milestone, or a linear rise and fall."""
    milestones: Annotated[tuple[UnitInterval, ...], require_choice("schedule", "step")] = (
        0.5,
        0.75,
    )
    """Fractions of the steps."""
    lr: PositiveFloat | None = None
    """The peak learning rate. By default chosen by the model and optimiser: see docs/train.md."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled weight decay. For SGD it is an L2 penalty, of 0.0005 unless given."""
    average: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The window of the weight average, as a fraction of the steps. 0 turns it off."""
    awp: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """The size of the weight perturbation, relative to each weight. 0 turns it off."""
    awp_gradient: Annotated[Literal["previous", "current"], require_positive("awp")] = "previous"
    """Perturb along the last step's gradient, which is free, or a new one, as the paper does."""
    crop: Annotated[float, Field(gt=0, le=1)] | None = None
    """The minimum fraction of the area in a random crop. By default 0.5, or 1 up to 64 px."""
    shift: Annotated[int, Field(ge=0)] | None = None
    """The largest random shift in pixels. Up to 64 px, 1/16 of the size, or 1/8 for a paper."""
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

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.method == "n-fgsm" and self.norm != "linf":
            raise ValueError("N-FGSM is an L-infinity attack. Remove --norm, or pass --method dac")
        return self

    def get_dependent_defaults(self) -> dict[str, Any]:
        if self.preset in _PAPER_PRESETS:  # their learning rate is SGD's
            return (
                {"lr": None}
                if self.optimizer != "sgd" and "optimizer" in self.model_fields_set
                else {}
            )
        decay = {"weight_decay": _SGD_WEIGHT_DECAY} if self.optimizer == "sgd" else {}
        return super().get_dependent_defaults() | decay

    def resolve_defaults(
        self,
        image_count: int,
        image_size: int,
        is_pretrained: bool,
        has_batch_norm: bool,
        explicit_names: Container[str],
    ) -> Self:
        """Fill the options whose defaults depend on the model and the data."""
        is_small = image_size <= SMALL_IMAGE_SIZE
        lr = _LORA_LR if self.lora else _LEARNING_RATES[is_pretrained, has_batch_norm]
        defaults: dict[str, Any] = {
            "batch_size": 32 if is_pretrained else 128,
            "lr": _SGD_LEARNING_RATES[is_pretrained] if self.optimizer == "sgd" else lr,
            "eps": get_default_eps(image_size),
            "crop": 1.0 if is_small else 0.5,
            "shift": image_size // (8 if self.preset in _PAPER_PRESETS else 16) if is_small else 0,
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
