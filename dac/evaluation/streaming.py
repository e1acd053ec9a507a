"""Tensors, datasets and loaders as one stream of bounded batches, which processes may share."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, distributed
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

from dac._attack_loop.runner import BatchOptions
from dac._torch_utils.inputs import LabelledBatch, parse_batch
from dac._torch_utils.model_wrappers import is_distributed
from dac.evaluation.totals import Totals

_LABEL_KEYS = ("labels", "label")
_DATA_MISMATCH_MESSAGE = (
    "With sharded=True, give every process all the data, in one order, and evaluate will divide "
    "it. Drop the DistributedSampler, or pass the dataset in place of a prepared loader."
)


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


@dataclass
class Shard:
    """Every process reads every batch, and evaluates its own rows. None is padded or dropped."""

    rank: int = 0
    process_count: int = 1
    _sample_count: int = 0
    _label_checksum: float = 0.0

    @classmethod
    def create(cls, data: Any, keep_examples: bool) -> Self:
        if not is_distributed():
            return cls()
        if keep_examples:
            raise ValueError("A sharded evaluation keeps no examples. Run it in one process.")
        if isinstance(getattr(data, "sampler", None), DistributedSampler):
            raise ValueError(_DATA_MISMATCH_MESSAGE)
        return cls(distributed.get_rank(), distributed.get_world_size())

    def shard_batches(self, batches: Iterable[LabelledBatch]) -> Iterator[LabelledBatch]:
        for batch in batches:
            first_row = (self.rank - self._sample_count) % self.process_count
            self._sample_count += batch.size
            if self.process_count > 1 and isinstance(batch.labels, Tensor):
                self._label_checksum += self._sample_count * float(
                    batch.labels.cpu().double().sum()
                )
            if first_row < batch.size:
                yield batch.select(slice(first_row, None, self.process_count))

    def merge(self, totals: Totals) -> Totals:
        if self.process_count == 1:
            return totals
        parts: list[Any] = [None] * self.process_count
        distributed.all_gather_object(parts, (totals, (self._sample_count, self._label_checksum)))
        if len({checksum for _, checksum in parts}) > 1:
            raise ValueError(_DATA_MISMATCH_MESSAGE)
        merged: Totals = replace(parts[0][0], start_time=totals.start_time)
        for other, _ in parts[1:]:
            merged.merge_results(other)
        return merged
