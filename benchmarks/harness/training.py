"""The base classes of the benchmarks that train a small network from scratch."""

import sys
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

import dac
from adapters_lib.runner.data import Dataset, hold_out_test_split, load_dataset
from adapters_lib.runner.options import Precision
from adapters_lib.runner.training import Attack, Method, TrainingConfig, TrainingResult, train
from benchmarks.harness import models
from benchmarks.harness.benchmark import (
    Benchmark,
    Eps,
    Record,
    Table,
    build_training_table,
    format_percentage,
    group_records,
)

type AttackFactory = Callable[[nn.Module], Attack | None]
type Trainer = Callable[[nn.Module, TrainingConfig], TrainingResult]


class SmallNetworkBenchmark(Benchmark):
    data: str = "digits"
    """An .npz file, or the built-in digits."""
    network: Literal["small_cnn", "small_resnet"] = "small_cnn"
    eps: Eps = 8 / 255
    steps: int = 624
    batch_size: int = 128
    samples: int | None = None
    """The number of images to evaluate on. By default all."""
    validation: bool = False
    """Evaluate on a held-out quarter of the training images. Use it for any tuning."""
    precision: Precision = "fp32"

    @cached_property
    def dataset(self) -> Dataset:
        dataset = load_dataset(self.data)
        return hold_out_test_split(dataset.train, dataset.classes) if self.validation else dataset

    def check_data(self) -> None:
        self.dataset.train[:1].load_tensors()

    def load_test_tensors(self) -> tuple[Tensor, Tensor]:
        return self.dataset.test[: self.samples].load_tensors(self.context.device)

    def build_curriculum(self, model: nn.Module) -> dac.Curriculum:
        return dac.Curriculum(dac.PGD(model, self.eps), self.steps)

    def build_trainer(self, build_attack: AttackFactory) -> Trainer:
        return lambda model, config: train(
            Method(model, build_attack(model)), self.dataset.train, config, context=self.context
        )

    def train_model(self, trainer: Trainer, seed: int) -> tuple[nn.Module, TrainingResult]:
        """Train a new model, after a two-step warm-up on a discarded one."""
        channels, class_count = self.dataset.train.shape[0], len(self.dataset.classes)
        for steps in (2, self.steps):
            torch.manual_seed(seed)
            np.random.seed(seed)
            model = models.NETWORKS[self.network](channels, class_count).to(self.context.device)
            config = TrainingConfig(steps, self.batch_size, self.batch_size, seed=seed)
            result = trainer(model, config)
        return model.eval(), result


class TrainingBenchmark(SmallNetworkBenchmark):
    """Trains with each of `build_trainers()`, and reports the means over the seeds."""

    seeds: int = 3
    suite: Literal["default", "pgd20"] = "default"
    autoattack: int = 0
    """Also run AutoAttack on this many images, for the first and last methods."""

    @abstractmethod
    def build_trainers(self) -> dict[str, Trainer]:
        """Return the trainers by method name. Speed-ups are relative to the first."""

    def evaluate_model(self, model: nn.Module) -> dac.Evaluation:
        x, y = self.load_test_tensors()
        return dac.evaluate(model, x, y, eps=self.eps, suite=self.suite, progress=False)

    def run(self) -> Table:
        trainers, records = self.build_trainers(), []
        names = list(trainers)
        for seed in range(self.seeds):
            for name, trainer in trainers.items():
                model, training = self.train_model(trainer, seed)
                result = self.evaluate_model(model)
                record: Record = {
                    **{"method": name, "seed": seed, "warnings": result.warnings},
                    **{"clean": result.clean_accuracy, "robust": result.robust_accuracy},
                    **{"passes": training.passes, "seconds": training.seconds},
                }
                if self.autoattack and name in (names[0], names[-1]):
                    record |= self._compare_with_autoattack(model)
                records.append(record)
                print(record, file=sys.stderr)
        caption = (
            f"{self.steps} steps of {self.batch_size}; "
            f"{self.seeds} {'seed' if self.seeds == 1 else 'seeds'}; {result.threat}; "
            f"the {self.suite} suite on {result.samples:,} images; {self.context}."
        ) + "".join(
            f" On {runs[0]['autoattack_images']} images, {name} keeps "
            f"{format_percentage(runs, 'autoattack')}% under AutoAttack and "
            f"{format_percentage(runs, 'suite_on_its_images')}% under the suite."
            for name, runs in group_records(records, "method").items()
            if "autoattack" in runs[0]
        )
        return build_training_table(records, names[0], caption)

    def _compare_with_autoattack(self, model: nn.Module) -> Record:
        x, y = (tensor[: self.autoattack] for tensor in self.load_test_tensors())
        evaluate = partial(dac.evaluate, model, x, y, eps=self.eps, progress=False)
        return {
            "autoattack": evaluate(suite="autoattack").robust_accuracy,
            "suite_on_its_images": evaluate(suite=self.suite).robust_accuracy,
            "autoattack_images": len(y),
        }
