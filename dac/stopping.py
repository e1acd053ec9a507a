"""The interface between a rule and the attack loop, for one call of an attack."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from dac.batch import Batch
from dac.outcome import Stop


@dataclass(frozen=True)
class AttackConfig:
    """The parameters of one attack call.

    Attributes:
        max_level: The level at which every remaining sample stops.
        scored_levels: The levels after which the loop calls `select_stopped`. Leave `max_level`
            out if scoring reads the gradient, which no step would use.
        eps_scale: The factor applied to eps and to the step size. It may exceed 1.
        threshold: The score threshold that `Outcome` and `Curriculum.threshold` report.
        large_steps: torchattacks' PGD, PGDL2 and BIM take `dac.PGD`'s start and steps, which are
            strong after few levels, in place of their own.
        gap: The gap to the full attack that `Outcome` reports.
    """

    max_level: int
    scored_levels: Collection[int] = ()
    eps_scale: float = 1.0
    threshold: float = 0.0
    large_steps: bool = False
    gap: float = math.nan


@dataclass(frozen=True)
class StopDecision:
    """Which of the active samples stop at a scored level.

    Attributes:
        mask: True for each sample that stops. None stops all, without a host sync.
        reasons: The `Stop` to record, or one for each active sample.
        scores: The score of each active sample, for `Outcome.scores`.
        final_level: A later level to advance the stopped samples to before they are returned.
    """

    mask: Tensor | None
    reasons: Tensor | Stop = Stop.POTENT
    scores: Tensor | None = None
    final_level: int | None = None


@dataclass
class StoppingPolicy:
    """Decides when each sample of one call stops. A subclass overrides `select_stopped`.

    With no `scored_levels`, this class runs every sample to `max_level`.
    """

    max_level_reason: ClassVar[Stop] = Stop.FULL_STRENGTH

    config: AttackConfig

    def select_stopped(self, batch: Batch, level: int) -> StopDecision | None:
        """Select the samples of `batch` that stop after `level`. None stops none.

        Stopped rows leave the batch, so index any per-sample state with `batch.indices`.
        """
        raise NotImplementedError("A policy with scored_levels must override select_stopped.")

    def get_statistics(self, result: Batch) -> dict[str, Tensor]:
        """Return the call's sums and counts for `Rule.update_state`.

        `result` holds the final examples. Reading its logits costs one forward pass.
        """
        return {}
