"""Batches that are tuples or mappings: one tensor is attacked, and the rest follow its rows."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

type InputKey = int | str | None

_TOKEN_REMEDY = "For tokens, pass layer=model.get_input_embeddings()."


@dataclass(frozen=True, eq=False)
class InputStructure:
    """Everything in a batch except the attacked tensor. The default describes a bare tensor.

    Attributes:
        template: The caller's containers, with the index into `leaves` in place of each value.
        attacked_index: The index of the attacked leaf, or None if a layer's output is attacked.
        row_leaves: The indices of the leaves that have one row per sample.
    """

    template: Any = 0
    leaves: Sequence[Any] = (None,)
    attacked_index: int | None = 0
    row_leaves: Sequence[int] = ()
    attacked_key: Any = None

    def __getitem__(self, rows: Tensor | slice) -> InputStructure:
        if not self.row_leaves:
            return self
        selected = {index: select_rows(self.leaves[index], rows) for index in self.row_leaves}
        return replace(self, leaves=[selected.get(i, leaf) for i, leaf in enumerate(self.leaves)])

    def to(self, source: torch.device, target: torch.device) -> InputStructure:
        """Move the tensors on `source` to `target`. Others, such as CPU lengths, stay."""

        def move(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            # Autograd rejects tensors that were created under inference mode, so copy those.
            device = target if leaf.device == source else leaf.device
            return move_tensors(leaf, device, copy=leaf.is_inference())

        return self if self is _SINGLE_TENSOR else replace(self, leaves=[*map(move, self.leaves)])

    def assemble(self, attacked: Tensor) -> Any:
        """Return the caller's structure, with `attacked` in it."""
        if self is _SINGLE_TENSOR:
            return attacked
        leaves, attacked_index = self.leaves, self.attacked_index
        return _map_leaves(lambda i: attacked if i == attacked_index else leaves[i], self.template)

    def extract_attacked(self, x: Any) -> Any:
        """Return the attacked entry of `x`, which has this structure or is that entry."""
        has_entry = self.attacked_key is not None and isinstance(x, Mapping | tuple | list)
        return x[self.attacked_key] if has_entry else x

    def with_constant(self, value: Tensor) -> InputStructure:
        """Return the structure with `value` in place of the attacked tensor, as a leaf."""
        leaves = [value if i == self.attacked_index else leaf for i, leaf in enumerate(self.leaves)]
        return InputStructure(
            self.template, leaves, None, [*self.row_leaves, self.attacked_index or 0]
        )

    def mark_batch_dynamic(self, attacked: Tensor) -> None:
        """Tell a compiled model that the batch size varies, so that it compiles once."""
        if not torch.compiler.is_compiling() and (dynamo := sys.modules.get("torch._dynamo")):
            for value in (attacked, *[self.leaves[index] for index in self.row_leaves]):
                if isinstance(value, Tensor):
                    dynamo.maybe_mark_dynamic(value, 0)


_SINGLE_TENSOR = InputStructure()


class LabelledBatch(NamedTuple):
    """The caller's `x` and `y`. With a layer, `inputs` is any tensor with one row per sample."""

    inputs: Tensor
    structure: InputStructure
    labels: Any

    @property
    def size(self) -> int:
        return len(self.inputs)

    def select(self, rows: slice) -> LabelledBatch:
        return LabelledBatch(
            self.inputs[rows], self.structure[rows], select_rows(self.labels, rows)
        )

    def split(self, size: int) -> Iterator[LabelledBatch]:
        return (self.select(slice(start, start + size)) for start in range(0, self.size, size))


def parse_batch(x: Any, y: Any, input_key: InputKey, layer: nn.Module | None) -> LabelledBatch:
    inputs, structure = _split_inputs(x, input_key, needs_floats=layer is None)
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    return LabelledBatch(inputs, structure, _convert_labels(y, len(inputs), dtype))


