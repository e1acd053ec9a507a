"""The model, attack, training config and objective of each named adapter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import dac
from adapters_lib.d3.config import AdapterName, D3Config, is_reverse, is_robust
from adapters_lib.d3.model.adapter import Adapter
from adapters_lib.d3.model.backbone import Backbone
from adapters_lib.d3.model.losses import build_adapter_loss, build_attack_loss
from adapters_lib.runner import data, hardware, storage, training

_TEACHER_TEMPERATURE = 2.0


def build_adapter(name: str, backbone: Backbone, class_count: int, config: D3Config) -> Adapter:
    # Seeded by name too, so that adapters differ and do not depend on which others are trained.
    with hardware.ExecutionContext(torch.device("cpu")).fork_rng(config.seed, *name.encode()):
        return Adapter(backbone, class_count, config.size, is_reverse(name))


def get_step_count(name: str, config: D3Config) -> int:
    if not is_robust(name):
        return math.ceil(config.steps * config.clean_share)
    return math.ceil(config.steps * (config.warm_start if is_warm_started(name, config) else 1))


def is_warm_started(name: str, config: D3Config) -> bool:
    return name == "ra-rce" and "ra-ce" in config.adapters and config.warm_start > 0


@torch.no_grad()
def copy_into_reverse_adapter(source: Adapter, adapter: Adapter) -> None:
    """Initialise the RCE `adapter` so that it predicts the labels of the cross-entropy `source`."""
    adapter.load_state_dict(storage.get_trainable_state(source), strict=False)
    for parameter in adapter.head.parameters():
        parameter.div_(
            -math.sqrt(adapter.head.out_features)
        )  # RCE's logits are negated and smaller


def build_curriculum(name: str, adapter: Adapter, config: D3Config) -> dac.Curriculum | None:
    if not is_robust(name):
        return None
    eps = config.eps * (config.overshoot if is_reverse(name) else 1)
    steps, loss = config.attack_steps, build_attack_loss(name, config)
    if config.method == "pgd":
        fixed = dac.PGD(
            adapter, eps, steps=steps, alpha=training.compute_pgd_step_size(eps, steps), loss=loss
        )
        return training.build_fixed_curriculum(fixed)
    attack, duration = dac.PGD(adapter, eps, steps=steps, loss=loss), get_step_count(name, config)
    if config.eps_ramp is not None:
        return dac.Curriculum(attack, eps_ramp=max(1, math.ceil(config.eps_ramp * duration)))
    curriculum = dac.Curriculum(attack, duration)
    if is_reverse(name):
        curriculum.rule.eps_scheduler = RescaledAdaptiveEps(duration, is_warm_started(name, config))
    return curriculum


@dataclass
class RescaledAdaptiveEps(dac.rules.AdaptiveEps):
    """The default eps control, on logits multiplied by the scale that minimises their loss.

    RCE's oriented logits are underconfident by a factor of up to the class count. Unscaled, their
    cross-entropy stays near chance level for an accurate adapter, and eps would never grow.
    """

    warm_started: bool = False

    def update_state(self, step: int, statistics: Mapping[str, Tensor]) -> None:
        # A high loss at step 0 drops eps to its minimum, which would undo a robust initialisation.
        super().update_state(max(step, int(self.warm_started)), statistics)

    def measure(self, step: int, result: dac.Batch) -> dict[str, Tensor]:
        if not super().measure(step, result):
            return {}
        logits, rescaled = result.logits, result.moved(result.x)
        candidates = torch.stack([logits * 2**k for k in range(logits.shape[1].bit_length() + 1)])
        losses = torch.stack([functional.cross_entropy(z, result.y) for z in candidates])
        rescaled.logits = candidates[losses.argmin(0, keepdim=True)].squeeze(0)
        return super().measure(step, rescaled)


def build_training_config(name: str, config: D3Config) -> training.TrainingConfig:
    return training.TrainingConfig(
        steps=get_step_count(name, config),
        optimizer=config.optimizer,
        average=config.average,
        awp=config.awp if is_robust(name) else 0,
        transform=data.ImageTransform(
            config.image_size, shift=config.shift, flip=bool(config.flip)
        ),
        **config.model_dump(include={"batch_size", "micro_batch", "lr", "weight_decay", "seed"}),
    )


def build_objective(
    name: str, config: D3Config, adapters: Mapping[AdapterName, Adapter] = frozendict()
) -> training.Objective:
    """ra-ce's teacher is `adapters["ca-ce"]`, if present. It must be trained first."""
    loss = build_adapter_loss(name, config)
    teacher = adapters.get("ca-ce") if name == "ra-ce" and config.distill else None

    def compute_mean_loss(
        model: Any, clean: Tensor, attacked: Tensor, y: Tensor
    ) -> tuple[Tensor, Tensor]:
        if teacher is not None:
            with torch.no_grad(), dac.frozen(teacher):
                soft_labels = (teacher(clean) / _TEACHER_TEMPERATURE).softmax(1)
            one_hot = functional.one_hot(y, soft_labels.shape[1]).to(soft_labels)
            y = one_hot.lerp(soft_labels, config.distill)
        logits = model(attacked)
        return loss(logits, y).mean(), logits

    return compute_mean_loss
