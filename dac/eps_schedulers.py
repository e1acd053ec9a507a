"""Control of eps over a run. A rule holds one of these as its `eps_scheduler`."""

import math
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dac.batch import Batch
from dac.schedules import Schedule

_MIN_SCALE, _MAX_TARGET_SCALE = 0.02, 2.0
_RATE = 0.25  # the fraction of its distance to the target that the scale moves per measurement
_REDUCED_INTERVAL, _FULL_INTERVAL = 4, 16  # steps between measurements, below and at the full eps
_SHRINKAGE = 0.05  # the step of the finite difference in _compute_signal
_WARNING_SCALE, _WARNING_DEFICIT = 0.8, 64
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
    """Starts at the full eps, and follows the largest one at which the model does not collapse.

    The signal of a batch is how much its outputs' variation lowers the task's loss from chance
    level, to first order. Where the attack makes it negative, training shrinks that variation until
    the model is constant. The target is the eps at which the attack just cancels the clean signal.
    eps stays at full size for a targeted attack, and for a task with no chance loss.

    Args:
        duration: The run's length in optimiser steps, which only times the warnings.
    """

    duration: int | None = None
    _signal: float = field(default=0.0, init=False)  # on clean inputs; a decayed sum
    _signal_drop: float = field(default=0.0, init=False)  # under attack, per unit of scale
    _deficit: float = field(default=0.0, init=False)  # the sum of 1 - scale since it was last 1

    def __post_init__(self) -> None:
        self._scale, self._has_warned = 1.0, False
        if self.duration is None:  # only finalisation then shows that a short run has ended
            weakref.finalize(self, _warn_if_reduced, vars(self))

    def get_scale(self, step: int) -> float:
        return self._scale

    def measure(self, step: int, result: Batch) -> dict[str, Tensor]:
        is_due = step % (_REDUCED_INTERVAL if self._scale < 1 else _FULL_INTERVAL) == 0
        if not (is_due and len(result) and result.threat.max_eps) or result.threat.targeted:
            return {}
        clean, attacked = _compute_signal(result.clean), _compute_signal(result)
        return {"eps_signals": torch.stack([clean, (clean - attacked) / result.ramp])}

    def update_state(self, step: int, statistics: Mapping[str, Tensor]) -> None:
        signals = statistics.get("eps_signals")
        if signals is not None and signals.isfinite().all():
            self._signal = self._signal / 2 + float(signals[0])
            self._signal_drop = self._signal_drop / 2 + float(signals[1])
            target = self._signal / self._signal_drop if self._signal_drop > 0 else math.inf
            target = min(max(target, _MIN_SCALE), _MAX_TARGET_SCALE)
            self._scale = min(1.0, self._scale + _RATE * (target - self._scale))
        self._deficit = 0.0 if self._scale == 1 else self._deficit + 1 - self._scale
        is_overdue = self._deficit >= max(_WARNING_DEFICIT, (self.duration or 0) / 2)
        if is_overdue or step + 1 == self.duration:
            _warn_if_reduced(vars(self))

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in _STATE_NAMES}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({f"_{name}": state[name] for name in _STATE_NAMES if name in state})


_STATE_NAMES = ("scale", "signal", "signal_drop", "deficit")


def _compute_signal(batch: Batch) -> Tensor:
    """For cross-entropy this is the covariance of logits and labels, whatever the calibration."""
    output = batch.output.mean(0).lerp(batch.output, _SHRINKAGE)
    chance_loss = batch.task.compute_chance_loss(output, batch.y)
    return (chance_loss - batch.task.compute_loss(output, batch.y)).sum()


def _warn_if_reduced(state: dict[str, Any]) -> None:
    """Take the attributes of an `AdaptiveEps`, since a finaliser cannot refer to the object."""
    if state["_scale"] < _WARNING_SCALE and not state["_has_warned"]:
        state["_has_warned"] = True
        warnings.warn(
            f"Training is at only {state['_scale']:.0%} of eps, because a larger one would "
            "collapse the model to a constant. Train for longer, or use a lower learning rate, a "
            "larger model or a smaller eps.",
            skip_file_prefixes=(str(Path(__file__).parent),),
        )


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
