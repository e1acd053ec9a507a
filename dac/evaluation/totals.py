"""The counts of an evaluation, summed over batches and processes."""

import time
from collections import Counter
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from dac._attack_loop.norms import flatten_samples
from dac._torch_utils.labels import IGNORED
from dac.evaluation.examples import Examples, concatenate_examples
from dac.evaluation.gradient_masking import MaskingDetector
from dac.evaluation.model_traits import ModelTraits
from dac.evaluation.results import AttackStatistics, ClassAccuracy, Evaluation
from dac.threats import Threat


@dataclass
class Totals:
    """Attributes:
    counts: One column per class. The rows are its labels, those correct when clean, and those
        robust at each threat. They are expected values if the model is randomised.
    per_attack: The labels that are robust to each attack alone.
    """

    input_count: int = 0
    passes: int = 0
    counts: Tensor | None = None
    stages: dict[tuple[int, int], AttackStatistics] = field(default_factory=dict)
    per_attack: dict[str, float] = field(default_factory=dict)
    masking: MaskingDetector = field(default_factory=MaskingDetector)
    examples: list[Examples] = field(default_factory=list)
    start_time: float = field(default_factory=time.perf_counter)

    def add_accuracies(
        self, y: Tensor, accuracies: list[Tensor], class_count: int, multi_label: bool
    ) -> None:
        """Add each label's accuracy when clean and at each threat."""
        y, *values = torch.stack([y.float(), *accuracies]).cpu().double()
        counted = y != IGNORED
        if multi_label:  # each output is a class
            class_count = y.shape[1]
            y = torch.arange(class_count).view(-1, *[1] * (y.ndim - 2)).expand_as(y)
        classes = y[counted].long()
        rows = [classes.bincount(v[counted], class_count) for v in (counted.double(), *values)]
        self._add_counts(torch.stack(rows), int(flatten_samples(counted).any(1).sum()))

    def add_stage(self, key: tuple[int, int], added: AttackStatistics) -> None:
        total = self.stages.get(key, AttackStatistics(added.name, added.eps))
        self.stages[key] = replace(
            total,
            attacked=total.attacked + added.attacked,
            fooled=total.fooled + added.fooled,
            passes=total.passes + added.passes,
            seconds=total.seconds + added.seconds,
        )

    def add_attack_alone(self, name: str, robust_count: float) -> None:
        self.per_attack[name] = self.per_attack.get(name, 0) + robust_count

    def merge_results(self, other: Totals) -> None:
        """Add the totals of `other`, which evaluated other samples."""
        if other.counts is not None:
            self._add_counts(other.counts, other.input_count)
        self.passes += other.passes
        self.masking.merge_results(other.masking)
        for key, statistics in other.stages.items():
            self.add_stage(key, statistics)
        for name, robust_count in other.per_attack.items():
            self.add_attack_alone(name, robust_count)

    def to_state(self) -> dict[str, Any]:
        """Return all but the examples, as JSON data."""
        masking = {k: sorted(v) if isinstance(v, set) else v for k, v in vars(self.masking).items()}
        return {
            **{name: getattr(self, name) for name in ("input_count", "passes", "per_attack")},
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
            dict(state["per_attack"]),
            MaskingDetector(**masking),
            start_time=time.perf_counter() - state["seconds"],
        )

    def get_counts(self) -> Tensor:
        if self.counts is None or not self.input_count:
            raise ValueError(
                "There are no samples to evaluate. Is the loader empty or exhausted, or is every "
                "label ignored?"
            )
        # Only sampling noise can make an expected accuracy rise with eps.
        return self.counts.cummin(0).values

    def build_result(self, suite: str, threat: Threat) -> Evaluation:
        counts = self.get_counts()[[0, 1, -1]]
        label_count, correct, robust = map(round, counts.sum(1).tolist())
        return Evaluation(
            suite=suite,
            threat=threat,
            samples=self.input_count,
            label_count=label_count,
            correct=correct,
            robust=robust,
            per_class={
                index: ClassAccuracy(int(count), correct / count, robust / count)
                for index, (count, correct, robust) in enumerate(counts.T.tolist())
                if count
            },
            attacks=tuple(self.stages[key] for key in sorted(self.stages)),
            passes=self.passes,
            seconds=time.perf_counter() - self.start_time,
            warnings=self.masking.format_warnings(self.input_count),
            examples=concatenate_examples(self.examples) if self.examples else None,
            per_attack={name: count / label_count for name, count in self.per_attack.items()},
        )

    def _add_counts(self, counts: Tensor, input_count: int) -> None:
        self.counts = counts if self.counts is None else self.counts + counts
        self.input_count += input_count
