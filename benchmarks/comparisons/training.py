"""Comparisons of training methods on a small network."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torchattacks
from torch import Tensor, nn

import dac
from adapters_lib.runner.training import Attack
from benchmarks.baselines import peers, published
from benchmarks.harness.training import AttackFactory, Trainer, TrainingBenchmark
from dac.batch import Criterion
from dac.rules import AttackConfig, StopDecision, StoppingPolicy

Baseline = Literal["art", "foolbox", "fgsm", "n-fgsm", "pgd-2", "wrapped"]


class AttackComparison(TrainingBenchmark):
    """Training under the curriculum, against other packages and fixed-strength baselines."""

    attack: Literal["pgd", "cw", "ead"] = "pgd"
    """C&W and EAD are evaluated in L2, by the default suite and by the training attack."""
    baselines: tuple[Baseline, ...] = ("art", "foolbox", "fgsm", "n-fgsm", "pgd-2", "wrapped")
    """The methods to run in addition to torchattacks' PGD-10 and dac, with --attack pgd."""
    with_clean: bool = False
    """Also train with no attack."""

    def build_fixed_attack(self, model: nn.Module) -> Any:
        return {
            "pgd": partial(peers.build_torchattacks_pgd, eps=self.eps),
            "cw": torchattacks.CW,
            # The default search, nine rounds from 0.001, is too slow to train with.
            "ead": partial(torchattacks.EADEN, initial_const=0.1, binary_search_steps=4),
        }[self.attack](model)

    def build_frozen_attack(self, model: nn.Module) -> Attack:
        """C&W and EAD call `backward()`, which would add to the training step's gradients."""
        attack = self.build_fixed_attack(model)

        def run_attack(x: Tensor, y: Tensor) -> Any:
            with dac.frozen(model):
                return attack(x, y)

        return run_attack

    def build_trainers(self) -> dict[str, Trainer]:
        eps, trainer = self.eps, self.build_trainer
        wrapped = trainer(lambda model: dac.Curriculum(self.build_fixed_attack(model), self.steps))
        clean = {"No attack": trainer(lambda model: None)} if self.with_clean else {}
        if self.attack != "pgd":
            return {"Fixed": trainer(self.build_frozen_attack), **clean, "dac": wrapped}
        art = partial(peers.train_with_art, split=self.dataset.train, eps=eps, context=self.context)
        baselines: dict[Baseline, tuple[str, Trainer]] = {
            "art": ("ART PGD-10", art),
            "foolbox": ("foolbox PGD-10", trainer(partial(peers.build_foolbox_pgd, eps=eps))),
            "fgsm": ("torchattacks FGSM", trainer(partial(torchattacks.FGSM, eps=eps))),
            "n-fgsm": ("N-FGSM", trainer(partial(published.build_n_fgsm, eps=eps))),
            "pgd-2": ("torchattacks PGD-2", trainer(lambda m: torchattacks.PGD(m, eps, eps, 2))),
            "wrapped": ("dac around torchattacks", wrapped),
        }
        return {
            "torchattacks PGD-10": trainer(self.build_fixed_attack),
            **dict(baselines[name] for name in self.baselines),
            **clean,
            "dac": trainer(self.build_curriculum),
        }

    def evaluate_model(self, model: nn.Module) -> dac.Evaluation:
        if self.attack == "pgd":
            return super().evaluate_model(model)
        x, y = self.load_test_tensors()
        attacks = [self.build_fixed_attack(model)]
        return dac.evaluate(model, x, y, eps=self.eps, norm="l2", attacks=attacks)


class PaperModeComparison(TrainingBenchmark):
    """Three implementations of the paper's rule, with at most ten steps of eps / 4."""

    c_max: float = 0.5
    """The initial per-sample threshold. The default is that of Wang et al."""

    def build_trainers(self) -> dict[str, Trainer]:
        eps, thresholds = self.eps, dac.schedules.linear(self.c_max, self.steps)
        factories: dict[str, AttackFactory] = {
            "Literal Algorithm 2": lambda m: published.build_algorithm_2(m, eps, thresholds),
            "Masked loop": lambda m: published.build_masked_loop(m, eps, thresholds),
            "dac, paper mode": lambda m: dac.Curriculum(
                dac.PGD(m, eps, alpha=eps / 4), self.steps, c_max=self.c_max
            ),
        }
        return {name: self.build_trainer(factory) for name, factory in factories.items()}


@dataclass
class HalvingPolicy(StoppingPolicy):
    """Each level stops the lowest-scoring half, one step later: three passes on average."""

    criterion: Criterion

    def select_stopped(self, batch: dac.Batch, level: int) -> StopDecision:
        ranks = self.criterion(batch).argsort().argsort()
        return StopDecision(2 * ranks < len(batch), final_level=level + 1)


class SelectionComparison(TrainingBenchmark):
    """Criteria for selecting the samples to stop, with dac.PGD's steps and equal pass counts."""

    def build_trainers(self) -> dict[str, Trainer]:
        def build_halving_trainer(criterion: Criterion) -> Trainer:
            return self.build_trainer(partial(self._build_halving_attack, criterion))

        return {
            "Three steps for all": self.build_trainer(partial(dac.PGD, eps=self.eps, steps=3)),
            "Random": build_halving_trainer(lambda b: torch.rand(len(b), device=b.x.device)),
            "Margin": build_halving_trainer(dac.criteria.margin),
            "Absolute FOSC": build_halving_trainer(dac.criteria.FOSC(box=True)),
            "Relative FOSC": build_halving_trainer(dac.criteria.FOSC(relative=True, box=True)),
        }

    def _build_halving_attack(self, criterion: Criterion, model: nn.Module) -> Any:
        pgd = dac.PGD(model, self.eps)
        policy = HalvingPolicy(AttackConfig(pgd.steps, range(1, pgd.steps)), criterion)
        return lambda x, y: dac.run_attack(pgd, x, y, policy)[0]
