"""The terminal output of each command. Importing it does not import torch."""

import shlex
from pathlib import Path
from typing import Any

from adapters_lib.reports.verdict import find_baseline, write_verdict
from adapters_lib.runner.results import (
    Predictions,
    format_attack_names,
    format_threat,
    list_accuracies,
)
from adapters_lib.runner.terminal import escape_controls, escape_lines
lazy from adapters_lib.runner.storage import Run

EMBEDDING_LABELS = frozendict(
    clean_similarity="Cosine similarity to the original's clean embedding",
    robust_similarity="The same in the worst case",
    clean_recall="Retrieval recall at 1",
    robust_recall="The same for attacked queries",
)


def to_json_data(result: Any) -> Any:
    if isinstance(result, Run):
        return result.metrics
    if isinstance(result, list):
        return [to_json_data(item) for item in result]
    return {"path": str(result)} if isinstance(result, Path) else result


def format_result(result: Any) -> str:
    if isinstance(result, Predictions):
        rows = ([escape_controls(format_cell(value)) for value in row.values()] for row in result)
        return "\n".join(map("\t".join, rows))
    return escape_lines(_format_summary(result))


def _format_summary(result: Any) -> str:
    if isinstance(result, Path):
        return f"Wrote {result}"
    if isinstance(result, Run):
        return "\n".join(
            [*_format_final_evaluation(result), f"Run: {result.folder}", *write_verdict(result)]
        )
    if isinstance(result, list):
        return "\n".join([str(result), *(f"Run: {run.folder}" for run in result)])
    if "evaluations" in result:
        return "\n\n".join(map(_format_summary, result["evaluations"]))
    lines = _format_detection(result) if "detection" in result else _format_accuracy(result)
    _, _, *per_attack = next(iter(list_accuracies(result).values())).items()
    lines += [f"Accuracy under {name} alone: {value:.1%}" for name, value in per_attack]
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in result["warnings"])])


def _format_final_evaluation(run: Run) -> list[str]:
    if not (evaluation := run.metrics.get("evaluation")):
        return []
    lines, test_count = [format_result(evaluation)], len(run.images["tested"])
    if evaluation["samples"] < test_count:
        lines.append(
            f"Attacked {evaluation['samples']} of {test_count} test images. For more, run: "
            f"dac evaluate {shlex.quote(str(run.folder))} --samples {test_count} --save"
        )
    return lines


def _format_setting(result: dict[str, Any]) -> str:
    threat, attack = format_threat(result["threat"]), format_attack_names(result)
    return f"{result['samples']} images; {threat}; {attack}; {result['machine']}"


def _format_accuracy(result: dict[str, Any]) -> list[str]:
    format_row = "{:<7}{:>6.1%}  (95% interval {:.1%} to {:.1%})".format
    lines, (name, baseline) = [_format_setting(result)], find_baseline(result)
    if names := result.get("class_names"):
        lines.append(f"{len(names)} classes, given by name in place of the run's own")
    if embedding := result.get("embedding"):
        for key, label in EMBEDDING_LABELS.items():
            original = result["original"]["embedding"][key]
            lines.append(f"{label}: {embedding[key]:.3f}; original encoder: {original:.3f}")
        lines.append(f"{result['measure'].capitalize()}:")
    for kind in ("clean", "robust"):
        lines.append(format_row(kind, result[f"{kind}_accuracy"], *result[f"{kind}_interval"]))
        lines[-1] += f"; {name}: {baseline[f'{kind}_accuracy']:.1%}" if baseline else ""
    for title, source in ("Under corruptions", result), (f"The same, {name}", baseline):
        if corruptions := source.get("corruptions"):
            lines.append(f"{title}: {', '.join(f'{k} {v:.1%}' for k, v in corruptions.items())}")
    return lines


def _format_detection(result: dict[str, Any]) -> list[str]:
    detection, row = result["detection"], "{:<16}{:>8}{:>11}{:>10}{:>24}".format
    adapters = result["adapters"].items()
    lines = [
        _format_setting(result),
        f"Wrong and not rejected, worst case: {detection['worst_case']:.1%}, with "
        f"{detection['rejected']:.1%} of clean images rejected and "
        f"{detection['flagged']:.1%} flagged",
        *(
            f"Wrong, for {name} alone: {1 - metrics['robust_accuracy']:.1%}"
            for name, metrics in adapters
            if name == detection["best_robust_adapter"]
        ),
        f"Routed clean accuracy: {result['clean_accuracy']:.1%} of {result['clean_samples']}",
        "",
        row("attack", "AUROC", "KDE AUROC", "rejected", "wrong and not rejected"),
    ]
    for name, metrics in detection["attacks"].items():
        aurocs = (format_cell(metrics[key]) for key in ("auroc", "kde_auroc"))
        lines.append(row(name, *aurocs, f"{metrics['rejected']:.1%}", f"{metrics['breached']:.1%}"))
    lines += ["", f"{'adapter':<16}{'clean':>8}{'robust':>11}"]
    for name, metrics in adapters:
        lines.append(
            f"{name:<16}{metrics['clean_accuracy']:>8.1%}{metrics['robust_accuracy']:>11.1%}"
        )
    return lines


def format_cell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.3g}" if 0 < abs(value) < 0.01 else f"{value:.3f}"
    return "-" if value is None else str(value)
