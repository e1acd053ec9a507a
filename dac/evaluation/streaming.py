"""Tensors, datasets and loaders as one stream of batches of a bounded size."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset

from dac._attack_loop.runner import BatchOptions
from dac._torch_utils.inputs import LabelledBatch, parse_batch

_LABEL_KEYS = ("labels", "label")


def read_batch(x: Any, y: Any, options: BatchOptions) -> LabelledBatch:
    """With `y` None, `x` is a mapping that holds its own labels."""
    if y is None:
        x = copy.copy(x)
        y = x.pop(next(key for key in _LABEL_KEYS if key in x))
    return parse_batch(x, y, options.input_key, options.layer)


def is_single_batch(x: Any, y: Any) -> bool:
    return y is not None or (isinstance(x, Mapping) and any(key in x for key in _LABEL_KEYS))


def read_batches(
    data: Any, batch_size: int, options: BatchOptions, seed: int
) -> Iterator[LabelledBatch]:
    """Parse the batches of a dataset, a loader or any other iterable."""
    if isinstance(data, Tensor | Mapping):
        raise TypeError("Labels are missing. Call evaluate(model, x, y, eps=...).")
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size)
    if not isinstance(data, Iterable):
        raise TypeError(f"Cannot evaluate on a {type(data).__name__}. Pass x and y, or a loader.")
    for item in _copy_with_generator(data, seed) if isinstance(data, DataLoader) else data:
        if is_single_batch(item, None):
            yield read_batch(item, None, options)
        elif isinstance(item, tuple | list) and len(item) > 2 and getattr(item[1], "ndim", 0) > 1:
            raise TypeError(
                f"The loader yielded {len(item)} items, and the second could be a mask or the "
                "labels. Yield ((x, mask), labels), or only (inputs, labels)."
            )
        elif isinstance(item, tuple | list) and len(item) >= 2:
            yield read_batch(item[0], item[1], options)
        else:
            raise TypeError(
                f"The loader yielded a {type(item).__name__}. It must yield (inputs, labels), "
                "or a mapping of the model's arguments with a 'labels' entry."
            )


def resize_batches(batches: Iterable[LabelledBatch], batch_size: int) -> Iterator[LabelledBatch]:
    """Split large batches, and merge small ones that have the same shapes."""
    pending: list[LabelledBatch] = []
    pending_size = 0
    for batch in batches:
        if pending and (
            pending_size + batch.size > batch_size or not _can_merge(pending[0], batch)
        ):
            yield from _merge(pending).split(batch_size)
            pending, pending_size = [], 0
        pending.append(batch)
        pending_size += batch.size
        if pending_size >= batch_size:
            yield from _merge(pending).split(batch_size)
            pending, pending_size = [], 0
    if pending:
        yield from _merge(pending).split(batch_size)


def count_samples(data: Any) -> int | None:
    """Return the sample count for the progress bar, or None if it is unknown."""
    source = data.sampler if isinstance(data, DataLoader) else data
    return len(source) if isinstance(source, Sized) and not isinstance(source, list) else None


def _list_tensors(batch: LabelledBatch) -> list[Any]:
    return [
        batch.inputs,
        batch.labels,
        *(batch.structure.leaves[i] for i in batch.structure.row_leaves),
    ]


def _can_merge(first: LabelledBatch, other: LabelledBatch) -> bool:
    """Arguments that have no rows might differ between the batches."""
    structure = first.structure
    if (
        len(structure.row_leaves) != len(structure.leaves) - 1
        or structure.row_leaves != other.structure.row_leaves
    ):
        return False
    return all(
        isinstance(a, Tensor)
        and (a.shape[1:], a.dtype, a.device) == (b.shape[1:], b.dtype, b.device)
        for a, b in zip(_list_tensors(first), _list_tensors(other), strict=True)
    )


def _merge(batches: list[LabelledBatch]) -> LabelledBatch:
    if len(batches) == 1:
        return batches[0]
    inputs, labels, *others = map(torch.cat, zip(*map(_list_tensors, batches), strict=True))
    structure = batches[0].structure
    leaves = dict(zip(structure.row_leaves, others, strict=True))
    return LabelledBatch(
        inputs,
        replace(structure, leaves=[leaves.get(i) for i in range(len(structure.leaves))]),
        labels,
    )


def _copy_with_generator(loader: DataLoader[Any], seed: int) -> DataLoader[Any]:
    """A loader draws its shuffle and its workers' seeds from the global generator by default."""
    loader, generator = copy.copy(loader), torch.Generator().manual_seed(seed)
    loader.generator = generator
    batch_sampler = loader.batch_sampler
    if (
        type(batch_sampler) is BatchSampler
        and getattr(batch_sampler.sampler, "generator", False) is None
    ):
        batch_sampler = vars(loader)["batch_sampler"] = copy.copy(batch_sampler)
        batch_sampler.sampler = copy.copy(batch_sampler.sampler)
        vars(batch_sampler.sampler)["generator"] = generator
    return loader
