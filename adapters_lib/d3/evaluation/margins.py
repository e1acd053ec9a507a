"""How far an attack can lower one adapter's margin, which bounds the margin rule's worst case."""

import math

import torch
from torch import Tensor, nn

import dac
from adapters_lib.d3.detection.detector import compute_margin
from adapters_lib.runner.options import Norm

_TARGET_CLASS_COUNT = 3


def select_target_classes(logits: Tensor, y: Tensor) -> Tensor:
    """Return the most probable wrong classes, as ranks x images."""
    wrong_logits = logits.scatter(1, y[:, None], -math.inf)
    return wrong_logits.topk(min(_TARGET_CLASS_COUNT, logits.shape[1] - 1)).indices.T


def compute_target_margin(logits: Tensor, pairs: Tensor) -> Tensor:
    """Return the target's logit minus the true one, for rows of (true class, target)."""
    return logits.gather(1, pairs).diff(dim=1).squeeze(1)


@torch.no_grad()
def find_min_margins(
    adapter: nn.Module,
    temperature: Tensor,
    x: Tensor,
    y: Tensor,
    eps: float,
    steps: int,
    norm: Norm = "linf",
) -> Tensor:
    """Return the smallest `compute_margin` under PGD towards each target class, and on itself.

    Unlike the suites, it runs in full on robust images. It skips an image once its margin is <= 0.
    """

    def compute_negative_margin(logits: Tensor, pairs: Tensor) -> Tensor:
        return -compute_margin(logits / temperature, pairs[:, 0])

    logits = adapter(x)
    margins, target_classes = (
        compute_margin(logits / temperature, y),
        select_target_classes(logits, y),
    )
    runs = [(compute_target_margin, targets) for targets in target_classes]
    for loss, targets in [*runs, (compute_negative_margin, target_classes[0])]:
        if (mask := margins > 0).any():
            attack = dac.PGD(adapter, eps, steps=steps, norm=norm, loss=loss)
            attacked_logits = adapter(attack(x[mask], torch.stack([y, targets], 1)[mask]))
            margins[mask] = margins[mask].minimum(
                compute_margin(attacked_logits / temperature, y[mask])
            )
    return margins
