"""The results of an evaluation."""

import json
import math
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

lazy from matplotlib.figure import Figure
lazy from scipy.stats import norm, t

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
    """The clean and the worst-case score, with all that is needed to quote them.

    Print it for a table.

    Attributes:
        threat: The attacker's budget, or the first of `threats`.
        threats: One for each norm. The worst case is over their union.
        score_name: The task's score, such as "accuracy".
        clean_score: Its mean on the clean inputs.
        robust_score: The mean of each sample's worst case.
        samples: Inputs that have a label which is not ignored.
        label_count: The labels that were counted: `samples`, unless each has several.
        correct: Labels that the model predicts when clean, or 0 if the score is not accuracy.
        robust: Those among them that no attack made it mispredict.
        per_class: A `ClassAccuracy` for each class index that has labels.
        passes: Samples put through the model, in all.
        warnings: Signs that `robust_score` is too high.
        per_attack: With `per_attack=True`, the score under the suite and each attack alone.
    """

    suite: str
    threat: Threat
    score_name: str
    clean_score: float
    robust_score: float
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
    threats: tuple[Threat, ...] = ()
    _deviations: tuple[float, ...] | None = field(default=None, repr=False)  # clean and robust
    _is_per_position: bool = field(default=False, repr=False)  # accuracy per pixel or token

    @property
    def clean_accuracy(self) -> float:
        return _get_accuracy(self, self.clean_score)

    @property
    def robust_accuracy(self) -> float:
        return _get_accuracy(self, self.robust_score)

    @property
    def clean_interval(self) -> tuple[float, float]:
        """The 95% interval: Wilson's for accuracy, and Student's for any other score."""
        return self._compute_interval(self.clean_score, 0)

    @property
    def robust_interval(self) -> tuple[float, float]:
        """As `clean_interval`."""
        return self._compute_interval(self.robust_score, 1)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the examples, as plain data."""
        names = ["clean_accuracy", "robust_accuracy"] if self.score_name == "accuracy" else []
        names += ["score_name", "clean_score", "robust_score", "clean_interval", "robust_interval"]
        names += ["suite", "samples", "label_count", "correct", "robust", "passes", "seconds"]
        fields = {name: getattr(self, name) for name in (*names, "warnings")}
        union = {key: [t.to_dict()[key] for t in self.threats] for key in ("eps", "norm")}
        return fields | {
            "threat": self.threat.to_dict() | (union if len(self.threats) > 1 else {}),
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
        scores, has_counts = self._format_scores(), self._deviations is None
        counts = (self.correct, self.correct - self.robust) if has_counts else (self.samples, "")
        return "\n".join(
            [
                f"{self.samples} samples{labels}; {self._describe_attack()}"
                + ("" if has_counts else f"; {self.score_name}"),
                *("{:<7}{:>6}  (95% interval {})".format(*cells) for cells in scores[:2]),
                *(f"{name}: {value}" for name, value, _ in scores[2:]),
                *self._describe_worst_class(),
                "",
                row("attack", "attacked", "fooled", "passes", "seconds"),
                *(
                    row(a.name, a.attacked, a.fooled, a.passes, f"{a.seconds:.1f}")
                    for a in self.attacks
                ),
                row(
                    "all",
                    *counts,
                    self.passes,
                    f"{self.seconds:.1f}",
                ),
                *(f"\nWarning: {warning}" for warning in self.warnings),
            ]
        )

    def _repr_html_(self) -> str:
        notes = [f"{self.samples} samples; {self._describe_attack()}"]
        notes += [*self._describe_worst_class(), *(f"Warning: {text}" for text in self.warnings)]
        return format_html_table(
            ["", self.score_name, "95% interval"], self._format_scores(), notes
        )

    def _describe_attack(self) -> str:
        return f"{' or '.join(map(str, self.threats or [self.threat]))}; {self.suite} suite"

    def _format_scores(self) -> list[tuple[str, str, str]]:
        """Return rows of (name, score, interval)."""
        text = partial(_format_score, self.score_name)
        return [
            ("clean", text(self.clean_score), " to ".join(map(text, self.clean_interval))),
            ("robust", text(self.robust_score), " to ".join(map(text, self.robust_interval))),
            *((f"{name} alone", text(value), "") for name, value in self.per_attack.items()),
        ]

    def _compute_interval(self, mean: float, index: int) -> tuple[float, float]:
        """One sample's labels are correlated, so each sample is one trial."""
        count = self.samples
        if self._deviations is None:
            rate = mean if self._is_per_position else round(mean * count) / count
            return _compute_wilson_interval(rate, count)
        factor = float(t.ppf(0.975, count - 1)) / math.sqrt(count - 1) if count > 1 else None
        radius = math.inf if factor is None else factor * self._deviations[index]
        return mean - radius, mean + radius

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
    """The worst-case score at each eps, in increasing order of eps. It never improves.

    A per-feature eps appears as its largest entry. If the score is accuracy, `accuracy` and
    `clean_accuracy` equal `scores` and `clean_score`.
    """

    suite: str
    norm: str
    samples: int
    eps: tuple[float, ...]
    scores: tuple[float, ...]
    clean_score: float
    warnings: tuple[str, ...]
    score_name: str = "accuracy"

    @property
    def accuracy(self) -> tuple[float, ...]:
        return _get_accuracy(self, self.scores)

    @property
    def clean_accuracy(self) -> float:
        return _get_accuracy(self, self.clean_score)

    def plot(self, path: str | Path | None = None) -> Figure:
        title = f"{self.samples} samples, {self.suite} suite"
        points = {0.0: self.clean_score} | dict(zip(self.eps, self.scores, strict=True))
        return plots.plot_curve(points, f"eps ({self.norm})", self.score_name, title, path)

    def _repr_html_(self) -> str:
        points = (0.0, self.clean_score), *zip(self.eps, self.scores, strict=True)
        rows = [(f"{eps:.4g}", _format_score(self.score_name, score)) for eps, score in points]
        notes = [f"{self.samples} samples; {self.suite} suite"]
        notes += [f"Warning: {text}" for text in self.warnings]
        return format_html_table([f"eps ({self.norm})", self.score_name], rows, notes)


def _get_accuracy[T](result: Evaluation | Curve, score: T) -> T:
    if result.score_name != "accuracy":
        raise AttributeError(
            f"The task is scored by {result.score_name}, not accuracy. Read clean_score, and "
            "robust_score or a curve's scores."
        )
    return score


def _compute_wilson_interval(rate: float, trial_count: int) -> tuple[float, float]:
    """SciPy's `binomtest` takes only an integer number of successes."""
    z = float(norm.ppf(0.975))
    denominator = 2 * (trial_count + z**2)
    center = (2 * trial_count * rate + z**2) / denominator
    radius = z / denominator * math.sqrt(4 * trial_count * rate * (1 - rate) + z**2)
    return 0.0 if rate == 0 else center - radius, 1.0 if rate == 1 else center + radius


def _format_score(score_name: str, score: float) -> str:
    return f"{score:.1%}" if score_name == "accuracy" else f"{score:.4g}"
