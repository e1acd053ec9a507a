"""The training attack of every recipe: dac's PGD or a torchattacks class, in a curriculum."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import dac
from adapters_lib.runner.training import named_attacks
from dac.attacks import as_potency
from dac.threats import build_union

_DEFAULT_ATTACK_STEPS = 10


@dataclass
class CurriculumUnion:
    """Attacks in several norms. Each sample keeps its highest loss (Tramèr and Boneh 2019)."""

    curricula: list[dac.Curriculum]
    model: Any
    task: dac.tasks.Task

    def __call__(self, x: Tensor, y: Any) -> Tensor:
        results = torch.stack([curriculum(x, y) for curriculum in self.curricula])
        with torch.no_grad(), dac.frozen(self.model):
            outputs = (self.task.compute_output(self.model, r, y).float() for r in results)
            losses = torch.stack([self.task.compute_loss(output, y) for output in outputs])
        return results[losses.argmax(0), torch.arange(len(x), device=x.device)]

    @property
    def last(self) -> dac.Outcome:
        """That of the first norm, with the passes of all."""
        passes = sum(c.last.passes + len(c.last.levels) for c in self.curricula)
        return replace(self.curricula[0].last, passes=passes)

    def step(self) -> None:
        for curriculum in self.curricula:
            curriculum.step()

    def state_dict(self) -> dict[str, Any]:
        return {"curricula": [curriculum.state_dict() for curriculum in self.curricula]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for curriculum, own in zip(self.curricula, state["curricula"], strict=True):
            curriculum.load_state_dict(own)


StatefulAttack = dac.Curriculum | CurriculumUnion


def build_curriculum(
    model: Any,
    method: str,
    eps: Any,
    steps: int,
    *,
    norm: Any = "linf",
    attack: str = "pgd",
    attack_steps: int | None = None,
    eps_ramp: float | None = None,
    c_max: float | None = None,
    overshoot: float = 1,
    pgd_class: type[dac.PGD] = dac.PGD,
    **pgd_options: Any,
) -> StatefulAttack | None:
    """Return the attack of a `steps`-step run. Each argument is the recipe option of that name.

    Args:
        method: "dac" for the curriculum, "pgd" for full strength, and any other for no attack.
        attack: A torchattacks class needs `model.class_names` and `model.image_size`.
        c_max: Selects the paper's rule, with this threshold on one sample's FOSC.
        pgd_options: Further arguments of `pgd_class`, such as its loss.
    """
    if method not in ("dac", "pgd"):
        return None
    curricula, pgd_steps = [], attack_steps or _DEFAULT_ATTACK_STEPS
    ramp_steps = None if eps_ramp is None else max(1, math.ceil(eps_ramp * steps))
    for threat in build_union(eps, norm):
        if attack == "pgd":
            alpha = named_attacks.compute_pgd_step_size(threat.max_eps, pgd_steps)
            settings: Any = pgd_options | (
                {"alpha": alpha} if method == "pgd" or c_max is not None else {}
            )
            base = pgd_class(model, threat.max_eps, steps=pgd_steps, norm=threat.norm, **settings)
        else:
            base = _build_torchattack(attack, model, threat, attack_steps)
        curriculum = (
            build_fixed_curriculum(base, threat)
            if method == "pgd"
            else dac.Curriculum(base, steps, threat=threat, c_max=c_max, eps_ramp=ramp_steps)
        )
        if overshoot > 1 and method == "dac":
            rule = curriculum.rule
            rule.eps_scheduler = dac.rules.OvershootEps(rule.eps_scheduler, overshoot)
        curricula.append(curriculum)
    task = pgd_options.get("task") or dac.tasks.Classification()
    return CurriculumUnion(curricula, model, task) if curricula[1:] else curricula[0]


def build_fixed_curriculum(attack: Any, threat: dac.Threat | None = None) -> dac.Curriculum:
    """Wrap `attack` so that it runs at full strength on every step."""
    return dac.Curriculum(attack, schedule=dac.schedules.constant(0), threat=threat)


def _build_torchattack(name: str, model: Any, threat: dac.Threat, max_level: int | None) -> Any:
    def build_attack(level: int | None) -> Any:
        sizes = len(model.class_names), model.image_size
        return named_attacks.build_named_attack(name, model, threat, *sizes, level)

    own = as_potency(attack := build_attack(max_level), None)
    if own.threat.eps is None or own.threat.norm == threat.norm:
        return attack
    # Its ball contains that of `threat`, into which each result is projected.
    return dac.Rerun(
        lambda x, y, level: build_attack(level)(x, y), model, levels=own.levels, threat=threat
    )
