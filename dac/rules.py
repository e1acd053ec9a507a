"""Rules: each decides eps, the scored levels and the stopping condition, and owns that state."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from dac import schedules
from dac._torch_utils.validation import check_count
from dac.batch import Batch, Criterion
from dac.criteria import FOSC
from dac.eps_schedulers import AdaptiveEps, EpsScheduler, OvershootEps, ScheduledEps
from dac.outcome import Stop
from dac.potency import Potency
from dac.schedules import Schedule
from dac.stopping import AttackConfig, StopDecision, StoppingPolicy
from dac.tasks import Classification

__all__ = [
    "AdaptiveEps",
    "AttackConfig",
    "DefaultRule",
    "EpsScheduler",
    "OvershootEps",
    "PaperRule",
    "Rule",
    "ScheduledEps",
    "StopDecision",
    "StoppingPolicy",
]

_RERUN_LEVEL_RATIO = 4
_SCORING_INTERVAL = 16  # optimiser steps
_RESCORING_SCALE_GAP = 0.2  # a larger eps may need more steps
_THRESHOLD = 0.12  # below this mean score, more steps train no better
_MINIMUM_NORM_THRESHOLD = 0.55  # C&W and EAD level off at 0.2 to 0.5, where their norms do too
_MAX_FAILURE_RATE = 2 / 3  # the samples that such an attack fails on are far from the boundary
_STALL_DECREASE_RATIO = 2 / 3  # per level, as a fraction of the threshold
_STALL_LEVEL = 4  # of ten: each later one doubles the score at which a stalled batch stops


class Rule:
    """The policy of a `Curriculum` over a run. A stateless subclass defines `create_policy`.

    Attributes:
        eps_scheduler: Scales eps at each step, on top of `AttackConfig.eps_scale`. The curriculum
            updates and saves it. Set it to `AdaptiveEps()` for the default rule's control.
    """

    eps_scheduler: EpsScheduler = EpsScheduler()

    def create_policy(self, step: int, attack: Potency) -> StoppingPolicy:
        """Return the policy for one call at optimiser step `step`, without side effects."""
        raise NotImplementedError

    def update_state(self, step: int, statistics: Mapping[str, Tensor]) -> None:
        """Receive the policies' statistics, if any, summed over the step's calls and processes."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `update_state` changes, as JSON-serialisable values."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the result of `state_dict()`."""


@dataclass(eq=False, kw_only=True)
class _ThresholdRule(Rule):
    """The settings that the built-in rules share."""

    eps_scheduler: EpsScheduler = field(default_factory=EpsScheduler)
    initial: int = 1
    maximum: int | None = None
    increment: int | None = None

    def _create_config(self, step: int, attack: Potency, threshold: float) -> AttackConfig:
        if math.isnan(threshold):
            raise ValueError(f"schedule returned NaN at step {step}. It must return a number.")
        *earlier_levels, max_level = self._compute_scoring_levels(attack)
        scored_levels = earlier_levels if threshold > 0 else ()
        return AttackConfig(max_level, scored_levels, threshold=float(threshold))

    def _compute_scoring_levels(self, attack: Potency) -> list[int]:
        initial, maximum = self.initial, attack.levels if self.maximum is None else self.maximum
        check_count("initial", initial)
        check_count("maximum", maximum, minimum=initial)
        if not attack.starts_afresh and maximum > attack.levels:
            raise ValueError(
                f"maximum={maximum} exceeds the attack's {attack.levels} steps. Raise its steps."
            )
        if self.increment is not None:
            check_count("increment", self.increment)
        if self.increment or not attack.starts_afresh:
            return [*range(initial, maximum, self.increment or 1), maximum]
        # Counted down from maximum, so that the earlier runs together cost a third of the last.
        geometric_levels = (maximum // _RERUN_LEVEL_RATIO**k for k in range(maximum.bit_length()))
        return sorted({initial, *(level for level in geometric_levels if level > initial)})


@dataclass(eq=False)
class PaperRule(_ThresholdRule):
    """Algorithm 2 of DAC-LoRA: a sample stops at its first score below `schedule(step)`.

    It also takes `eps_scheduler`, and `initial`, `maximum` and `increment` as `Curriculum` does.
    """

    schedule: Schedule
    criterion: Criterion = field(default_factory=FOSC)

    def create_policy(self, step: int, attack: Potency) -> StoppingPolicy:
        config = self._create_config(step, attack, self.schedule(step))
        return _ThresholdPolicy(config, self.criterion)


@dataclass(eq=False)
class DefaultRule(_ThresholdRule):
    """Finds by relative, box-aware FOSC how many steps the model needs, and takes that many.

    In a scored call, a sample stops when its score is below the threshold. All stop when their
    mean is, or when it falls too slowly to justify more steps. The calls in between repeat that
    number of steps, unscored. It also takes `initial`, `maximum` and `increment`, as `Curriculum`
    does.

    Args:
        schedule: A function from step to threshold, in place of the default.
        eps_scheduler: What sets eps at each step.
    """

    schedule: Schedule | None = None
    _: KW_ONLY
    eps_scheduler: EpsScheduler = field(default_factory=AdaptiveEps)
    _level_count: int | None = field(default=None, init=False)
    _scored_scale: float = field(default=1.0, init=False)  # of eps, when _level_count was found

    def create_policy(self, step: int, attack: Potency) -> StoppingPolicy:
        config = self._create_config(step, attack, self._get_threshold(step, attack))
        config = replace(config, large_steps=config.threshold > 0)
        criterion = FOSC(relative=True, box=True)
        if _is_minimum_norm(attack):
            return _MinimumNormPolicy(config, criterion)
        # The model changes fast at first, so the intervals start at 1 and double.
        scoring_due = step % _SCORING_INTERVAL == 0 or step.bit_count() == 1
        scoring_due |= (
            self.eps_scheduler.get_scale(step) > self._scored_scale + _RESCORING_SCALE_GAP
        )
        if self._level_count and config.scored_levels and not scoring_due:
            max_level = min(self._level_count, config.max_level)
            return _UnscoredPolicy(replace(config, max_level=max_level, scored_levels=()))
        return _BatchMeanPolicy(config, criterion, not attack.starts_afresh)

    def update_state(self, step: int, statistics: Mapping[str, Tensor]) -> None:
        if statistics.get("sample_count"):
            self._level_count = round(float(statistics["level_sum"] / statistics["sample_count"]))
            self._scored_scale = self.eps_scheduler.get_scale(step)

    def state_dict(self) -> dict[str, Any]:
        return {"level_count": self._level_count, "scored_scale": self._scored_scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._level_count = state.get("level_count")
        self._scored_scale = state.get("scored_scale", 1.0)

    def _get_threshold(self, step: int, attack: Potency) -> float:
        if self.schedule:
            return self.schedule(step)
        if _is_minimum_norm(attack):
            return _MINIMUM_NORM_THRESHOLD
        # The gap that is tolerated at the full eps is a larger fraction of a smaller ball.
        return _THRESHOLD / max(self.eps_scheduler.get_scale(step), _THRESHOLD)


def _is_minimum_norm(attack: Potency) -> bool:
    return attack.threat.eps is None and attack.starts_afresh


class _UnscoredPolicy(StoppingPolicy):
    max_level_reason: ClassVar[Stop] = Stop.TRUSTED


@dataclass
class _ThresholdPolicy(StoppingPolicy):
    criterion: Criterion

    def select_stopped(self, batch: Batch, level: int) -> StopDecision:
        return StopDecision(*self._test_samples(batch))

    def _test_samples(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return (mask, reasons, scores), from each sample's own score."""
        scores = self.criterion(batch)
        if scores.shape != (len(batch),):
            raise ValueError(
                f"criterion returned shape {tuple(scores.shape)} for {len(batch)} samples. "
                "It must return one score per sample."
            )
        unperturbed = batch.threat.unmoved(batch.x0, batch.x)
        scores = scores.detach().to(batch.x.dtype).masked_fill(unperturbed, math.inf)
        mask = scores < self.config.threshold
        reasons = torch.full_like(batch.indices, Stop.POTENT)
        if isinstance(batch.task, Classification):
            already_fooled = unperturbed & batch.fooled
            mask |= already_fooled
            reasons.masked_fill_(already_fooled, Stop.ALREADY_FOOLED)
        return mask, reasons, scores


