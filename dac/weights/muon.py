"""Muon on a model's hidden weights and AdamW on its other parameters, as one optimiser."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.optim.adamw import adamw

from dac._torch_utils.validation import check_model

# The quintic Newton-Schulz iteration of Jordan et al. (2024).
_A, _B, _C, _ITERATION_COUNT = 3.4445, -4.7750, 2.0315, 5
_ADAMW_UPDATE_RMS = 0.2
_LOOKUP_TABLE_NAME = re.compile("embed|token|bias")


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) on hidden weights, convolutions included, and AdamW on the rest.

    Each orthogonalised update is scaled to the typical size of AdamW's (Liu et al. 2025), so one
    `lr` serves both, and any learning-rate scheduler works.

    Args:
        model: Each of its parameters is updated whenever it has a gradient.
        lr: The learning rate. As a tensor on the device, it lets a CUDA graph capture `step`.
        weight_decay: The decoupled weight decay of parameters with two or more dimensions.
        betas: AdamW's. The first is also Muon's momentum.
        hidden: The weights that Muon updates. By default every weight matrix and convolution
            kernel but embeddings and those of the model's first and last layers.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 4e-3,
        weight_decay: float = 0.1,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        hidden: Iterable[Tensor] | None = None,
    ) -> None:
        check_model(model)
        if not (lr >= 0 and weight_decay >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(
                "lr and weight_decay must be >= 0 and betas in [0, 1), "
                f"got {lr}, {weight_decay} and {betas}."
            )
        hidden_set = set(_find_hidden_weights(model) if hidden is None else hidden)
        others = [p for p in model.parameters() if p not in hidden_set]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in model.parameters() if p in hidden_set], "orthogonal": True},
            {"params": [p for p in others if p.ndim > 1]},
            {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
        ]
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": betas, "orthogonal": False}
        super().__init__([group for group in groups if group["params"]], defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Return the loss of `closure`, if any."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                update = self._step_muon if group["orthogonal"] else self._step_adamw
                lr = group["lr"]
                update(parameters, group | {"lr": lr.squeeze() if torch.is_tensor(lr) else lr})
        return loss

    def _step_muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        gradients, momenta = [p.grad for p in parameters], self._get_state(parameters, "exp_avg")
        torch._foreach_lerp_(momenta, gradients, 1 - group["betas"][0])
        nesterov_updates = torch._foreach_lerp(gradients, momenta, group["betas"][0])
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        # Weights of one shape share their kernel launches.
        buckets = defaultdict(list)
        for parameter, update in zip(parameters, nesterov_updates, strict=True):
            buckets[update.shape, update.device].append((parameter, update))
        for (shape, _), pairs in buckets.items():
            weights, updates = map(list, zip(*pairs, strict=True))
            matrices = orthogonalize(torch.stack(updates).flatten(2)).to(weights[0].dtype)
            matrices *= group["lr"] * (_ADAMW_UPDATE_RMS * math.sqrt(max(matrices.shape[1:])))
            torch._foreach_sub_(weights, matrices.reshape(-1, *shape).unbind())

    def _step_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        # Only the fused kernel reads a tensor lr without a host sync. It counts on the device.
        is_fused = torch.is_tensor(group["lr"])
        for parameter in parameters:
            state = self.state[parameter]
            step = state["step"] if "step" in state else torch.zeros((), device="cpu")
            state["step"] = step.to(parameter.device if is_fused else "cpu", torch.float32)
        adamw(
            parameters,
            [p.grad for p in parameters],
            self._get_state(parameters, "exp_avg"),
            self._get_state(parameters, "exp_avg_sq"),
            [],
            self._get_state(parameters, "step"),
            foreach=not is_fused,
            fused=is_fused,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _get_state(self, parameters: list[Tensor], key: str) -> list[Tensor]:
        for parameter in parameters:
            if key not in self.state[parameter]:
                self.state[parameter][key] = torch.zeros_like(parameter)
        return [self.state[parameter][key] for parameter in parameters]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix in a batch close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices.float()
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-20)
    with torch.autocast(x.device.type, enabled=False):
        # Many CPUs only emulate bf16.
        return _iterate_on_gram(x) if x.device.type == "cpu" else _run_newton_schulz(x.bfloat16())


def _run_newton_schulz(x: Tensor) -> Tensor:
    for _ in range(_ITERATION_COUNT):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _iterate_on_gram(x: Tensor) -> Tensor:
    """Newton-Schulz with two products of `x`'s width instead of ten. It needs fp32's precision."""
    gram, product = x @ x.mT, x
    for index in range(_ITERATION_COUNT):
        factor = gram.baddbmm(gram, gram, beta=_B, alpha=_C)
        factor.diagonal(dim1=1, dim2=2).add_(_A)
        product = factor @ product if index else factor
        if index < _ITERATION_COUNT - 1:
            gram = factor @ gram @ factor
    return product @ x


def _find_hidden_weights(model: nn.Module) -> list[Tensor]:
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | _ConvNd)]
    embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    excluded = {p for m in (*layers[:1], *layers[-1:], *embeddings) for p in m.parameters()}
    return [
        parameter
        for name, parameter in model.named_parameters()
        if parameter not in excluded
        and parameter.ndim > 1
        and min(parameter.flatten(1).shape) > 1
        and not _LOOKUP_TABLE_NAME.search(name.rpartition(".")[2])
    ]
