"""dac's evaluation suites against AutoAttack and torchattacks' PGD-20."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torchattacks
from pyautoattack import AutoAttack
from torch import nn
from torchvision.transforms import Normalize
lazy import timm

import dac
from adapters_lib.runner.data import ImageTransform
from benchmarks.harness import benchmark, measurement, training

_PGD_SEED_COUNT = 3


class EvaluationComparison(training.SmallNetworkBenchmark):
    """Trains a model and attacks it. Each peer runs outside `dac.evaluate`, as its users run it."""

    norm: Literal["linf", "l2", "l1"] = "linf"
    model: Literal["curriculum", "pgd", "clean", "imagenet"] = "curriculum"
    """How to train --network. Or timm's ImageNet ResNet-18 at 64 px, with its own labels."""

    def load_model_and_data(self) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
        if self.model == "imagenet":
            resnet = timm.create_model("resnet18.tv_in1k", pretrained=True)
            normalize = Normalize(resnet.pretrained_cfg["mean"], resnet.pretrained_cfg["std"])
            model = nn.Sequential(normalize, resnet).eval().to(self.context.device)
            split = self.dataset.test.sample(self.samples or "all")
            x, _ = split.load_tensors(self.context.device, ImageTransform(64))
            return model, x, model(x).argmax(1)
        build_pgd = partial(dac.PGD, eps=self.eps, norm=self.norm)
        attacks: dict[str, training.AttackFactory] = {
            "curriculum": lambda model: dac.Curriculum(build_pgd(model), self.steps),
            "pgd": build_pgd,
            "clean": lambda model: None,
        }
        trainer = self.build_trainer(attacks[self.model])
        return self.train_model(trainer, seed=0)[0], *self.load_test_tensors()

    def run(self) -> benchmark.Table:
        eps, norm, size = self.eps, self.norm, self.batch_size
        model, x, y = self.load_model_and_data()
        model.requires_grad_(False)

        def compute_accuracy(inputs: torch.Tensor) -> float:
            return float((model(inputs).argmax(1) == y).float().mean())

        def run_suite(name: Literal["default", "pgd20"], seed: int) -> float:
            result = dac.evaluate(
                model, x, y, eps=eps, norm=norm, suite=name, batch_size=size, seed=seed
            )
            for warning in result.warnings:
                print(f"{name}: {warning}")
            return result.robust_accuracy

        def run_autoattack(seed: int) -> float:
            attack = AutoAttack(model, norm=norm.capitalize(), eps=eps, device=x.device, seed=seed)
            return compute_accuracy(attack.run_standard_evaluation(x, y, batch_size=size)[0])

        def run_pgd(seed: int) -> float:
            torch.manual_seed(seed)
            attack_class = torchattacks.PGD if norm == "linf" else torchattacks.PGDL2
            attack = attack_class(model, eps, alpha=eps / 4, steps=20)
            batches = map(attack, x.split(size), y.split(size), strict=True)
            return compute_accuracy(torch.cat(list(batches)))

        rows = [
            ['`suite="pgd20"`', *_measure_attack(partial(run_suite, "pgd20"), _PGD_SEED_COUNT)],
            ["default suite", *_measure_attack(partial(run_suite, "default"), 1)],
            ["pyautoattack", *_measure_attack(run_autoattack, 1)],
        ]
        if norm != "l1":  # in which torchattacks has no PGD
            rows.insert(0, ["torchattacks PGD-20", *_measure_attack(run_pgd, _PGD_SEED_COUNT)])
        caption = (
            f"{len(y):,} images, {compute_accuracy(x):.1%} correct; {dac.Threat(eps, norm)}; "
            f"{self.context}."
        )
        return benchmark.Table(["Attack", "Robust %", "Seconds"], rows, caption)


def _measure_attack(run_attack: Callable[[int], float], seed_count: int) -> list[str]:
    seconds, total = measurement.time_call(lambda: sum(map(run_attack, range(seed_count))))
    return [f"{100 * total / seed_count:.2f}", f"{seconds / seed_count:.2f}"]