@dataclass
class _BatchMeanPolicy(_ThresholdPolicy):
    resumable: bool
    _latest_scores: Tensor = field(init=False)
    _previous: tuple[int, Tensor] | None = None  # the level scored last, and its mean score
    _sufficient_level: Tensor = field(init=False)  # the first at which the batch's test passed

    def select_stopped(self, batch: Batch, level: int) -> StopDecision:
        mask, reasons, raw_scores = self._test_samples(batch)
        scores = raw_scores.nan_to_num(math.nan, math.nan)  # the mean skips infinite ones
        if self._previous:
            self._latest_scores[batch.indices] = scores
        else:
            self._latest_scores = scores.clone()
            self._sufficient_level = batch.indices.new_full((), self.config.max_level)
        # The weight gradient is a batch mean, so compare the mean score with threshold.
        mean = self._latest_scores.nanmean()
        converged = mean < self.config.threshold
        batch_stops = converged | self._is_stalled(mean, level)
        self._previous = level, mean
        self._sufficient_level = torch.where(
            batch_stops, self._sufficient_level.clamp(max=level), self._sufficient_level
        )
        batch_reason = torch.where(converged, Stop.BATCH_POTENT, Stop.STALLED)
        return StopDecision(
            mask | (batch_stops & scores.isfinite()),
            torch.where(mask, reasons, batch_reason),
            raw_scores,
            # Scoring computed the gradient, so one more step needs no pass.
            final_level=level + 1 if self.resumable else None,
        )

    def get_statistics(self, result: Batch) -> dict[str, Tensor]:
        if not self.config.scored_levels:
            return {}
        count = result.indices.new_full((), len(result))
        level_sum = count * self._sufficient_level if self._previous else count
        return {"level_sum": level_sum, "sample_count": count}

    def _is_stalled(self, mean: Tensor, level: int) -> Tensor | bool:
        """A deep network's gradient is noisy, so its score stays high after its loss levels off."""
        if not self._previous:
            return False
        threshold, (previous_level, previous_mean) = self.config.threshold, self._previous
        decrease = (previous_mean - mean) / (level - previous_level)
        level_of_ten = level * min(1, 10 / self.config.max_level)
        limit = threshold * 2 ** (level_of_ten - _STALL_LEVEL)
        return (decrease < _STALL_DECREASE_RATIO * threshold) & (mean < limit)


