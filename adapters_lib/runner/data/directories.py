"""Labelled images from class directories, label tables or a CoOp split file."""

import unicodedata
import warnings
from collections.abc import Mapping
from pathlib import Path

from adapters_lib.runner.data.discovery import (
    SPLIT_ALIASES,
    find_images,
    get_natural_sort_key,
    infer_split,
    list_subdirectories,
)
from adapters_lib.runner.data.image_files import DataError, ImageFiles
from adapters_lib.runner.data.label_tables import (
    Listing,
    NotLabelTableError,
    find_tables,
    read_tables,
)
from adapters_lib.runner.data.split import SourceData, Split
from adapters_lib.runner.files import read_json


def read_directory(root: Path) -> SourceData:
    if split_files := sorted(root.glob("split_zhou_*.json")):
        return read_coop(split_files[0])
    directories = list_subdirectories(root)
    if (
        len(directories) == 1
        and directories[0].name.lower() not in SPLIT_ALIASES
        and _contains_splits(directories[0])
        and not any(table.parent == root for table in find_tables(root))
    ):
        return read_directory(directories[0])  # the top-level directory of an archive
    if not (tables := find_tables(root)):
        return build_from_listings(_list_class_directories(root))
    try:
        listings = _list_class_directories(root)
    except DataError as layout_error:
        try:
            return build_from_listings(read_tables(root, tables))
        except NotLabelTableError as error:
            raise DataError(f"{layout_error}. {error}") from None
    has_classes = len({name for listing in listings.values() for _, name in listing}) > 1
    if has_classes and not any(_overrides_directories(root, table, listings) for table in tables):
        return build_from_listings(listings)
    return build_from_listings(read_tables(root, tables))


def _overrides_directories(root: Path, table: Path, listings: Mapping[str, Listing]) -> bool:
    """Whether `table` adds splits, or is a metadata file with other classes than the directories.

    Any other table with other classes is ambiguous: it may hold a model's predictions.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # it may list only some of the images
            table_listings = read_tables(root, [table])
    except NotLabelTableError:
        return False
    except DataError as error:
        warnings.warn(f"The directories are the classes; a table is unused: {error}.", stacklevel=2)
        return False
    directories = {path: name for listing in listings.values() for path, name in listing}
    pairs = {(directories.get(p), label) for rows in table_listings.values() for p, label in rows}
    if all(len(set(column)) == len(pairs) for column in zip(*pairs, strict=True)):
        return not set(table_listings) <= set(listings)
    if table.stem != "metadata":
        raise DataError(
            f"its directories and {table.name} give different classes. Pass the table as --data "
            "to use its labels, or move it out to use the directories"
        )
    return True


def _list_class_directories(root: Path) -> dict[str, Listing]:
    directories = list_subdirectories(root)
    if not _contains_splits(root):
        _check_not_splits(directories)
        return {"train": _list_labelled_images(root)}
    splits: dict[str, Path] = {}
    for directory in directories:
        split = SPLIT_ALIASES.get(directory.name.lower())
        if not split and any(map(find_images, list_subdirectories(directory))):
            raise DataError(
                f"{directory.name} is next to the splits but is not one. Name the splits train, "
                "val and test, and move anything else out; or if train is a class, flatten it"
            )
        if split and splits.setdefault(split, directory) != directory:
            raise DataError(f"it has both {splits[split].name} and {directory.name}. Keep one")
    return {split: _list_labelled_images(directory) for split, directory in splits.items()}


def is_unlabelled(root: Path) -> bool:
    return not list_subdirectories(root) and not find_tables(root)


def read_coop(path: Path) -> SourceData:
    """`{"train": [[file, label, class name], ...], "val": ..., "test": ...}`, beside the images."""
    content = read_json(path)
    try:
        rows = {s: [(Path(f), int(y), str(n)) for f, y, n in content[s]] for s in content}
        first_image = rows["train"][0][0]
    except TypeError, ValueError, LookupError:
        raise DataError(
            'it is not a CoOp split file, whose "train" lists [image, label, class name] rows'
        ) from None
    candidates = [path.parent, *path.parent.glob("*/"), *path.parent.glob("*/*/")]
    if not (
        roots := [directory for directory in candidates if (directory / first_image).is_file()]
    ):
        raise DataError(f"{first_image} is not under {path.parent}. Put the image directory there")
    ordered = sorted({(y, name) for split in rows.values() for _, y, name in split})
    listings = {
        s: [(roots[0] / f, n) for f, _, n in rows[s]] for s in SPLIT_ALIASES.values() if rows.get(s)
    }
    return build_from_listings(listings, [name for _, name in ordered])


def build_from_listings(
    listings: Mapping[str, Listing], classes: list[str] | None = None
) -> SourceData:
    names = {name for listing in listings.values() for _, name in listing}
    classes = classes or sorted(names, key=get_natural_sort_key)
    label_by_name = {name: label for label, name in enumerate(classes)}
    splits = {
        split: Split.from_images(
            ImageFiles([path for path, _ in listing]), [label_by_name[n] for _, n in listing]
        )
        for split, listing in listings.items()
    }
    return SourceData(classes, splits)


def _list_labelled_images(root: Path) -> Listing:
    listing = []
    for directory in list_subdirectories(root):
        if not (images := find_images(directory)):
            raise DataError(
                f"the class directory {directory} has no images. Add some, or remove it"
            )
        # macOS stores accents as separate characters.
        listing += [(image, unicodedata.normalize("NFC", directory.name)) for image in images]
    if not listing:
        raise DataError(
            f"{root} has no class directories. Put each class's images in one, or add a "
            "CSV table of file names and labels"
        )
    return listing


def _check_not_splits(directories: list[Path]) -> None:
    child_name_sets = {
        frozenset(part.name for part in list_subdirectories(directory)) for directory in directories
    }
    has_split_name = any(
        word in directory.name.lower() for directory in directories for word in ("train", "test")
    )
    if has_split_name and len(child_name_sets) == 1 and len(child_name_sets.pop()) > 1:
        names = " and ".join(directory.name for directory in directories[:3])
        raise DataError(f"{names} look like splits, not classes. Name them train, val and test")
    exact_splits = {SPLIT_ALIASES.get(directory.name.lower()) for directory in directories}
    splits = {infer_split(directory.name) for directory in directories}
    if len(exact_splits - {None}) > 1 or (len(splits) > 1 and None not in splits):
        names = " and ".join(d.name for d in directories if infer_split(d.name))
        raise DataError(
            f"{names} hold images with no labels. Put each class in a directory within them, or "
            "add a CSV table of file names and labels"
        )


def _contains_splits(root: Path) -> bool:
    """A split has subdirectories, which distinguishes it from a class named "train"."""
    return any(
        path.name.lower() in SPLIT_ALIASES and list_subdirectories(path)
        for path in list_subdirectories(root)
    )
