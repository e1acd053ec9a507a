"""Control of eps over a run. A rule holds one of these as its `eps_scheduler`."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dac.batch import Batch
from dac.schedules import Schedule

_MIN_SCALE = 0.02
_GROWTH, _MAX_GROWTH, _DECAY = 1.1, 1.5, 0.9  # per optimiser step
_HEADROOM_GAIN = 0.5  # of eps per step, for each unit of loss ratio below the limit
_INITIAL_LOSS_RATIO, _MAX_LOSS_RATIO = 0.9, 0.98  # of the chance loss
_LOSS_RATIO_INCREMENT = 0.001  # per step whose loss is above the limit
_MEASUREMENT_INTERVAL = 16  # optimiser steps, at the full eps
_STEPS_BEFORE_WARNING = 200
_OVERSHOOT_INTERVAL = 8  # optimiser steps between measurements, each of which costs a forward pass
_OVERSHOOT_ACCURACY = 0.5  # on the attacked training samples
_OVERSHOOT_GAIN = 0.4  # of eps per measurement, for each unit of accuracy above that


class EpsScheduler:
    """Sets the factor on eps at each step. This base class keeps it at 1."""

    def get_scale(self, step: int) -> float:
        """Return the factor on eps at optimiser step `step`."""
        return 1.0

    def measure(self, step: int, result: Batch) -> dict[str, Tensor]:
        """Return sums over the examples that a call is about to return, for `update_state`."""
        return {}

    def update_state(self, step: int, statistics: Mapping[str, Tensor]) -> None:
        """Receive the results of `measure`, summed over the calls of a finished step."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


@dataclass
class ScheduledEps(EpsScheduler):
    """Follows `schedule`, a function from step to a fraction of eps."""

    schedule: Schedule

    def get_scale(self, step: int) -> float:
        if not 0 <= (scale := float(self.schedule(step))) <= 1:
            raise ValueError(f"The eps schedule must return a fraction from 0 to 1, got {scale:g}.")
        return scale


@dataclass
class AdaptiveEps(EpsScheduler):
    """Grows eps while the adversarial loss is below chance level, and shrinks it otherwise.

    Above chance level, the best nearby model is a constant one, to which training collapses.
    Step 0 runs at the full eps, which drops to 2% if that step's loss is near chance level.
    `duration` speeds up the growth of a short run. Without a chance loss, eps stays at full size.
    """

    duration: int | None = None
    _scale: float = field(default=1.0, init=False)
    _loss_ratio: float = field(default=_INITIAL_LOSS_RATIO, init=False)
    _steps_below_full: int = field(default=0, init=False)

    def get_scale(self, step: int) -> float:
        return self._scale

    def measure(self, step: int, result: Batch) -> dict[str, Tensor]:
        due = self._scale < 1 or step % _MEASUREMENT_INTERVAL == 0
        if not (due and len(result) and result.threat.max_eps) or result.threat.targeted:
            return {}
        task, output = result.task, result.output
        losses = task.compute_loss(output, result.y), task.compute_chance_loss(output, result.y)
        return {"eps_loss_sums": torch.stack([loss.sum() for loss in losses])}

    def update_state(self, step: int, statistics: Mapping[str, Tensor]) -> None:
        loss, chance_loss = statistics.get("eps_loss_sums", (0, 0))
        if not chance_loss > 0:  # also if it is NaN
            return
        headroom = self._loss_ratio - float(loss / chance_loss)
        if headroom > 0:
            grown = max(self._scale * self._growth, self._scale + _HEADROOM_GAIN * headroom)
            self._scale = min(1.0, grown)
        else:
            self._scale = _MIN_SCALE if step == 0 else max(_MIN_SCALE, self._scale * _DECAY)
            # A hard task may never get far below chance level. At the smallest eps, though, the
            # model has more likely not started to learn yet.
            increment = _LOSS_RATIO_INCREMENT / (10 if self._scale == _MIN_SCALE else 1)
            self._loss_ratio = min(_MAX_LOSS_RATIO, self._loss_ratio + increment)
        self._steps_below_full = 0 if self._scale == 1 else self._steps_below_full + 1
        is_ending = self.duration is not None and step + 1 == self.duration and self._scale < 0.8
        # A long run can spend more steps below full eps and still train at it for most of them.
        warning_step_count = max(_STEPS_BEFORE_WARNING, (self.duration or 0) // 4)
        if is_ending or self._steps_below_full == warning_step_count:
            warnings.warn(
                f"After {step + 1} steps, training has reached only {self._scale:.0%} of eps, "
                "because a larger one puts the loss at chance level, where a model collapses. "
                "Train for longer, or use a lower learning rate, a larger model or a smaller eps.",
                skip_file_prefixes=(str(Path(__file__).parent),),
            )

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in _STATE_NAMES}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({f"_{name}": state[name] for name in _STATE_NAMES if name in state})

    @property
    def _growth(self) -> float:
        """Fast enough to go from the smallest eps to the full one in a third of `duration`."""
        needed = (1 / _MIN_SCALE) ** (3 / self.duration) if self.duration else _GROWTH
        return min(max(float(needed), _GROWTH), _MAX_GROWTH)


_STATE_NAMES = ("scale", "loss_ratio", "steps_below_full")


@dataclass
class OvershootEps(EpsScheduler):
    """Follows `base` up to the full eps, and exceeds it while most attacked samples are correct.

    That slows the memorisation of a small training set. A fixed larger eps would instead collapse
    a model on a hard task. It needs class labels.

    Args:
        base: The scheduler up to the full eps, such as a rule's own `eps_scheduler`.
        max_scale: The largest multiple of eps.
    """

    base: EpsScheduler
    max_scale: float = 2.0
    _factor: float = field(default=1.0, init=False)

    def __post_init__(self) -> None:
        if not 1 <= self.max_scale < math.inf:
            raise ValueError(f"max_scale must be a finite number >= 1, got {self.max_scale}.")

    def get_scale(self, step: int) -> float:
        return self.base.get_scale(step) * self._factor

    def measure(self, step: int, result: Batch) -> dict[str, Tensor]:
        statistics = self.base.measure(step, result)
        if step == 0 or step % _OVERSHOOT_INTERVAL or self.get_scale(step) < 1 or not len(result):
            return statistics
        fooled = result.fooled
        return statistics | {"overshoot_counts": torch.stack([(~fooled).sum(), fooled.sum()])}

    def update_state(self, step: int, statistics: Mapping[str, Tensor]) -> None:
        self.base.update_state(step, statistics)
        if (counts := statistics.get("overshoot_counts")) is not None:
            excess_accuracy = float(counts[0] / counts.sum()) - _OVERSHOOT_ACCURACY
            factor = self._factor + _OVERSHOOT_GAIN * excess_accuracy
            self._factor = min(max(factor, 1.0), self.max_scale)

    def state_dict(self) -> dict[str, Any]:
        return self.base.state_dict() | {"overshoot": self._factor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.base.load_state_dict(state)
        self._factor = state.get("overshoot", 1.0)
