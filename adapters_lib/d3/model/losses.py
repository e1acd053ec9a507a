"""The adapters' per-sample losses, on oriented logits."""

import math
from dataclasses import dataclass

from torch import Tensor

import dac
from adapters_lib.d3.config import D3Config, is_reverse


@dataclass(frozen=True)
class ReverseCrossEntropy:
    """RCE-TF: `-mean over j != y of log softmax(z / temperature)_j`, for raw logits `z`.

    Its excess over its minimum is weighted by `(1 - p_y) ** focus`, where `p_y` is the
    oriented probability of the true class. The defaults give plain RCE (Pang et al. 2018).
    """

    temperature: float = 1.0
    focus: float = 0.0

    def __call__(self, oriented: Tensor, y: Tensor) -> Tensor:
        scaled, label_index, other_count = (
            oriented / self.temperature,
            y[:, None],
            oriented.shape[1] - 1,
        )
        log_p = (-scaled).log_softmax(1)
        loss = -log_p.scatter(1, label_index, 0).sum(1) / other_count
        error_probability = 1 - scaled.detach().softmax(1).gather(1, label_index).squeeze(1)
        return math.log(other_count) + error_probability**self.focus * (
            loss - math.log(other_count)
        )


def build_adapter_loss(name: str, config: D3Config) -> dac.losses.Loss:
    if is_reverse(name):
        return ReverseCrossEntropy(config.temperature, config.focus)
    return dac.losses.cross_entropy


def build_attack_loss(name: str, config: D3Config) -> dac.losses.Loss:
    """RCE can increase without the prediction changing, so the attack adds cross-entropy."""
    adapter_loss = build_adapter_loss(name, config)
    if not is_reverse(name):
        return adapter_loss
    return lambda logits, y: adapter_loss(logits, y) + dac.losses.cross_entropy(logits, y)
