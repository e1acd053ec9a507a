"""Algorithm 1 of DAC-LoRA and its baselines, from options to a finished run."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import dac
from adapters_lib.clip_lora import new_classes, serialization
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
    new_classes.warn_on_numeric_names(class_names)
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
    method = build_method(model.to(context.device), config, batch_size)
    test_loader = session.create_loader(dataset.test, model.transform, config.test_samples)

    def train_adapters() -> None:
        if (epoch_steps := math.ceil(len(train_split) / batch_size)) > config.steps:
            session.print_status(f"One pass over all images takes --steps {epoch_steps}.")
        samples = config.steps * batch_size // _TRAINING_IMAGES_PER_PROBE_SAMPLE
        samples = min(max(samples, _MIN_PROBE_SAMPLES), _MAX_PROBE_SAMPLES)
        probe_split = dataset.val or unused_split or train_split
        probe = training.Probe(replace(test_loader, split=probe_split, samples=samples), config.eps)
        training_config = build_training_config(config, model.transform)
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
        session.finish(model, test_loader, {"trained": train_split}, evaluation=evaluation)

    return session.execute(model.image_size, weights_fingerprint, train_and_evaluate)


@dataclass(eq=False, kw_only=True)
class ClipMethod(training.Method):
    """Equation 4: cross-entropy, plus the cosine distance between clean and attacked features."""

    config: ClipConfig

    def compute_loss(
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


def build_method(model: ClipClassifier, config: ClipConfig, batch_size: int) -> ClipMethod:
    names = {"method", "eps", "steps", "attack", "attack_steps", "eps_ramp", "overshoot"}
    c_max = config.c_max * batch_size if config.rule == "paper" else None
    attack = training.build_curriculum(model, c_max=c_max, **config.model_dump(include=names))
    return ClipMethod(model, attack, config=config)


def build_training_config(
    config: ClipConfig, transform: data.ImageTransform
) -> training.TrainingConfig:
    flip, augment = bool(config.flip), bool(config.augment)
    transform = replace(transform, crop=config.crop, flip=flip, augment=augment)
    return training.TrainingConfig.from_options(config, schedule="cosine", transform=transform)
