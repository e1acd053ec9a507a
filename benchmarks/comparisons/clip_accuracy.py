"""The CLIP recipe's accuracy. The commands share their runs in `out`, and resume them."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from pydantic import PositiveInt
from torch import Tensor

import adapters_lib
import dac
from adapters_lib.clip_lora.classifier import ClipClassifier
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.runner import data, storage
from adapters_lib.runner.options import Count, UnitInterval
from adapters_lib.runner.results import format_eps
from benchmarks.harness.benchmark import Benchmark, Table
from dac.evaluation.examples import Examples


class _ClipRuns(Benchmark):
    out: Path
    """The directory for the runs."""
    weights: str = "openai"
    """An open_clip tag of ViT-B/32, or an open_clip directory."""
    shots: PositiveInt = 4
    budget: PositiveInt = 16_000
    """Images trained on, in the cpu preset's batches. The paper's budget is 64,000."""
    samples: Count = "all"
    """The maximum number of test images under PGD-20."""
    config: Path | None = None
    """A TOML file of further `dac clip train` options."""

    def _train_run(self, source: str, method: str = "dac") -> storage.Run:
        digest = hashlib.sha256(data.resolve_source(source).encode()).hexdigest()[:6]
        options = self.model_dump(include={"weights", "shots", "config", "device", "precision"})
        options |= {"data": source, "out": self.out / f"{Path(source).stem}-{digest}-{method}"}
        options |= {"method": method, "preset": "cpu", "suite": "pgd20"}
        steps = max(1, self.budget // ClipConfig.from_arguments(options).batch_size)
        # Each command runs its own evaluations, so the run's is as short as it can be.
        run: storage.Run = adapters_lib.train_clip(**options, steps=steps, test_samples=1)
        return run

    def _evaluate_run(self, run: storage.Run, **options: Any) -> dict[str, Any]:
        hardware = self.model_dump(include={"device", "precision"})
        defaults: dict[str, Any] = {"suite": "pgd20", "samples": self.samples}
        return adapters_lib.evaluate(run, **hardware | defaults | options)

    def _describe_training(self, run: storage.Run) -> str:
        config = run.manifest.config
        return (
            f"{self.shots} shots; {config['steps']} steps of {config['batch_size']} at eps "
            f"{format_eps(config['eps'])}; 1 seed; {self.context}."
        )


class ClipAccuracy(_ClipRuns):
    """Accuracy on the training classes, under PGD-20 and under the default suite."""

    datasets: tuple[str, ...] = ("caltech101", "oxford_pets")
    """Names or paths."""
    suite_samples: Count = 100
    """The maximum number of test images under the default suite, and under PGD-20 beside it."""

    def run(self) -> Table:
        for source in self.datasets:  # fail on a missing dataset before any training
            data.load_dataset(source).sample_few_shot(self.shots, seed=0)
        rows, evaluations = [], [("pgd20", self.samples)]
        evaluations += [(suite, self.suite_samples) for suite in ("pgd20", "default")]
        for source in self.datasets:
            run = self._train_run(source)
            for suite, samples in dict.fromkeys(evaluations):
                rows.append(
                    _format_row(source, self._evaluate_run(run, suite=suite, samples=samples))
                )
        return Table(_HEADINGS, rows, self._describe_training(run))


class ClipTransfer(_ClipRuns):
    """Accuracy on the classes of other datasets, which the run knows only by name."""

    data: str = "caltech101"
    """The training data."""
    targets: tuple[str, ...] = ("oxford_pets", "dtd")
    """The test data, as names or paths."""

    def run(self) -> Table:
        for source in self.targets:
            data.read_classes(source)
        run = self._train_run(self.data)
        rows = [_format_row(s, self._evaluate_run(run, data=s)) for s in self.targets]
        caption = f"Trained on {Path(self.data).stem}: {self._describe_training(run)}"
        return Table(_HEADINGS, rows, caption)


class ClipMatchedEps(_ClipRuns):
    """Accuracy at the smaller eps where `--method clean` keeps the paper's undefended accuracy."""

    data: str = "caltech101"
    accuracy: UnitInterval = 0.412
    """The robust accuracy that the paper reports for CLIP-LoRA."""
    bisections: PositiveInt = 8

    def run(self) -> Table:
        clean_run, dac_run = (self._train_run(self.data, method) for method in ("clean", "dac"))
        config = clean_run.manifest.config
        clean_model, dac_model = (
            cast(ClipClassifier, adapters_lib.load(run)).to(self.context.device)
            for run in (clean_run, dac_run)
        )
        split = data.load_dataset(self.data).test.sample_stratified(self.samples)
        x, y = split.load_tensors(transform=clean_model.transform)

        def attack_images(model: ClipClassifier, eps: float, indices: Tensor) -> Tensor:
            options: dict[str, Any] = {"suite": "pgd20", "batch_size": config["micro_batch"]}
            with self.context.activate(), self.context.autocast():
                result = dac.evaluate(
                    model, x[indices], y[indices], eps=eps, keep_examples=True, **options
                )
            return cast(Examples, result.examples).robust

        eps, accuracy = find_eps(
            partial(attack_images, clean_model),
            len(y),
            self.accuracy,
            config["eps"],
            self.bisections,
        )
        dac_accuracy = attack_images(dac_model, eps, torch.arange(len(y))).float().mean()
        row = [f"{255 * eps:.3g}/255", *(f"{100 * a:.1f}" for a in (accuracy, dac_accuracy))]
        caption = (
            f"Robust percent under PGD-20 on {len(y)} images, at the eps where the undefended "
            f"model is nearest to {self.accuracy:.1%}. That is a weaker attack than the paper "
            f"states, and no result at the paper's eps. {self._describe_training(dac_run)}"
        )
        return Table(["eps", "`--method clean`", "`--method dac`"], [row], caption)


def find_eps(
    attack_images: Callable[[float, Tensor], Tensor],
    image_count: int,
    accuracy: float,
    max_eps: float,
    bisections: int,
) -> tuple[float, float]:
    """Bisect eps up to `max_eps`. Return the (eps, robust accuracy) nearest to `accuracy`.

    `attack_images(eps, indices)` returns a mask of the robust images. Each bisection attacks only
    the images that are not robust at the upper bound and not fooled at the lower one.
    """
    low, high, robust_count, indices = 0.0, max_eps, 0, torch.arange(image_count)
    accuracies = {}
    for _ in range(bisections):
        eps = (low + high) / 2
        robust_mask = attack_images(eps, indices)
        accuracies[eps] = (robust_count + int(robust_mask.sum())) / image_count
        if accuracies[eps] > accuracy:
            low, indices = eps, indices[robust_mask]
        else:
            high, indices = eps, indices[~robust_mask]
            robust_count += int(robust_mask.sum())
        if not len(indices):
            break
    return min(accuracies.items(), key=lambda item: abs(item[1] - accuracy))


_HEADINGS = "Data", "Suite", "Test images", "Trained: clean / robust %", "Zero-shot"


def _format_row(source: str, result: dict[str, Any]) -> list[str]:
    accuracies = map(_format_accuracies, (result, result["zero_shot"]))
    return [Path(source).stem, result["suite"], str(result["samples"]), *accuracies]


def _format_accuracies(result: dict[str, Any]) -> str:
    return f"{100 * result['clean_accuracy']:.1f} / {100 * result['robust_accuracy']:.1f}"
