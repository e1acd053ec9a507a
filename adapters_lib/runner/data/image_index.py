"""Finding the image that a cell of a label table names."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from adapters_lib.runner.data.discovery import IMAGE_SUFFIXES, find_images, infer_split


class ImageIndex:
    """The images under `root`, by relative path, file name, or name without the extension."""

    def __init__(self, root: Path) -> None:
        self.root, self.paths = root, find_images(root)
        self._paths_by_key: dict[str, list[Path]] = defaultdict(list)
        for path in self.paths:
            self._paths_by_key[_get_key(path.name)].append(path)

    def get_split(self, path: Path) -> str | None:
        """Return the split that the first or second directory under `root` is named for."""
        names = path.relative_to(self.root).parent.parts[:2]
        return next(filter(None, map(infer_split, names)), None)

    def find(self, cell: str) -> list[Path]:
        """Return the images that end in the path `cell`, or whose relative path `cell` ends in."""
        name = PureWindowsPath(cell)  # which accepts both separators
        directories = [part.casefold() for part in reversed(name.parent.parts) if part != ".."]

        def matches(path: Path) -> bool:
            parts = reversed(path.relative_to(self.root).parent.parts)
            pairs = zip(parts, directories, strict=False)
            return all(_normalize(part).casefold() == expected for part, expected in pairs)

        return [path for path in self._paths_by_key.get(_get_key(name.name), ()) if matches(path)]

    def resolve(self, cell: str, table_directory: Path, split: str | None) -> list[Path]:
        """Narrow `find(cell)` by each preference that any of its candidates meets."""
        name, paths = PureWindowsPath(cell), self.find(cell)
        for is_preferred in (
            lambda path: path == table_directory / name.as_posix(),
            lambda path: path.is_relative_to(table_directory),
            lambda path: path.parent.name.casefold() == name.parent.name.casefold() != "",
            lambda path: split is not None and self.get_split(path) == split,
            lambda path: name.name in (_normalize(path.name), _normalize(path.stem)),
        ):
            if len(paths) > 1:
                paths = [*filter(is_preferred, paths)] or paths
        return paths


def _normalize(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _get_key(file_name: str) -> str:
    """Drop the extension, the case, and the zeros that a spreadsheet or pandas changes in an id."""
    stem, dot, extension = _normalize(file_name).casefold().rpartition(".")
    stem = stem if dot + extension in IMAGE_SUFFIXES else stem + dot + extension
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", stem)
