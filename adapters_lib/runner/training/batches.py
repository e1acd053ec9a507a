"""One process's micro-batches, which are a function of the seed and the step."""

import math
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from adapters_lib.runner import data, hardware
from adapters_lib.runner.training.config import TrainingConfig


def assign_micro_batches(
    batch_size: int, max_size: int, context: hardware.ExecutionContext
) -> Sequence[Tensor]:
    """Return the batch indices of this process's micro-batches. All get the same number."""
    process_count = context.process_count
    if batch_size < process_count:
        raise ValueError(f"A batch of {batch_size} is too small for {process_count} processes.")
    count = min(math.ceil(batch_size / process_count / max_size), batch_size // process_count)
    chunks = torch.arange(batch_size).tensor_split(count * process_count)
    return chunks[context.rank :: process_count]


def iter_micro_batches(
    split: data.Split,
    config: TrainingConfig,
    assignment: Sequence[Tensor],
    first_step: int,
    device: torch.device,
) -> Generator[data.Batch]:
    """Yield `len(assignment)` micro-batches for each step from `first_step`.

    An image's augmentation does not depend on the worker, process or micro-batch that loads it.
    """

    def iter_load_functions() -> Iterator[data.LoadFunction]:
        batches = enumerate(split.iter_shuffled_batches(config.batch_size, config.seed))
        for step, batch in islice(batches, first_step, config.steps):
            generator = torch.Generator().manual_seed(hash((config.seed, step)) % 2**63)
            seeds = data.draw_seeds(len(batch), generator)
            for indices in assignment:
                yield partial(batch[indices].load_pixels, config.transform, seeds[indices])

    return data.prefetch_batches(iter_load_functions(), device)
