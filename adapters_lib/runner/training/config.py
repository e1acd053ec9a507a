"""The optimiser and batch settings of one training."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from torch import nn, optim

import dac
from adapters_lib.runner.data import ImageTransform, Split
from adapters_lib.runner.options import Options

_FINAL_LR = 1e-6


@dataclass(frozen=True)
class TrainingConfig:
    """How the weights are updated, on shuffled batches.

    Attributes:
        batch_size: Images per step, over all processes.
        micro_batch: The maximum number of images per forward pass.
        warm_up: The fraction of `steps` for the cosine schedule's linear warm-up.
        clip_norm: The maximum gradient norm, or 0 for no clipping.
        milestones: The fractions of `steps` at which the step schedule divides the rate by ten.
        optimizer: AdamW, `dac.Muon`, or SGD with momentum.
        average: The `horizon` of a `dac.WeightAverage` that is validated and returned, or 0.
        awp: The `size` of a `dac.WeightPerturbation`, or 0.
        awp_gradient: The step whose gradient sets it. The current one is the paper's AWP.
        keep_best: Return the weights that were best on the probe, which must then be held out.
        extra_split: Further images, of which each step gives the method a second batch.
        extra_ratio: If set, those images instead take this fraction of each batch, with labels.
        replay: On a GPU, replay the backward pass and the update as CUDA graphs.
    """

    steps: int
    batch_size: int = 128
    micro_batch: int = 128
    lr: float = 3e-3
    weight_decay: float = 0.01
    schedule: Literal["one-cycle", "cosine", "step", "cyclic"] = "one-cycle"
    milestones: tuple[float, ...] = ()
    warm_up: float = 0.0
    clip_norm: float = 0.0
    transform: ImageTransform | None = None
    seed: int = 0
    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"
    average: float = 0.0
    awp: float = 0.0
    awp_gradient: Literal["previous", "current"] = "previous"
    keep_best: bool = False
    extra_split: Split | None = None
    extra_ratio: float = 0.0
    replay: bool = False

    @classmethod
    def from_options(cls, options: Options, **overrides: Any) -> Self:
        """Take each field from `overrides`, or else from the option with the same name."""
        return cls(**options.model_dump(include=set[str](cls.__match_args__)) | overrides)

    def build_optimizer(
        self, model: nn.Module
    ) -> tuple[optim.Optimizer, optim.lr_scheduler.LRScheduler]:
        optimizer: optim.Optimizer
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if self.optimizer == "muon":
            optimizer = dac.Muon(model, self.lr, self.weight_decay)
            optimizer.param_groups = [  # checkpoints index the trainable parameters only
                group | {"params": trainable}
                for group in optimizer.param_groups
                if (trainable := [p for p in group["params"] if p.requires_grad])
            ]
        elif self.optimizer == "sgd":
            optimizer = optim.SGD(parameters, self.lr, 0.9, 0, self.weight_decay, fused=True)
        else:
            optimizer = optim.AdamW(parameters, self.lr, weight_decay=self.weight_decay, fused=True)
        if self.schedule == "one-cycle":
            return optimizer, optim.lr_scheduler.OneCycleLR(
                optimizer, self.lr, total_steps=self.steps
            )
        return optimizer, optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: self._compute_lr_factor(step)
        )

    def _compute_lr_factor(self, step: int) -> float:
        if self.schedule == "step":
            return 0.1 ** sum(step >= fraction * self.steps for fraction in self.milestones)
        if self.schedule == "cyclic":
            return max(0, 1 - abs((2 * step + 1) / self.steps - 1))
        warm_up_factor = min(1, (step + 1) / max(1, self.warm_up * self.steps))
        floor = min(1, _FINAL_LR / self.lr)
        return warm_up_factor * (
            floor + (1 - floor) * (1 + math.cos(math.pi * step / self.steps)) / 2
        )
