"""A stage of an evaluation, and the worst case that the stages have found on one batch."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from dac._attack_loop.loop import run_attack_loop
from dac._attack_loop.norms import broadcast_per_sample, flatten_samples
from dac._torch_utils.labels import IGNORED, find_errors, to_class_logits
from dac.batch import Batch
from dac.evaluation.results import AttackStatistics
from dac.potency import Potency, is_resumable
from dac.stopping import AttackConfig, StopDecision, StoppingPolicy
from dac.threats import Threat

_SYNC_INTERVAL = 25  # levels, on an accelerator, for an attack that names no `sync_levels`


@dataclass(frozen=True)
class Stage:
    """Attacks that are evaluated within `threat` and reported together.

    Attributes:
        prepare: Computes the attacks' `batch.state`, for the samples that are still robust.
        condition: Whether to run, given the earlier stages' statistics by name.
    """

    name: str
    attacks: Sequence[Potency]
    threat: Threat
    access: Literal["white-box", "straight-through", "black-box", "transfer"] = "white-box"
    prepare: Callable[[Batch], dict[str, Tensor]] | None = None
    condition: Callable[[dict[str, AttackStatistics]], bool] | None = None


class WorstCase:
    """What the attacks have achieved on `clean`, whose `y` holds class indices.

    Attributes:
        accuracy: For each label, 1 if it was correct when clean and at every iterate, else 0.
        pixels: For each sample, the iterate with the most errors.
        min_margins: With one label per sample, the true logit's least lead over each class.
    """

    def __init__(self, clean: Batch, logits: Tensor) -> None:
        self.clean, self.pixels = clean, clean.x0.clone()
        errors = find_errors(logits, clean.y)
        self.accuracy = ((clean.y != IGNORED) & ~errors).float()
        self.error_counts = flatten_samples(errors).sum(1)
        self.min_margins = compute_margins(logits, clean.y) if logits.ndim == 2 else None
        if self.min_margins is not None:
            clean.state["margins"] = self.min_margins.clone()
        self._remaining: Tensor | None = None

    def select_remaining(self) -> Batch:
        """The clean samples that have a label left to attack."""
        if self._remaining is None:
            self._remaining = flatten_samples(self.accuracy > 0).any(1).nonzero().squeeze(1)
        batch = self.clean[self._remaining]
        if self.min_margins is not None:
            batch.state["min_margins"] = self.min_margins[self._remaining]
        return batch

    def run_stage(self, stage: Stage) -> None:
        if stage.prepare and len(batch := self.select_remaining()):
            for name, value in stage.prepare(replace(batch, threat=stage.threat)).items():
                full = value.new_zeros(len(self.clean), *value.shape[1:])
                self.clean.state[name] = full.index_copy_(0, batch.indices, value)
        for attack in stage.attacks:
            if not len(batch := self.select_remaining()):
                break
            for runs in self._schedule_runs(attack, batch):
                rows, indices = runs.indices, torch.arange(len(runs), device=runs.x.device)
                runs = replace(runs, loss=attack.loss, threat=stage.threat, indices=indices)
                self._run_attack(attack, runs, rows)
                self._remaining = None

    def merge_results(self, other: WorstCase) -> None:
        """Add what separate attacks on the same batch achieved."""
        improved = flatten_samples(other.accuracy - self.accuracy).sum(1) < 0
        self.pixels = other.pixels.where(broadcast_per_sample(improved, self.pixels), self.pixels)
        self.accuracy, self._remaining = self.accuracy.minimum(other.accuracy), None

    def finish(self) -> None:
        """Settle `accuracy`, after the last stage at one eps."""

    def _schedule_runs(self, attack: Potency, batch: Batch) -> Iterator[Batch]:
        """Yield the batches to attack.

        An attack's `select_runs(batch)` returns a mask of runs x samples. Few samples survive to
        the late stages, so their runs share batches, with each row's run in `state["run"]`.
        """
        if not hasattr(attack, "select_runs"):
            yield batch
            return
        pending, size = attack.select_runs(batch), batch.tally.full_size
        while len(pairs := pending.nonzero()[:size]):
            run_indices, rows = pairs.unbind(1)
            runs = batch[rows]
            runs.state["run"] = run_indices
            yield runs
            if len(pairs) < size:
                break
            pending[run_indices, rows] = pending.new_zeros(())
            pending &= flatten_samples(self.accuracy[batch.indices] > 0).any(1)

    def _run_attack(self, attack: Potency, batch: Batch, rows: Tensor) -> None:
        """Attack `batch`, whose samples are the `rows` of `clean`. A row may occur repeatedly."""
        levels = range(1, attack.levels + 1) if is_resumable(attack) else [attack.levels]
        sync_levels: Collection[int] = levels
        if not batch.x.is_cpu:
            sync_levels = getattr(
                attack, "sync_levels", levels[_SYNC_INTERVAL - 1 :: _SYNC_INTERVAL]
            )
        runs = _RecordingPolicy(
            AttackConfig(attack.levels, {*getattr(attack, "valid_levels", levels)}),
            sync_levels,
            self.accuracy[rows],
            self.pixels[rows],
            self.error_counts[rows],
            None if self.min_margins is None else self.min_margins[rows],
        )
        run_attack_loop(attack, batch.aimed(batch.y.masked_fill(runs.accuracy == 0, IGNORED)), runs)
        self._merge_runs(runs, rows)

    def _merge_runs(self, runs: _RecordingPolicy, rows: Tensor) -> None:
        for merged, values in (self.accuracy, runs.accuracy), (self.min_margins, runs.min_margins):
            if merged is not None and values is not None:
                index = broadcast_per_sample(rows, values).expand_as(values)
                merged.scatter_reduce_(0, index, values, "amin")
        # Each key holds an error count and its run, so a sample's largest names its strongest run.
        keys = runs.error_counts * len(rows) + torch.arange(len(rows), device=rows.device)
        largest = torch.zeros_like(self.error_counts).scatter_reduce_(0, rows, keys, "amax")
        strongest = largest[rows] % len(rows)
        self.pixels[rows] = runs.pixels[strongest]
        self.error_counts[rows] = runs.error_counts[strongest]


@dataclass
class _RecordingPolicy(StoppingPolicy):
    """Records every iterate's errors, in tensors that are as in `WorstCase`, with a row per run.

    At `sync_levels` it stops the runs with no label left, and those that the attack marks in
    `state["pruned_mask"]`.
    """

    sync_levels: Collection[int]
    accuracy: Tensor
    pixels: Tensor
    error_counts: Tensor
    min_margins: Tensor | None

    def select_stopped(self, batch: Batch, level: int) -> StopDecision | None:
        rows, errors = batch.indices, find_errors(batch.logits, batch.y)
        if self.min_margins is not None:
            margins = compute_margins(batch.logits, batch.y)
            self.min_margins[rows] = self.min_margins[rows].fmin(margins)
        if not batch.x.is_cpu or errors.any():
            self.accuracy[rows] = self.accuracy[rows].masked_fill(errors, 0)
            error_counts = flatten_samples(errors).sum(1)
            improved = broadcast_per_sample(error_counts > self.error_counts[rows], batch.x)
            self.pixels[rows] = torch.where(improved, batch.x, self.pixels[rows])
            self.error_counts[rows] = torch.maximum(error_counts, self.error_counts[rows])
        elif "pruned_mask" not in batch.state:
            return None
        if level == self.config.max_level or level not in self.sync_levels:
            return None
        finished = ~flatten_samples(self.accuracy[rows] > 0).any(1)
        return StopDecision(finished | batch.state.get("pruned_mask", False))


def compute_margins(logits: Tensor, y: Tensor) -> Tensor:
    """The true logit minus each class's, with infinity at the true class."""
    logits, column = to_class_logits(logits), y.clamp(min=0).unsqueeze(1)
    return (logits.gather(1, column) - logits).scatter_(1, column, torch.inf)
