"""Algorithm 1 of DAC-LoRA and its baselines, from options to a finished run."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import dac
from adapters_lib.clip_lora import new_classes, serialization
from adapters_lib.clip_lora.classifier import ClipClassifier
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.clip_lora.pretrained import load_pretrained
from adapters_lib.models import lora
from adapters_lib.models.clip import sources
from adapters_lib.runner import data, storage, training
from dac.threats import build_union

_EXTRA_WEIGHT = 10.0
_MIN_PROBE_SAMPLES, _MAX_PROBE_SAMPLES = 16, 48
_TRAINING_IMAGES_PER_PROBE_SAMPLE = 160  # keeps the progress checks near a tenth of a short run


def train_clip(options: ClipConfig) -> storage.Run:
    session = training.Session(options, **sources.resolve_options(options))
    config, context = session.config, session.context
    dataset, class_names = session.dataset, session.class_names
    new_classes.warn_on_numeric_names(class_names)
    is_zero_shot = config.method == "zero-shot"
    train_split, unused_split = dataset.sample_few_shot(
        0 if is_zero_shot else config.shots, config.seed
    )
    config = session.resolve_augmentation()

    extra_split = _load_extra_split(config, dataset)

    pretrained = load_pretrained(config, is_stored=bool(session.stored_config))
    weights_fingerprint = storage.compute_weights_fingerprint(pretrained.clip)
    model = ClipClassifier(pretrained, class_names, config.prompt)
    if not is_zero_shot:
        with context.fork_rng(config.seed):
            model.add_adapters(config)
    batch_size = min(config.batch_size, len(train_split))
    method = build_method(model.to(context.device), config, batch_size)
    test_loader = session.create_loader(dataset.test, model.transform, config.test_samples)

    def train_adapters() -> None:
        if (epoch_steps := math.ceil(len(train_split) / batch_size)) > config.steps:
            session.print_status(f"One pass over all images takes --steps {epoch_steps}.")
        samples = config.steps * batch_size // _TRAINING_IMAGES_PER_PROBE_SAMPLE
        samples = min(max(samples, _MIN_PROBE_SAMPLES), _MAX_PROBE_SAMPLES)
        probe_split = dataset.val or unused_split or train_split
        probe = training.Probe(
            replace(test_loader, split=probe_split, samples=samples), config.eps, norm=config.norm
        )
        training_config = replace(
            build_training_config(config, model.transform), extra_split=extra_split
        )
        session.train(config.method, method, train_split, training_config, probe)
        model.scale_update(config.keep)

    def train_and_evaluate() -> None:
        if is_zero_shot:
            session.results[config.method] = training.TrainingResult([])
        else:
            train_adapters()
        session.save_tensors(serialization.ADAPTER_FILE, storage.get_trainable_state(model))
        with lora.disable_adapters(model):
            evaluation = session.evaluate(model, test_loader)
        model.merge_adapters()
        if not is_zero_shot:
            evaluation = session.evaluate(model, test_loader) | {"zero_shot": evaluation}
        splits = {"trained": train_split, "extra": extra_split}
        session.finish(model, test_loader, splits, evaluation=evaluation)

    return session.execute(
        model.image_size,
        weights_fingerprint,
        train_and_evaluate,
        extra_fingerprint=extra_split.compute_fingerprint() if extra_split else "",
    )


class _FeatureTask(training.FeatureDistance):
    def compute_output(self, model: Any, inputs: Any, target: Any) -> Tensor:
        return model.compute_features(inputs).float()  # type: ignore[no-any-return]


@dataclass(eq=False, kw_only=True)
class ClipMethod(training.Method):
    """Equation 4: cross-entropy, plus the cosine distance between clean and attacked features."""

    config: ClipConfig

    def prepare_extra(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Attack the embeddings of unlabelled images, at the strength of the labelled ones."""
        task, last = _FeatureTask(), self.attack.last  # type: ignore[union-attr]
        anchors = self.model.compute_pretrained_features(images).float()
        steps = min(max(round(last.passes / len(images)), 1), self.config.attack_steps)
        norm = build_union(self.config.eps, self.config.norm)[0].norm
        attack = dac.PGD(self.model, last.eps or 0, steps=steps, norm=norm, task=task)
        return attack(images, anchors), anchors

    def compute_loss(
        self, batch: training.Batch, adversarial: Tensor
    ) -> tuple[Tensor, training.Metrics]:
        loss, metrics = self._compute_labelled_loss(batch, adversarial)
        if batch.extra is not None:
            attacked, anchors = batch.extra
            error = _FeatureTask().compute_loss(self.model.compute_features(attacked), anchors)
            # Half of the relative squared distance is on the scale of the cosine distance.
            loss = loss + _EXTRA_WEIGHT * (error / anchors.square().sum(1)).mean() / 2
        return loss, metrics

    def _compute_labelled_loss(
        self, batch: training.Batch, adversarial: Tensor
    ) -> tuple[Tensor, training.Metrics]:
        model, beta = self.model, self.config.beta
        if self.config.method == "clean" or not beta:
            return super().compute_loss(batch, adversarial)
        if self.config.anchor == "pretrained":
            anchors = model.compute_pretrained_features(batch.x)
            features = model.compute_features(adversarial)
        else:
            anchors, features = model.compute_features(torch.cat([batch.x, adversarial])).chunk(2)
        logits = model.compute_logits(features)
        loss = dac.objectives.cosine_consistency(logits, batch.y, anchors, features, beta=beta)
        return loss, training.compute_metrics(logits, batch.y)


def _load_extra_split(config: ClipConfig, dataset: data.Dataset) -> data.Split | None:
    if not config.extra_data:
        return None
    split, reason = data.load_unlabelled([config.extra_data]), "they are test or validation images"
    split = data.exclude_copies(split, [dataset.val, dataset.test], reason)
    if len(split) < config.batch_size:
        raise ValueError(f"--extra-data has fewer images than --batch-size, {config.batch_size}.")
    return split


def build_method(model: ClipClassifier, config: ClipConfig, batch_size: int) -> ClipMethod:
    names = {"method", "eps", "steps", "attack", "attack_steps", "eps_ramp", "overshoot", "replay"}
    c_max = config.c_max * batch_size if config.rule == "paper" else None
    attack = training.build_curriculum(
        model, c_max=c_max, **config.model_dump(include={*names, "norm"})
    )
    return ClipMethod(model, attack, config=config)


def build_training_config(
    config: ClipConfig, transform: data.ImageTransform
) -> training.TrainingConfig:
    flip, augment = bool(config.flip), bool(config.augment)
    transform = replace(transform, crop=config.crop, flip=flip, augment=augment)
    return training.TrainingConfig.from_options(config, schedule="cosine", transform=transform)
