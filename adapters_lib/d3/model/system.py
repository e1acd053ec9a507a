"""The adapters and the detector as one model."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast, get_args

import torch
from torch import Tensor, nn

from adapters_lib.d3.config import AdapterName, D3Config, OnReject
from adapters_lib.d3.detection.detector import Detector, Status, Verdict
from adapters_lib.d3.model.adapter import Adapter, Branch

_MAX_FUSED_BATCH_SIZE = 32
_PIXEL_TOLERANCE = 1e-3  # for rounding: a quarter of an 8-bit level


class D3(nn.Module):
    """Calling it returns the routed logits, and `inspect` the full verdict. It does not train.

    Attributes:
        adapters: Each is a classifier of images by itself, on the one shared backbone.
        on_reject: What a call does with a rejected image: "raise" a ValueError, return a row of
            "nan", or "answer" with the routed logits. It starts as the run's `--on-reject`.
        references: Some training images' features under each adapter, for the KDE baseline.
    """

    # `dac.evaluate` raises this, for any model that contains the system.
    evaluation_error = (
        "A D3 model routes and rejects images, which hides gradients from generic attacks and "
        "would overrate it. Use adapters_lib.evaluate(run) or `dac evaluate RUN`, which attack the "
        'routing, or evaluate one adapter, as dac.evaluate(model.adapters["ra-ce"], ...).'
    )

    def __init__(
        self, adapters: Mapping[AdapterName, Adapter], config: D3Config, class_names: Sequence[str]
    ) -> None:
        super().__init__()
        self.config, self.image_size = config, config.image_size
        self.class_names, self.adapter_names = list(class_names), list(config.adapters)
        self.adapters = nn.ModuleDict({name: adapters[name] for name in config.adapters})
        self.detector = Detector(config)
        self.on_reject = config.on_reject
        self.references: dict[str, Tensor] = {}
        for module in self.modules():
            if isinstance(module, Branch):
                module.fold_batch_norms()  # permanent, because the system never trains
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        if self.on_reject not in (choices := get_args(OnReject)):
            raise ValueError(f"on_reject must be one of {choices}, got {self.on_reject!r}.")
        verdict = self.inspect(images)
        rejected = verdict.status == Status.REJECTED
        # An exported graph cannot raise.
        if self.on_reject == "nan" or (self.on_reject == "raise" and torch.compiler.is_exporting()):
            return verdict.logits.masked_fill(rejected[:, None], math.nan)
        if self.on_reject == "raise" and rejected.any():
            raise ValueError(_format_rejection(verdict))
        return verdict.logits

    def inspect(self, images: Tensor) -> Verdict:
        """Label, confidence, threat score, the adapter used and the status, in one pass."""
        logits = torch.stack(self.logits(images), 1)
        is_valid = ((images >= -_PIXEL_TOLERANCE) & (images <= 1 + _PIXEL_TOLERANCE)).flatten(1)
        # The detector rejects NaN logits under every rule and option.
        return cast(Verdict, self.detector(logits.where(is_valid.all(1)[:, None, None], math.nan)))

    def predict_verdicts(self, images: Tensor) -> list[dict[str, Any]]:
        columns = (column.tolist() for column in self.inspect(images)[1:])
        return [
            {
                "label": self.class_names[label] if label >= 0 else None,
                "confidence": confidence,
                "score": score,
                "adapter": self.adapter_names[adapter],
                "status": Status(status).name.lower(),
            }
            for label, confidence, score, adapter, status in zip(*columns, strict=True)
        ]

    def logits(self, images: Tensor) -> list[Tensor]:
        """Each adapter's oriented logits."""
        return self.apply_heads(self.compute_features(images))

    def apply_heads(self, features: list[Tensor]) -> list[Tensor]:
        return [
            adapter.compute_logits(adapter_features)
            for adapter, adapter_features in zip(self._adapter_list, features, strict=True)
        ]

    def compute_features(self, images: Tensor) -> list[Tensor]:
        if images.ndim != 4 or images.shape[2:] != (self.image_size, self.image_size):
            raise ValueError(
                f"The model takes N x 3 x {self.image_size} x {self.image_size} images, "
                f"not {tuple(images.shape)}. Resize and crop them first."
            )
        adapters = self._adapter_list
        stem = adapters[0].backbone.apply_stem(images)
        # Attacks need a separate graph per adapter, and a traced program must fit any batch size.
        if (
            stem.requires_grad
            or torch.compiler.is_compiling()
            or not 0 < len(stem) <= _MAX_FUSED_BATCH_SIZE
        ):
            return [adapter.compute_features(stem) for adapter in adapters]
        # Small batches are bound by memory bandwidth, so read the backbone's weights only once.
        layers = zip(*(adapter.branches for adapter in adapters), strict=True)
        branches = [partial(_apply_branches_by_chunk, layer) for layer in layers]
        features = adapters[0].backbone.compute_features(
            torch.cat([stem] * len(adapters)), branches
        )
        return list(features.chunk(len(adapters)))

    @property
    def _adapter_list(self) -> list[Adapter]:
        return [adapter for adapter in self.adapters.values() if isinstance(adapter, Adapter)]


def _format_rejection(verdict: Verdict) -> str:
    indices = (verdict.status == Status.REJECTED).nonzero().flatten().tolist()
    cause = "the threat score is above the threshold, as it is for a few clean images too"
    if (verdict.label < 0).any():
        cause = "pixels must be finite and in [0, 1], without normalisation"
    return (
        f"{len(indices)} of {len(verdict.status)} images were rejected, first at index "
        f"{indices[0]}: {cause}. Call model.inspect(images) for each image's status, or set "
        'model.on_reject to "nan" or "answer".'
    )


def _apply_branches_by_chunk(branches: Sequence[nn.Module], x: Tensor) -> Tensor:
    parts = x.chunk(len(branches))
    return torch.cat([branch(part) for branch, part in zip(branches, parts, strict=True)])
