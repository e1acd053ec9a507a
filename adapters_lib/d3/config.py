"""The options of `dac d3 train` and `dac d3 recalibrate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from adapters_lib.runner.options import (
    AttackSteps,
    BudgetOptions,
    Count,
    Eps,
    HardwareOptions,
    Options,
    Presets,
    RecipeOptions,
    Requirement,
    RunOptions,
    Source,
    Suite,
    TableOptions,
    UnitInterval,
    get_default_eps,
    require_choice,
    require_positive,
)

AdapterName = Literal["ca-ce", "ca-rce", "ra-ce", "ra-rce"]
OnReject = Literal["raise", "nan", "answer"]
SystemAttack = Literal[
    "transfer",
    "adaptive",
    "detector-aware",
    "selective",
    "orthogonal",
    "consensus",
    "routing",
    "cw",
    "ead",
]
Quantile = Annotated[float, Field(gt=0, lt=1)]

_PAPER_ROLE_PREFERENCES = (
    ("ca-rce", "ca-ce", "ra-rce", "ra-ce"),
    ("ra-rce", "ra-ce", "ca-rce", "ca-ce"),
)
_IF_DETECTING = Requirement("adapters", "with two or more names", lambda names: len(names) > 1)
_IF_ROBUST = require_choice("adapters", "ra-ce", "ra-rce")
_IF_REVERSE = require_choice("adapters", "ca-rce", "ra-rce")


def is_robust(name: str) -> bool:
    return name.startswith("ra")


def is_reverse(name: str) -> bool:
    return name.endswith("rce")


def select_paper_roles(names: Sequence[str]) -> list[int]:
    """Return the indices of the paper's [primary, fallback] adapters, or the nearest to them."""
    return [names.index(min(names, key=order.index)) for order in _PAPER_ROLE_PREFERENCES]


class DetectionOptions(Options):
    """How the adapters' logits determine the threat score, the route and the status."""

    adapters: Annotated[tuple[AdapterName, ...], Field(min_length=1)] = (
        *("ca-ce", "ca-rce"),
        *("ra-ce", "ra-rce"),
    )
    """Clean (ca) and robust (ra) adapters, under cross-entropy (ce) or its reverse (rce)."""
    divergences: Annotated[
        tuple[Literal["jsd", "skl"], ...], Field(min_length=1), _IF_DETECTING
    ] = ("jsd", "skl")
    """Jensen-Shannon, symmetric KL or both."""
    fusion: Annotated[Literal["equal", "logistic"], _IF_DETECTING] = "logistic"
    """Average the standardised divergences, or fit weights on attacked calibration images."""
    rule: Annotated[Literal["margin", "guarded", "paper", "confident", "robust"], _IF_DETECTING] = (
        "margin"
    )
    """The routing rule, which selects the adapter that classifies an image. See docs/d3.md."""
    safety_cost: Annotated[
        float, Field(ge=0, le=100), require_choice("rule", "margin"), _IF_ROBUST
    ] = 2.0
    """The percentage points of worst-case safety to give up for clean accuracy."""
    overruled: Annotated[UnitInterval, require_choice("rule", "guarded")] = 0.02
    """Under the guarded rule, the fraction of clean images routed to the robust adapter."""
    suspicious: Annotated[Quantile, _IF_DETECTING] = 0.98
    """The quantile of clean scores above which an image is suspicious."""
    rejected: Annotated[Quantile, require_positive("abstain_below")] = 0.995
    """The quantile above which it is rejected."""
    abstain_below: Annotated[UnitInterval, _IF_DETECTING] = 1.0
    """Reject only if the selected adapter's confidence is at most this. 0 never rejects."""
    on_reject: OnReject = "raise"
    """What `model(images)` does with a rejected image in Python. See docs/d3.md."""


