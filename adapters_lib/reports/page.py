"""`dac report`: one HTML page that needs no other file."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import batched
from operator import itemgetter
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from adapters_lib.reports import charts, text, verdict
from adapters_lib.runner import files, options, results, storage
from adapters_lib.runner.training.monitoring import format_duration

_MAX_CONFUSION_CLASSES = 20
_GENERATOR_TAG = b'<meta name="generator" content="dac">'
_FLAG_DESCRIPTIONS = frozendict(
    collapsed="checks found that clean accuracy had collapsed",
    skipped="steps were non-finite, and were skipped",
)


def write_report(runs: Sequence[storage.Run], path: Path, summary_html: str) -> Path:
    files.check_replaceable(path, _GENERATOR_TAG, "a report")
    directories = [run.folder.resolve() for run in runs]
    distinct = len({directory.name for directory in directories}) == len(directories)
    names = [f.name if distinct else str(r.folder) for f, r in zip(directories, runs, strict=True)]
    series = [
        (f"{name}: {adapter}" if len(histories) > 1 else name, history)
        for name, histories in zip(names, (run.history for run in runs), strict=True)
        for adapter, history in histories.items()
        if history
    ]
    groups = batched(series, len(charts.COLOURS), strict=False)
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {
        "format_attacks": results.format_attack_names,
        "format_threat": results.format_threat,
        "format_cell": text.format_cell,
        "format_duration": format_duration,
        "percent": "{:.1%}".format,
    }
    page = environment.get_template("page.html").render(
        summary_html=summary_html,
        embedding_labels=text.EMBEDDING_LABELS,
        runs=[_describe_run(name, run) for name, run in zip(names, runs, strict=True)],
        dynamics=[_plot_training(dict(group)) for group in groups],
        curves=_plot_curves(dict(zip(names, runs, strict=True))),
        settings=_tabulate_settings(runs),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(path, page.encode(errors="replace"))
    return path


def _plot_training(histories: dict[str, charts.StoredHistory]) -> dict[str, charts.Chart]:
    plot = partial(charts.plot_history, histories)
    accuracies = {"robust_accuracy": ": attacked", "clean_accuracy": ": clean"}
    charts_by_caption = {
        "Accuracy on images from outside the test split, clean and under PGD-5 at the run's eps. "
        "Step 0 is the model before training.": plot(accuracies, "accuracy (%)", 100),
        "Accuracy on the training batch, under the run's own attack.": plot(
            {"accuracy": ""}, "accuracy (%)", 100
        ),
        "The eps that the rule chose.": plot({"eps": ""}, "eps, in 255ths", 255),
        "The attack passes per image that the rule chose.": plot({"passes": ""}, "passes"),
        "The gap to the full attack, as a percentage of that attack's gain in loss.": plot(
            {"gap": ""}, "gap (%)", 100
        ),
        "FOSC at the last scored level, and the threshold.": plot(
            {"score": ": score", "threshold": ": threshold"}, "FOSC"
        ),
    }
    return {caption: chart for caption, chart in charts_by_caption.items() if chart}


def _plot_curves(runs: dict[str, storage.Run]) -> list[charts.Chart]:
    curves = [
        (f"{name} ({curve['samples']} images)", (curve["eps"], curve["accuracy"]))
        for name, run in runs.items()
        if (curve := run.metrics.get("curve"))
    ]
    groups = batched(curves, len(charts.COLOURS), strict=False)
    return [charts.plot_eps_curves(dict(group)) for group in groups]


def _describe_baseline(run: storage.Run) -> dict[str, Any] | None:
    """Return the accuracy before training: on the test images if measured, else on the probe."""
    label, baseline = verdict.find_baseline(run.metrics.get("evaluation") or {})
    if baseline:
        attack = results.format_attack_names(baseline)
        return {**baseline, "label": label, "data": "the same", "attack": attack}
    first_records = [history[0] for history in run.history.values() if history]
    if len(first_records) != 1 or "probe_samples" not in (record := first_records[0]):
        return None
    return {
        **{key: record[f"initial_{key}"] for key in ("clean_accuracy", "robust_accuracy")},
        **{"label": "before training", "data": "outside the test split", "attack": "PGD-5"},
        "threat": run.manifest.config,
        "samples": int(record["probe_samples"]),
    }


def _tabulate_classes(run: storage.Run, result: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a row per class, least robust first. D3's are those of its best robust adapter."""
    if "detection" in result:
        result = result["adapters"].get(result["detection"]["best_robust_adapter"], {})
    names, per_class = result.get("labels", run.manifest.class_names), result.get("per_class", {})
    rows = [row | {"name": names[int(label)]} for label, row in per_class.items()]
    return sorted(rows, key=itemgetter("robust_accuracy", "clean_accuracy"))


