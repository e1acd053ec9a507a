"""`python -m benchmarks recipe`: the defaults of `dac train`, against other trainers."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import dac
from adapters_lib.classifier import networks
from adapters_lib.classifier import training as recipe
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.classifier.model import ImageClassifier
from adapters_lib.models import wrapping
from adapters_lib.models.preprocessing import InputFormat
from adapters_lib.runner import data, files, training
from adapters_lib.runner.data import Dataset
from adapters_lib.runner.options import Eps, Suite
from benchmarks.baselines import peers, published
from benchmarks.harness.benchmark import Benchmark, Record, Table, build_training_table
from benchmarks.harness.measurement import time_call

Method = Literal[
    "pgd-10",
    "art-madry",
    "art-trades",
    "art-awp",
    "n-fgsm",
    "pgd-10+recipe",
    "pgd-2+recipe",
    "n-fgsm+recipe",
    "dac",
    "dac-short",
]

_RAMP_FRACTION = 0.3
_SHORT_RUN_FRACTION = 0.4
_ATTACKS: frozendict[str, Callable[[nn.Module, float], training.Attack]] = frozendict(
    {
        "pgd-10": peers.build_torchattacks_pgd,
        "pgd-2": partial(peers.build_torchattacks_pgd, steps=2),
        "n-fgsm": published.build_n_fgsm,
    }
)


class RecipeComparison(Benchmark):
    """The defaults of `dac train` against other trainers, on one network and dataset.

    All get the same batch size and augmentation. The peers use AdamW on a one-cycle schedule, and
    all but ART's grow eps over 30% of the steps. "+recipe" gives a peer the optimiser, averaging,
    weight perturbation and memory format of `dac train`. "dac-short" takes 40% of the steps.
    """

    data: str = "digits"
    """An .npz file of square images, or the name of a dataset."""
    network: Literal["small_cnn", "preact_resnet18"] = "small_cnn"
    methods: tuple[Method, ...] = get_args(Method)
    """Speed-ups are relative to the first."""
    eps: Eps = 8 / 255
    steps: PositiveInt = 800
    seeds: PositiveInt = 3
    first_seed: int = 0
    suite: Suite = "default"
    samples: PositiveInt = 1000
    """The maximum number of images to evaluate on."""
    validation: bool = False
    """Evaluate on a held-out quarter of the training images. Use it for any tuning."""
    records: Path = Path("build/bench/recipe.jsonl")
    """A JSON Lines file. Each run is appended when it finishes, and printed to standard error."""

    @cached_property
    def dataset(self) -> Dataset:
        dataset = data.load_dataset(self.data)
        if self.validation:
            return data.hold_out_test_split(dataset.train, dataset.classes)
        return dataset

    @cached_property
    def recipe_config(self) -> ClassifierConfig:
        options = {"data": self.data, "out": "", "model": "", "eps": self.eps}
        config = ClassifierConfig.parse(options | {"flip": data.is_flip_safe(self.dataset.train)})
        return config.apply_preset(self.context.device.type, self.context.bf16).resolve_defaults(
            len(self.dataset.train),
            self.dataset.train.shape[1],
            is_pretrained=False,
            has_batch_norm=True,
            explicit_names=(),
        )

    def run(self) -> Table:
        records = []
        self.records.parent.mkdir(parents=True, exist_ok=True)
        for seed in range(self.first_seed, self.first_seed + self.seeds):
            for method in self.methods:
                records.append(self._run_method(method, seed))
                line = " ".join(files.to_json(records[-1]).split())
                print(line, file=sys.stderr, flush=True)
                with self.records.open("a", encoding="utf-8") as file:
                    file.write(line + "\n")
        caption = (
            f"{self.network} on {Path(self.data).name}; {self.steps} steps; {self.seeds} seeds; "
            f"{dac.Threat(self.eps)}; the {self.suite} suite on {records[0]['samples']:,} images; "
            f"{self.context}."
        )
        return build_training_table(records, self.methods[0], caption)

    def _run_method(self, method: Method, seed: int) -> Record:
        steps = math.ceil(self.steps * (_SHORT_RUN_FRACTION if method == "dac-short" else 1))
        for step_count in 2, steps:  # the first model only warms up
            torch.manual_seed(seed)
            np.random.seed(seed)
            config = self.recipe_config.model_copy(update={"steps": step_count, "seed": seed})
            network = getattr(networks, f"build_{self.network}")(len(self.dataset.classes))
            input_format = InputFormat(self.dataset.train.shape[1])
            model = ImageClassifier(network, input_format, self.dataset.classes)
            seconds, result = time_call(
                partial(self._train, method, model.to(self.context.device), config)
            )
        split, transform = self.dataset.test, data.ImageTransform(model.image_size)
        loader = training.EvaluationLoader(split, transform, self.context, 1000, self.samples)
        evaluation = training.evaluate_classifier(model, loader, self.eps, self.suite)
        return {
            **{"data": Path(self.data).name, "method": method, "seed": seed, "steps": steps},
            **{kind: evaluation[f"{kind}_accuracy"] for kind in ("clean", "robust")},
            **{"passes": result.passes, "seconds": seconds},
            **self.model_dump(include={"network", "eps", "validation"}),
            **{key: evaluation[key] for key in ("suite", "samples", "warnings", "machine")},
        }

    def _train(
        self, method: Method, model: ImageClassifier, config: ClassifierConfig
    ) -> training.TrainingResult:
        split, context = self.dataset.train, self.context
        ours = recipe.build_training_config(config, model.transform)
        stock = training.TrainingConfig(
            ours.steps, ours.batch_size, ours.micro_batch, transform=ours.transform, seed=ours.seed
        )
        if method.startswith("art-"):
            name = method.removeprefix("art-")
            return peers.train_with_art(model, stock, split, self.eps, context, name)
        attack_name, _, has_recipe = method.partition("+")
        if attack_name in _ATTACKS and not has_recipe:
            attack = self._build_ramped_attack(attack_name, model, ours.steps)
            return training.train(training.Method(model, attack), split, stock, context=context)
        wrapping.select_memory_format(model)
        train, own_method = (
            partial(training.train, context=context),
            recipe.build_method(model, config),
        )
        if has_recipe:
            attack = self._build_ramped_attack(attack_name, model, ours.steps)
            return train(replace(own_method, attack=attack), split, ours)
        validation_split, split = split.split_stratified(config.validation_share)
        loader = training.EvaluationLoader(split, model.transform, context, config.micro_batch)
        probe = recipe.build_probe(loader, validation_split, config)
        return train(own_method, split, replace(ours, keep_best=True), probe=probe)

    def _build_ramped_attack(self, name: str, model: nn.Module, steps: int) -> training.Attack:
        fractions = map(dac.schedules.ramp(math.ceil(_RAMP_FRACTION * steps)), count())

        def attack(x: Tensor, y: Tensor) -> Tensor:
            return _ATTACKS[name](model, self.eps * next(fractions))(x, y)

        return attack