class D3Config(BudgetOptions, DetectionOptions, RecipeOptions):
    """Train adapters on a frozen ResNet-18 that detect attacks and route around them."""

    kind: ClassVar[str] = "d3"
    presets: ClassVar[Presets] = frozendict(
        {
            "cpu without bf16": {"steps": 1200},
            "gpu": {"steps": 6000, "batch_size": 128, "attack_steps": 10, "test_samples": 1000},
            "paper": {
                **{"stem": "cifar", "size": 128, "steps": 10000, "batch_size": 128},
                **{
                    "divergences": ("jsd",),
                    "fusion": "equal",
                    "rule": "paper",
                    "abstain_below": 0.5,
                },
                **{
                    "method": "pgd",
                    "overshoot": 1,
                    "attack_steps": 10,
                    "clean_share": 1,
                    "test_samples": 1000,
                },
                **{"optimizer": "adamw", "lr": 3e-3, "weight_decay": 0.01, "average": 0, "awp": 0},
                **{"distill": 0, "warm_start": 0},
            },
        }
    )

    preset: Literal["auto", "cpu", "gpu", "paper"] = "auto"
    """Default values that the other options override. By default the preset for the device."""
    weights: Source = "resnet18.tv_in1k"
    """A timm name of ImageNet weights for ResNet-18, or a file of them."""
    stem: Literal["imagenet", "cifar"] = "imagenet"
    """The standard stem, on images upsampled by 2, or a 3 x 3 stem with no pooling."""
    image_size: Annotated[int, Field(ge=8, le=512)] = 32
    """The side length to which images are resized. eps applies at this size."""
    size: Annotated[int, Field(gt=0, le=2048)] = 128
    """The hidden width of each adapter."""
    temperature: Annotated[PositiveFloat, _IF_REVERSE] = 1.0
    """RCE-TF's temperature. With 1, and no focus, it is plain RCE."""
    focus: Annotated[NonNegativeFloat, _IF_REVERSE] = 1.0
    """RCE-TF's focal exponent."""

    method: Annotated[Literal["dac", "pgd"], _IF_ROBUST] = "dac"
    """Train the robust adapters with the curriculum, or with a fixed full-strength PGD."""
    norm: Literal["linf", "l2"] = "linf"
    """The norm of eps. The attacks on the routed system exist only in these."""
    eps: Eps = 8 / 255
    """The budget, for pixels from 0 to 1. Over 64 px, 4/255 unless given."""
    overshoot: Annotated[float, Field(ge=1, le=4), require_choice("adapters", "ra-rce")] = 1.25
    """Train ra-rce at this multiple of eps."""
    attack_steps: Annotated[AttackSteps, _IF_ROBUST] = 2
    """The number of attack steps at full strength. For --method pgd, 10 unless given."""
    eps_ramp: Annotated[UnitInterval | None, require_choice("method", "dac")] = None
    """Grow eps linearly over this fraction of the steps. By default it adapts to the loss."""

    steps: PositiveInt = 2400
    """Optimiser steps for a robust adapter. The cpu preset takes fewer without bf16."""
    clean_share: Annotated[
        float, Field(gt=0, le=100), require_choice("adapters", "ca-ce", "ca-rce")
    ] = 0.4
    """The steps for each clean adapter, as a fraction of --steps."""
    warm_start: Annotated[
        UnitInterval, require_choice("adapters", "ra-ce"), require_choice("adapters", "ra-rce")
    ] = 0.25
    """Start ra-rce from ra-ce, and train it for this fraction of --steps. 0 trains it anew."""
    distill: Annotated[
        UnitInterval, require_choice("adapters", "ra-ce"), require_choice("adapters", "ca-ce")
    ] = 0.5
    """The weight of ca-ce's predictions on clean images in ra-ce's training labels."""
    batch_size: Annotated[int, Field(ge=2)] = 64
    """Images per step, over all processes."""
    micro_batch: Annotated[int, Field(ge=4)] = 128
    """The maximum number of images per forward pass, which is also the batch norms' batch."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon on the adapters' hidden weights and AdamW on the rest, or AdamW on all."""
    lr: PositiveFloat = 6e-3
    """The peak learning rate, on a one-cycle schedule."""
    weight_decay: NonNegativeFloat = 0.1
    """The decoupled weight decay."""
    average: UnitInterval = 0.1
    """Average the weights over this final fraction of the steps. 0 keeps the last weights."""
    awp: Annotated[float, Field(ge=0, lt=1), _IF_ROBUST] = 0.01
    """The robust adapters' adversarial weight perturbation, relative to each weight's norm."""
    shift: Annotated[int, Field(ge=0, le=7)] = 2
    """Translate training images at random by up to this many pixels."""
    flip: bool | None = None
    """Flip training images at random. By default on, if a test on the images allows it."""
    calibration_share: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """The fraction of training images held out for calibration, if there is no val split."""

    suite: Suite = "default"
    """The attacks on each robust adapter, in the final evaluation."""
    attacks: tuple[SystemAttack, ...] = ("transfer", "adaptive", "consensus", "routing")
    """The attacks on the routed system, in the final evaluation."""
    test_samples: Count = 200
    """The maximum number of test images that the final evaluation attacks."""

    def get_dependent_defaults(self) -> dict[str, Any]:
        return super().get_dependent_defaults() | {"eps": get_default_eps(self.image_size)}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.suspicious > self.rejected:
            raise ValueError("The suspicious quantile is above the rejected one. Swap them")
        if len(set(self.adapters)) < len(self.adapters):
            raise ValueError("An adapter is listed twice. List each once")
        return self


class _RecalibrateInputs(HardwareOptions, TableOptions, RunOptions):
    data: Source
    """Clean images that the run has not trained on: class directories, .npz or unlabelled."""
    out: Path
    """The new run directory."""


class RecalibrateOptions(DetectionOptions, _RecalibrateInputs):
    """Copy a D3 run, with its detector fitted to your clean images."""

    inherited_from_run: ClassVar[frozenset[str]] = frozenset(DetectionOptions.model_fields)
