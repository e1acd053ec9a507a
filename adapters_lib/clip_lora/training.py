"""Algorithm 1 of DAC-LoRA and its baselines, from options to a finished run."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import dac
from adapters_lib.clip_lora import serialization
from adapters_lib.clip_lora.classifier import ClipClassifier
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.models import lora
from adapters_lib.models.clip import backbone, sources
from adapters_lib.runner import data, storage, training

_MIN_PROBE_SAMPLES, _MAX_PROBE_SAMPLES = 16, 48
_TRAINING_IMAGES_PER_PROBE_SAMPLE = 160  # keeps the progress checks near a tenth of a short run


def train_clip(options: ClipConfig) -> storage.Run:
    session = training.Session(options, **sources.resolve_options(options))
    config, context = session.config, session.context
    dac.Threat(config.eps)  # validates eps before the data is read
    dataset, class_names = session.dataset, session.class_names
    data.warn_on_numeric_names(class_names)
    is_zero_shot = config.method == "zero-shot"
    train_split, unused_split = dataset.sample_few_shot(
        0 if is_zero_shot else config.shots, config.seed
    )
    config = session.resolve_augmentation()

    pretrained = backbone.load_backbone(
        config.model, config.weights, is_stored=bool(session.stored_config)
    )
    weights_fingerprint = storage.compute_weights_fingerprint(pretrained.clip)
    model = ClipClassifier(pretrained, class_names, config.prompt)
    if not is_zero_shot:
        with context.fork_rng(config.seed):
            model.add_adapters(config)
    batch_size = min(config.batch_size, len(train_split))
    attack = build_curriculum(model.to(context.device), config, batch_size)
    test_loader = training.EvaluationLoader(
        dataset.test, model.transform, context, config.micro_batch, config.test_samples
    )

    def train_adapters() -> training.TrainingResult:
        count = sum(
            parameter.numel() for parameter in model.parameters() if parameter.requires_grad
        )
        training.print_status(
            f"Training {count:,} parameters on {len(train_split)} images of {len(class_names)} "
            f"classes, for {config.steps} steps ({config.preset} preset; {context}).",
            context,
        )
        if (epoch_steps := math.ceil(len(train_split) / batch_size)) > config.steps:
            training.print_status(f"One pass over all images takes --steps {epoch_steps}.", context)
        probe_split = dataset.val or unused_split or train_split
        probe_samples = config.steps * batch_size // _TRAINING_IMAGES_PER_PROBE_SAMPLE
        probe_samples = min(max(probe_samples, _MIN_PROBE_SAMPLES), _MAX_PROBE_SAMPLES)
        result = session.train(
            config.method,
            model,
            train_split,
            attack,
            build_training_config(config, model.transform),
            partial(compute_loss, config=config),
            replace(test_loader, split=probe_split, samples=probe_samples),
            config.eps,
        )
        model.scale_update(config.keep)
        return result

    def evaluate_model() -> dict[str, Any]:
        return training.evaluate_classifier(model, test_loader, config.eps, config.suite)

    def train_and_evaluate() -> None:
        result = training.TrainingResult([]) if is_zero_shot else train_adapters()
        session.save_tensors(serialization.ADAPTER_FILE, storage.get_trainable_state(model))
        training.print_status(
            f"Attacking {len(test_loader)} test images with the {config.suite} suite.", context
        )
        with lora.disable_adapters(model):
            evaluation = evaluate_model()
        model.merge_adapters()
        if not is_zero_shot:
            evaluation = evaluate_model() | {"zero_shot": evaluation}
        session.finish(
            model,
            test_loader,
            config.eps,
            {config.method: result},
            {"trained": train_split},
            evaluation=evaluation,
        )

    return session.execute(model.image_size, weights_fingerprint, train_and_evaluate)


def build_curriculum(
    model: ClipClassifier, config: ClipConfig, batch_size: int
) -> dac.Curriculum | None:
    if config.method in ("clean", "zero-shot"):
        return None
    eps, steps, threat = config.eps, config.attack_steps, None
    if config.attack == "pgd":
        uses_standard_step = config.method == "pgd" or config.rule == "paper"
        alpha = training.compute_pgd_step_size(eps, steps) if uses_standard_step else None
        attack = dac.PGD(model, eps, steps=steps, alpha=alpha)
    else:
        attack_class = training.find_attack_class(config.attack)
        class_count = len(model.class_names)
        attack = training.instantiate_attack(attack_class, model, eps, steps, class_count)
        threat = dac.Threat(eps)
    if config.method == "pgd":
        return training.build_fixed_curriculum(attack, threat)
    c_max = config.c_max * batch_size if config.rule == "paper" else None
    ramp_steps = None if config.eps_ramp is None else math.ceil(config.eps_ramp * config.steps) or 1
    curriculum = dac.Curriculum(
        attack, config.steps, threat=threat, c_max=c_max, eps_ramp=ramp_steps
    )
    if config.overshoot > 1:
        rule = curriculum.rule
        rule.eps_scheduler = dac.rules.OvershootEps(rule.eps_scheduler, config.overshoot)
    return curriculum


def compute_loss(
    model: ClipClassifier, clean: Tensor, attacked: Tensor, y: Tensor, *, config: ClipConfig
) -> tuple[Tensor, Tensor]:
    if attacked is clean or not config.beta:
        return training.compute_cross_entropy(model, clean, attacked, y)
    if config.anchor == "pretrained":
        anchors, features = (
            model.compute_pretrained_features(clean),
            model.compute_features(attacked),
        )
    else:
        anchors, features = model.compute_features(torch.cat([clean, attacked])).chunk(2)
    logits = model.compute_logits(features)
    loss = dac.objectives.cosine_consistency(logits, y, anchors, features, beta=config.beta)
    return loss, logits


def build_training_config(
    config: ClipConfig, transform: data.ImageTransform
) -> training.TrainingConfig:
    flip, augment = bool(config.flip), bool(config.augment)
    shared = ("steps", "batch_size", "micro_batch", "lr", "weight_decay", "warm_up", "clip_norm")
    return training.TrainingConfig(
        **config.model_dump(include={*shared, "optimizer", "average", "awp", "seed"}),
        schedule="cosine",
        transform=replace(transform, crop=config.crop, flip=flip, augment=augment),
    )
