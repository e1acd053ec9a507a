"""Batches that are tuples or mappings: one tensor is attacked, and the rest follow its rows."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dac._torch_utils.model_wrappers import mark_batch_dynamic
from dac._torch_utils.validation import check_tensor

type InputKey = int | str | None


@dataclass(frozen=True, eq=False)
class InputStructure:
    """Everything in a batch except the attacked tensor. The default describes a bare tensor.

    Attributes:
        template: The caller's containers, with the index into `leaves` in place of each value.
        row_leaves: The indices of the leaves that have one row per sample.
    """

    template: Any = 0
    leaves: Sequence[Any] = (None,)
    attacked_index: int = 0
    row_leaves: Sequence[int] = ()
    attacked_key: Any = None

    @property
    def is_single_tensor(self) -> bool:
        return isinstance(self.template, int)

    def __getitem__(self, rows: Tensor | slice) -> InputStructure:
        if not self.row_leaves:
            return self
        selected = {index: _select_rows(self.leaves[index], rows) for index in self.row_leaves}
        return replace(self, leaves=[selected.get(i, leaf) for i, leaf in enumerate(self.leaves)])

    def to(self, source: torch.device, target: torch.device) -> InputStructure:
        """Move the tensors on `source` to `target`. Others, such as CPU lengths, stay."""

        def move(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            # Autograd rejects tensors that were created under inference mode, so copy those.
            device = target if leaf.device == source else leaf.device
            return move_tensor(leaf.detach(), device, copy=leaf.is_inference())

        return self if self.is_single_tensor else replace(self, leaves=[*map(move, self.leaves)])

    def assemble(self, attacked: Tensor) -> Any:
        """Return the caller's structure, with `attacked` in it."""
        leaves, attacked_index = self.leaves, self.attacked_index
        return _map_leaves(lambda i: attacked if i == attacked_index else leaves[i], self.template)

    def call(self, model: nn.Module, attacked: Tensor) -> Any:
        """Call `model(x)`, `model(*x)` or `model(**x)`."""
        mark_batch_dynamic(attacked, *(self.leaves[index] for index in self.row_leaves))
        if self.is_single_tensor:
            return model(attacked)
        x = self.assemble(attacked)
        return model(**x) if isinstance(x, Mapping) else model(*x)


def split_inputs(x: Any, input_key: InputKey = None) -> tuple[Tensor, InputStructure]:
    """Return the tensor to attack, by default the first floating-point one, and the rest."""
    if not isinstance(x, Mapping | tuple | list):
        check_tensor(x)
        return x, InputStructure()
    entries = dict(x) if isinstance(x, Mapping) else dict(enumerate(x))
    if input_key is None:
        keys = [
            k
            for k, v in entries.items()
            if isinstance(v, Tensor) and v.is_floating_point() and v.ndim
        ]
        # A tokeniser's mask is sometimes cast to float along with everything else.
        if (input_key := min(keys, key=lambda key: "mask" in str(key), default=None)) is None:
            raise TypeError(
                f"The {type(x).__name__} has no floating-point tensor to attack. Convert images "
                "with torch.as_tensor(x).float(); for tokens, pass inputs_embeds, not input_ids."
            )
    if input_key not in entries:
        raise ValueError(f"input_key={input_key!r} is not one of the batch's {list(entries)}.")
    attacked = entries[input_key]
    check_tensor(attacked)
    leaves: list[Any] = []

    def has_rows(value: Any) -> bool:
        if isinstance(value, Tensor | np.ndarray):
            return bool(value.shape[:1] == attacked.shape[:1])
        is_sequence = isinstance(value, list | tuple) and len(value) == len(attacked)
        return is_sequence and not all(isinstance(v, Tensor) and has_rows(v) for v in value)

    def store_leaf(value: Any) -> int:
        leaves.append(value)
        return len(leaves) - 1

    indices = {k: _map_leaves(store_leaf, v, has_rows) for k, v in entries.items()}
    attacked_index = indices[input_key]
    leaves[attacked_index] = None
    row_leaves = [index for index, leaf in enumerate(leaves) if has_rows(leaf)]
    template = _rebuild(x, indices if isinstance(x, Mapping) else [*indices.values()])
    return attacked, InputStructure(template, leaves, attacked_index, row_leaves, input_key)


def move_tensor(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """Move `tensor`, without a host sync unless the caller could overwrite it too early."""
    asynchronous = tensor.is_cpu and device.type == "cuda" and not tensor.is_pinned()
    return tensor.to(device, copy=copy, non_blocking=asynchronous)


def _map_leaves(
    function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    if isinstance(value, Mapping):
        return _rebuild(value, {k: _map_leaves(function, v, is_leaf) for k, v in value.items()})
    if isinstance(value, tuple | list) and not is_leaf(value):
        return _rebuild(value, [_map_leaves(function, item, is_leaf) for item in value])
    return function(value)


def _rebuild(container: Any, items: Any) -> Any:
    if isinstance(container, MutableMapping):
        rebuilt = copy.copy(container)  # keeps the attributes of a transformers batch
        for key, item in items.items():
            rebuilt[key] = item
        return rebuilt
    return container._make(items) if hasattr(container, "_make") else type(container)(items)


def _select_rows(value: Any, rows: Tensor | slice) -> Any:
    if isinstance(rows, slice):
        return value[rows]
    if isinstance(value, Tensor):
        return value[rows.to(value.device)]
    indices = torch.arange(len(value))[rows.cpu()].tolist()
    return (
        value[indices] if isinstance(value, np.ndarray) else type(value)(value[i] for i in indices)
    )
