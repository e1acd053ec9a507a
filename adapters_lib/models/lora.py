"""Low-rank adapters, for any weight and for frozen linear layers."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import loralib
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from adapters_lib.runner.hardware import WeightCache


class LoRA(loralib.Linear):  # type: ignore[misc]
    """A parametrization that adds an update, scaled by `alpha / sqrt(rank)`, to a weight.

    Args:
        weight: A matrix, or a convolution kernel, which is treated as `weight.flatten(1)`.
        dropout: Drops input features. In a parametrization, one mask serves the whole batch.
        selected: For each equal group of rows, such as packed q, k and v, whether to adapt it.
    """

    def __init__(
        self,
        weight: Tensor,
        rank: int,
        alpha: float = 1.0,
        dropout: float = 0.0,
        selected: Sequence[bool] = (True,),
    ) -> None:
        count, rows, columns = sum(selected), len(weight) // len(selected), weight[0].numel()
        # loralib's own merging rewrites the base weights, and it scales by alpha / rank.
        super().__init__(
            columns, rows, rank, alpha * math.sqrt(rank), merge_weights=False, device="meta"
        )
        self.weight: Any = None
        self.bias: Any = None
        self.selected, self.lora_dropout = tuple(selected), nn.Dropout(dropout)
        self.lora_A = nn.Parameter(weight.new_empty(count * rank, columns))
        self.lora_B = nn.Parameter(weight.new_zeros(count * rows, rank))
        nn.init.kaiming_uniform_(self.lora_A, a=math.sqrt(5))
        self.enabled, self._is_frozen = True, False
        self._merged_weight: Tensor | None = None

    def forward(self, weight: Tensor) -> Tensor:
        if not self.enabled:
            return weight
        if not self._is_frozen:
            return self.add_update(weight)
        if self._merged_weight is None or self._merged_weight.dtype != weight.dtype:
            with torch.inference_mode(False), torch.no_grad():
                self._merged_weight = self.add_update(weight)
        return self._merged_weight

    def add_update(self, weight: Tensor) -> Tensor:
        count, mask = sum(self.selected), self.lora_dropout(torch.ones_like(self.lora_A[0]))
        up, down = (t.to(weight.dtype).chunk(count) for t in (self.lora_B, self.lora_A * mask))
        factors, groups = zip(up, down, strict=True), weight.flatten(1).chunk(len(self.selected))
        with torch.autocast(weight.device.type, enabled=False):
            merged = [
                group.addmm(*next(factors), alpha=self.scaling) if is_selected else group
                for group, is_selected in zip(groups, self.selected, strict=True)
            ]
            return (torch.cat(merged) if merged[1:] else merged[0]).view(weight.shape)

    @contextmanager
    def while_frozen(self) -> Iterator[None]:
        """Keep the merged weight until the outermost block exits."""
        was_frozen, self._is_frozen = self._is_frozen, True
        try:
            yield
        finally:
            self._is_frozen = was_frozen
            if not was_frozen:
                self._merged_weight = None


class FrozenLinear(nn.Module):
    """A linear layer that shares `weight` and `bias` and does not train them."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(t, requires_grad=False) for t in (weight, bias))
        self.weight_cache = WeightCache()

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight_cache(self.weight), self.bias)


class LoRALinear(LoRA):
    """`base` with an adapter. Training it needs no gradient of the whole weight."""

    def __init__(self, base: FrozenLinear, rank: int, alpha: float, dropout: float) -> None:
        super().__init__(base.weight, rank, alpha, dropout)
        self.weight, self.bias, self.weight_cache = base.weight, base.bias, base.weight_cache

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight_cache(self.weight)
        if self._is_frozen or not self.enabled:
            return functional.linear(x, super().forward(weight), self.bias)
        # Unlike loralib, scale the rank-sized activation and accumulate in place: it is cheaper.
        rows = x.flatten(0, -2).to(weight.dtype)
        low_rank = functional.linear(self.lora_dropout(rows), self.lora_A) * self.scaling
        output = functional.linear(rows, weight, self.bias)
        output.addmm_(low_rank, self.lora_B.T.to(output.dtype))
        return output.view(*x.shape[:-1], output.shape[1])


def add_adapter(
    root: nn.Module,
    module_name: str,
    weight_name: str,
    rank: int,
    alpha: float = 1.0,
    dropout: float = 0.0,
    selected: Sequence[bool] = (True,),
) -> None:
    """Add a zero update to one weight of `root`. The other arguments are those of `LoRA`."""
    module = root.get_submodule(module_name)
    if isinstance(module, FrozenLinear):
        root.set_submodule(module_name, LoRALinear(module, rank, alpha, dropout))
    else:
        adapter = LoRA(getattr(module, weight_name), rank, alpha, dropout, selected)
        parametrize.register_parametrization(module, weight_name, adapter)


def adapt_network(network: nn.Module, heads: Collection[nn.Module], rank: int) -> None:
    """Freeze all of `network` but `heads`, and adapt its other linear and convolution weights."""
    targets = [
        (module_name, name)
        for module_name, module in network.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d | nn.MultiheadAttention) and module not in heads
        for name, parameter in module.named_parameters(recurse=False)
        if name.endswith("weight") and parameter.ndim > 1
    ]
    if not targets:
        raise ValueError("--lora found no linear layer or convolution before the head. Remove it.")
    network.requires_grad_(False)
    for head in heads:
        head.requires_grad_()
    for target in targets:
        add_adapter(network, *target, rank)


def list_adapters(model: nn.Module) -> list[LoRA]:
    return [module for module in model.modules() if isinstance(module, LoRA)]


@contextmanager
def disable_adapters(model: nn.Module) -> Iterator[None]:
    """Compute with the pretrained weights."""
    adapters = list_adapters(model)
    try:
        for adapter in adapters:
            adapter.enabled = False
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True


@torch.no_grad()
def merge_adapters(model: nn.Module) -> None:
    """Fold each adapter of `model`, which is in eval mode, into its weight."""
    for module_name, module in list(model.named_modules()):
        if isinstance(module, LoRALinear):
            merged = FrozenLinear(module.add_update(module.weight), module.bias)
            model.set_submodule(module_name, merged)
        for name, chain in list(getattr(module, "parametrizations", {}).items()):
            if isinstance(chain[-1], LoRA):
                parametrize.remove_parametrizations(module, name)
