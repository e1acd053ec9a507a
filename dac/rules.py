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
_CHECK_INTERVAL, _EARLY_CHECK_STEPS = 32, (4, 16)  # in optimiser steps
_TOLERANCE = 0.05  # the fraction of the full attack's gain in loss that a shorter one may leave
_MINIMUM_NORM_THRESHOLD = 0.55  # C&W and EAD level off at 0.2 to 0.5, where their norms do too
_MAX_FAILURE_RATE = 2 / 3  # the samples that such an attack fails on are far from the boundary
_RELATIVE_FOSC = FOSC(relative=True, box=True)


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
    """Takes the fewest attack steps that raise the loss nearly as much as the full attack does.

    Every 32nd step, or 64th while one level suffices, runs the full attack and records the loss and
    FOSC after each level. The calls in between are unscored. It also takes `initial`, `maximum` and
    `increment`, as `Curriculum` does.

    Args:
        schedule: A function from step to threshold, in place of the checks. Every call is then
            scored, and each sample stops at its first score below the threshold.
        eps_scheduler: What sets eps at each step.
    """

    schedule: Schedule | None = None
    _: KW_ONLY
    eps_scheduler: EpsScheduler = field(default_factory=AdaptiveEps)
    _gains: list[float] = field(default_factory=list, init=False)  # per level; a decayed sum
    _scores: list[float] = field(default_factory=list, init=False)  # per level but the last

    def create_policy(self, step: int, attack: Potency) -> StoppingPolicy:
        threshold = self.schedule(step) if self.schedule else _MINIMUM_NORM_THRESHOLD
        config = replace(self._create_config(step, attack, threshold), large_steps=threshold > 0)
        if attack.threat.eps is None and attack.starts_afresh:
            return _MinimumNormPolicy(config, _RELATIVE_FOSC)
        if self.schedule:
            return _ThresholdPolicy(config, _RELATIVE_FOSC)
        levels, config = [*config.scored_levels, config.max_level], replace(config, threshold=0.0)
        if len(self._gains) != len(levels):
            return _CheckPolicy(config) if config.scored_levels else StoppingPolicy(config)
        gaps = [1 - gain / max(self._gains) for gain in self._gains]
        # The gap that is tolerated at the full eps is a larger fraction of a smaller ball.
        scale = min(1.0, self.eps_scheduler.get_scale(step))
        index = next(i for i, gap in enumerate(gaps) if gap * scale <= _TOLERANCE)
        config = replace(config, threshold=[*self._scores, 0.0][index], gap=gaps[index])
        # Where one step suffices, checks are the largest avoidable cost.
        if step % (_CHECK_INTERVAL * (1 if index else 2)) == 0 or step in _EARLY_CHECK_STEPS:
            return _CheckPolicy(config)
        return _UnscoredPolicy(replace(config, max_level=levels[index], scored_levels=()))

    def update_state(self, step: int, statistics: Mapping[str, Tensor]) -> None:
        if "gains" not in statistics:
            return
        gains = statistics["gains"]
        if len(gains) == len(self._gains):
            gains = gains + torch.tensor(self._gains) / 2
        # An attack that gains nothing, as on a zero-initialised head, leaves the next call a check.
        self._gains = gains.tolist() if gains.max() > 0 else []
        self._scores = (statistics["score_sums"] / statistics["sample_count"]).tolist()

    def state_dict(self) -> dict[str, Any]:
        return {"gains": self._gains, "scores": self._scores}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._gains, self._scores = list(state.get("gains", ())), list(state.get("scores", ()))


class _UnscoredPolicy(StoppingPolicy):
    max_level_reason: ClassVar[Stop] = Stop.TRUSTED


def _compute_scores(criterion: Criterion, batch: Batch) -> Tensor:
    """Return `criterion(batch)`, with infinity for the samples that are still unperturbed."""
    scores = criterion(batch)
    if scores.shape != (len(batch),):
        raise ValueError(
            f"criterion returned shape {tuple(scores.shape)} for {len(batch)} samples. "
            "It must return one score per sample."
        )
    unperturbed = batch.threat.unmoved(batch.x0, batch.x)
    return scores.detach().to(batch.x.dtype).masked_fill(unperturbed, math.inf)


@dataclass
class _ThresholdPolicy(StoppingPolicy):
    criterion: Criterion

    def select_stopped(self, batch: Batch, level: int) -> StopDecision:
        return StopDecision(*self._test_samples(batch))

    def _test_samples(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return (mask, reasons, scores), from each sample's own score."""
        scores = _compute_scores(self.criterion, batch)
        mask = scores < self.config.threshold
        reasons = torch.full_like(batch.indices, Stop.POTENT)
        if isinstance(batch.task, Classification):
            already_fooled = batch.threat.unmoved(batch.x0, batch.x) & batch.fooled
            mask |= already_fooled
            reasons.masked_fill_(already_fooled, Stop.ALREADY_FOOLED)
        return mask, reasons, scores


@dataclass
class _CheckPolicy(StoppingPolicy):
    """Runs every sample to the last level, and records the earlier ones on their own gradients."""

    _losses: list[Tensor] = field(default_factory=list)
    _score_sums: list[Tensor] = field(default_factory=list)
    _target: Any = None  # the attack's own, which the final batch does not carry

    def select_stopped(self, batch: Batch, level: int) -> StopDecision | None:
        scores, self._target = _compute_scores(_RELATIVE_FOSC, batch), batch.target
        self._score_sums.append(scores.nan_to_num(1.0, 1.0).sum())  # 1 is the clean input's score
        self._losses.append(self._compute_loss(batch))
        if level < max(self.config.scored_levels):
            return None
        return StopDecision(None, Stop.FULL_STRENGTH, scores, self.config.max_level)

    def get_statistics(self, result: Batch) -> dict[str, Tensor]:
        if not len(result):
            return {}
        losses = torch.stack([*self._losses, self._compute_loss(result)])
        gains = (losses - self._compute_loss(result.clean)).nan_to_num(0.0, 0.0, 0.0)
        return {
            "gains": gains.flatten(1).sum(1),
            "score_sums": torch.stack(self._score_sums),
            "sample_count": result.indices.new_full((), len(result)),
        }

    def _compute_loss(self, batch: Batch) -> Tensor:
        loss = batch.loss(batch.output, self._target).detach()
        return -loss if batch.threat.targeted else loss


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