def _split_inputs(x: Any, input_key: InputKey, needs_floats: bool) -> tuple[Tensor, InputStructure]:
    """Return the tensor to attack, by default the first floating-point one, and the rest."""
    if not isinstance(x, Mapping | tuple | list):
        _check_tensor(x, needs_floats)
        return x, _SINGLE_TENSOR
    entries = dict(x) if isinstance(x, Mapping) else dict(enumerate(x))
    if input_key is None:
        tensors = {k: v for k, v in entries.items() if isinstance(v, Tensor) and v.ndim}
        keys = [k for k, v in tensors.items() if v.is_floating_point() or not needs_floats]
        # A tokeniser's mask is sometimes cast to float along with everything else.
        if (input_key := min(keys, key=lambda key: "mask" in str(key), default=None)) is None:
            raise TypeError(
                f"The {type(x).__name__} has no floating-point tensor to attack. Convert images "
                f"with torch.as_tensor(x).float(). {_TOKEN_REMEDY}"
            )
    if input_key not in entries:
        raise ValueError(f"input_key={input_key!r} is not one of the batch's {list(entries)}.")
    attacked = entries[input_key]
    _check_tensor(attacked, needs_floats)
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
    template = _rebuild_container(x, indices if isinstance(x, Mapping) else [*indices.values()])
    return attacked, InputStructure(template, leaves, attacked_index, row_leaves, input_key)


def move_tensors(tree: Any, device: torch.device, copy: bool = False) -> Any:
    """Detach and move tensors, without a host sync unless the caller could overwrite them."""
    if not isinstance(tree, Tensor):
        return _map_leaves(
            lambda v: move_tensors(v, device, copy) if isinstance(v, Tensor) else v, tree
        )
    asynchronous = tree.is_cpu and device.type == "cuda" and not tree.is_pinned()
    return tree.detach().to(device, copy=copy, non_blocking=asynchronous)


def _check_tensor(x: Tensor, needs_floats: bool) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"Inputs must be a tensor, or a tuple or mapping of tensors, not a {type(x).__name__}. "
            "Use torch.as_tensor."
        )
    if needs_floats and not x.is_floating_point():
        raise TypeError(
            f"Inputs are {x.dtype}, which has no gradient. Convert images with x.float() / 255, "
            f"or with x.float() and bounds=(0, 255). {_TOKEN_REMEDY}"
        )
    if x.ndim == 0:
        raise ValueError("Inputs need a batch dimension. Pass x[None] for one sample.")


def _convert_labels(y: Any, sample_count: int, dtype: torch.dtype) -> Any:
    """Convert numbers to a tensor, with floats no wider than `dtype`. Other lists stay lists."""
    if isinstance(y, Mapping):
        return {key: _convert_labels(value, sample_count, dtype) for key, value in y.items()}
    if not isinstance(y, Tensor) and not (
        isinstance(y, list | tuple) and any(torch.is_tensor(v) and v.ndim for v in y)
    ):
        with suppress(TypeError, ValueError, RuntimeError):
            y = torch.as_tensor(y)
    shape = (len(y),) if isinstance(y, list | tuple) else getattr(y, "shape", ())
    if shape[:1] != (sample_count,):
        raise ValueError(
            f"There are {sample_count} inputs, but y is a {type(y).__name__} of shape "
            f"{tuple(shape)}. Pass one label per input, also for a single sample. "
            "Pass several targets as a dict."
        )
    if not isinstance(y, Tensor):
        return list(y)
    return y.to(dtype) if y.dtype == torch.float64 else y


def _map_leaves(
    function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    if isinstance(value, Mapping):
        return _rebuild_container(
            value, {k: _map_leaves(function, v, is_leaf) for k, v in value.items()}
        )
    if isinstance(value, tuple | list) and not is_leaf(value):
        return _rebuild_container(value, [_map_leaves(function, item, is_leaf) for item in value])
    return function(value)


def _rebuild_container(container: Any, items: Any) -> Any:
    if isinstance(container, MutableMapping):
        rebuilt = copy.copy(container)  # keeps the attributes of a transformers batch
        for key, item in items.items():
            rebuilt[key] = item
        return rebuilt
    return container._make(items) if hasattr(container, "_make") else type(container)(items)


def select_rows(value: Any, rows: Tensor | slice) -> Any:
    """Index a tensor, an array or a list of samples, or each value of a dict. None stays None."""
    if isinstance(value, dict | None):
        return None if value is None else {k: select_rows(v, rows) for k, v in value.items()}
    if isinstance(rows, slice):
        return value[rows]
    if isinstance(value, Tensor):
        return value[rows.to(value.device)]
    indices = torch.arange(len(value))[rows.cpu()].tolist()
    return (
        value[indices] if isinstance(value, np.ndarray) else type(value)(value[i] for i in indices)
    )
