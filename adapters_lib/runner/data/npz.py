"""Labelled images from an .npz file."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from adapters_lib.runner.data.image_array import ImageArray
from adapters_lib.runner.data.image_files import DataError
from adapters_lib.runner.data.split import SourceData, Split

# (split, images key, labels key). Of two for one split, the later is used.
_ARRAY_KEYS = [
    ("train", "x", "y"),
    ("train", "images", "labels"),
    *(
        (split, x.format(split), y.format(split))
        for x, y in (("{}_images", "{}_labels"), ("x_{}", "y_{}"))
        for split in ("train", "val", "test")
    ),
]


def read_npz(path: Path) -> SourceData:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            names = {name.lower(): name for name in archive}
            keys = {split: (x, y) for split, x, y in _ARRAY_KEYS if x in names}
            arrays = {s: (archive[names[x]], archive[names[y]]) for s, (x, y) in keys.items()}
            class_names = archive.get(names.get("class_names", ""))
    except KeyError as error:
        raise DataError(f"it has images but no {error.args[0]}. Save that array too") from None
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise DataError(
            f"{str(error).rstrip('.')}. Pass numeric arrays saved by numpy.savez"
        ) from error
    if not arrays:
        raise DataError(
            f"it holds {list(names)[:8]}. Name its arrays train_images and train_labels, "
            "and test_images and test_labels if you have them"
        )
    return build_from_arrays(arrays, class_names)


def build_from_arrays(
    arrays_by_split: Mapping[str, tuple[Any, Any]], names: Any = None
) -> SourceData:
    images = {s: _parse_images(x, f"its {s} array") for s, (x, _) in arrays_by_split.items()}
    labels = {s: _parse_labels(y, len(x), s) for s, (x, y) in arrays_by_split.items()}
    if len({pixels.array.shape[1:] for pixels in images.values()}) > 1:
        raise DataError("its training and test images differ in shape. Resize them to one shape")

    # Labels such as 1 to 10, or 3 and 8, are renumbered from zero.
    unique_labels = np.unique(np.concatenate(list(labels.values())))
    names = unique_labels if names is None else np.asarray(names)
    if len(names) != len(unique_labels):
        if not 0 <= unique_labels[0] <= unique_labels[-1] < len(names):
            raise DataError(
                f"it names {len(names)} classes but has {len(unique_labels)}. Name each one"
            )
        names = names[unique_labels]
    splits = {
        s: Split.from_images(images[s], np.searchsorted(unique_labels, labels[s]))
        for s in arrays_by_split
    }
    return SourceData(names.astype(str).tolist(), splits)


def _parse_images(array: Any, name: str) -> ImageArray:
    if array.ndim == 3:
        array = array[:, None]
    elif array.ndim == 4 and array.shape[1] not in (1, 3):
        array = array.transpose(0, 3, 1, 2)
    if array.ndim != 4 or array.shape[1] not in (1, 3) or not array.size:
        raise DataError(f"{name} has shape {array.shape}. Save N x H x W greyscale or RGB images")
    if array.dtype.kind not in "buif":
        raise DataError(f"{name} holds {array.dtype} values. Save pixels, not file names")
    low, high = array.min(), array.max()
    if 0 <= low <= high <= 1:
        return ImageArray(array)
    has_fractions = array.dtype.kind == "f" and any((image % 1).any() for image in array)
    if not 0 <= low <= high <= 255 or has_fractions:
        raise DataError(
            f"{name} has values from {low:g} to {high:g}. Save integers from 0 to 255, "
            "or floats from 0 to 1, without normalising"
        )
    return ImageArray(array, 255)


def _parse_labels(array: Any, image_count: int, split: str) -> Any:
    if array.dtype.kind not in "buif" or array.ndim not in (1, 2) or (array % 1 != 0).any():
        raise DataError(f"its {split} labels are not integers. Save one class per image")
    if len(array) != image_count:
        raise DataError(
            f"its {split} split has {image_count} images and {len(array)} labels. Save one label "
            "per image"
        )
    if array.ndim == 2 and array.shape[1] > 1:
        if (array.sum(1) != 1).any():
            raise DataError(f"its {split} labels are not one-hot. Save one class per image")
        array = array.argmax(1)
    return array.reshape(-1).astype(np.int64)
