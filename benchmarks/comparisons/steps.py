"""The time of one training step of each recipe, eager and replayed, beside plain loops."""

from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from adapters_lib.classifier import methods, networks
from adapters_lib.classifier import training as classifier_training
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.classifier.model import ImageClassifier
from adapters_lib.clip_lora import training as clip_training
from adapters_lib.d3 import adapter_setup
from adapters_lib.models import wrapping
from adapters_lib.models.preprocessing import InputFormat
from adapters_lib.runner import data, training
from adapters_lib.runner.options import RecipeOptions
from benchmarks.baselines import peers, published
from benchmarks.harness import models
from benchmarks.harness.benchmark import Benchmark, Table
from benchmarks.harness.measurement import time_call

Recipe = Literal["classifier", "clip", "d3"]

_EPS = 8 / 255
_BATCHES_PER_EPOCH = 8


class StepSpeed(Benchmark):
    """A step at the gpu preset, with its data pipeline, on random images and weights."""

    recipes: tuple[Recipe, ...] = ("classifier", "clip", "d3")
    attack_steps: tuple[int, ...] = (1, 2)
    network: Literal["preact_resnet18", "small_cnn"] = "preact_resnet18"
    batch_size: int = 128
    """Half of it for CLIP."""
    depth: int = 12
    """The number of CLIP's blocks."""
    steps: int = 100
    """The second half of them is timed."""

    def run(self) -> Table:
        rows = []
        for recipe in self.recipes:
            for count in self.attack_steps:
                eager, replayed = (self.train_recipe(recipe, count, on) for on in (False, True))
                difference = max(
                    abs(a["loss"] - b["loss"]) for a, b in zip(eager, replayed, strict=True)
                )
                times = (mean(r["seconds"] for r in h[len(h) // 2 :]) for h in (eager, replayed))
                cells = (f"{1000 * seconds:.1f}" for seconds in times)
                rows.append([f"dac, {recipe}", str(count), *cells, f"{difference:.2g}"])
        for name, label, build_attack in (
            ("Plain loop, N-FGSM", "1", published.build_n_fgsm),
            ("Plain loop, torchattacks' PGD", "10", peers.build_torchattacks_pgd),
        ):
            rows.append([name, label, f"{1000 * self._time_plain_step(build_attack):.1f}", "", ""])
        headings = ["Training", "Attack steps", "Eager", "Replayed", "Largest loss difference"]
        caption = (
            f"Milliseconds per step of {self.batch_size} images, or half as many for CLIP; "
            f"{self.context}. The classifier is {self.network}. The plain loops train it with SGD, "
            "on one batch that stays on the device."
        )
        return Table(headings, rows, caption)

    def train_recipe(
        self, recipe: Recipe, attack_steps: int, replay: bool
    ) -> list[dict[str, float]]:
        """Return the history of a run whose attack always takes `attack_steps`."""
        size = self.batch_size // 2 if recipe == "clip" else self.batch_size
        options = {"method": "pgd", "attack_steps": attack_steps, "replay": replay, "flip": True}
        options |= {"steps": self.steps, "batch_size": size, "micro_batch": size}
        torch.manual_seed(0)
        method, config = self._build_method(recipe, options)
        side = config.transform.size if config.transform else 0
        shape = _BATCHES_PER_EPOCH * size, 3, side, side
        images = data.ImageArray(
            np.random.default_rng(0).integers(256, size=shape, dtype="u1"), 255
        )
        split = data.Split.from_images(images, torch.arange(shape[0]) % len(models.CLASSES))
        with self.context.activate():
            return training.train(method, split, config, context=self.context).history

    def _build_method(
        self, recipe: Recipe, options: dict[str, object]
    ) -> tuple[training.Method, training.TrainingConfig]:
        def configure[Config: RecipeOptions](defaults: Config) -> Config:
            config = defaults.model_copy(update={"preset": "gpu"})
            return config.apply_preset(device.type, self.context.bf16).model_copy(update=options)

        device = self.context.device
        if recipe == "clip":
            clip: Any = models.build_adapted_clip(self.depth).to(device)
            clip_config = configure(models.CLIP_DEFAULTS)
            method = clip_training.build_method(clip, clip_config, clip_config.batch_size)
            return method, clip_training.build_training_config(clip_config, clip.transform)
        if recipe == "d3":
            adapters: Any = {n: models.build_d3_adapter().to(device) for n in ("ca-ce", "ra-ce")}
            d3_config = configure(models.D3_DEFAULTS)
            training_config = adapter_setup.build_training_config("ra-ce", d3_config)
            return adapter_setup.build_method("ra-ce", adapters, d3_config), training_config
        model = self._build_classifier()
        config = configure(ClassifierConfig.parse({"data": "", "out": "", "model": ""}))
        config = config.resolve_defaults(self.batch_size, model.image_size, False, True, options)
        training_config = classifier_training.build_training_config(config, model.transform)
        return methods.build_method(model, config), training_config

    def _build_classifier(self) -> ImageClassifier:
        network = getattr(networks, f"build_{self.network}")(len(models.CLASSES))
        model = ImageClassifier(network, InputFormat(32), models.CLASSES).to(self.context.device)
        wrapping.select_memory_format(model)
        return model

    def _time_plain_step(
        self, build_attack: Callable[[nn.Module, float], training.Attack]
    ) -> float:
        model, device = self._build_classifier(), self.context.device
        attack, optimizer = (
            build_attack(model, _EPS),
            torch.optim.SGD(model.parameters(), 0.01, 0.9),
        )
        x = torch.rand(self.batch_size, 3, 32, 32, device=device)
        y = torch.randint(len(models.CLASSES), (self.batch_size,), device=device)

        def run_steps(count: int) -> None:
            for _ in range(count):
                with self.context.autocast():
                    loss = nn.functional.cross_entropy(model(attack(x, y)), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

        run_steps(min(5, count := max(1, self.steps // 2)))
        return time_call(partial(run_steps, count))[0] / count
