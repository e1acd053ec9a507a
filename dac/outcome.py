"""The record of one attack call."""

import math
from dataclasses import dataclass, field
from enum import IntEnum

import torch
from torch import Tensor


class Stop(IntEnum):
    """Why a sample's attack ended."""

    FULL_STRENGTH = 0
    """It ran to the last level."""
    POTENT = 1
    """Its own score fell below the threshold."""
    BATCH_POTENT = 2
    """Enough of the batch's other samples had stopped."""
    STALLED = 3
    """Its score had stopped decreasing. Only a custom rule gives this reason."""
    ALREADY_FOOLED = 4
    """The attack returned the clean input because the model already misclassifies it."""
    TRUSTED = 5
    """It was not scored, and took as many steps as sufficed at the latest checks."""


@dataclass(frozen=True)
class Outcome:
    """The per-sample results of one attack call.

    Attributes:
        levels: The level at which it stopped.
        scores: Its latest score: NaN if it was never scored, infinite if the attack had left it
            unperturbed or its gradient was zero.
        reasons: Why it stopped, as `Stop` values.
        unperturbed: Whether it was returned unchanged.
        passes: Samples put through the model, summed over the call. A gradient counts once.
        threshold: The threshold of the call.
        eps: The radius that the rule chose, or its largest entry. None if there is no ball.
        statistics: The result of the policy's `get_statistics`.
        gap: The fraction of the full attack's gain in loss that the default rule's number of steps
            left at its latest checks. NaN before the first check, and under any other rule.
    """

    levels: Tensor
    scores: Tensor
    reasons: Tensor
    unperturbed: Tensor
    passes: int
    threshold: float
    eps: float | None = None
    statistics: dict[str, Tensor] = field(default_factory=dict, repr=False)
    gap: float = math.nan

    def summary(self) -> dict[str, float]:
        """Means per sample, as a flat dict for logging."""
        scores = self.scores.nan_to_num(math.nan, math.nan)
        means = [scores.nanmean(), self.levels.float().mean(), self.unperturbed.float().mean()]
        score, level, unperturbed = torch.stack([mean.float() for mean in means]).tolist()
        return {
            "threshold": self.threshold,
            "score": score,
            "gap": self.gap,
            "level": level,
            "passes": self.passes / max(len(self.levels), 1),
            "unperturbed": unperturbed,
        } | ({} if self.eps is None else {"eps": self.eps})
