"""Copying a torch or Hugging Face dataset to a directory that a run can name as its data."""

import hashlib
import operator
import shutil
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

import dac
from adapters_lib.runner import files
from adapters_lib.runner.data.discovery import SPLIT_ALIASES
from adapters_lib.runner.data.image_files import DataError
from adapters_lib.runner.data.preprocessing import read_raw_image
from dac.evaluation.progress import StageProgress, show_progress

_IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels", "fine_label", "target", "class")

type _Row = tuple[str, int | str]  # file name, label


def import_dataset(source: Any, default_names: Sequence[str] = ()) -> Path:
    """Return a directory with the images of a dataset, or of a mapping of splits to datasets.

    The directory is named after its content, so the same data gives the same path.
    `default_names` name the labels if the dataset does not.
    """
    root = files.get_cache_directory() / "imported"
    root.mkdir(parents=True, exist_ok=True)
    temporary_directory = Path(mkdtemp(".partial", dir=root))
    try:
        splits = _parse_splits(source)
        with dac.fork_rng(torch.device("cpu"), seed=0):  # for random transforms
            rows = {name: _write_images(part, temporary_directory) for name, part in splits.items()}
        names = next(filter(None, map(_find_class_names, splits.values())), [])
        split_file = temporary_directory / "split_zhou_dataset.json"
        files.write_json(split_file, _name_labels(rows, names, default_names))
        directory = root / f"dataset-{hashlib.sha256(split_file.read_bytes()).hexdigest()[:12]}"
        temporary_directory.chmod(root.stat().st_mode)
        try:
            temporary_directory.rename(directory)
        except OSError:
            if not (directory / split_file.name).exists():
                raise
        return directory
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _parse_splits(source: Any) -> dict[str, Any]:
    splits = {}
    for key, part in (source if isinstance(source, Mapping) else {"train": source}).items():
        if (name := SPLIT_ALIASES.get(str(key).lower())) is None or name in splits:
            raise DataError(f"data has the split {key!r}, expected only train, val and test.")
        if isinstance(part, DataLoader):
            raise DataError("data is a DataLoader. Pass its dataset, or a Subset of that.")
        if not (hasattr(part, "__getitem__") or hasattr(part, "__iter__")):
            raise DataError(f"data must be a path or a dataset, got {type(part).__name__}.")
        splits[name] = part
    return splits


def _iter_samples(dataset: Any) -> Iterator[tuple[Any, Any]]:
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    for item in map(dataset.__getitem__, range(len(dataset))) if is_indexed else dataset:
        if isinstance(item, Mapping):
            features = getattr(dataset, "features", None) or {}
            image_key = _find_key(item, features, "Image", _IMAGE_KEYS)
            yield item[image_key], item[_find_key(item, features, "ClassLabel", _LABEL_KEYS)]
        elif isinstance(item, tuple | list) and len(item) >= 2:
            yield item[0], item[1]
        else:
            raise DataError(f"data yields {type(item).__name__}, expected (image, label) pairs.")


def _find_key(item: Mapping[str, Any], features: Any, kind: str, usual_keys: Sequence[str]) -> str:
    keys = [key for key in usual_keys if key in item][:1]
    keys = keys or [key for key in features if type(features[key]).__name__ == kind]
    if len(keys) != 1:
        raise DataError(f"data has the columns {list(item)}. Rename one to {usual_keys[0]!r}.")
    return keys[0]


def _write_images(dataset: Any, directory: Path) -> list[_Row]:
    rows: list[_Row] = []
    total = len(dataset) if isinstance(dataset, Sized) else None
    with show_progress(StageProgress("Copying the dataset", total, "images")) as progress:
        for image, value in _iter_samples(dataset):
            if (label := _parse_label(value)) is not None:
                rows.append((_write_image(image, directory), label))
            progress.completed += 1
    return rows


def _parse_label(value: Any) -> int | str | None:
    """Return None for an unlabelled image, which Hugging Face's test splits mark with -1."""
    if value is None or isinstance(value, str):
        return value
    value = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
    with suppress(TypeError):
        label = operator.index(int(value) if isinstance(value, float) and value % 1 == 0 else value)
        return label if label >= 0 else None
    raise DataError(
        f"data has the label {value!r:.60}, expected one class index or name per image."
    )


def _write_image(value: Any, directory: Path) -> str:
    if isinstance(value, Mapping):  # a Hugging Face image that is not decoded
        value = value.get("bytes") or value.get("path")
    raw = read_raw_image(np.asarray(value) if isinstance(value, list) else value)
    # A TIFF keeps the samples of over 8 bits, which are scaled once for the whole dataset.
    is_deep = raw.samples is not None and raw.samples.ndim == 2
    image = Image.fromarray(raw.samples) if is_deep else raw.to_rgb()
    digest = hashlib.sha256(f"{image.size}{image.mode}".encode() + image.tobytes()).hexdigest()
    name = f"{digest[:24]}.{'tif' if is_deep else 'png'}"
    Image.frombytes(image.mode, image.size, image.tobytes()).save(
        directory / name, compress_level=1
    )
    return name


def _find_class_names(dataset: Any) -> list[str]:
    while dataset is not None:  # through subsets and concatenations
        if isinstance(features := getattr(dataset, "features", None), Mapping):
            label = features[_find_key(features, features, "ClassLabel", _LABEL_KEYS)]
            return list(getattr(label, "names", ()))
        if (names := getattr(dataset, "classes", None)) is not None:
            return [*map(str, names)]
        dataset = getattr(dataset, "dataset", getattr(dataset, "datasets", [None])[0])
    return []


def _name_labels(
    rows: Mapping[str, list[_Row]], names: Sequence[str], default_names: Sequence[str]
) -> dict[str, list[tuple[str, int, str]]]:
    """Return the content of a CoOp split file."""
    labels = sorted({y for part in rows.values() for _, y in part}, key=lambda y: (str(type(y)), y))
    if not labels:
        raise DataError("data has no labelled images.")
    if not names and not {*map(str, labels)} <= {*default_names}:
        names = default_names
    name_by_index: dict[int | str, str] = dict(enumerate(names))
    classes = {y: (index, name_by_index.get(y, str(y))) for index, y in enumerate(labels)}
    if len({name for _, name in classes.values()}) < len(classes):
        raise DataError("data has two classes with the same name. Rename one.")
    content = {s: [(file, *classes[y]) for file, y in part] for s, part in rows.items() if part}
    return content if len(content) > 1 else {"train": next(iter(content.values()))}
