"""Adversarial weight perturbation that needs no extra pass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dac.weights.optimizer_hooks import StepObserver, restore_names


class WeightPerturbation(StepObserver):
    """AWP (Wu et al. 2020), along the previous step's gradient in place of a new one.

    Run the forward and backward passes inside `with perturbation:`, and `optimizer.step()` after
    it. Outside the block the weights are exactly the unperturbed ones. Where a framework runs the
    backward pass, as Lightning does, call `apply` and `restore` from its hooks.

    Args:
        model: Its trainable parameters with two or more dimensions are perturbed.
        optimizer: If given, it must update `model`. The steps of any optimiser that does so count.
        size: The norm of each weight's perturbation, as a fraction of that weight's norm.
        max_loss_increase: The perturbations shrink together until, to first order, they raise the
            loss by at most this. A pretrained network is too sensitive for the full `size`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any = None,
        size: float = 0.01,
        max_loss_increase: float = 0.5,
    ) -> None:
        if not 0 <= size < 1:
            raise ValueError(f"size must be in [0, 1), got {size!r}.")
        if not max_loss_increase > 0:
            raise ValueError(f"max_loss_increase must be > 0, got {max_loss_increase!r}.")
        self._size, self._max_loss_increase = size, max_loss_increase
        self._offsets: dict[str, Tensor] = {}
        self._originals: dict[str, Tensor] | None = None  # set while the weights are perturbed
        super().__init__(model, optimizer)

    def __enter__(self) -> None:
        self.apply()

    def __exit__(self, *exception: object) -> None:
        self.restore()

    @torch.no_grad()
    def apply(self) -> None:
        """Perturb the weights, until `restore`."""
        if self._originals is not None:
            raise RuntimeError("The weights are already perturbed: blocks cannot be nested.")
        self._originals = {}
        if weights := [self._parameters[name] for name in self._offsets]:
            offsets = [o.to(w) for o, w in zip(self._offsets.values(), weights, strict=True)]
            self._originals = dict(zip(self._offsets, torch._foreach_mul(weights, 1), strict=True))
            torch._foreach_add_(weights, offsets)
        torch.clear_autocast_cache()

    @torch.no_grad()
    def restore(self) -> None:
        """Undo `apply` exactly. Call it after the backward pass."""
        if originals := self._originals:
            torch._foreach_copy_([self._parameters[n] for n in originals], [*originals.values()])
        self._originals = None
        torch.clear_autocast_cache()

    def state_dict(self) -> dict[str, Any]:
        return {"offsets": self._offsets}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._offsets = restore_names(state["offsets"], [*self._get_weights()])

    def _get_weights(self) -> dict[str, Tensor]:
        return {n: p for n, p in self._parameters.items() if p.requires_grad and p.ndim > 1}

    def _update(self) -> None:
        self.update_direction()

    @torch.no_grad()
    def update_direction(self) -> None:
        """Point the perturbation along the weights' gradients, as each optimiser step does.

        For the paper's AWP, call it after an extra backward pass on the step's attacked batch.
        """
        if self._originals is not None:
            raise RuntimeError(
                "optimizer.step() was called on perturbed weights, and restoring them discards the "
                "update. Call it after the block of `with perturbation:`, or after `restore()`."
            )
        weights = self._get_weights()
        gradients = {n: w.grad.to_dense() for n, w in weights.items() if w.grad is not None}
        previous, self._offsets = self._offsets, {}
        if gradients:
            weight_norms = _compute_norms([weights[name] for name in gradients])
            lengths, gradient_norms = (
                self._size * weight_norms,
                _compute_norms([*gradients.values()]),
            )
            scale = (self._max_loss_increase / (lengths * gradient_norms).sum()).clamp(max=1)
            ratios = weight_norms / gradient_norms * self._size * scale
            for (name, gradient), ratio in zip(gradients.items(), ratios, strict=True):
                # In place, so that a CUDA graph of the update writes what `apply` reads.
                offset = previous[name].to(gradient) if name in previous else gradient.clone()
                torch.mul(gradient, ratio.to(gradient.device), out=offset)
                # A zero gradient has no direction, and a GradScaler passes on overflowed ones.
                self._offsets[name] = offset.nan_to_num_(0, 0, 0)


def _compute_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(
        [n.to(tensors[0].device, torch.float32) for n in torch._foreach_norm(tensors)]
    )
