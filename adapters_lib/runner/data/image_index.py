"""Finding the image that a cell of a label table names, in constant time."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from adapters_lib.runner.data.discovery import IMAGE_SUFFIXES, find_images, infer_split


class ImageIndex:
    """The images under `root`, by each suffix of their relative paths."""

    def __init__(self, root: Path) -> None:
        self.root, self.paths = root, find_images(root)
        # A key's first item is its scope: "" for any image, "/" for a whole relative path, or the
        # top-level directory that the image is in.
        self._paths_by_key: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for path in self.paths:
            parts = path.parts[len(root.parts) :]
            key = _parse_path("/".join(parts))
            suffixes = [(s, *key[i:]) for i in range(len(key)) for s in ("", *parts[:-1][:1])]
            for suffix in (("/", *key), *suffixes):
                self._paths_by_key[suffix].append(path)

    def get_split(self, path: Path) -> str | None:
        """Return the split that the first or second directory under `root` is named for."""
        return next(filter(None, map(infer_split, path.parts[len(self.root.parts) : -1][:2])), None)

    def find(self, cell: str, scope: str = "") -> list[Path]:
        """Return the images whose path ends in `cell`, or whose relative path `cell` ends in."""
        key = _parse_path(cell)
        keys = [(scope, *key), ("", *key), *(("/", *key[i:]) for i in range(len(key)))]
        return next(filter(None, map(self._paths_by_key.get, keys)), [])

    def resolve(self, cell: str, table: Path, split: str | None) -> list[Path]:
        """Return the images that `cell` can mean, in a row of `table` that belongs to `split`."""
        paths = self.find(cell, "" if table.parent == self.root else table.parent.name)
        relative_path = Path(cell.replace("\\", "/"))
        for is_meant in (
            lambda path: path == table.parent / relative_path,
            lambda path: split is not None and self.get_split(path) == split,
            lambda path: relative_path.name in (path.name, path.stem),
        ):
            paths = (len(paths) > 1 and [*filter(is_meant, paths)]) or paths
        return paths


def _parse_path(text: str) -> tuple[str, ...]:
    """Drop the extension, the case, and the zeros that a spreadsheet or pandas changes in an id."""
    *directories, name = re.split(r"[\\/]", unicodedata.normalize("NFC", text).casefold())
    stem, dot, extension = name.rpartition(".")
    name = re.sub(r"^0*(\d+)(\.0)?$", r"\1", stem if dot + extension in IMAGE_SUFFIXES else name)
    return (*(part for part in directories if part.strip(".")), name)
