"""Images that are decoded from disk on demand."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from adapters_lib.runner.data import decoding
from adapters_lib.runner.data.fingerprints import compute_fingerprints
from dac.evaluation.progress import StageProgress, show_progress

_DARK_FRACTION = 1 / 16  # of the white level


class DataError(ValueError):
    """The data is invalid or unreadable."""


@dataclass(frozen=True)
class ImageFiles:
    """Image files, and the scale of those with more than 8 bits.

    Attributes:
        white_levels: Without an entry, each image is scaled by its own range.
        draft_size: Lets `summaries` decode a JPEG at a reduced scale, which changes its hash.
    """

    paths: Sequence[Path]
    white_levels: dict[str, float] = field(default_factory=dict)
    draft_size: int | None = None
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.paths)

    def load_image(self, index: int, size: int) -> Image.Image:
        """Return the image in 8-bit RGB, ready for resizing to `size`."""
        raw = decoding.RawImage.read(self.paths[index], decoding.OVERSAMPLING * size)
        return decoding.reduce_image(raw.to_rgb(self.white_levels), size)

    def read_bytes(self, index: int) -> bytes:
        return self.paths[index].read_bytes()

    @cached_property
    def summaries(self) -> list[tuple[dict[str, float], str, tuple[int, int]]]:
        """Each file's (peak, fingerprint, size). Raise DataError with the unreadable files."""

        def summarize_file(path: Path) -> Any:
            progress.completed += 1
            try:
                raw = decoding.RawImage.read(path, self.draft_size)
                pixels = np.array(raw.to_rgb())
                return raw.measure_peak(), *compute_fingerprints(pixels[None]), pixels.shape[:2]
            except Exception as error:  # Pillow's plugins raise many types
                return f"{path}: {error}"

        with show_progress(StageProgress("Checking images", len(self), "images")) as progress:
            results = map_in_threads(summarize_file, self.paths)
        if errors := [result for result in results if isinstance(result, str)]:
            raise DataError(
                f"{len(errors)} unreadable images. Remove them, or save them as JPEG or PNG:\n"
                + "\n".join(errors[:10])
            )
        return results

    @cached_property
    def fingerprints(self) -> list[str]:
        return [fingerprint for _, fingerprint, _ in self.summaries]

    @cached_property
    def sizes(self) -> torch.Tensor:
        """Each image's (height, width)."""
        return torch.tensor([size for *_, size in self.summaries])


def set_white_levels(collections: Sequence[ImageFiles], minimums: decoding.WhiteLevels) -> None:
    """Give all files one white level for each dtype, which preserves their relative brightness."""
    peaks = [
        (path, *item)
        for images in collections
        for path, (peak, *_) in zip(images.paths, images.summaries, strict=True)
        for item in peak.items()
    ]
    levels = dict(minimums)
    for _, dtype, peak in peaks:
        levels[dtype] = max(levels.get(dtype, 0), decoding.infer_white_level(dtype, peak))
    if dark := [path for path, dtype, peak in peaks if 0 < peak < _DARK_FRACTION * levels[dtype]]:
        warnings.warn(
            f"{len(dark)} images are nearly black, such as {dark[0]}, where white is {levels}. If "
            "their bit depths differ, convert them to one depth.",
            stacklevel=2,
        )
    for images in collections:
        images.white_levels.update(levels)


def map_in_threads[T](function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    return list(_get_decoding_pool(os.getpid()).map(function, *columns))


@cache
def _get_decoding_pool(process_id: int) -> ThreadPoolExecutor:
    """One pool bounds the images being decoded at once. A forked child needs its own."""
    return ThreadPoolExecutor(min(16, os.cpu_count() or 1), "dac-decoder")
