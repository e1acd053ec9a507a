"""The counts of an evaluation, summed over batches and processes."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from dac._torch_utils.labels import IGNORED
from dac._torch_utils.norms import flatten_samples
from dac.evaluation.examples import Examples, concatenate_examples
from dac.evaluation.gradient_masking import MaskingDetector, ModelTraits
from dac.evaluation.results import AttackStatistics, ClassAccuracy, Evaluation
from dac.evaluation.stages import counts_labels
from dac.tasks import MultiLabel, Task
from dac.threats import Threat


@dataclass
class Totals:
    """Attributes:
    counts: One column per class. The rows are its labels, those correct when clean, and those
        robust at each threat. They are expected values if the model is randomised. For a score
        other than accuracy, the columns are its signed sum and its sum of squares.
    per_attack: The labels that are robust to each attack alone.
    """

    input_count: int = 0
    passes: int = 0
    counts: Tensor | None = None
    stages: dict[tuple[int, int], AttackStatistics] = field(default_factory=dict)
    per_attack: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    masking: MaskingDetector = field(default_factory=MaskingDetector)
    examples: list[Examples] = field(default_factory=list)
    start_time: float = field(default_factory=time.perf_counter)

    def add_accuracies(
        self, y: Tensor, accuracies: list[Tensor], class_count: int, task: Task
    ) -> None:
        """Add each label's accuracy when clean and at each threat."""
        y, *values = torch.stack([y.float(), *accuracies]).cpu().double()
        counted = y != IGNORED
        if isinstance(task, MultiLabel):  # each output is a class
            class_count = y.shape[1]
            y = torch.arange(class_count).view(-1, *[1] * (y.ndim - 2)).expand_as(y)
        classes = y[counted].long()
        rows = [classes.bincount(v[counted], class_count) for v in (counted.double(), *values)]
        self._add_counts(torch.stack(rows), int(flatten_samples(counted).any(1).sum()))

    def add_scores(self, scores: list[Tensor]) -> None:
        """Add each sample's signed score when clean and at each threat."""
        values = torch.stack([torch.ones_like(scores[0]), *scores]).cpu().double()
        self._add_counts(torch.stack([values.sum(1), values.square().sum(1)], 1), values.shape[1])

    def add_stage(self, key: tuple[int, int], added: AttackStatistics) -> None:
        total = self.stages.get(key, AttackStatistics(added.name, added.eps))
        self.stages[key] = replace(
            total,
            attacked=total.attacked + added.attacked,
            fooled=total.fooled + added.fooled,
            passes=total.passes + added.passes,
            seconds=total.seconds + added.seconds,
        )

    def merge_results(self, other: Totals) -> None:
        """Add the totals of `other`, which evaluated other samples."""
        if other.counts is not None:
            self._add_counts(other.counts, other.input_count)
        self.passes += other.passes
        self.masking.merge_results(other.masking)
        for key, statistics in other.stages.items():
            self.add_stage(key, statistics)
        for name, robust_count in other.per_attack.items():
            self.per_attack[name] += robust_count

    def to_state(self) -> dict[str, Any]:
        """Return all but the examples, as JSON data."""
        masking = {k: sorted(v) if isinstance(v, set) else v for k, v in vars(self.masking).items()}
        return {
            **{name: getattr(self, name) for name in ("input_count", "passes")},
            "per_attack": dict(self.per_attack),
            "counts": None if self.counts is None else self.counts.tolist(),
            "stages": [[*key, *astuple(statistics)] for key, statistics in self.stages.items()],
            "masking": masking | {"traits": asdict(self.masking.traits)},
            "seconds": time.perf_counter() - self.start_time,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        masking: dict[str, Any] = {
            k: set(v) if isinstance(v, list) else v for k, v in state["masking"].items()
        }
        masking["traits"] = ModelTraits(**masking["traits"])
        masking["gradient_free_successes"] = Counter(masking["gradient_free_successes"])
        return cls(
            state["input_count"],
            state["passes"],
            torch.tensor(state["counts"], dtype=torch.float64, device="cpu"),
            {(i, j): AttackStatistics(*values) for i, j, *values in state["stages"]},
            defaultdict(float, state["per_attack"]),
            MaskingDetector(**masking),
            start_time=time.perf_counter() - state["seconds"],
        )

    def compute_mean_scores(self, task: Task) -> list[float]:
        """Return the task's score when clean and at each threat."""
        sums = self._get_counts()[:, : None if counts_labels(task) else 1].sum(1)
        return (sums[1:] / sums[0] * (1 if task.higher_is_better else -1)).tolist()

    def _get_counts(self) -> Tensor:
        if self.counts is None or not self.input_count:
            raise ValueError(
                "There are no samples to evaluate. Is the loader empty or exhausted, or is every "
                "label ignored?"
            )
        # Only sampling noise can make an expected score rise with eps.
        return torch.cat([self.counts[:1], self.counts[1:].cummin(0).values])

    def build_result(self, suite: str, threats: Sequence[Threat], task: Task) -> Evaluation:
        counts, sign = self._get_counts()[[0, 1, -1]], 1 if task.higher_is_better else -1
        if counts_labels(task):
            label_count, correct, robust = map(round, counts.sum(1).tolist())
            clean_score, robust_score, deviations = (
                correct / label_count,
                robust / label_count,
                None,
            )
        else:
            label_count, correct, robust = self.input_count, 0, 0
            clean_score, *_, robust_score = self.compute_mean_scores(task)
            assert self.counts is not None
            means, mean_squares = self.counts[[1, -1]].T / label_count
            deviations = tuple((mean_squares - means.square()).clamp(min=0).sqrt().tolist())
        return Evaluation(
            suite=suite,
            threat=threats[0],
            threats=tuple(threats),
            score_name=task.score_name,
            clean_score=clean_score,
            robust_score=robust_score,
            samples=self.input_count,
            label_count=label_count,
            correct=correct,
            robust=robust,
            per_class={
                index: ClassAccuracy(int(count), correct / count, robust / count)
                for index, (count, correct, robust) in enumerate(counts.T.tolist())
                if count and deviations is None
            },
            attacks=tuple(self.stages[key] for key in sorted(self.stages)),
            passes=self.passes,
            seconds=time.perf_counter() - self.start_time,
            warnings=self.masking.format_warnings(self.input_count),
            examples=concatenate_examples(self.examples) if self.examples else None,
            per_attack={
                name: sign * total / label_count for name, total in self.per_attack.items()
            },
            _deviations=deviations,
            _is_per_position=label_count != self.input_count and not isinstance(task, MultiLabel),
        )

    def _add_counts(self, counts: Tensor, input_count: int) -> None:
        self.counts = counts if self.counts is None else self.counts + counts
        self.input_count += input_count
