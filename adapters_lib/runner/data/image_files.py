"""Images that are decoded from disk on demand."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from adapters_lib.runner.data import duplicates
from adapters_lib.runner.data.cache import ImageCache
from adapters_lib.runner.data.decoding import (
    Peak,
    RawImage,
    WhiteLevels,
    decode_image,
    infer_white_level,
)
from dac.evaluation.progress import StageProgress, show_progress

_DARK_FRACTION = 1 / 16  # of the white level


class DataError(ValueError):
    """The data is invalid or unreadable."""


class ImageSummary(NamedTuple):
    peak: Peak
    digest: str
    signature: Any
    is_jpeg: bool


@dataclass(frozen=True)
class ImageFiles:
    """Without an entry in `white_levels`, each image of over 8 bits is scaled by its own range."""

    paths: Sequence[Path]
    white_levels: dict[str, float] = field(default_factory=dict)
    cache: ImageCache = field(default_factory=ImageCache, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.paths)

    def load_image(self, index: int, size: int) -> Image.Image:
        return decode_image(self.paths[index], size, self.white_levels)

    def read_bytes(self, index: int) -> bytes:
        return self.paths[index].read_bytes()

    @cached_property
    def summaries(self) -> list[ImageSummary]:
        """Decode every file once. Raise DataError with those that cannot be read."""
        return _read_all(_summarize_file, self.paths)

    def measure_peaks(self) -> list[Peak]:
        """Like `summaries`, with only the peaks, for which a JPEG is decoded at a reduced scale."""
        return _read_all(lambda path: RawImage.read(path, 1).measure_peak(), self.paths)

    @cached_property
    def digests(self) -> list[str]:
        return [summary.digest for summary in self.summaries]


def choose_white_levels(file_peaks: Mapping[Path, Peak], minimums: WhiteLevels) -> dict[str, float]:
    """Return one white level for each dtype, which preserves the files' relative brightness."""
    peaks = [(path, *item) for path, peak in file_peaks.items() for item in peak.items()]
    levels = dict(minimums)
    for _, dtype, peak in peaks:
        levels[dtype] = max(levels.get(dtype, 0), infer_white_level(dtype, peak))
    if dark := [item for item in peaks if 0 < item[2] < _DARK_FRACTION * levels[item[1]]]:
        path, dtype, peak = dark[0]
        warnings.warn(
            f"{len(dark)} images are nearly black, such as {path}, whose maximum is {peak:g} where "
            f"white is {levels[dtype]:g}. If their bit depths differ, convert them to one depth.",
            stacklevel=2,
        )
    return levels


def find_jpeg_copies(collections: Sequence[ImageFiles]) -> list[tuple[str, str]]:
    """Return the digests of each JPEG that was saved from another image, and of that image."""
    by_digest = {
        summary.digest: (path, summary)
        for images in collections
        for path, summary in zip(images.paths, images.summaries, strict=True)
    }
    paths, summaries = zip(*by_digest.values(), strict=True)
    pairs = duplicates.find_similar_pairs(
        [summary.signature for summary in summaries],
        [index for index, summary in enumerate(summaries) if summary.is_jpeg],
    )
    matches = map_in_threads(lambda pair: duplicates.is_jpeg_copy(*(paths[i] for i in pair)), pairs)
    return [
        (summaries[copy].digest, summaries[original].digest)
        for (copy, original), is_match in zip(pairs, matches, strict=True)
        if is_match
    ]


def map_in_threads[T](function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    return list(_get_decoding_pool(os.getpid()).map(function, *columns))


@cache
def _get_decoding_pool(process_id: int) -> ThreadPoolExecutor:
    """One pool bounds the images being decoded at once. A forked child needs its own."""
    return ThreadPoolExecutor(min(16, os.cpu_count() or 1), "dac-decoder")


def _read_all[T](read: Callable[[Path], T], paths: Sequence[Path]) -> list[T]:
    def try_read(path: Path) -> T | DataError:
        try:
            return read(path)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            return DataError(f"{path}: {error}")
        finally:
            progress.completed += 1

    progress = StageProgress("Checking images", len(paths), "images")
    with show_progress(progress):
        results = map_in_threads(try_read, paths)
    if errors := [str(result) for result in results if isinstance(result, DataError)]:
        suffix = f"\nand {len(errors) - 10} more" if len(errors) > 10 else ""
        raise DataError(
            "Unreadable images. Remove them, or save them as JPEG or PNG:\n"
            + "\n".join(errors[:10])
            + suffix
        )
    return [result for result in results if not isinstance(result, DataError)]


def _summarize_file(path: Path) -> ImageSummary:
    raw = RawImage.read(path)
    image = raw.to_rgb()
    digest = duplicates.compute_pixel_digest(np.asarray(image))
    signature = duplicates.compute_signature(image)
    return ImageSummary(raw.measure_peak(), digest, signature, raw.format == "JPEG")
