"""A stage of an evaluation, and the worst case that the stages have found on one batch."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from dac._attack_loop.loop import run_attack_loop
from dac._torch_utils.labels import IGNORED, find_errors, to_class_logits
from dac._torch_utils.norms import broadcast_per_sample, flatten_samples
from dac._torch_utils.straight_through import StraightThrough
from dac.batch import Batch
from dac.evaluation.results import AttackStatistics
from dac.losses import margin
from dac.potency import Potency
from dac.stopping import AttackConfig, StopDecision, StoppingPolicy
from dac.tasks import Classification, Task, select_loss
from dac.threats import Threat

type Access = Literal["white-box", "straight-through", "black-box", "transfer"]

_SYNC_INTERVAL = 25  # levels, on an accelerator, for an attack that names no `sync_levels`
GRADIENT_DRAWS = 8
_SELECTION_DRAWS = 32
FINAL_DRAWS = 64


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
    access: Access = "white-box"
    prepare: Callable[[Batch], dict[str, Tensor]] | None = None
    condition: Callable[[dict[str, AttackStatistics]], bool] | None = None


def counts_labels(task: Task) -> bool:
    """Whether the task's score is the accuracy of class logits, which is counted per label."""
    return type(task).compute_score is Classification.compute_score


def compute_scores(batch: Batch, output: Tensor) -> Tensor:
    """Return values that are higher for a better model. A NaN score becomes infinity.

    They are 1 for each correct label and 0 for the others, or else the task's signed score.
    """
    task = batch.task
    if counts_labels(task):
        return find_errors(output, batch.y).logical_not().logical_and(batch.y != IGNORED).float()
    scores = task.compute_score(output, batch.y).detach().to(batch.x.dtype)
    if scores.shape != (len(batch),):
        raise ValueError(
            f"The score of {type(task).__name__} has shape {tuple(scores.shape)} for "
            f"{len(batch)} samples. It must have one value per sample."
        )
    return (scores if task.higher_is_better else -scores).nan_to_num(math.inf, math.inf, -math.inf)


