"""What a run changed against its starting model, and the likeliest remedy if that is poor."""

import math
from statistics import fmean
from typing import Any

from adapters_lib.runner.results import format_attack_names, format_threat
lazy from adapters_lib.runner.storage import Run

# The keys under which an evaluation holds that of the model before training.
BASELINE_LABELS = frozendict(
    zero_shot="zero-shot model", before_training="before training", original="original encoder"
)
_LISTED_CLASS_COUNT = 3
_LARGE_GAP = 0.3  # between the accuracies on attacked training and test images


def find_baseline(result: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return (a label, the evaluation) of the model before training, which may be empty."""
    found = ((label, result[key]) for key, label in BASELINE_LABELS.items() if key in result)
    return next(found, ("", {}))


def write_verdict(run: Run) -> list[str]:
    """Return sentences on the run's final evaluation. A D3 system has no single starting model."""
    if not run.evaluations or "per_class" not in (result := run.evaluations[0]):
        return []
    history, (_, baseline) = next(iter(run.history.values())), find_baseline(result)
    lines, signs = [], {}
    setting = f"{format_attack_names(result)}; {format_threat(result['threat'])}"
    for kind in ("clean", "robust") if baseline else ():
        signs[kind] = _compare_accuracies(baseline, result, kind)
        lines.append(
            f"{kind.capitalize()} accuracy{f' ({setting})' * (kind == 'robust')} went from "
            f"{baseline[f'{kind}_accuracy']:.1%} to {result[f'{kind}_accuracy']:.1%}, which is "
            f"{'beyond' if signs[kind] else 'within'} the sampling error of "
            f"{result['samples']} images."
        )
    if history and not baseline:
        lines.append("The model was new, so there is no starting accuracy to compare with.")
    lines += _describe_classes(result, baseline, result.get("labels", run.manifest.class_names))
    is_poor = signs.get("clean", 0) < 0 or signs.get("robust", 1) <= 0
    # The remedies name options that only a recipe with --method has.
    if history and run.manifest.config.get("method", "clean") != "clean":
        is_poor |= result["robust_accuracy"] < result["clean_accuracy"] / 4
        lines += _suggest_remedy(run.manifest.config, history, result, is_poor)
    return lines


def _compare_accuracies(before: dict[str, Any], after: dict[str, Any], kind: str) -> int:
    """Return the sign of the change, or 0 if Newcombe's 95% interval for it includes zero."""
    key, interval = f"{kind}_accuracy", f"{kind}_interval"
    low, high = sorted([before, after], key=lambda result: result[key])
    error = math.hypot(low[interval][1] - low[key], high[key] - high[interval][0])
    return int(high[key] - low[key] > error) * (1 if high is after else -1)


def _describe_classes(
    result: dict[str, Any], baseline: dict[str, Any], names: list[str]
) -> list[str]:
    key, rows = "clean_accuracy", result["per_class"]
    before = {label: row[key] for label, row in baseline.get("per_class", {}).items()}
    losses = {label: before.get(label, 1) - row[key] for label, row in rows.items()}
    worst = sorted(losses, key=lambda label: (-losses[label], -rows[label]["label_count"]))
    texts = [
        f"{names[int(label)]} ({f'{before[label]:.0%} to ' if before else ''}"
        f"{rows[label][key]:.0%} of {rows[label]['label_count']})"
        for label in worst[:_LISTED_CLASS_COUNT]
        if losses[label] > 0
    ]
    title = "Clean accuracy fell most on" if before else "Clean accuracy is lowest on"
    return [f"{title}: {', '.join(texts)}."] if texts else []


def _suggest_remedy(
    config: dict[str, Any], history: list[dict[str, float]], result: dict[str, Any], is_poor: bool
) -> list[str]:
    last, robust = history[-1], result["robust_accuracy"]
    full_eps = config["eps"][0] if isinstance(config["eps"], list) else config["eps"]
    tail = history[-math.ceil(len(history) / 10) :]
    fit = fmean(record.get("accuracy", math.nan) for record in tail)  # an encoder has none
    peak = max(record.get("robust_accuracy", 0) for record in history)
    longer = f"Raise --steps from {len(history)}, or lower --eps."
    stronger = "Raise --attack-steps." if config["method"] == "dac" else "Pass --method dac."
    # The first that holds is the likeliest cause.
    causes = [
        (
            "collapsed" in last or len({row[1] for row in result.get("confusion", ())}) == 1,
            "the model collapsed towards one class. Lower --lr or --eps."
            + " Or pass --method dac." * (config["method"] != "dac"),
        ),
        (
            last.get("eps", full_eps) < 0.8 * full_eps,
            f"the model could not yet learn at the full eps, so training ended below it. {longer}",
        ),
        (
            fit - robust > _LARGE_GAP and last.get("robust_accuracy", 1) < peak / 2,
            f"accuracy under PGD-5 fell from {peak:.0%} during training while the training attack "
            f"failed on {fit:.0%}, so that attack became too weak. {stronger}",
        ),
        (
            fit - robust > _LARGE_GAP,
            f"it classifies {fit:.0%} of its attacked training images, so it has memorised them. "
            "Add images, as --extra-data does, or augmentation.",
        ),
        (
            is_poor and fit < 0.5,
            f"it classifies only {fit:.0%} of its attacked training images. {longer}",
        ),
        (
            is_poor,
            f"the history shows no fault, so eps is costly for this model and data. {longer}",
        ),
    ]
    return [f"Likeliest cause and remedy: {text}" for holds, text in causes if holds][:1]
