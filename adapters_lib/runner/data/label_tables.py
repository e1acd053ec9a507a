"""Labels and splits from CSV or TSV tables, as Kaggle and Hugging Face give them."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice, takewhile
from pathlib import Path

from adapters_lib.runner.data import discovery, table_columns
from adapters_lib.runner.data.delimited import read_rows
from adapters_lib.runner.data.image_files import DataError
from adapters_lib.runner.data.image_index import ImageIndex
from adapters_lib.runner.data.split import Entry, SourceData
from adapters_lib.runner.options import TableOptions

TABLE_SUFFIXES = (".csv", ".tsv")
# What pandas, R, databases and spreadsheets write for no value, as in #REF! and #NAME?.
_MISSING_LABEL = re.compile(r"|NA|<NA>|\\N|(?i:#?N/A|NaN|NULL|#[A-Z/0]+[!?])")
_KNOWN_HEADING = f"id|name|{table_columns.IMAGE_HEADING}|{table_columns.LABEL_HEADING}"
_HELD_OUT_NAME = re.compile(r"(?i)(?!.*train).*(test|val(?!u)|dev(?!i)|h[oe]ld.?out).*")
_MAX_TITLE_ROWS = 20


class NotLabelTableError(DataError):
    """The file is not text, or no column of it names the images."""


def find_tables(root: Path) -> list[Path]:
    """List the tables in `root` and one level below it, without Kaggle's sample submissions."""
    return [
        path
        for directory in (root, *discovery.list_subdirectories(root))
        for path in discovery.list_entries(directory)
        if path.suffix.lower() in TABLE_SUFFIXES
        and not re.search(r"submission|^~\$", path.name, re.IGNORECASE)  # ~$ is Excel's lock
    ]


def read_tables(
    index: ImageIndex, tables: Sequence[Path], options: TableOptions
) -> tuple[list[Entry], list[str]]:
    """Return the rows of `tables`, and a description of how each table was read."""
    entries: list[Entry] = []
    readings, unused_headings = [], set[str]()
    # Last, because a test table often has the other columns of a training table, and no labels.
    for table in sorted(tables, key=lambda table: discovery.infer_split(table.stem) == "test"):
        try:
            rows, reading = _read_table(table, index, options, unused_headings)
        except NotLabelTableError as error:
            # Such as a list of class names. A split's table must not be lost, though.
            if discovery.infer_split(table.stem) == "train" or table.stem == "metadata":
                raise
            rows, reading = [], str(error)
        has_no_split = len(tables) > 1 and any(
            row.label and not (row.split or index.get_split(row.path)) for row in rows
        )
        if has_no_split and _HELD_OUT_NAME.fullmatch(table.stem):
            raise DataError(
                f"the name of {table} does not show its split. Rename it train, val or test, or "
                "add a column for --split-column"
            )
        entries += rows
        readings.append(reading)
    if not entries:
        raise NotLabelTableError(readings[0])
    return entries, readings


def merge_entries(index: ImageIndex, entries: Sequence[Entry], readings: list[str]) -> SourceData:
    """Join what `entries` say of each image. One table may give its label, another its split."""
    stated: dict[Path, set[str | None]] = defaultdict(set)
    for entry in entries:
        stated[entry.path] |= {entry.split} if entry.location and entry.split else set()
    # A table's split overrides the directory's. A class directory, such as test_tube, is no split.
    splits = {
        e.path: stated[e.path] or {index.get_split(e.path) if e.location else e.split}
        for e in reversed(entries)
    }
    # Competitions hide the labels of their test images as -1.
    is_class = any(entry.label == "-1" and "test" not in splits[entry.path] for entry in entries)
    labelled = _index_labels([e for e in entries if e.label and (is_class or e.label != "-1")])
    unassigned = [path for path in labelled if None in splits[path]]
    if unassigned and len({e.label for p, e in labelled.items() if "train" in splits[p]}) > 1:
        raise DataError(
            f"{unassigned[0]} is in no split, and other images are in train. Name its table or "
            "directory train, val or test, or add a column for --split-column"
        )
    if not labelled:
        raise DataError("its table has no column of labels. Add one, or pass --label-column")
    if unlabelled := [path for path in index.paths if path not in labelled]:
        warnings.warn(
            f"{len(unlabelled)} images have no label and are not used, such as {unlabelled[0]}.",
            stacklevel=2,
        )
    # In the order of the files, so that sorting a table does not change a split or a fingerprint.
    paths = filter(labelled.__contains__, index.paths)
    rows = [labelled[path]._replace(split=s) for path in paths for s in splits[path]]
    return SourceData.from_entries(rows, readings=readings)


