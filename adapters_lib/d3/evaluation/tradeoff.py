"""Clean accuracy against worst-case safety, for other routings of the same adapters."""

from typing import Any

import torch
from torch import Tensor

from adapters_lib.d3.config import select_paper_roles
from adapters_lib.d3.model.system import D3

_CURVE_POINT_COUNT = 41


def copy_with_rule(system: D3, rule: str, roles: list[int]) -> D3:
    """Return a system with the same adapters, score and thresholds, under `rule`."""
    adapters: Any = dict(system.adapters.items())
    copy = D3(adapters, system.config.model_copy(update={"rule": rule}), system.class_names)
    copy.detector.to(system.detector.roles.device).load_state_dict(system.detector.state_dict())
    copy.detector.roles.copy_(torch.tensor(roles))
    return copy


def copy_with_paper_rule(system: D3) -> D3:
    return copy_with_rule(system, "paper", select_paper_roles(system.adapter_names))


def compute_margin_curve(
    system: D3, clean_logits: Tensor, y: Tensor, min_margins: Tensor
) -> dict[str, list[float]]:
    """Sweep the margin rule's threshold from zero to above every clean margin.

    An image is safe if the fallback adapter's calibrated margin, `min_margins`, stays above the
    threshold. That assumes an attacker who controls the primary adapter and evades the detector.
    """
    primary, fallback = system.detector.roles.tolist()
    if primary == fallback:  # as under the robust rule
        primary = int((clean_logits.argmax(2) == y[:, None]).sum(0).argmax())
    detector = copy_with_rule(system, "margin", [primary, fallback]).detector
    margins = detector.compute_fallback_lead(clean_logits).cpu()
    thresholds = [0.0, *margins.quantile(torch.linspace(0, 1, _CURVE_POINT_COUNT)[1:]).tolist()]
    curve: dict[str, list[float]] = {"threshold": thresholds, "clean_accuracy": [], "safe": []}
    for threshold in thresholds:
        detector.tolerance.fill_(threshold)
        curve["clean_accuracy"].append(int((detector(clean_logits).label == y).sum()) / len(y))
        curve["safe"].append(int((min_margins > threshold).sum()) / len(min_margins))
    return curve
