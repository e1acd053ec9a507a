"""The model, method and training config of each named adapter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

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


@dataclass(eq=False, kw_only=True)
class AdapterMethod(training.Method):
    """`loss` on attacked images, with a fraction `distill` of each label from `teacher`."""

    loss: dac.losses.Loss
    teacher: Adapter | None
    distill: float

    def compute_loss(
        self, batch: training.Batch, adversarial: Tensor
    ) -> tuple[Tensor, training.Metrics]:
        y = batch.y
        if self.teacher is not None:
            with torch.no_grad(), dac.frozen(self.teacher):
                soft_labels = (self.teacher(batch.x) / _TEACHER_TEMPERATURE).softmax(1)
            one_hot = functional.one_hot(y, soft_labels.shape[1]).to(soft_labels)
            y = one_hot.lerp(soft_labels, self.distill)
        logits = self.model(adversarial)
        return self.loss(logits, y).mean(), training.compute_metrics(logits, batch.y)


def build_method(
    name: AdapterName, adapters: Mapping[AdapterName, Adapter], config: D3Config
) -> AdapterMethod:
    """ra-ce's teacher is `adapters["ca-ce"]`, if present. It must be trained first."""
    steps = get_step_count(name, config)
    curriculum = training.build_curriculum(
        adapters[name],
        config.method if is_robust(name) else "clean",
        config.eps * (config.overshoot if is_reverse(name) else 1),
        steps,
        norm=config.norm,
        attack_steps=config.attack_steps,
        eps_ramp=config.eps_ramp,
        replay=config.replay,
        task=dac.tasks.Classification(),
        loss=build_attack_loss(name, config),
    )
    return AdapterMethod(
        adapters[name],
        curriculum,
        loss=build_adapter_loss(name, config),
        teacher=adapters.get("ca-ce") if name == "ra-ce" and config.distill else None,
        distill=config.distill,
    )


def build_training_config(name: str, config: D3Config) -> training.TrainingConfig:
    return training.TrainingConfig.from_options(
        config,
        steps=get_step_count(name, config),
        awp=config.awp if is_robust(name) else 0,
        transform=data.ImageTransform(
            config.image_size, shift=config.shift, flip=bool(config.flip)
        ),
    )
