"""Finding image files and splits in a directory tree."""

import os
import re
from pathlib import Path
from typing import Any

# The last three need a Pillow plugin. They are listed so that they are reported, not skipped.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif", ".jxl"),
}
SPLIT_ALIASES = frozendict(
    {
        **dict.fromkeys(("train", "training"), "train"),
        **dict.fromkeys(("val", "valid", "validation"), "val"),
        **dict.fromkeys(("test", "testing"), "test"),
    }
)
_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}


def list_entries(directory: Path) -> list[Path]:
    """List `directory` in natural order (2 before 10), without hidden and system entries."""
    names = [n for n in os.listdir(directory) if n[0] != "." and n.lower() not in _SYSTEM_NAMES]
    return [directory / name for name in sorted(names, key=get_natural_sort_key)]


def list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_entries(directory) if _is_data_directory(path)]


def find_images(directory: Path) -> list[Path]:
    return [
        *(find_images(path) if path.is_dir() else [path])
        for path in list_entries(directory)
        if (_is_data_directory(path) if path.is_dir() else path.suffix.lower() in IMAGE_SUFFIXES)
    ]


def get_natural_sort_key(name: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def infer_split(name: str) -> str | None:
    """Return the one split that a name such as `train_images`, `valLabels` or `testset` has."""
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))
    stems = (re.sub(r"(data|set|split|label|image|img|list|file)s?", "", word) for word in words)
    splits = {SPLIT_ALIASES[stem] for stem in stems if stem in SPLIT_ALIASES}
    return splits.pop() if len(splits) == 1 else None


def _is_data_directory(path: Path) -> bool:
    return path.is_dir() and not _links_to_ancestor(path) and not _holds_only_runs(path)


def _links_to_ancestor(path: Path) -> bool:
    return (path.is_symlink() or path.is_junction()) and any(
        parent.resolve().is_relative_to(path.resolve()) for parent in path.absolute().parents
    )


def _holds_only_runs(directory: Path) -> bool:
    """Whether `directory` is a run of dac, or holds runs and no images."""
    manifest = directory / "run.json"
    if manifest.is_file() and b'"format_version"' in manifest.read_bytes():
        return True
    if any(path.suffix.lower() in IMAGE_SUFFIXES for path in directory.iterdir()):
        return False
    children = [path for path in directory.glob("[!.]*/") if not _links_to_ancestor(path)]
    return bool(children) and all(map(_holds_only_runs, children))
