"""Evaluation of a randomised model: expectation over transformation, judged over repeated draws."""

from functools import cached_property

import torch
from torch import Tensor

from dac._attack_loop.loop import run_attack_loop
from dac._torch_utils.norms import broadcast_per_sample, flatten_samples
from dac.batch import Batch
from dac.evaluation.stages import WorstCase, compute_margins, compute_scores
from dac.losses import margin
from dac.potency import Potency
from dac.stopping import AttackConfig, StoppingPolicy
from dac.tasks import select_loss

GRADIENT_DRAWS = 8
_SELECTION_DRAWS = 32
FINAL_DRAWS = 64


class AveragedBatch(Batch):
    """A batch whose output and gradient are means over `GRADIENT_DRAWS` passes."""

    @cached_property
    def output(self) -> Tensor:
        return torch.stack([self.predict(self.inputs) for _ in range(GRADIENT_DRAWS)]).mean(0)

    @cached_property
    def gradient(self) -> Tensor:
        draws = (_convert(self, Batch).gradient for _ in range(GRADIENT_DRAWS))
        return sum(draws, torch.zeros_like(self.x)) / GRADIENT_DRAWS

    @cached_property
    def direction(self) -> Tensor:
        return self.gradient


class ExpectedWorstCase(WorstCase):
    """`scores` holds expected values at each sample's strongest example.

    One random sample is no adversarial example, so attacks run to their last level, and their
    results are compared over repeated draws.
    """

    def __init__(self, clean: Batch, output: Tensor) -> None:
        super().__init__(clean, output)
        self.scores, self._mean_margin, mean_output = _estimate(clean, FINAL_DRAWS)
        if self.min_margins is not None:
            self.min_margins = None
            clean.state["margins"] = compute_margins(mean_output, clean.y)

    def finish(self) -> None:
        # New draws, since those that selected an example are biased in its favour.
        self.scores = _estimate(self.clean.moved_unchecked(self.pixels), FINAL_DRAWS)[0]
        self._remaining = None

    def _run_attack(self, attack: Potency, batch: Batch, rows: Tensor) -> None:
        policy = StoppingPolicy(AttackConfig(attack.levels))
        pixels = run_attack_loop(attack, _convert(batch, AveragedBatch), policy)[0]
        scores, mean_margin, _ = _estimate(batch.moved_unchecked(pixels), _SELECTION_DRAWS)
        change = flatten_samples(scores - self.scores[rows]).sum(1)
        improved = (change < 0) | ((change == 0) & (mean_margin > self._mean_margin[rows]))
        updates = (self.pixels, pixels), (self.scores, scores), (self._mean_margin, mean_margin)
        for stored, new in updates:
            stored[rows] = torch.where(broadcast_per_sample(improved, new), new, stored[rows])


def _estimate(batch: Batch, draw_count: int) -> tuple[Tensor, Tensor, Tensor]:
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


def _convert[T: Batch](batch: Batch, batch_class: type[T]) -> T:
    return batch_class(**{name: getattr(batch, name) for name in Batch.__match_args__})