class WorstCase:
    """What the attacks have achieved on `clean`. Class labels in `clean.y` must be indices.

    Attributes:
        scores: The minimum of `compute_scores` over the clean input and every iterate.
        pixels: For each sample, the iterate with the lowest sum of scores, which is `totals`.
        min_margins: With one label per sample, the true logit's least lead over each class.
    """

    def __init__(self, clean: Batch, output: Tensor) -> None:
        self.clean, self.pixels = clean, clean.x0.clone()
        self.scores = compute_scores(clean, output)
        if not counts_labels(clean.task) and not self.scores.isfinite().all():
            raise ValueError(
                f"The {clean.task.score_name} of a clean sample is NaN or infinite. Check its "
                "target and the model's output, or define the score there in compute_score."
            )
        self.totals = flatten_samples(self.scores).sum(1)
        self.min_margins: Tensor | None = None
        if counts_labels(clean.task) and output.ndim == 2:
            self.min_margins = compute_margins(output, clean.y)
            clean.state["margins"] = self.min_margins.clone()
        self._remaining: Tensor | None = None

    def find_remaining(self) -> Tensor:
        return _can_decrease(self.scores, self.clean.task)

    def select_remaining(self) -> Batch:
        """The clean samples whose score can still fall."""
        if self._remaining is None:
            self._remaining = self.find_remaining().nonzero().squeeze(1)
        batch = self.clean[self._remaining]
        if self.min_margins is not None:
            batch.state["min_margins"] = self.min_margins[self._remaining]
        elif not counts_labels(batch.task):
            batch.state["worst_pixels"] = self.pixels[self._remaining]
        return batch

    def run_stage(self, stage: Stage) -> None:
        context = StraightThrough if stage.access == "straight-through" else nullcontext
        call = replace(self.clean.call, context=context, build_graphs=stage.access != "black-box")
        if stage.prepare and len(batch := self.select_remaining()):
            for name, value in stage.prepare(replace(batch, threat=stage.threat)).items():
                full = value.new_zeros(len(self.clean), *value.shape[1:])
                self.clean.state[name] = full.index_copy_(0, batch.indices, value)
        for attack in stage.attacks:
            if not len(batch := self.select_remaining()):
                break
            loss = select_loss(batch.task, attack.loss)
            for runs in self._schedule_runs(attack, batch):
                rows, indices = runs.indices, torch.arange(len(runs), device=runs.x.device)
                runs = replace(runs, call=call, loss=loss, threat=stage.threat, indices=indices)
                self._run_attack(attack, runs, rows)
                self._remaining = None

    def merge_results(self, other: WorstCase) -> None:
        """Add what separate attacks on the same batch achieved."""
        improved = flatten_samples(other.scores - self.scores).sum(1) < 0
        self.pixels = other.pixels.where(broadcast_per_sample(improved, self.pixels), self.pixels)
        self.scores, self._remaining = self.scores.minimum(other.scores), None

    def finish(self) -> None:
        """Compute the final `scores`, after the last stage at one eps."""

    def _schedule_runs(self, attack: Potency, batch: Batch) -> Iterator[Batch]:
        """Yield the batches to attack. Few samples reach the late stages, so runs share them."""
        if (pending := attack.select_runs(batch)) is None:
            yield batch
            return
        size = batch.tally.full_size
        while len(pairs := pending.nonzero()[:size]):
            run_indices, rows = pairs.unbind(1)
            runs = batch[rows]
            runs.state["run"] = run_indices
            yield runs
            if len(pairs) < size:
                break
            pending[run_indices, rows] = pending.new_zeros(())
            pending &= self.find_remaining()[batch.indices]

    def _run_attack(self, attack: Potency, batch: Batch, rows: Tensor) -> None:
        """Attack `batch`, whose samples are the `rows` of `clean`. A row may occur repeatedly."""
        levels = [attack.levels] if attack.starts_afresh else range(1, attack.levels + 1)
        sync_levels = levels if batch.x.is_cpu else attack.sync_levels
        runs = _RecordingPolicy(
            AttackConfig(attack.levels, {*(attack.valid_levels or levels)}),
            levels[_SYNC_INTERVAL - 1 :: _SYNC_INTERVAL] if sync_levels is None else sync_levels,
            self.scores[rows],
            self.pixels[rows],
            self.totals[rows],
            None if self.min_margins is None else self.min_margins[rows],
        )
        if counts_labels(batch.task):
            batch = batch.aimed(batch.y.masked_fill(runs.scores == 0, IGNORED))
        run_attack_loop(attack, batch, runs)
        pairs = (self.scores, runs.scores), (self.totals, runs.totals)
        for merged, values in *pairs, (self.min_margins, runs.min_margins):
            if merged is not None and values is not None:
                index = broadcast_per_sample(rows, values).expand_as(values)
                merged.scatter_reduce_(0, index, values, "amin")
        # Each sample takes the pixels of its last run with the lowest total.
        candidates = batch.indices * (runs.totals == self.totals[rows])
        strongest = torch.zeros_like(self.clean.indices).scatter_reduce_(
            0, rows, candidates, "amax"
        )
        self.pixels[rows] = runs.pixels[strongest[rows]]


@dataclass
class _RecordingPolicy(StoppingPolicy):
    """Records every iterate's scores, in tensors that are as in `WorstCase`, with a row per run.

    At `sync_levels` it stops the runs whose score cannot fall, and those that the attack marks in
    `state["pruned_mask"]`.
    """

    sync_levels: Collection[int]
    scores: Tensor
    pixels: Tensor
    totals: Tensor
    min_margins: Tensor | None

    def select_stopped(self, batch: Batch, level: int) -> StopDecision | None:
        rows, scores = batch.indices, compute_scores(batch, batch.output)
        if self.min_margins is not None:
            margins = compute_margins(batch.output, batch.y)
            self.min_margins[rows] = self.min_margins[rows].fmin(margins)
        if not batch.x.is_cpu or self.min_margins is None or not scores.all():
            self.scores[rows] = self.scores[rows].minimum(scores)
            totals = flatten_samples(scores).sum(1)
            improved = broadcast_per_sample(totals < self.totals[rows], batch.x)
            self.pixels[rows] = torch.where(improved, batch.x, self.pixels[rows])
            self.totals[rows] = self.totals[rows].minimum(totals)
        elif "pruned_mask" not in batch.state:
            return None
        if level == self.config.max_level or level not in self.sync_levels:
            return None
        finished = ~_can_decrease(self.scores[rows], batch.task)
        return StopDecision(finished | batch.state.get("pruned_mask", False))


