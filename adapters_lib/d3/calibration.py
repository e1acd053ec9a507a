"""Fitting the detector to clean images that the adapters were not trained on."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
lazy from scipy.optimize import minimize_scalar
lazy from sklearn.linear_model import LogisticRegression

from adapters_lib.d3.config import D3Config, is_robust, select_paper_roles
from adapters_lib.d3.evaluation import attacks
from adapters_lib.d3.evaluation.margins import find_min_margins
from adapters_lib.d3.model.system import D3
from adapters_lib.runner import data, training

_MIN_IMAGES = 8
_FUSION_SAMPLES = 256
_MARGIN_SAMPLES, _MARGIN_ATTACK_STEPS = 2000, 5


def split_calibration(dataset: data.Dataset, config: D3Config) -> tuple[data.Split, data.Split]:
    """Return (calibration split, training split)."""
    if dataset.val:
        return dataset.val, dataset.train
    return dataset.train.split_stratified(config.calibration_share)


def check_calibration_size(count: int, quantile: float) -> None:
    if count < _MIN_IMAGES:
        raise ValueError(
            f"{count} images are too few to calibrate on. Use at least {_MIN_IMAGES}, and "
            "preferably 1,000: add images, or in training raise --calibration-share."
        )
    for text in _list_size_warnings(count, quantile):
        warnings.warn(text, stacklevel=2)


def _list_size_warnings(count: int, quantile: float) -> list[str]:
    return [
        f"{count} calibration images cannot estimate the {quantile} quantile, which needs "
        f"{1 / (1 - quantile):.0f}: expect up to {1 / (count + 1):.1%} of clean images to be "
        "rejected."
    ] * (count * (1 - quantile) < 1 - 1e-9)


@torch.no_grad()
def calibrate(
    system: D3, loader: training.EvaluationLoader, labelled: bool = True
) -> dict[str, Any]:
    """Fit `system.detector` and return a summary. Without labels, fit only the thresholds."""
    detector, options = system.detector, system.detector.options
    logits, y = loader.map_batches(lambda x, y: (torch.stack(system.logits(x), 1), y))
    if labelled:
        detector.temperatures.copy_(
            torch.tensor([_fit_temperature(z, y) for z in logits.unbind(1)])
        )
        features = detector.compute_features(logits)
        detector.centre.copy_(features.mean(0))
        detector.spread.copy_((features - detector.centre).square().mean(0).sqrt().clamp(min=1e-6))
        detector.weights.fill_(1 / max(1, len(detector.weights)))
        if options.fusion == "logistic" and len(detector.weights):
            fusion_loader = replace(loader, samples=_FUSION_SAMPLES)
            detector.weights.copy_(_fit_fusion_weights(system, fusion_loader, logits))
        _fit_routing(system, replace(loader, samples=_MARGIN_SAMPLES), logits, y)

    scores = detector.compute_score(logits)
    detector.thresholds[0] = _compute_conformal_quantile(scores, options.suspicious)
    detector.thresholds[1] = _compute_conformal_quantile(scores, options.rejected)
    if options.rule == "guarded":
        leads = detector.compute_fallback_lead(logits)
        detector.tolerance.copy_(_compute_conformal_quantile(leads, 1 - options.overruled))
    names = system.adapter_names
    return {
        "images": len(y),
        "warnings": _list_size_warnings(len(y), options.rejected),
        "temperatures": dict(zip(names, detector.temperatures.tolist(), strict=True)),
        "roles": [names[role] for role in detector.roles.tolist()],
        "thresholds": detector.thresholds.tolist(),
    } | ({"margin_threshold": detector.tolerance.item()} if options.rule == "margin" else {})


def _compute_conformal_quantile(values: Tensor, quantile: float) -> Tensor:
    """Return the value that a new clean image exceeds with probability at most `1 - quantile`."""
    rank = math.ceil(quantile * (len(values) + 1) - 1e-9)
    return values.kthvalue(min(max(rank, 1), len(values))).values


def _fit_temperature(logits: Tensor, y: Tensor) -> float:
    def compute_loss(log_temperature: float) -> float:
        # Platt's label smoothing, without which 100% accuracy drives the temperature to zero.
        scaled = logits / math.exp(log_temperature)
        return float(functional.cross_entropy(scaled, y, label_smoothing=1 / (len(y) + 2)))

    return math.exp(minimize_scalar(compute_loss, bounds=(-7, 7), method="bounded").x)


def _fit_fusion_weights(system: D3, loader: training.EvaluationLoader, clean: Tensor) -> Tensor:
    def compute_attacked_logits(x: Tensor, y: Tensor) -> list[Tensor]:
        attack_functions = attacks.run_transfer_attack, attacks.run_adaptive_attack
        attacked_batches = (
            attack(system, x, y, system.config.eps, system.config.norm).images
            for attack in attack_functions
        )
        return [torch.stack(system.logits(images), 1) for images in attacked_batches]

    features = system.detector.compute_standardized_features(
        torch.cat([clean, *loader.map_batches(compute_attacked_logits)])
    )
    is_attacked = torch.arange(len(features)) >= len(clean)
    fusion = LogisticRegression(alpha=10.0, class_weight="balanced", max_iter=1000)
    return torch.tensor(fusion.fit(features.cpu().numpy(), is_attacked.numpy()).coef_[0]).float()


def _fit_routing(system: D3, loader: training.EvaluationLoader, logits: Tensor, y: Tensor) -> None:
    """Set the roles to the paper's, or to the most accurate and the most robust adapter.

    Under the margin rule, set its threshold too.
    """
    names, detector, options = system.adapter_names, system.detector, system.detector.options
    if options.rule in ("paper", "confident"):
        detector.roles.copy_(torch.tensor(select_paper_roles(names)))
        return

    def compute_min_margins(index: int) -> Tensor:
        adapter, eps = system.adapters[names[index]], system.config.eps
        temperature = detector.temperatures[index]
        return loader.map_batches(
            lambda x, y: [
                find_min_margins(
                    adapter, temperature, x, y, eps, _MARGIN_ATTACK_STEPS, system.config.norm
                )
            ]
        )[0]

    margins = {i: compute_min_margins(i) for i, name in enumerate(names) if is_robust(name)}
    primary = int((logits.argmax(2) == y[:, None]).sum(0).argmax())
    fallback = max(margins, key=lambda index: int((margins[index] > 0).sum()), default=primary)
    detector.roles.copy_(
        torch.tensor([fallback if options.rule == "robust" else primary, fallback])
    )
    if options.rule == "margin" and margins:
        detector.tolerance.fill_(compute_margin_threshold(margins[fallback], options.safety_cost))


def compute_margin_threshold(min_margins: Tensor, safety_cost: float) -> float:
    """Return the threshold below which `safety_cost` percent of images have a positive margin.

    Those are the images that the fallback adapter alone keeps safe and the margin rule does not.
    A new image falls below the k-th smallest with probability at most `k / (count + 1)`.
    """
    positive = min_margins[min_margins > 0].sort().values
    # Just below each, so that margins that are tied, as saturated ones are at 1, stay safe.
    candidates = [0.0, *positive.nextafter(torch.zeros_like(positive)).tolist()]
    rank = math.floor(safety_cost / 100 * (len(min_margins) + 1) + 1e-9)
    # If the cost covers every robust image, the primary adapter is always selected.
    return float(candidates[rank]) if rank < len(candidates) else torch.finfo(torch.float32).max
