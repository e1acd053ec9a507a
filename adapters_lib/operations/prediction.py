"""`dac predict`: labels for images in files or in memory."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adapters_lib.operations.loading import load_model
from adapters_lib.registry import RECIPES
from adapters_lib.runner import data, hardware
from adapters_lib.runner.data.image_files import map_in_threads
from adapters_lib.runner.hardware.precision import should_use_bf16
from adapters_lib.runner.options import LoadOptions, PredictOptions
from adapters_lib.runner.results import Predictions
from adapters_lib.runner.storage import Run
from dac.evaluation.progress import StageProgress, show_progress

_LOAD_OPTIONS = ("model", "weights", "class_names", "prompt", "device")


def predict_with_run(options: PredictOptions, passed_model: Any, images: Any) -> Predictions:
    items, white_levels = list(_iter_images(images)), Run.open(options.run).manifest.white_levels
    context = hardware.ExecutionContext.from_options(options)
    if paths := [item for item in items if isinstance(item, Path)]:
        files = data.load_unlabelled(paths, white_levels, 1).images  # fails before the model loads
        assert isinstance(files, data.ImageFiles)
        white_levels = files.white_levels
    model = load_model(options, passed_model).to(context.device)
    model.preprocess = replace(model.preprocess, white_levels=white_levels)
    return _predict_items(model, items, options.batch_size, context, len(items))


def predict_with_model(model: Any, arguments: dict[str, Any], images: Any) -> Predictions:
    if not hasattr(model, "recipe_name"):
        raise ValueError("predict takes a run directory, or the model that `load` returned.")
    if unused := [name for name in _LOAD_OPTIONS if arguments.get(name) is not None]:
        remedy = "Pass it to load" if unused[0] in LoadOptions.model_fields else "Call model.to"
        raise ValueError(f"{unused[0]} has no effect on a loaded model. {remedy}.")
    options = PredictOptions.parse(arguments | {"run": "", "images": [""]})
    device = next(model.parameters()).device
    context = hardware.ExecutionContext(device, should_use_bf16(options.precision, device))
    return _predict_items(model, _iter_images(images), options.batch_size, context)


def _predict_items(
    model: Any,
    items: Iterable[Any],
    batch_size: int,
    context: hardware.ExecutionContext,
    total: int | None = None,
) -> Predictions:
    """`total` is the number of items, to show progress against."""

    def preprocess_image(index: int, item: Any) -> Tensor:
        try:
            pixels: Tensor = model.preprocess(item)
        except ValueError as error:
            name = item if isinstance(item, Path) else f"Image {index}"
            raise data.DataError(f"{name}: {error}") from error
        return pixels

    def load_batch(batch: tuple[tuple[int, Any], ...]) -> data.Batch:
        map_function: Any = map_in_threads if len(batch) > 1 else map
        pixels = torch.stack([*map_function(preprocess_image, *zip(*batch, strict=True))])
        return pixels, torch.zeros(0)

    def iter_load_functions() -> Iterator[partial[data.Batch]]:
        for batch in batched(enumerate(items), batch_size, strict=False):
            paths.extend(str(item) if isinstance(item, Path) else None for _, item in batch)
            yield partial(load_batch, batch)

    paths: list[str | None] = []
    rows: list[dict[str, Any]] = []
    dtype, predict_batch = next(model.parameters()).dtype, RECIPES[model.recipe_name].predict
    with (
        torch.no_grad(),
        context.activate(),
        context.autocast(),
        show_progress(StageProgress("Predicting", total, "images"), bool(total)) as progress,
    ):
        for x, _ in data.prefetch_batches(iter_load_functions(), context.device):
            rows += predict_batch(model, x.to(dtype))
            progress.completed = len(rows)
    return Predictions({"file": path} | row for path, row in zip(paths, rows, strict=True))


def _iter_images(images: Any) -> Iterator[Any]:
    """Yield single images, from directories, batches and other iterables."""
    if isinstance(images, np.ndarray | Tensor):
        yield from images if images.ndim == 4 else [images]
    elif isinstance(images, str | os.PathLike):
        yield from data.list_images(images)
    elif hasattr(images, "read") or isinstance(images, bytes | bytearray | memoryview):
        yield images
    elif isinstance(images, Iterable):
        for item in images:
            yield from _iter_images(item)
    else:
        yield images
