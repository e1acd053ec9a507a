"""The one attack loop: advance, score, store the stopped samples, continue with the rest."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor

from dac.batch import Batch
from dac.outcome import Outcome
from dac.potency import Potency, is_resumable
from dac.stopping import StoppingPolicy


def run_attack_loop(
    attack: Potency, clean_batch: Batch, policy: StoppingPolicy
) -> tuple[Tensor, Outcome]:
    """Attack `clean_batch` until `policy` stops every sample. Return the pixels and the outcome.

    `clean_batch.indices` must count from zero.
    """
    config, state = policy.config, clean_batch.tally
    initial_passes, x0, threat = state.passes, clean_batch.x0, clean_batch.threat
    batch, result = clean_batch.moved_unchecked(clean_batch.x), torch.empty_like(x0)
    levels = torch.full_like(batch.indices, config.max_level)
    reasons = torch.full_like(levels, policy.max_level_reason)
    scores = x0.new_full((len(x0),), math.nan)

    def list_levels(first: int, last: int) -> list[int]:
        """A re-run attack starts from the clean input, so it needs no unscored earlier level."""
        needed = {*config.scored_levels, last}
        return [k for k in range(first, last + 1) if is_resumable(attack) or k in needed]

    def score_level(batch: Batch, level: int) -> Batch:
        """Store the samples that `policy` stops, and return the rest."""
        if (decision := policy.select_stopped(batch, level)) is None:
            return batch
        if decision.scores is not None:
            scores[batch.indices] = decision.scores
        mask, active_count = decision.mask, 0
        if mask is None:
            mask = torch.ones_like(batch.indices, dtype=torch.bool)
        elif (active_count := int((~mask).sum())) == len(batch):  # the level's host sync
            return batch
        reasons[batch.indices] = torch.where(mask, decision.reasons, policy.max_level_reason)
        order = mask.argsort(stable=True)
        stopped = batch[order[active_count:]] if active_count else batch
        final_level = decision.final_level or level
        for later_level in list_levels(level + 1, final_level):
            stopped = attack.advance(stopped, later_level)
        result[stopped.indices] = stopped.x
        levels.index_fill_(0, stopped.indices, final_level)
        return batch[order[:active_count]]

    state.large_steps = config.large_steps
    is_native = getattr(attack, "is_native", False)
    with nullcontext() if is_native else state.isolate_third_party_code():
        for level in list_levels(1, config.max_level):
            if not len(batch):
                break
            batch = attack.advance(batch, level)
            if level in config.scored_levels:
                batch = score_level(batch, level)
    pixels = batch.x if len(batch) == len(x0) else result.index_copy_(0, batch.indices, batch.x)

    statistics = policy.get_statistics(clean_batch.moved_unchecked(pixels))
    unperturbed = threat.unmoved(x0, clean_batch.as_received(pixels))
    passes = state.passes - initial_passes
    eps = None if threat.eps is None else threat.max_eps
    return pixels, Outcome(
        levels, scores, reasons, unperturbed, passes, config.threshold, eps, statistics
    )
