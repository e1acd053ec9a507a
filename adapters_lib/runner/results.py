"""Evaluations and predictions as plain data, which a notebook displays as tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

lazy from dac.evaluation.markup import format_html_table

_THREAT_FORMATS = frozendict(
    linf="L-infinity, eps={}", l2="L2, eps={}", l1="L1, eps={}", patch="a patch of {0} x {0} px"
)


class EvaluationResult(dict[str, Any]):
    def _repr_html_(self) -> str:
        return format_evaluations_html(self.get("evaluations", [self]))


class Predictions(list[dict[str, Any]]):
    def _repr_html_(self) -> str:
        rows = ([f"{v:.3f}" if isinstance(v, float) else v for v in r.values()] for r in self[:100])
        notes = [f"The first 100 of {len(self)} images"] * (len(self) > 100)
        return format_html_table(list(self[0]) if self else [], rows, notes)


def format_eps(eps: float | Sequence[float]) -> str:
    if isinstance(eps, Sequence):
        return " ".join(map(format_eps, eps))
    numerator = round(eps * 255, 4)
    return f"{numerator:g}/255" if eps < 1 and float(numerator).is_integer() else f"{eps:g}"


def format_threat(threat: Mapping[str, Any]) -> str:
    """`threat` has "eps" and "norm", which are sequences for a union."""
    eps, norm = threat["eps"], threat.get("norm", "linf")
    pairs = [(eps, norm)] if isinstance(norm, str) else zip(eps, norm, strict=True)
    return " or ".join(
        _THREAT_FORMATS[name].format(format_eps(r) if name == "linf" else f"{r:g}")
        for r, name in pairs
    )


def format_suite_name(suite: str) -> str:
    return {"pgd20": "PGD-20", "default": "default suite", "autoattack": "AutoAttack"}[suite]


def format_attack_names(result: dict[str, Any]) -> str:
    """Name all that the robust accuracy of `result` is the worst case over."""
    names = (
        result["detection"]["attacks"] if "detection" in result else result.get("per_attack", ())
    )
    added = [n for n in names if n != f"{result['suite']} suite" and not n.startswith("on ")]
    return " + ".join([format_suite_name(result["suite"]), *added])


def add_training_warnings(result: dict[str, Any], metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the evaluation `result`, with the warnings in its run's `metrics` before its own."""
    stages = metrics["training"] | {"calibration": metrics.get("calibration", {})}
    texts = [
        f"{name}: {text}" if len(metrics["training"]) > 1 else text
        for name, summary in stages.items()
        for text in summary.get("warnings", ())
    ]
    return result | {"warnings": [*texts, *result["warnings"]]}


def list_accuracies(result: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return the clean, robust and per-attack accuracies of each model that `result` covers.

    For a system with a detector, an image is robust unless it is wrong and not rejected.
    """

    def get_accuracies(metrics: dict[str, Any]) -> dict[str, float]:
        return {"clean": metrics["clean_accuracy"], "robust": metrics["robust_accuracy"]}

    if not (detection := result.get("detection")):
        per_attack = dict(result.get("per_attack", {}))
        if (suite_key := f"{result['suite']} suite") in per_attack:
            per_attack[format_suite_name(result["suite"])] = per_attack.pop(suite_key)
        return {"": get_accuracies(result) | per_attack}
    system = {"clean": result["clean_accuracy"], "robust": 1 - detection["worst_case"]}
    adapters = {name: get_accuracies(metrics) for name, metrics in result["adapters"].items()}
    return {"system": system | result.get("per_attack", {})} | adapters


def format_evaluations_html(results: Iterable[dict[str, Any]], notes: Iterable[str] = ()) -> str:
    records: list[dict[str, Any]] = []
    notes = list(notes)
    for result in results:
        setting = {"attack": format_attack_names(result), "budget": format_threat(result["threat"])}
        for name, accuracies in list_accuracies(result).items():
            percentages = {key: f"{value:.1%}" for key, value in accuracies.items()}
            model = {"model": name} if name else {}
            records.append(model | setting | {"images": result["samples"]} | percentages)
        notes += [f"Warning: {warning}" for warning in result["warnings"]]
    headings = list(dict.fromkeys(*record for record in records))
    rows = ([record.get(heading, "") for heading in headings] for record in records)
    return format_html_table(headings, rows, dict.fromkeys(notes))