def _can_decrease(scores: Tensor, task: Task) -> Tensor:
    return flatten_samples(scores > (0 if counts_labels(task) else -math.inf)).any(1)


def compute_margins(logits: Tensor, y: Tensor) -> Tensor:
    """The true logit minus each class's, with infinity at the true class."""
    logits, column = to_class_logits(logits), y.clamp(min=0).unsqueeze(1)
    return (logits.gather(1, column) - logits).scatter_(1, column, torch.inf)


class AveragedBatch(Batch):
    """A batch whose output and gradient are means over `GRADIENT_DRAWS` passes."""

    @cached_property
    def output(self) -> Tensor:
        return torch.stack([self.predict(self.inputs) for _ in range(GRADIENT_DRAWS)]).mean(0)

    @cached_property
    def gradient(self) -> Tensor:
        draws = (_convert_batch(self, Batch).gradient for _ in range(GRADIENT_DRAWS))
        return sum(draws, torch.zeros_like(self.x)) / GRADIENT_DRAWS

    @cached_property
    def direction(self) -> Tensor:
        return self.gradient


class ExpectedWorstCase(WorstCase):
    """For a randomised model: `scores` holds expected values at each sample's strongest example.

    One random sample is no adversarial example, so attacks run to their last level, and their
    results are compared over repeated draws.
    """

    def __init__(self, clean: Batch, output: Tensor) -> None:
        super().__init__(clean, output)
        self.scores, self._mean_margin, mean_output = _estimate_means(clean, FINAL_DRAWS)
        if self.min_margins is not None:
            self.min_margins = None
            clean.state["margins"] = compute_margins(mean_output, clean.y)

    def finish(self) -> None:
        # New draws, since those that selected an example are biased in its favour.
        self.scores = _estimate_means(self.clean.moved_unchecked(self.pixels), FINAL_DRAWS)[0]
        self._remaining = None

    def _run_attack(self, attack: Potency, batch: Batch, rows: Tensor) -> None:
        policy = StoppingPolicy(AttackConfig(attack.levels))
        pixels = run_attack_loop(attack, _convert_batch(batch, AveragedBatch), policy)[0]
        scores, mean_margin, _ = _estimate_means(batch.moved_unchecked(pixels), _SELECTION_DRAWS)
        change = flatten_samples(scores - self.scores[rows]).sum(1)
        improved = (change < 0) | ((change == 0) & (mean_margin > self._mean_margin[rows]))
        updates = (self.pixels, pixels), (self.scores, scores), (self._mean_margin, mean_margin)
        for stored, new in updates:
            stored[rows] = torch.where(broadcast_per_sample(improved, new), new, stored[rows])


def _estimate_means(batch: Batch, draw_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the means, over draws, of `compute_scores`, the margin or loss, and the output."""
    inputs, totals = batch.inputs, None
    for _ in range(draw_count):
        output = batch.predict(inputs)
        values = [
            compute_scores(batch, output),
            select_loss(batch.task, margin)(output, batch.y),
            output,
        ]
        totals = values if totals is None else [a + b for a, b in zip(totals, values, strict=True)]
    scores, mean_margin, mean_output = (total / draw_count for total in totals or ())
    return scores, mean_margin, mean_output


def _convert_batch[T: Batch](batch: Batch, batch_class: type[T]) -> T:
    return batch_class(**{name: getattr(batch, name) for name in Batch.__match_args__})
