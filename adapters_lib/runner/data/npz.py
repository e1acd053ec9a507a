"""Labelled images from an .npz file."""

import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from adapters_lib.runner.data.image_array import ImageArray
from adapters_lib.runner.data.image_files import DataError
from adapters_lib.runner.data.split import SourceData, Split

# (split, images key, labels key): dac's key names, then Keras'.
_SPLIT_KEYS = [
    (split, x.format(split), y.format(split))
    for x, y in (("{}_images", "{}_labels"), ("x_{}", "y_{}"))
    for split in ("train", "val", "test")
]
_UNSPLIT_KEYS = [("train", "images", "labels"), ("train", "x", "y")]
_MMAP_MIN_BYTES = 2**26


def read_npz(path: Path) -> SourceData:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
            keys = _find_array_keys(members)
            expected_keys = {"class_names", *(key for pair in keys.values() for key in pair)}
            arrays = {
                key: _read_array(archive, members[key]) for key in expected_keys & set(members)
            }
    except DataError:
        raise
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        reason = str(error).rstrip(".")
        raise DataError(f"{reason}. Pass numeric arrays saved by numpy.savez") from error
    arrays_by_split = {split: (arrays[x], arrays[y]) for split, (x, y) in keys.items()}
    return build_from_arrays(arrays_by_split, arrays.get("class_names"))


def build_from_arrays(
    arrays_by_split: Mapping[str, tuple[Any, Any]], names: Any = None
) -> SourceData:
    images = {
        split: _parse_images(x, f"its {split} array") for split, (x, _) in arrays_by_split.items()
    }
    labels = {split: _parse_labels(y, split) for split, (_, y) in arrays_by_split.items()}
    for split in arrays_by_split:
        if len(images[split]) != len(labels[split]):
            raise DataError(
                f"its {split} split has {len(images[split])} images and {len(labels[split])} "
                "labels. Save one label per image"
            )
    if len({pixels.array.shape[1:] for pixels in images.values()}) > 1:
        raise DataError("its training and test images differ in shape. Resize them to one shape")

    # Labels such as 1 to 10, or 3 and 8, are renumbered from zero.
    unique_labels = np.unique(np.concatenate(list(labels.values())))
    if names is None:
        names = unique_labels
    elif len(names) != len(unique_labels):
        if not 0 <= unique_labels[0] <= unique_labels[-1] < len(names):
            raise DataError(
                f"it names {len(names)} classes but has {len(unique_labels)}. Name each one"
            )
        names = np.asarray(names)[unique_labels]
    splits = {
        s: Split.from_images(images[s], np.searchsorted(unique_labels, labels[s]))
        for s in arrays_by_split
    }
    return SourceData(np.asarray(names).astype(str).tolist(), splits)


def _find_array_keys(members: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    for candidates in (_SPLIT_KEYS, _UNSPLIT_KEYS):
        keys = {split: (x, y) for split, x, y in candidates if x in members}
        for x, y in keys.values():
            if y not in members:
                raise DataError(f"it has {x} but no {y}. Save that array too")
        if keys:
            return keys
    raise DataError(
        f"it holds {list(members)[:8]}. Name its arrays train_images and train_labels, "
        "and test_images and test_labels if you have them"
    )


def _read_array(archive: zipfile.ZipFile, member: str) -> Any:
    if archive.getinfo(member).file_size < _MMAP_MIN_BYTES:
        with archive.open(member) as file:
            return np.lib.format.read_array(file)
    # Windows cannot delete a mapped file by name. This one is deleted when the mapping closes.
    with archive.open(member) as file, TemporaryFile() as copy:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        shape, is_fortran, dtype = (
            np.lib.format.read_array_header_1_0(file)
            if is_version_1
            else np.lib.format.read_array_header_2_0(file)
        )
        if dtype.hasobject:
            raise ValueError(f"{member} holds Python objects")
        shutil.copyfileobj(file, copy)
        return np.memmap(copy, dtype, "r", shape=shape, order="F" if is_fortran else "C")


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


def _parse_labels(array: Any, split: str) -> Any:
    if array.dtype.kind not in "buif" or array.ndim not in (1, 2) or (array % 1 != 0).any():
        raise DataError(f"its {split} labels are not integers. Save one class per image")
    if array.ndim == 2 and array.shape[1] > 1:
        if (array.sum(1) != 1).any():
            raise DataError(f"its {split} labels are not one-hot. Save one class per image")
        array = array.argmax(1)
    return array.reshape(-1).astype(np.int64)
