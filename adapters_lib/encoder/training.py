"""FARE (Schlarmann et al. 2024): keep an attacked image's embedding at the original's clean one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from adapters_lib import models
from adapters_lib.encoder import model
from adapters_lib.encoder.config import EncoderConfig
from adapters_lib.encoder.evaluation import Comparison, build_retrieval
from adapters_lib.models.encoders import ImageEncoder, load_encoder
from adapters_lib.runner import data, storage, training

_PROBE_SAMPLES = 32
_WARM_UP = 0.05


@dataclass(eq=False)
class FareTask(training.FeatureDistance):
    with_tokens: bool = False

    def compute_output(self, encoder: Any, inputs: Any, target: Any) -> Tensor:
        return model.compute_features(encoder, inputs, self.with_tokens)


@dataclass(eq=False, kw_only=True)
class FareMethod(training.Method):
    original: ImageEncoder
    task: FareTask

    def prepare_targets(self, batch: training.Batch) -> Tensor:
        return self.task.compute_output(self.original, batch.x, None)

    def compute_loss(
        self, batch: training.Batch, adversarial: Tensor
    ) -> tuple[Tensor, training.Metrics]:
        features = self.task.compute_output(self.model, adversarial, batch.targets)
        similarity = self.task.compute_score(features, batch.targets).mean()
        return self.task.compute_loss(features, batch.targets).mean(), {"similarity": similarity}


@dataclass(frozen=True)
class RetrievalProbe(training.Probe):
    original: ImageEncoder

    def measure_accuracy(self, encoder: nn.Module) -> dict[str, float]:
        head, loader = build_retrieval(self.original, self.loader, len(self.loader))
        return training.Probe(loader, self.eps, norm=self.norm).measure_accuracy(
            nn.Sequential(encoder, head)
        )


def train_encoder(options: EncoderConfig) -> storage.Run:
    weights = options.weights and storage.resolve_weights_path(options.weights, False)
    session = training.Session(options, model=models.resolve_name(options.model), weights=weights)
    config, context = session.config, session.context
    dataset = session.dataset = data.load_optionally_labelled(config.data, config)
    original = load_encoder(config.model, config.weights, config)
    fingerprint = storage.compute_weights_fingerprint(original)
    with context.fork_rng(config.seed):
        encoder = model.copy_for_training(original, config)
    session.print_status(f"The model takes {encoder.describe_preprocessing()}.")
    comparison = Comparison(encoder, original, dataset, session.class_names, config.prompt)
    comparison.to(context.device)
    task = FareTask(with_tokens=config.patch_tokens)
    settings = config.model_dump(include={"method", "eps", "norm", "steps", "attack_steps"})
    if config.method == "dac":
        settings["eps"] = np.multiply(settings["eps"], config.overshoot).tolist()
    method = FareMethod(
        encoder,
        training.build_curriculum(encoder, task=task, replay=config.replay, **settings),
        original=original,
        task=task,
    )
    loader = session.create_loader(dataset.test, encoder.transform, config.test_samples)

    def train_and_evaluate() -> None:
        transform = replace(encoder.transform, crop=config.crop, flip=config.flip)
        training_config = training.TrainingConfig.from_options(
            config, schedule="cosine", warm_up=_WARM_UP, transform=transform
        )
        probe_loader = replace(loader, split=dataset.val or dataset.train, samples=_PROBE_SAMPLES)
        probe = RetrievalProbe(probe_loader, config.eps, original, norm=config.norm)
        session.train(config.method, method, dataset.train, training_config, probe)
        session.save_tensors(model.WEIGHTS_FILE, storage.get_trainable_state(encoder))
        session.print_status(
            f"Attacking {len(loader)} held-out images with the {config.suite} suite."
        )
        evaluation = comparison.evaluate(loader, config.eps, config.suite, (), config.norm)
        session.finish(None, loader, {"trained": dataset.train}, evaluation=evaluation)

    return session.execute(encoder.image_size, fingerprint, train_and_evaluate)
