"""Copying a torch or Hugging Face dataset to a directory that a run can name as its data."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

import dac
from adapters_lib.runner import files
from adapters_lib.runner.data.discovery import SPLIT_ALIASES
from adapters_lib.runner.data.image_files import DataError
from adapters_lib.runner.data.preprocessing import read_raw_image
from dac.evaluation.progress import StageProgress, show_progress

# By the type of a Hugging Face feature.
_USUAL_KEYS = frozendict(
    Image=("image", "img", "pixel_values"),
    ClassLabel=("label", "labels", "fine_label", "target", "class"),
)


def import_dataset(source: Any, default_names: Sequence[str] = ()) -> Path:
    """Return a directory with the images of a dataset, or of a mapping of splits to datasets.

    The directory is named after its content, so the same data gives the same path.
    `default_names` name the labels if the dataset does not.
    """
    root = files.get_cache_directory() / "imported"
    root.mkdir(parents=True, exist_ok=True)
    splits = _parse_splits(source)
    # The seed fixes random transforms.
    with (
        TemporaryDirectory(".partial", dir=root) as parent,
        dac.fork_rng(torch.device("cpu"), seed=0),
    ):
        (copy := Path(parent, "copy")).mkdir()
        rows = {name: [*_write_images(part, copy)] for name, part in splits.items()}
        names = next(filter(None, map(_find_class_names, splits.values())), [])
        split_file = copy / "split_zhou_dataset.json"
        files.write_json(split_file, _name_labels(rows, names, default_names))
        directory = root / f"dataset-{hashlib.sha256(split_file.read_bytes()).hexdigest()[:12]}"
        with FileLock(root / ".lock"):  # other processes may import the same data
            return directory if directory.exists() else copy.rename(directory)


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


def _find_key(item: Mapping[str, Any], features: Any, kind: str) -> str:
    keys = [key for key in _USUAL_KEYS[kind] if key in item][:1]
    keys = keys or [key for key in features if type(features[key]).__name__ == kind]
    if len(keys) != 1:
        raise DataError(
            f"data has the columns {list(item)}. Rename one to {_USUAL_KEYS[kind][0]!r}."
        )
    return keys[0]


def _write_images(dataset: Any, directory: Path) -> Iterator[tuple[str, int | str]]:
    """Yield the (file name, label) of each labelled image."""
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    total, features = len(dataset) if is_indexed else None, getattr(dataset, "features", None) or {}
    with show_progress(StageProgress("Copying the dataset", total, "images")) as progress:
        for item in map(dataset.__getitem__, range(total)) if total else dataset:
            if isinstance(item, Mapping):
                item = [item[_find_key(item, features, kind)] for kind in _USUAL_KEYS]
            if not isinstance(item, tuple | list) or len(item) < 2:
                raise DataError(
                    f"data yields {type(item).__name__}, expected (image, label) pairs."
                )
            if (label := _parse_label(item[1])) is not None:
                yield _write_image(item[0], directory), label
            progress.completed += 1


def _parse_label(value: Any) -> int | str | None:
    """Return None for an unlabelled image, which Hugging Face's test splits mark with -1."""
    value = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, int | float) or value % 1:
        raise DataError(
            f"data has the label {value!r:.60}, expected one class index or name per image."
        )
    return int(value) if value >= 0 else None


def _write_image(value: Any, directory: Path) -> str:
    if isinstance(value, Mapping):  # a Hugging Face image that is not decoded
        value = value.get("bytes") or value.get("path")
    raw = read_raw_image(np.asarray(value) if isinstance(value, list) else value)
    # A TIFF keeps the samples of over 8 bits, which are scaled once for the whole dataset.
    is_deep = raw.samples is not None and raw.samples.ndim == 2
    image = Image.fromarray(raw.samples if is_deep else np.asarray(raw.to_rgb()))  # no metadata
    digest = hashlib.sha256(f"{image.size}{image.mode}".encode() + image.tobytes()).hexdigest()
    image.save(
        directory / (name := f"{digest[:24]}.{'tif' if is_deep else 'png'}"), compress_level=1
    )
    return name


def _find_class_names(dataset: Any) -> list[str]:
    while dataset is not None:  # through subsets and concatenations
        if isinstance(features := getattr(dataset, "features", None), Mapping):
            label = features[_find_key(features, features, "ClassLabel")]
            return list(getattr(label, "names", ()))
        if (names := getattr(dataset, "classes", None)) is not None:
            return [*map(str, names)]
        dataset = getattr(dataset, "dataset", getattr(dataset, "datasets", [None])[0])
    return []


def _name_labels(
    rows: Mapping[str, list[tuple[str, int | str]]],
    names: Sequence[str],
    default_names: Sequence[str],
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
