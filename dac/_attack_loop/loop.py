"""The scored attack loop: advance, score, store the stopped samples, continue with the rest."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from dac._torch_utils.hooks import register_pass_hook
from dac._torch_utils.rng import fork_rng
from dac.batch import Batch
from dac.potency import Potency
from dac.stopping import StoppingPolicy

type StopRecord = tuple[Tensor, Tensor, Tensor]
"""The levels, scores and reasons of `Outcome`."""


def create_stop_record(batch: Batch, policy: StoppingPolicy) -> StopRecord:
    """Return the record of samples that run to the last level unscored."""
    levels = torch.full_like(batch.indices, policy.config.max_level)
    scores = batch.x0.new_full((len(batch),), math.nan)
    return levels, scores, torch.full_like(levels, policy.max_level_reason)


def run_attack_loop(
    attack: Potency, batch: Batch, policy: StoppingPolicy
) -> tuple[Tensor, StopRecord]:
    """Attack `batch` until `policy` stops every sample. `batch.indices` must count from zero."""
    config, result = policy.config, torch.empty_like(batch.x0)
    levels, scores, reasons = record = create_stop_record(batch, policy)

    def list_levels(first: int, last: int) -> list[int]:
        """A re-run attack starts from the clean input, so it needs no unscored earlier level."""
        needed = {*config.scored_levels, last}
        return [k for k in range(first, last + 1) if not attack.starts_afresh or k in needed]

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

    # Third-party code may call `view` on a gradient, which needs the caller's memory format.
    batch = batch.configure(channels_last=batch.call.channels_last and attack.is_native)
    with nullcontext() if attack.is_native else _isolate_third_party_code(batch):
        for level in list_levels(1, config.max_level):
            if not len(batch):
                break
            batch = attack.advance(batch, level)
            if level in config.scored_levels:
                batch = score_level(batch, level)
    is_whole = len(batch) == len(result)
    return batch.x if is_whole else result.index_copy_(0, batch.indices, batch.x), record


@contextmanager
def _isolate_third_party_code(batch: Batch) -> Iterator[None]:
    """Count the passes that bypass `batch`, and restore the global generators afterwards."""
    seed = None if batch.random.seed is None else batch.random.integer(2**62)
    with (
        register_pass_hook(batch.model, batch.tally.add_passes),
        fork_rng(batch.random.device, seed=seed),
    ):
        yield
