"""Labelled images from class directories, label tables or a CoOp split file."""

import unicodedata
import warnings
from pathlib import Path

from adapters_lib.runner.data import label_tables
from adapters_lib.runner.data.discovery import (
    SPLIT_ALIASES,
    find_images,
    infer_split,
    list_subdirectories,
)
from adapters_lib.runner.data.image_files import DataError
from adapters_lib.runner.data.image_index import ImageIndex
from adapters_lib.runner.data.split import Entry, SourceData
from adapters_lib.runner.files import read_json
from adapters_lib.runner.options import TableOptions


def read_directory(root: Path, options: TableOptions) -> SourceData:
    if split_files := sorted(root.glob("split_zhou_*.json")):
        return read_coop(split_files[0])
    directories, tables = list_subdirectories(root), label_tables.find_tables(root)
    if (
        len(directories) == 1
        and directories[0].name.lower() not in SPLIT_ALIASES
        and _contains_splits(directories[0])
        and not any(table.parent == root for table in tables)
    ):
        return read_directory(directories[0], options)  # the top-level directory of an archive
    listed, errors = _list_class_directories(root)
    if errors and not tables:
        raise DataError(errors[0])
    if not tables:
        return SourceData.from_entries(listed)
    # A split's only subdirectory, such as val/images, is not a class.
    names_by_split = [{e.label for e in listed if e.split == s} for s in {e.split for e in listed}]
    classes = {*names for names in names_by_split if len(names) > 1}
    try:
        entries, readings = label_tables.read_tables(index := ImageIndex(root), tables, options)
    except DataError as error:
        is_label_table = not isinstance(error, label_tables.NotLabelTableError)
        if errors or not classes or options.has_columns():
            raise DataError(
                f"{errors[0]}. {error}" if errors and not is_label_table else error
            ) from None
        if is_label_table:
            warnings.warn(
                f"The directories are the classes; a table is unused: {error}.", stacklevel=2
            )
        return SourceData.from_entries(listed)
    prefers_tables = bool(errors or options.label_column) or tables[0].stem == "metadata"
    entries = _add_directories(entries, [e for e in listed if e.label in classes], prefers_tables)
    return label_tables.merge_entries(index, entries, readings)


def is_unlabelled(root: Path) -> bool:
    return root.is_dir() and not list_subdirectories(root) and not label_tables.find_tables(root)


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
    if not (roots := [root for root in candidates if (root / first_image).is_file()]):
        raise DataError(f"{first_image} is not under {path.parent}. Put the image directory there")
    ordered = sorted({(y, name) for split in rows.values() for _, y, name in split})
    entries = [Entry(roots[0] / file, name, s) for s in rows for file, _, name in rows[s]]
    return SourceData.from_entries(entries, [name for _, name in ordered])


def _add_directories(rows: list[Entry], listed: list[Entry], prefers_tables: bool) -> list[Entry]:
    """Combine the `rows` of tables with the images `listed` in class directories."""
    by_path = {entry.path: entry for entry in listed}
    shared = [row for row in rows if row.label and row.path in by_path]
    pairs = {(row.label, by_path[row.path].label) for row in shared}
    is_conflict = any(len(set(column)) < len(pairs) for column in zip(*pairs, strict=True))
    if is_conflict and not prefers_tables:  # the table may hold a model's predictions
        raise DataError(
            f"its directories and {shared[0].location.rpartition(',')[0]} give different classes. "
            "Pass --label-column to use the table, or move it out to use the directories"
        )
    new_splits = {row.split for row in shared if not by_path[row.path].split}
    if (
        is_conflict
        or {"train"} < new_splits - {None}
        or (prefers_tables and len(shared) >= len(listed))
    ):
        return rows
    names = dict(pairs)
    return [*listed, *(row._replace(label=names.get(row.label, row.label)) for row in rows)]


def _list_class_directories(root: Path) -> tuple[list[Entry], list[str]]:
    """Return the images in class directories, and the errors in that layout."""
    has_splits, directories = _contains_splits(root), list_subdirectories(root)
    if not has_splits and (error := _describe_unnamed_splits(directories)):
        return [], [error]
    entries: list[Entry] = []
    errors = []
    for directory in directories if has_splits else [root]:
        split = SPLIT_ALIASES.get(directory.name.lower()) if has_splits else None
        images = {path: find_images(path) for path in list_subdirectories(directory)}
        if has_splits and not split:
            errors += [
                f"{directory.name} is next to the splits but is not one. Name the splits train, "
                "val and test, and move anything else out; or if train is a class, flatten it"
            ] * any(images.values())
            continue
        if any(entry.split == split for entry in entries):
            errors.append(f"{directory.name} is its second {split} directory. Keep one")
        if not images:
            errors.append(
                f"{directory} has no class directories. Put each class's images in one, or add a "
                "CSV table of file names and labels"
            )
        for path, files in images.items():
            if not files:
                errors.append(f"the class directory {path} has no images. Add some, or remove it")
            # macOS stores accents as separate characters.
            entries += [Entry(f, unicodedata.normalize("NFC", path.name), split) for f in files]
    return entries, errors


def _describe_unnamed_splits(directories: list[Path]) -> str | None:
    """Return an error message if `directories`, which would be classes, are evidently splits."""
    children = {frozenset(p.name for p in list_subdirectories(d)) for d in directories}
    names = " and ".join(directory.name for directory in directories[:3])
    has_split_name = any(word in d.name.lower() for d in directories for word in ("train", "test"))
    if has_split_name and len(children) == 1 and len(children.pop()) > 1:
        return f"{names} look like splits, not classes. Name them train, val and test"
    exact_splits = {SPLIT_ALIASES.get(directory.name.lower()) for directory in directories}
    splits = {infer_split(directory.name) for directory in directories}
    if len(exact_splits - {None}) > 1 or (len(splits) > 1 and None not in splits):
        return (
            f"{names} hold images with no labels. Put each class in a directory within them, or "
            "add a CSV table of file names and labels"
        )
    return None


def _contains_splits(root: Path) -> bool:
    """A split has subdirectories, which distinguishes it from a class named "train"."""
    return any(
        path.name.lower() in SPLIT_ALIASES and list_subdirectories(path)
        for path in list_subdirectories(root)
    )
