"""Computing a threat score, a route and a status from the adapters' logits."""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from adapters_lib.d3.config import DetectionOptions, is_robust
from adapters_lib.d3.detection.divergences import DIVERGENCES, build_pair_groups

_MARGIN_POWER = 8


class Status(IntEnum):
    BENIGN = 0
    SUSPICIOUS = 1
    REJECTED = 2


class Verdict(NamedTuple):
    """One row per image.

    Attributes:
        logits: The selected adapter's, oriented and calibrated.
        label: An index into the model's `class_names`.
        confidence: That class's probability.
        score: The threat score, whose mean on clean images is zero.
        adapter: An index into the model's `adapter_names`.
        status: 0 for benign, 1 for suspicious and 2 for rejected. An image with a pixel that is
            NaN or outside [0, 1] is rejected, with label -1, an infinite score and NaN logits.
    """

    logits: Tensor
    label: Tensor
    confidence: Tensor
    score: Tensor
    adapter: Tensor
    status: Tensor


class Detector(nn.Module):
    """Calibration sets its persistent buffers. Logits have shape images x adapters x classes.

    Attributes:
        centre, spread: The mean and standard deviation of each feature on clean images.
        roles: The indices of the primary adapter, for benign images, and the fallback adapter.
        thresholds: The scores above which an image is suspicious, and rejected.
        tolerance: The `compute_fallback_lead` above which the fallback adapter is selected.
    """

    temperatures: Tensor
    centre: Tensor
    spread: Tensor
    weights: Tensor
    roles: Tensor
    thresholds: Tensor
    tolerance: Tensor
    pairs: Tensor
    groups: Tensor
    robust: Tensor

    def __init__(self, options: DetectionOptions) -> None:
        super().__init__()
        self.options, names = options, options.adapters
        robust = torch.tensor([is_robust(name) for name in names])
        constants = {
            "pairs": torch.triu_indices(len(names), len(names), 1),
            "groups": build_pair_groups(names),
        }
        for name, value in (constants | {"robust": robust | ~robust.any()}).items():
            self.register_buffer(name, value, persistent=False)
        feature_count = self.groups.shape[1] * len(options.divergences)
        sizes = {
            "temperatures": len(names),
            "centre": feature_count,
            "spread": feature_count,
            "weights": feature_count,
        }
        for name, size in (sizes | {"thresholds": 2, "tolerance": 1}).items():
            self.register_buffer(name, torch.ones(size))
        self.register_buffer("roles", torch.zeros(2, dtype=torch.long))

    def forward(self, logits: Tensor) -> Verdict:
        score, scaled = self.compute_score(logits), self.scale_logits(logits)
        confidences = scaled.softmax(2).amax(2)
        primary, fallback = self.roles.unbind()
        if self.options.rule == "confident":
            fallback = (confidences * self.robust).argmax(1)
        suspicious = use_fallback = score > self.thresholds[0]
        if self.options.rule in ("margin", "guarded"):
            use_fallback = suspicious | (self.compute_fallback_lead(logits) > self.tolerance)
        adapter = torch.where(use_fallback, fallback, primary)
        routed = scaled.gather(1, adapter[:, None, None].expand(-1, 1, scaled.shape[2])).squeeze(1)
        confidence, label = routed.softmax(1).max(1)
        rejected = (score > self.thresholds[1]) & (confidence <= self.options.abstain_below)
        # NaN fails every comparison above, so it would pass as benign.
        invalid = ~(scaled.isfinite().flatten(1).all(1) & score.isfinite())
        status = torch.where(suspicious, Status.SUSPICIOUS.value, Status.BENIGN.value)
        return Verdict(
            routed.masked_fill(invalid[:, None], math.nan),
            label.masked_fill(invalid, -1),
            confidence.masked_fill(invalid, 0),
            score.masked_fill(invalid, math.inf),
            adapter,
            status.masked_fill(rejected | invalid, Status.REJECTED.value),
        )

    def scale_logits(self, logits: Tensor) -> Tensor:
        return logits / self.temperatures[:, None]

    def compute_features(self, logits: Tensor) -> Tensor:
        log_p = self.scale_logits(logits).log_softmax(2)
        left, right = log_p[:, self.pairs[0]], log_p[:, self.pairs[1]]
        divergences = [DIVERGENCES[name](left, right) for name in self.options.divergences]
        # Multiply and sum, which autocast keeps in fp32, unlike a matrix product.
        return torch.cat(
            [(divergence[:, :, None] * self.groups).sum(1) for divergence in divergences], 1
        )

    def compute_standardized_features(self, logits: Tensor) -> Tensor:
        return (self.compute_features(logits) - self.centre) / self.spread

    def compute_score(self, logits: Tensor) -> Tensor:
        return (self.compute_standardized_features(logits) * self.weights).sum(1)

    def compute_fallback_lead(self, logits: Tensor) -> Tensor:
        """Return how strongly the fallback adapter prefers its own label.

        That is its margin under the margin rule, and otherwise its log-odds against the primary's.
        """
        primary, fallback = self.scale_logits(logits)[:, self.roles].unbind(1)
        if self.options.rule == "margin":
            return compute_margin(fallback, fallback.argmax(1))
        return fallback.amax(1) - fallback.gather(1, primary.argmax(1, keepdim=True)).squeeze(1)


def compute_margin(logits: Tensor, y: Tensor) -> Tensor:
    """Return the signed 8th root of `p_y ** 8 - p_r ** 8`, where r is the top wrong class.

    It has the sign of the logit margin, but is near `p_y` unless class r is close. An image that
    barely survives an attack tends to keep a high `p_y`, and a misclassified clean image has a low
    one, so a threshold on this separates them better than one on the logit margin.
    """
    powers = logits.softmax(1) ** _MARGIN_POWER
    gap = powers.gather(1, y[:, None]).squeeze(1) - powers.scatter(1, y[:, None], 0).amax(1)
    return gap.sign() * gap.abs().clamp(min=torch.finfo(gap.dtype).tiny) ** (1 / _MARGIN_POWER)
