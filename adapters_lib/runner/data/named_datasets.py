"""Datasets by name: the bundled digits, and those that torchvision downloads."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
lazy from sklearn.datasets import load_digits
lazy from torchvision import datasets

from adapters_lib.runner import files
from adapters_lib.runner.data import discovery, image_files, npz
from adapters_lib.runner.data.split import Entry, SourceData

_DIGIT_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_CALTECH_RENAMES = frozendict(
    Faces="face", Leopards="leopard", Motorbikes="motorbike", airplanes="airplane"
)
_GTSRB_CLASSES = [
    *(f"speed limit {limit}" for limit in (20, 30, 50, 60, 70, 80)),
    *("end of speed limit 80", "speed limit 100", "speed limit 120", "no overtaking"),
    *("no overtaking by trucks", "priority at the next junction", "priority road", "give way"),
    *("stop", "no vehicles", "no trucks", "no entry", "general danger", "bend to the left"),
    *("bend to the right", "double bend", "uneven road", "slippery road"),
    *("road narrows on the right", "roadworks", "traffic lights", "pedestrians", "children"),
    *("cyclists", "ice or snow", "wild animals", "end of all restrictions", "turn right ahead"),
    *("turn left ahead", "ahead only", "ahead or right", "ahead or left", "keep right"),
    *("keep left", "roundabout", "end of no overtaking", "end of no overtaking by trucks"),
]


def _download_dataset(name: str, **options: Any) -> Any:
    root = files.get_cache_directory()
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".lock"), redirect_stdout(sys.stderr):  # one process downloads
            return getattr(datasets, name)(root, download=True, **options)
    except (OSError, RuntimeError) as error:
        raise image_files.DataError(
            f"torchvision could not download it ({error}). Check the connection, or put "
            f"its files in {root} yourself"
        ) from error


def _load_digits() -> SourceData:
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0)).numpy()
    indices = {"train": order[len(order) // 4 :], "test": order[: len(order) // 4]}
    parts = {split: (digits.images[r] / 16, digits.target[r]) for split, r in indices.items()}
    return npz.build_from_arrays(parts, _DIGIT_NAMES)


def _load_cifar(name: str) -> SourceData:
    parts = {split: _download_dataset(name, train=split == "train") for split in ("train", "test")}
    arrays = {split: (part.data, np.array(part.targets)) for split, part in parts.items()}
    return npz.build_from_arrays(arrays, parts["train"].classes)


def _load_svhn() -> SourceData:
    parts = {split: _download_dataset("SVHN", split=split) for split in ("train", "test")}
    return npz.build_from_arrays({s: (p.data, p.labels) for s, p in parts.items()}, _DIGIT_NAMES)


def _load_caltech() -> SourceData:
    dataset = _download_dataset("Caltech101")
    entries = [
        Entry(path, _CALTECH_RENAMES.get(name, name))
        for name in dataset.categories
        if name != "Faces_easy"  # crops of Faces
        for path in discovery.find_images(Path(dataset.root, "101_ObjectCategories", name))
    ]
    return SourceData.from_entries(entries)


def _load_file_lists(name: str, paths_attribute: str, splits: dict[str, str]) -> SourceData:
    entries = [
        Entry(Path(path), part.classes[label].lower(), split)
        for split in splits
        for part in [_download_dataset(name, split=splits[split])]
        for path, label in zip(getattr(part, paths_attribute), part._labels, strict=True)
    ]
    return SourceData.from_entries(entries)


def _load_gtsrb() -> SourceData:
    entries = [
        Entry(Path(path), _GTSRB_CLASSES[label], split)
        for split in ("train", "test")
        for path, label in _download_dataset("GTSRB", split=split)._samples
    ]
    return SourceData.from_entries(entries, _GTSRB_CLASSES)


DATASET_LOADERS: frozendict[str, Callable[[], SourceData]] = frozendict(
    {
        "digits": _load_digits,
        "caltech101": _load_caltech,
        "dtd": partial(
            _load_file_lists, "DTD", "_image_files", {s: s for s in ("train", "val", "test")}
        ),
        "oxford_pets": partial(
            _load_file_lists, "OxfordIIITPet", "_images", {"train": "trainval", "test": "test"}
        ),
        "cifar10": partial(_load_cifar, "CIFAR10"),
        "cifar100": partial(_load_cifar, "CIFAR100"),
        "svhn": _load_svhn,
        "gtsrb": _load_gtsrb,
    }
)
