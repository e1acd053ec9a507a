"""Full-strength attacks that the recipes share."""

from typing import Any

import dac


def compute_pgd_step_size(eps: float, steps: int) -> float:
    """Return eps / 4, or a larger step if `steps` of those cannot reach the ball's boundary."""
    return eps * max(1 / 4, 1.25 / steps)


def build_fixed_curriculum(attack: Any, threat: dac.Threat | None = None) -> dac.Curriculum:
    """Wrap `attack` so that it runs at full strength on every step."""
    return dac.Curriculum(attack, schedule=dac.schedules.constant(0), threat=threat)
