"""The results of an evaluation."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

lazy from matplotlib.figure import Figure
lazy from scipy.stats import binomtest

from dac.evaluation.examples import Examples
from dac.evaluation.markup import format_html_table
from dac.threats import Threat
lazy from dac.evaluation import plots


@dataclass(frozen=True)
class AttackStatistics:
    """The counts and the cost of one attack, on the samples that reached it."""

    name: str
    eps: float
    attacked: int = 0
    fooled: int = 0
    passes: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class ClassAccuracy:
    """The accuracy on the labels of one class."""

    label_count: int
    clean_accuracy: float
    robust_accuracy: float


@dataclass(frozen=True)
class Evaluation:
    """Clean and robust accuracy, with all that is needed to quote them. Print it for a table.

    Attributes:
        samples: Inputs that have a label which is not ignored.
        label_count: The labels that were counted: `samples`, unless each has several.
        correct: Labels that the model predicts when clean.
        robust: Those among them that no attack made it mispredict.
        per_class: A `ClassAccuracy` for each class index that has labels.
        passes: Samples put through the model, in all.
        warnings: Reasons to doubt the robust accuracy.
        per_attack: With `per_attack=True`, the accuracy under the suite and each attack alone.
    """

    suite: str
    threat: Threat
    samples: int
    label_count: int
    correct: int
    robust: int
    per_class: dict[int, ClassAccuracy] = field(repr=False, hash=False)
    attacks: tuple[AttackStatistics, ...]
    passes: int
    seconds: float
    warnings: tuple[str, ...]
    examples: Examples | None = field(default=None, repr=False, compare=False)
    per_attack: dict[str, float] = field(default_factory=dict, hash=False)

    @property
    def clean_accuracy(self) -> float:
        return self.correct / self.label_count

    @property
    def robust_accuracy(self) -> float:
        return self.robust / self.label_count

    @property
    def clean_interval(self) -> tuple[float, float]:
        """The 95% Wilson interval."""
        return _compute_wilson_interval(self.clean_accuracy, self.samples)

    @property
    def robust_interval(self) -> tuple[float, float]:
        """The 95% Wilson interval."""
        return _compute_wilson_interval(self.robust_accuracy, self.samples)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the examples, as plain data."""
        names = ["clean_accuracy", "clean_interval", "robust_accuracy", "robust_interval"]
        names += [
            "suite",
            "samples",
            "label_count",
            "correct",
            "robust",
            "passes",
            "seconds",
            "warnings",
        ]
        fields = {name: getattr(self, name) for name in names}
        return fields | {
            "threat": self.threat.to_dict(),
            "per_class": {str(index): asdict(value) for index, value in self.per_class.items()},
            "attacks": list(map(asdict, self.attacks)),
            "per_attack": dict(self.per_attack),
        }

    def save(self, path: str | Path) -> None:
        """Write `to_dict()` as JSON."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    def __str__(self) -> str:
        width = max(len(name) for name in ["attack", *(stage.name for stage in self.attacks)])
        row = f"{{:<{width}}} {{:>9}} {{:>7}} {{:>9}} {{:>8}}".format
        labels = f" with {self.label_count} labels" if self.label_count != self.samples else ""
        accuracy = "{:<7}{:>6.1%}  (95% interval {:.1%} to {:.1%})".format
        return "\n".join(
            [
                f"{self.samples} samples{labels}; {self.threat}; {self.suite} suite",
                accuracy("clean", self.clean_accuracy, *self.clean_interval),
                accuracy("robust", self.robust_accuracy, *self.robust_interval),
                *(f"{name} alone: {value:.1%}" for name, value in self.per_attack.items()),
                *self._describe_worst_class(),
                "",
                row("attack", "attacked", "fooled", "passes", "seconds"),
                *(
                    row(a.name, a.attacked, a.fooled, a.passes, f"{a.seconds:.1f}")
                    for a in self.attacks
                ),
                row(
                    "all",
                    self.correct,
                    self.correct - self.robust,
                    self.passes,
                    f"{self.seconds:.1f}",
                ),
                *(f"\nWarning: {warning}" for warning in self.warnings),
            ]
        )

    def _repr_html_(self) -> str:
        format_interval = "{:.1%} to {:.1%}".format
        rows = [
            ("clean", f"{self.clean_accuracy:.1%}", format_interval(*self.clean_interval)),
            ("robust", f"{self.robust_accuracy:.1%}", format_interval(*self.robust_interval)),
            *((f"{name} alone", f"{value:.1%}", "") for name, value in self.per_attack.items()),
        ]
        notes = [f"{self.samples} samples; {self.threat}; {self.suite} suite"]
        notes += [*self._describe_worst_class(), *(f"Warning: {text}" for text in self.warnings)]
        return format_html_table(["", "accuracy", "95% interval"], rows, notes)

    def _describe_worst_class(self) -> list[str]:
        if len(self.per_class) < 2:
            return []
        index, worst = min(self.per_class.items(), key=lambda item: item[1].robust_accuracy)
        return [
            f"least robust: class {index}, {worst.clean_accuracy:.1%} clean and "
            f"{worst.robust_accuracy:.1%} robust on {worst.label_count} labels"
        ]


@dataclass(frozen=True)
class Curve:
    """Robust accuracy at each eps, in increasing order of eps. It never increases.

    A per-feature eps appears as its largest entry.
    """

    suite: str
    norm: str
    samples: int
    eps: tuple[float, ...]
    accuracy: tuple[float, ...]
    clean_accuracy: float
    warnings: tuple[str, ...]

    def plot(self, path: str | Path | None = None) -> Figure:
        title = f"{self.samples} samples, {self.suite} suite"
        points = {0.0: self.clean_accuracy} | dict(zip(self.eps, self.accuracy, strict=True))
        return plots.plot_curve(points, f"eps ({self.norm})", title, path=path)

    def _repr_html_(self) -> str:
        points = (0.0, self.clean_accuracy), *zip(self.eps, self.accuracy, strict=True)
        rows = [(f"{eps:.4g}", f"{accuracy:.1%}") for eps, accuracy in points]
        notes = [f"{self.samples} samples; {self.suite} suite"]
        notes += [f"Warning: {text}" for text in self.warnings]
        return format_html_table([f"eps ({self.norm})", "accuracy"], rows, notes)


def _compute_wilson_interval(accuracy: float, trials: int) -> tuple[float, float]:
    """One sample's labels are correlated, so each sample is one trial."""
    low, high = binomtest(round(accuracy * trials), trials).proportion_ci(method="wilson")
    return float(low), float(high)