@dataclass
class _MinimumNormPolicy(_ThresholdPolicy):
    """Skips the run at full strength, which costs most, if the earlier ones succeed often."""

    _attacked_count: Tensor | None = None

    def select_stopped(self, batch: Batch, level: int) -> StopDecision:
        mask, reasons, scores = self._test_samples(batch)
        if self._attacked_count is None:
            self._attacked_count = (reasons != Stop.ALREADY_FOOLED).sum()
        if level < max(self.config.scored_levels):
            return StopDecision(mask, reasons, scores)
        failure_count = (~mask & ~scores.isfinite()).sum()
        batch_stops = failure_count <= _MAX_FAILURE_RATE * self._attacked_count
        return StopDecision(mask | batch_stops, reasons.where(mask, Stop.BATCH_POTENT), scores)


def build_rule(
    duration: int | None,
    c_max: float | None,
    schedule: Schedule | None,
    criterion: Criterion | None,
    eps_ramp: int | Schedule | None,
    **levels: Any,
) -> Rule:
    """Build the rule that `Curriculum`'s arguments describe."""
    if duration is not None:
        check_count("duration", duration)
    if criterion is not None and (isinstance(criterion, type) or not callable(criterion)):
        raise TypeError("criterion must be a function of a batch, as dac.criteria.FOSC() is.")
    if schedule is not None and c_max is not None:
        raise ValueError("c_max and schedule both set the threshold. Pass one of them.")
    if schedule is not None and not callable(schedule):
        raise TypeError("schedule must be a function of the step, as schedules.constant(0.1).")
    eps_scheduler = EpsScheduler()
    if eps_ramp is not None:
        eps_scheduler = ScheduledEps(eps_ramp if callable(eps_ramp) else schedules.ramp(eps_ramp))
    if c_max is not None or criterion is not None:
        schedule = schedule or _build_schedule(duration, c_max, criterion)
        return PaperRule(schedule, criterion or FOSC(), eps_scheduler=eps_scheduler, **levels)
    if eps_ramp is None and schedule is None:
        eps_scheduler = AdaptiveEps(duration)
    return DefaultRule(schedule, eps_scheduler=eps_scheduler, **levels)


def _build_schedule(
    duration: int | None, c_max: float | None, criterion: Criterion | None
) -> Schedule:
    if duration is None:
        raise ValueError("Pass duration=, the optimiser steps over which the threshold falls.")
    if c_max is not None:
        if not 0 <= c_max < math.inf:
            raise ValueError(f"c_max must be a finite number >= 0, got {c_max}.")
        return schedules.linear(c_max, duration)
    if not isinstance(criterion, FOSC):
        return schedules.linear(1.0, duration)
    if not criterion.relative:
        raise ValueError("Absolute FOSC has no natural scale. Pass c_max= or schedule= with it.")
    return schedules.inverse_sqrt(duration)
