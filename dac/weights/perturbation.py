"""Adversarial weight perturbation that needs no extra pass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dac._torch_utils.validation import check_model
from dac.weights.optimizer_hooks import call_after_step


class WeightPerturbation:
    """AWP (Wu et al. 2020), along the previous step's gradient in place of a new one.

    Run the forward and backward passes inside `with perturbation:`, and `optimizer.step()` after
    it. Outside the block the weights are exactly the unperturbed ones.

    Args:
        model: Its trainable parameters with two or more dimensions are perturbed.
        optimizer: The optimiser that updates it.
        size: The norm of each weight's perturbation, as a fraction of that weight's norm.
        max_loss_increase: The perturbations shrink together until, to first order, they raise the
            loss by at most this. A pretrained network is too sensitive for the full `size`.
    """

    def __init__(
        self, model: nn.Module, optimizer: Any, size: float = 0.01, max_loss_increase: float = 0.5
    ) -> None:
        check_model(model)
        if not 0 <= size < 1:
            raise ValueError(f"size must be in [0, 1), got {size!r}.")
        if not max_loss_increase > 0:
            raise ValueError(f"max_loss_increase must be > 0, got {max_loss_increase!r}.")
        self._weights: list[Tensor] = [
            p for p in model.parameters() if p.requires_grad and p.ndim > 1
        ]
        self._size, self._max_loss_increase = size, max_loss_increase
        self._offsets: dict[int, Tensor] = {}  # by index in _weights
        self._originals: list[Tensor] | None = None  # set inside the block
        call_after_step(optimizer, self._update)

    @torch.no_grad()
    def __enter__(self) -> None:
        if self._originals is not None:
            raise RuntimeError("`with perturbation:` blocks cannot be nested.")
        weights = [self._weights[index] for index in self._offsets]
        self._originals = [weight.clone() for weight in weights]
        if weights:
            torch._foreach_add_(weights, list(self._offsets.values()))
        torch.clear_autocast_cache()

    @torch.no_grad()
    def __exit__(self, *exception: object) -> None:
        if self._originals:
            torch._foreach_copy_([self._weights[i] for i in self._offsets], self._originals)
        self._originals = None
        torch.clear_autocast_cache()

    def state_dict(self) -> dict[str, Any]:
        return {"offsets": self._offsets}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._offsets = {i: offset.to(self._weights[i]) for i, offset in state["offsets"].items()}

    @torch.no_grad()
    def _update(self) -> None:
        if self._originals is not None:
            raise RuntimeError(
                "optimizer.step() was called inside `with perturbation:`, whose exit discards the "
                "update. Call it after the block."
            )
        gradients = {i: w.grad for i, w in enumerate(self._weights) if w.grad is not None}
        self._offsets = {}
        if gradients:
            values = [gradient.to_dense() for gradient in gradients.values()]
            weight_norms = _compute_norms([self._weights[index] for index in gradients])
            lengths, gradient_norms = self._size * weight_norms, _compute_norms(values)
            scale = (self._max_loss_increase / (lengths * gradient_norms).sum()).clamp(max=1)
            ratios = weight_norms / gradient_norms * self._size * scale
            for index, value, ratio in zip(gradients, values, ratios, strict=True):
                # A zero gradient has no direction, and a GradScaler passes on overflowed ones.
                self._offsets[index] = (value * ratio.to(value.device)).nan_to_num_(0, 0, 0)


def _compute_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(
        [n.to(tensors[0].device, torch.float32) for n in torch._foreach_norm(tensors)]
    )
