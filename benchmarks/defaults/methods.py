"""The training methods: each builds the attack that the loop calls once per step."""

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torchattacks
from torch import Tensor, nn

import dac
from adapters_lib.runner.training import Attack
from benchmarks.baselines import published
from benchmarks.defaults.tasks import Task

type Method = Callable[[nn.Module, Task], Attack]

_RAMP_FRACTION = 0.3


def build_pgd(model: nn.Module, task: Task, steps: int = 10, step_fraction: float = 1 / 4) -> Any:
    attack_class = torchattacks.PGD if task.norm == "linf" else torchattacks.PGDL2
    return attack_class(model, task.eps, alpha=step_fraction * task.eps, steps=steps)


def build_ramped_pgd(model: nn.Module, task: Task) -> Attack:
    pgd = build_pgd(model, task)
    fractions = map(dac.schedules.ramp(math.ceil(_RAMP_FRACTION * task.config.steps)), count())

    def attack(x: Tensor, y: Tensor) -> Any:
        pgd.eps = task.eps * next(fractions)
        pgd.alpha = pgd.eps / 4
        return pgd(x, y)

    return attack


def build_n_fgsm(model: nn.Module, task: Task) -> Attack:
    build = published.build_n_fgsm if task.norm == "linf" else published.build_l2_n_fgsm
    return build(model, task.eps)


def build_curriculum(model: nn.Module, task: Task, duration_factor: float | None = None) -> Attack:
    """Return the default curriculum, with a duration of `duration_factor` times the run, if any."""
    attack = dac.PGD(model, task.eps, norm=task.norm)
    if duration_factor is None:
        return dac.Curriculum(attack)
    return dac.Curriculum(attack, math.ceil(duration_factor * task.config.steps))


REFERENCE = "pgd-10"
RIVALS: frozendict[str, Method] = frozendict(
    {
        REFERENCE: build_pgd,
        "pgd-10-ramp": build_ramped_pgd,
        "pgd-2": partial(build_pgd, steps=2, step_fraction=1),
        "n-fgsm": build_n_fgsm,
    }
)
METHODS: frozendict[str, Method] = frozendict(
    {
        **RIVALS,
        "dac": build_curriculum,
        "dac-duration": partial(build_curriculum, duration_factor=1),
        "dac-duration-short": partial(build_curriculum, duration_factor=0.1),
        "dac-duration-long": partial(build_curriculum, duration_factor=10),
        "dac-torchattacks": lambda model, task: dac.Curriculum(build_pgd(model, task)),
        "dac-bim": lambda model, task: dac.Curriculum(
            torchattacks.BIM(model, task.eps, alpha=task.eps / 4, steps=10)
        ),
    }
)
LINF_ONLY_METHODS = frozenset({"dac-bim"})
