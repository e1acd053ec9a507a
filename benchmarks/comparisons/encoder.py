"""`dac encoder train` against a FARE script, by the accuracy of systems built on the original."""

import copy
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt

import adapters_lib
from adapters_lib.encoder import evaluation
from adapters_lib.encoder.config import EncoderConfig
from adapters_lib.encoder.model import load_encoders
from adapters_lib.models.encoders import ImageEncoder
from adapters_lib.runner import data, training
from adapters_lib.runner.data import Split
from adapters_lib.runner.options import Suite
from adapters_lib.runner.training.batches import iter_micro_batches
from benchmarks.harness.benchmark import Benchmark, Eps, Table
from benchmarks.harness.measurement import time_call

_ATTACK_STEPS = 10


class EncoderComparison(Benchmark):
    """Train without labels on one dataset, and classify others with the original's head."""

    data: str
    """The training images."""
    test_data: tuple[str, ...]
    """Labelled datasets. Their training images give the class means."""
    model: str = "resnet18.tv_in1k"
    image_size: PositiveInt | None = None
    eps: Eps = 2 / 255
    steps: PositiveInt = 300
    batch_size: PositiveInt = 16
    lr: PositiveFloat = EncoderConfig.model_fields["lr"].default
    seed: int = 0
    suite: Suite = "default"
    samples: PositiveInt = 1000
    """The maximum number of test images of each dataset."""

    def run(self) -> Table:
        options = self.model_dump(exclude={"test_data", "suite", "samples"})
        options |= {"micro_batch": self.batch_size, "suite": "pgd20", "test_samples": 1}
        with tempfile.TemporaryDirectory() as directory:
            run: Any = adapters_lib.train_encoder(**options, out=directory)
            trained, original = (e.to(self.context.device) for e in load_encoders(run, None))
            cost, config = run.metrics["training"]["dac"], EncoderConfig.parse(run.manifest.config)
        split = data.load_optionally_labelled(self.data, config).train
        with self.context.activate():
            seconds, script = time_call(partial(self._train_script, original, split, config))
            rows = {
                "Original": (original, 0, 0),
                "FARE script": (script, _ATTACK_STEPS, seconds),
                "dac": (trained, cost["passes"], cost["seconds"]),
            }
            columns = [
                self._measure(source, original, [r[0] for r in rows.values()])
                for source in self.test_data
            ]
        cells = [
            [name, *accuracies, f"{passes:.1f}", f"{duration:.1f}"]
            for (name, (_, passes, duration)), *accuracies in zip(
                rows.items(), *columns, strict=True
            )
        ]
        caption = (
            f"{self.model} at {original.image_size} px; {self.steps} steps of {self.batch_size}; "
            f"clean / robust % under the {self.suite} suite at {255 * self.eps:g}/255; "
            f"{self.context}."
        )
        names = (Path(source).name for source in self.test_data)
        return Table(["Encoder", *names, "Passes", "Seconds"], cells, caption)

    def _measure(self, source: str, original: ImageEncoder, encoders: list[Any]) -> list[str]:
        dataset = data.load_dataset(source)
        loader = training.EvaluationLoader(
            dataset.test, original.transform, self.context, 512, self.samples
        )
        comparison = evaluation.Comparison(
            original, original, dataset, dataset.classes, "a photo of a {}."
        )
        head = comparison.build_head(loader)
        results = (
            evaluation.evaluate_head(e, head, loader, self.eps, self.suite) for e in encoders
        )
        return [
            f"{100 * r['clean_accuracy']:.1f} / {100 * r['robust_accuracy']:.1f} of {len(loader)}"
            for r in results
        ]

    def _train_script(
        self, original: ImageEncoder, split: Split, config: EncoderConfig
    ) -> ImageEncoder:
        """FARE's loop, on dac's batches and optimiser. The attack takes no weight gradients."""
        model, eps = copy.deepcopy(original).requires_grad_(), self.eps
        transform = replace(original.transform, crop=config.crop, flip=config.flip)
        settings = training.TrainingConfig.from_options(
            config, schedule="cosine", warm_up=0.05, transform=transform
        )
        optimizer, scheduler = settings.build_optimizer(model)
        torch.manual_seed(self.seed)
        for x, _ in iter_micro_batches(
            split, settings, [torch.arange(self.batch_size)], 0, self.context.device
        ):
            with self.context.autocast():
                target, delta = original(x).float(), torch.empty_like(x).uniform_(-eps, eps)
                for _ in range(_ATTACK_STEPS):
                    attacked = (x + delta).clamp(0, 1).requires_grad_()
                    (gradient,) = torch.autograd.grad(
                        (model(attacked) - target).square().sum(), attacked
                    )
                    delta = (attacked.detach() - x + eps / 4 * gradient.sign()).clamp(-eps, eps)
                loss = (model((x + delta).clamp(0, 1)) - target).square().sum(1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        return model
