"""`python -m benchmarks recipe`: the defaults of `dac train`, against its presets and ART."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from pydantic import PositiveInt

import adapters_lib
import dac
from adapters_lib.classifier import networks
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.classifier.training import build_training_config
from adapters_lib.runner import data, training
from adapters_lib.runner.options import Suite
from benchmarks.defaults.report import append_record
from benchmarks.harness.benchmark import Benchmark, Eps, Record, Table, build_training_table
lazy from benchmarks.baselines import peers

_PRESETS = "madry", "trades", "mart", "awp", "n-fgsm"
# The options of `dac train`. A preset with "+dac" has the curriculum in place of its attack, and
# a method with "+update" has dac's weight update.
_METHODS: frozendict[str, dict[str, Any]] = frozendict(
    {
        **{preset: {"preset": preset} for preset in _PRESETS},
        **{f"{preset}+dac": {"preset": preset, "method": "dac"} for preset in _PRESETS},
        **{f"{method}+update": {"method": method} for method in ("pgd", "n-fgsm")},
        "dac": {},
    }
)
_ART_PRESETS = frozendict({f"art-{preset}": preset for preset in ("madry", "trades", "awp")})


class RecipeComparison(Benchmark):
    """Runs of `dac train` with equal steps, and ART's trainers with their presets' optimisers."""

    data: str = "digits"
    """An .npz file of square images, or the name of a dataset."""
    network: Literal["small_cnn", "preact_resnet18"] = "small_cnn"
    methods: tuple[str, ...] = (*_PRESETS, "madry+dac", "n-fgsm+update", "art-madry", "dac")
    """Presets, PRESET+dac, pgd+update, n-fgsm+update, art-PRESET and dac. The first is the base."""
    eps: Eps = 8 / 255
    steps: PositiveInt = 800
    seeds: PositiveInt = 3
    suite: Suite = "default"
    samples: PositiveInt = 1000
    """The maximum number of images to evaluate on."""
    replay: bool = False
    """The runs of `dac train` replay CUDA graphs."""
    records: Path = Path("build/bench/recipe.jsonl")
    """A JSON Lines file. Each run is appended when it finishes, and printed to standard error."""

    def run(self) -> Table:
        if unknown := [
            name for name in self.methods if name not in (known := _METHODS | _ART_PRESETS)
        ]:
            raise ValueError(f"--methods got {unknown[0]!r}. Choose from {', '.join(known)}.")
        records = []
        self._run_method("dac", seed=0, steps=2, samples=1)  # a warm-up
        for seed in range(self.seeds):
            for method in self.methods:
                records.append(self._run_method(method, seed, self.steps, self.samples))
                append_record(self.records, records[-1])
                print(records[-1], file=sys.stderr, flush=True)
        caption = (
            f"{self.network} on {Path(self.data).name}; {self.steps} steps; {self.seeds} seeds; "
            f"{dac.Threat(self.eps)}; the {self.suite} suite on {records[0]['samples']:,} images; "
            f"{self.context}."
        )
        return build_training_table(records, self.methods[0], caption)

    def _run_method(self, method: str, seed: int, steps: int, samples: int) -> Record:
        options = self.model_dump(include={"data", "eps", "suite", "replay", "device", "precision"})
        options |= {"seed": seed, "steps": steps, "test_samples": samples}
        options["model"] = f"{networks.__name__}:build_{self.network}"
        if method in _ART_PRESETS:
            costs, evaluation = self._train_with_art(options | {"preset": _ART_PRESETS[method]})
        else:
            with TemporaryDirectory() as directory:
                run = adapters_lib.train_classifier(**options, **_METHODS[method], out=directory)
                (costs,), evaluation = run.metrics["training"].values(), run.metrics["evaluation"]
        return {
            **{"data": Path(self.data).name, "method": method, "seed": seed, "steps": steps},
            **{kind: evaluation[f"{kind}_accuracy"] for kind in ("clean", "robust")},
            **{key: costs[key] for key in ("passes", "seconds")},
            **{key: evaluation[key] for key in ("suite", "samples", "warnings", "machine")},
        }

    def _train_with_art(self, options: dict[str, Any]) -> tuple[Record, Record]:
        dataset, context = data.load_dataset(self.data), self.context
        split, transform = dataset.train, data.ImageTransform(dataset.train.shape[1])
        config = ClassifierConfig.parse(options | {"out": "", "flip": data.is_flip_safe(split)})
        config = config.apply_preset(context.device.type, context.bf16)
        config = config.resolve_defaults(len(split), transform.size, False, True, ())
        torch.manual_seed(config.seed)
        model = getattr(networks, f"build_{self.network}")(len(dataset.classes)).to(context.device)
        settings = build_training_config(config, transform)
        result = peers.train_with_art(
            model, settings, split, self.eps, context, config.preset, config.attack_steps or 10
        )
        loader = training.EvaluationLoader(dataset.test, transform, context, 128, self.samples)
        return result.summarize(), training.evaluate_classifier(model, loader, self.eps, self.suite)