def _read_table(
    table: Path, index: ImageIndex, options: TableOptions, unused_headings: set[str]
) -> tuple[list[Entry], str]:
    """`unused_headings` collects the columns that are not labels in the tables read so far."""
    table_split = discovery.infer_split(table.stem) or index.get_split(table)
    try:
        lines, columns = _split_columns(read_rows(table, index.find), index)
        image, label, split = table_columns.select_columns(columns, index, options, table_split)
    except DataError as error:
        raise DataError(f"in {table}, {error}") from None
    except ValueError as error:
        raise NotLabelTableError(error) from None
    if not image:
        raise NotLabelTableError(
            f"No column of {table} names an image under {index.root}. Give it a column of file "
            "names and a column of labels"
        )
    if table_split == "test" and label and label.heading in unused_headings:
        label = None
    unused_headings |= {c.heading for c in columns if label and c.heading and c != label}
    entries = []
    for row, (line, cell) in enumerate(zip(lines, image.cells, strict=True)):
        location = f"{table}, line {line}"
        row_split = discovery.infer_split(split.cells[row]) if split else table_split
        if split and not row_split:
            raise DataError(
                f"{location}: the split {split.cells[row]!r} in {split} is not train, val or test"
            )
        if len(paths := index.resolve(cell, table, row_split)) != 1:
            raise DataError(
                f"{location}: {cell!r} matches both {paths[0]} and {paths[1]}. Write its path"
                if paths
                else f"{location}: no image under {index.root} is {cell!r}. Fix or remove the row"
            )
        is_missing = _MISSING_LABEL.fullmatch(text := label.cells[row] if label else "")
        if is_missing and label and (row_split or index.get_split(paths[0])) != "test":
            raise DataError(
                f"{location}: {cell!r} has no label, only {text!r}. Add one, or remove the row; if "
                "that is a class, rename it"
            )
        text = "" if is_missing else table_columns.normalize_label(text)
        entries.append(Entry(paths[0], text, row_split, location))
    reading = f"images in {image}, labels in {label or 'no column'}"
    source = f"splits in {split}" if split else f"split {table_split or 'by directory, if any'}"
    return entries, f"Read {table}: {reading}, {source}"


def _split_columns(
    rows: dict[int, list[str]], index: ImageIndex
) -> tuple[list[int], list[table_columns.Column]]:
    """Return the line numbers and the columns of the rows below any titles and header."""

    def is_image_reference(cell: str) -> bool:
        return bool(index.find(cell)) or Path(cell).suffix.lower() in discovery.IMAGE_SUFFIXES

    def count_headings(line: int) -> int:
        """A title has one cell, and a row whose image is missing has no usual heading."""
        cells = [table_columns.Column(0, cell, ()) for cell in rows[line] if cell]
        return (len(cells) > 1) * (len(cells) + any(c.has_heading(_KNOWN_HEADING) for c in cells))

    preamble = takewhile(
        lambda n: not any(map(is_image_reference, rows[n])), islice(rows, _MAX_TITLE_ROWS)
    )
    header_line = max(filter(count_headings, preamble), key=count_headings, default=0)
    header = rows.get(header_line)
    # A row of one cell that names no image is a title or a note.
    body = {
        line: row
        for line, row in rows.items()
        if line > header_line and row != header
        if sum(map(bool, row)) > 1 or any(map(index.find, row))
    }
    return [*body], [
        table_columns.Column(position + 1, header[position] if header else "", cells)
        for position, cells in enumerate(zip(*body.values(), strict=True))
    ]


def _index_labels(entries: Sequence[Entry]) -> dict[Path, Entry]:
    by_path: dict[Path, Entry] = {}
    by_spelling: dict[str, Entry] = {}
    for entry in entries:
        if (first := by_path.setdefault(entry.path, entry)).label != entry.label:
            raise DataError(
                f"{entry.path.name} is {first.label!r} in {first.location} and {entry.label!r} in "
                f"{entry.location}. Give each image one label"
            )
        first = by_spelling.setdefault(entry.label.casefold(), entry)
        # a and A can be two classes, and so can two directories, which have no location.
        if first.label != entry.label and len(entry.label) > 1 and first.location:
            raise DataError(
                f"{first.location} has {first.label!r} and {entry.location} has {entry.label!r}. "
                "Spell each label one way"
            )
    return by_path
