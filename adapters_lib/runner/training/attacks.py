"""The training attack of every recipe: dac's PGD or a torchattacks class, in a curriculum."""

import math
from typing import Any

import dac
from adapters_lib.runner.training import named_attacks
from dac.attacks import as_potency

_DEFAULT_ATTACK_STEPS = 10


def build_curriculum(
    model: Any,
    method: str,
    eps: float,
    steps: int,
    *,
    attack: str = "pgd",
    attack_steps: int | None = None,
    eps_ramp: float | None = None,
    c_max: float | None = None,
    overshoot: float = 1,
    **pgd_options: Any,
) -> dac.Curriculum | None:
    """Return the attack of a `steps`-step run. Each argument is the recipe option of that name.

    Args:
        method: "dac" for the curriculum, "pgd" for full strength, and any other for no attack.
        attack: A torchattacks class needs `model.class_names` and `model.image_size`.
        c_max: Selects the paper's rule, with this threshold on one sample's FOSC.
        pgd_options: Further arguments of `dac.PGD`, such as its loss.
    """
    if method not in ("dac", "pgd"):
        return None
    threat = dac.Threat(eps)
    if attack == "pgd":
        attack_steps = attack_steps or _DEFAULT_ATTACK_STEPS
        if method == "pgd" or c_max is not None:
            pgd_options["alpha"] = named_attacks.compute_pgd_step_size(eps, attack_steps)
        base_attack = dac.PGD(model, eps, steps=attack_steps, **pgd_options)
    else:
        base_attack = _build_torchattack(attack, model, threat, attack_steps)
    if method == "pgd":
        return build_fixed_curriculum(base_attack, threat)
    ramp_steps = None if eps_ramp is None else max(1, math.ceil(eps_ramp * steps))
    curriculum = dac.Curriculum(base_attack, steps, threat=threat, c_max=c_max, eps_ramp=ramp_steps)
    if overshoot > 1:
        rule = curriculum.rule
        rule.eps_scheduler = dac.rules.OvershootEps(rule.eps_scheduler, overshoot)
    return curriculum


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
