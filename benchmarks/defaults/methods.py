"""The training methods: each builds the attack that the loop calls once per step."""

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torchattacks
from torch import Tensor, nn

import dac
from benchmarks.baselines import published
from benchmarks.defaults.models import LogitsAdapter
from benchmarks.defaults.tasks import Task

type Attack = Callable[[Tensor, Tensor], Any]
type Method = Callable[[nn.Module, Task], Attack]
type Baseline = Callable[[nn.Module, Task, float], Attack]
"""Takes a model that returns class logits, the task and eps."""

_RAMP_FRACTION = 0.3


def adapt_model(model: nn.Module, task: Task) -> nn.Module:
    """Return a model that outputs class logits, and shares its weights with `model`."""
    return LogitsAdapter(model, task.compute_logits) if task.compute_logits else model


def build_pgd_10(model: nn.Module, task: Task, eps: float) -> Any:
    attack_class = torchattacks.PGD if task.norm == "linf" else torchattacks.PGDL2
    return attack_class(model, eps, alpha=eps / 4, steps=10)


def build_n_fgsm(model: nn.Module, task: Task, eps: float) -> Attack:
    build = published.build_n_fgsm if task.norm == "linf" else published.build_l2_n_fgsm
    return build(model, eps)


def build_fixed_steps(model: nn.Module, task: Task, eps: float, steps: int) -> Attack:
    return dac.PGD(model, eps, steps=steps, norm=task.norm)


def build_constant(baseline: Baseline, model: nn.Module, task: Task) -> Attack:
    return baseline(adapt_model(model, task), task, task.eps)


def build_ramped(baseline: Baseline, model: nn.Module, task: Task) -> Attack:
    fractions = map(dac.schedules.ramp(math.ceil(_RAMP_FRACTION * task.steps)), count())
    build_attack = partial(baseline, adapt_model(model, task), task)
    full_attack = build_attack(task.eps)

    def attack(x: Tensor, y: Tensor) -> Any:
        fraction = next(fractions)
        return (full_attack if fraction == 1 else build_attack(fraction * task.eps))(x, y)

    return attack


def build_curriculum(model: nn.Module, task: Task) -> Attack:
    return dac.Curriculum(dac.PGD(model, task.eps, norm=task.norm, **task.attack_options))


def build_wrapped_curriculum(model: nn.Module, task: Task) -> Attack:
    return dac.Curriculum(build_constant(build_pgd_10, model, task))


REFERENCES = "pgd-10", "pgd-10-ramp"
FIXED_STEPS = frozendict({f"steps-{steps}": steps for steps in (1, 2, 3, 5, 7)})
BASELINES: frozendict[str, Baseline] = frozendict(
    {
        "pgd-10": build_pgd_10,
        "n-fgsm": build_n_fgsm,
        **{name: partial(build_fixed_steps, steps=steps) for name, steps in FIXED_STEPS.items()},
    }
)
CURRICULA: frozendict[str, Method] = frozendict(
    {"dac": build_curriculum, "dac-torchattacks": build_wrapped_curriculum}
)
METHODS: frozendict[str, Method] = frozendict(
    {
        **{name: partial(build_constant, baseline) for name, baseline in BASELINES.items()},
        **{f"{name}-ramp": partial(build_ramped, baseline) for name, baseline in BASELINES.items()},
        **CURRICULA,
    }
)