def _tabulate_confusion(run: storage.Run, result: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a row per class, for the classes with most errors. Its last count is of all others."""
    counts = Counter({(label, output): n for label, output, n in result.get("confusion", ())})
    names, totals, errors = (
        result.get("labels", run.manifest.class_names),
        Counter[int](),
        Counter[int](),
    )
    for (label, output), count in counts.items():
        totals[label] += count
        for index in label, output:
            errors[index] += count * (label != output)
    classes = sorted(index for index, _ in errors.most_common(_MAX_CONFUSION_CLASSES))
    rows = {label: [counts[label, output] for output in classes] for label in classes}
    return [
        {"name": names[label], "total": totals[label], "counts": [*row, totals[label] - sum(row)]}
        for label, row in rows.items()
    ]


def _list_warnings(run: storage.Run) -> list[str]:
    """Return those of the latest evaluation. Before format 3, training stored only flags."""
    metrics = run.metrics
    result = metrics.get("evaluation") or results.add_training_warnings({"warnings": []}, metrics)
    return [*result["warnings"]] + [
        f"{part}: {count} {description}."
        for part, history in run.history.items()
        for flag, description in _FLAG_DESCRIPTIONS.items()
        if "warnings" not in metrics["training"][part]
        and (count := sum(flag in r for r in history))
    ]


def _describe_run(name: str, run: storage.Run) -> dict[str, Any]:
    metrics, image_path = run.metrics, run.folder / "examples.png"
    result = metrics.get("evaluation")
    return {
        "name": name,
        "manifest": run.manifest,
        "result": result,
        "warnings": _list_warnings(run),
        "baseline": _describe_baseline(run),
        "classes": _tabulate_classes(run, result or {}),
        "confusion": _tabulate_confusion(run, result or {}),
        "verdict": verdict.write_verdict(run),
        "selected_steps": {
            part: step
            for part, history in run.history.items()
            for step, record in enumerate(history[:-1], 1)
            if "selected" in record
        },
        "machine": metrics["machine"],
        "training": metrics["training"],
        "examples": metrics.get("examples", []),
        "examples_uri": image_path.exists() and charts.to_data_uri(image_path.read_bytes(), "png"),
        "detection": _describe_detection(result) if result and "detection" in result else None,
    }


def _describe_detection(result: dict[str, Any]) -> dict[str, Any]:
    detection: dict[str, Any] = result["detection"]
    attacks = detection["attacks"].items()
    scores = {n: a["scores"] for n, a in attacks if a["scores"] and not n.startswith("on ")}
    charts_by_caption = {
        "Threat scores of clean images and attacks, with the two thresholds.": (
            charts.plot_score_histograms(detection["scores"], scores, detection["thresholds"])
        ),
        "ROC curves.": charts.plot_roc(detection["scores"], scores),
    }
    if "tradeoff" in detection:  # a format 1 evaluation has none
        caption = (
            "Clean accuracy against the images that no attack makes wrong and not rejected. The "
            "line varies --safety-cost, for an attacker who controls the clean adapters."
        )
        charts_by_caption = {caption: charts.plot_tradeoff(result)} | charts_by_caption
    if curve := result["transfer_curve"]:
        sample_count = curve.get("samples", result["samples"])
        caption = f"Each adapter under transfer PGD-20, on {sample_count} images."
        charts_by_caption[caption] = charts.plot_eps_curves(
            {name: (curve["eps"], curve[name]) for name in curve if name not in ("eps", "samples")}
        )
    return detection | {"charts": charts_by_caption}


def _tabulate_settings(runs: Sequence[storage.Run]) -> dict[str, list[Any]]:
    configs = [run.manifest.config for run in runs]
    keys = dict.fromkeys(["preset", *(key for config in configs for key in config)])
    hidden = options.RecipeOptions.mutable_on_resume - {"preset"}
    return {key: [config.get(key, "") for config in configs] for key in keys if key not in hidden}
