"""The CLIP recipe on pretrained weights, against a script with fixed numbers of attack steps."""

import math
import sys
from itertools import count
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
import torchattacks

import adapters_lib
import dac
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.clip_lora.training import ClipMethod, build_training_config
from adapters_lib.models.clip import backbone
from adapters_lib.runner import data, training
from adapters_lib.runner.results import format_threat
from benchmarks.baselines.scripts import ScriptedClip
from benchmarks.harness.benchmark import Benchmark, Record, Table, build_training_table

_SCRIPT_RAMP_FRACTION = 0.2


class ClipTrainingComparison(Benchmark):
    """The script ramps eps, and shares the recipe's data pipeline, loss, optimiser and keep."""

    data: str = "caltech101"
    """Class directories, or the name of a dataset."""
    weights: str = "openai"
    steps: int = 120
    attack_steps: tuple[int, ...] = (1, 2, 4)
    """The script's attack steps. Speed-ups are relative to its most robust run."""
    shorter: tuple[int, ...] = (80,)
    """Also run the recipe for these numbers of steps."""
    samples: int = 300

    def run(self) -> Table:
        shared = self.model_dump(include={"data", "weights", "steps", "device", "precision"})
        options = shared | {"preset": "cpu", "shots": 4, "test_samples": self.samples}
        options |= {"flip": True, "augment": True}
        config = ClipConfig.parse(options | {"out": ""})
        scripts = [self._run_script(config, steps) for steps in self.attack_steps]
        recipes = [self._run_recipe(options, steps) for steps in (self.steps, *self.shorter)]
        best = max(scripts, key=lambda record: record["robust"])
        caption = (
            f"{self.steps} steps of {config.batch_size}; 1 seed; {format_threat(dict(config))}; "
            f"the {config.suite} suite on {best['samples']} images; {self.context}."
        )
        return build_training_table(scripts + recipes, best["method"], caption)

    def _run_recipe(self, options: dict[str, Any], steps: int) -> Record:
        options = options | {"steps": steps}
        with TemporaryDirectory() as directory:
            metrics = adapters_lib.train_clip(**options, out=directory).metrics
        name = "dac" if steps == self.steps else f"dac, {steps} steps"
        return _log_record(name, metrics["training"]["dac"], metrics["evaluation"])

    def _run_script(self, config: ClipConfig, attack_steps: int) -> Record:
        dataset, context = data.load_dataset(config.data), self.context
        names = data.read_class_names(None, dataset.classes)
        pretrained = backbone.load_backbone(config.model, config.weights)
        clip, transform = pretrained.clip, pretrained.transform
        with context.fork_rng(config.seed):
            model = ScriptedClip(clip, names, config, context).to(context.device)
        attack = torchattacks.PGD(model, steps=attack_steps)
        ramp = dac.schedules.ramp(math.ceil(_SCRIPT_RAMP_FRACTION * config.steps))

        fractions = map(ramp, count())

        def run_attack(x: torch.Tensor, y: torch.Tensor) -> Any:
            attack.eps = cast(float, config.eps) * next(fractions)
            attack.alpha = attack.eps * max(2 / attack_steps, 1 / 4)
            return attack(x, y)

        result = training.train(
            ClipMethod(model, run_attack, config=config),
            dataset.sample_few_shot(config.shots, config.seed)[0],
            build_training_config(config, transform),
            context=context,
        )
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                parameter.mul_(config.keep if "lora_B" in name else 1)
        loader = training.EvaluationLoader(
            dataset.test, transform, context, config.micro_batch, self.samples
        )
        evaluation = training.evaluate_classifier(model.eval(), loader, config.eps, config.suite)
        return _log_record(f"Script, PGD-{attack_steps}", result.summarize(), evaluation)


def _log_record(method: str, costs: dict[str, Any], evaluation: dict[str, Any]) -> Record:
    accuracies = {key: evaluation[f"{key}_accuracy"] for key in ("clean", "robust")}
    record = {"method": method, **costs, "samples": evaluation["samples"], **accuracies}
    print(record, file=sys.stderr)
    return record
