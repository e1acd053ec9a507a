"""One process's micro-batches, which are a function of the seed and the step."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import batched, count, islice

import torch
from torch import Tensor

from adapters_lib.runner import data, hardware
from adapters_lib.runner.data import augmentation, prefetch
from adapters_lib.runner.training.config import TrainingConfig
from adapters_lib.runner.training.method import Batch

_DEVICE_MEMORY_FRACTION = 1 / 8  # of a CUDA device, that the images may take
_DEFAULT_DEVICE_MIB = 512  # on other accelerators
_CHUNK_SIZE = 1024


def iter_step_batches(
    split: data.Split, config: TrainingConfig, context: hardware.ExecutionContext, first_step: int
) -> Generator[list[Batch]]:
    """Yield this process's micro-batches of each step. All processes get the same number."""
    size, process_count = min(config.batch_size, len(split)), context.process_count
    extra_size = round(size * config.extra_ratio) if config.extra_ratio else size
    sources = [(split, size - extra_size if config.extra_split and config.extra_ratio else size)]
    sources += [(config.extra_split, extra_size)] if config.extra_split else []
    if not (max_count := min(n for _, n in sources) // process_count):
        raise ValueError(
            f"A batch of {size} is too small to give {process_count} processes an image of each "
            "source. Raise --batch-size."
        )
    chunk_count = min(math.ceil(size / process_count / config.micro_batch), max_count)
    with ExitStack() as stack:
        iterators = []
        for source, row_count in sources:
            chunks = torch.arange(row_count).tensor_split(chunk_count * process_count)
            own = replace(config, batch_size=row_count), chunks[context.rank :: process_count]
            batches = iter_micro_batches(source, *own, first_step, context.device)
            iterators.append(stack.enter_context(closing(batches)))
        for step_parts in batched(zip(*iterators, strict=True), chunk_count, strict=True):
            yield [
                Batch(*map(torch.cat, zip((x, y), *extra, strict=True)))
                if extra and config.extra_ratio
                else Batch(x, y, extra=extra[0][0] if extra else None)
                for (x, y), *extra in step_parts
            ]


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
    transform, batch_size = config.transform, min(config.batch_size, len(split))
    steps = range(first_step, config.steps)

    def iter_rows() -> Iterator[Tensor]:
        """Yield each micro-batch's rows of `split`. An epoch drops its last partial batch."""
        generator = torch.Generator().manual_seed(config.seed)
        orders = (torch.randperm(len(split), generator=generator) for _ in count())
        batches = (rows for o in orders for rows in o.split(batch_size) if len(rows) == batch_size)
        return (rows[i] for rows in islice(batches, first_step, config.steps) for i in assignment)

    # A copy on the device pays only if images are read repeatedly.
    if len(steps) * batch_size >= 2 * len(split) and _fits_on_device(split, transform, device):
        chunks = (split[rows] for rows in torch.arange(len(split)).split(_CHUNK_SIZE))
        pixels = torch.cat([chunk.load_pixels(transform)[0].to(device) for chunk in chunks])
        labels = split.labels.to(device)
        device_rows = (prefetch.move_tensor(rows, device) for rows in iter_rows())
        batches = ((prefetch.to_unit_range(pixels[rows]), labels[rows]) for rows in device_rows)
    else:
        load_functions = (partial(split[rows].load_pixels, transform) for rows in iter_rows())
        batches = data.prefetch_batches(load_functions, device)
    sizes = split.images.sizes[split.indices]
    with closing(batches):
        for (step, indices), rows, (x, y) in zip(
            ((step, indices) for step in steps for indices in assignment),
            iter_rows(),
            batches,
            strict=True,
        ):
            generator = torch.Generator().manual_seed(hash((config.seed, step)) % 2**63)
            draws = torch.rand(batch_size, augmentation.DRAW_COUNT, generator=generator)[indices]
            yield (
                augmentation.augment_batch(x, transform, draws, sizes[rows]) if transform else x,
                y,
            )


def _fits_on_device(
    split: data.Split, transform: data.ImageTransform | None, device: torch.device
) -> bool:
    """On the CPU, the source's array or cache already holds the images."""
    total_mib = torch.cuda.mem_get_info(device)[1] // 2**20 if device.type == "cuda" else 0
    default = int(_DEVICE_MEMORY_FRACTION * total_mib) or _DEFAULT_DEVICE_MIB
    capacity = prefetch.read_count_variable("DAC_DEVICE_MIB", default) * 2**20
    return (
        device.type != "cpu" and len(split) * split[:1].load_pixels(transform)[0].nbytes <= capacity
    )
