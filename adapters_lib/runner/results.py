"""Evaluations and predictions as plain data, which a notebook displays as tables."""

from collections.abc import Iterable, Mapping
from typing import Any

lazy from dac.evaluation.markup import format_html_table


class EvaluationResult(dict[str, Any]):
    def _repr_html_(self) -> str:
        return format_evaluations_html(self.get("evaluations", [self]))


class Predictions(list[dict[str, Any]]):
    def _repr_html_(self) -> str:
        rows = ([f"{v:.3f}" if isinstance(v, float) else v for v in r.values()] for r in self[:100])
        notes = [f"The first 100 of {len(self)} images"] * (len(self) > 100)
        return format_html_table(list(self[0]) if self else [], rows, notes)


def format_eps(eps: float) -> str:
    numerator = round(eps * 255, 4)
    return f"{numerator:g}/255" if float(numerator).is_integer() else f"{eps:g}"


def format_threat(threat: dict[str, Any]) -> str:
    if threat["norm"] == "l2":
        return f"L2, eps={threat['eps']:g}"
    return f"L-infinity, eps={format_eps(threat['eps'])}"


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
