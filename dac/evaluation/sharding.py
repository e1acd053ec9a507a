"""One evaluation, shared among processes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, distributed
from torch.utils.data import DistributedSampler

from dac._torch_utils.inputs import LabelledBatch
from dac._torch_utils.model_wrappers import is_distributed
from dac.evaluation.totals import Totals

_DATA_MISMATCH_MESSAGE = (
    "With sharded=True, give every process all the data, in one order, and evaluate will divide "
    "it. Drop the DistributedSampler, or pass the dataset in place of a prepared loader."
)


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
