"""Labelled images from CSV or TSV tables, as Kaggle and Hugging Face give them."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from adapters_lib.runner.data.class_names import format_names, normalize_name
from adapters_lib.runner.data.delimited import Rows, count_filled, read_rows
from adapters_lib.runner.data.discovery import (
    IMAGE_SUFFIXES,
    infer_split,
    list_entries,
    list_subdirectories,
)
from adapters_lib.runner.data.image_files import DataError
from adapters_lib.runner.data.image_index import ImageIndex

type Listing = list[tuple[Path, str]]  # (image, class name)

TABLE_SUFFIXES = (".csv", ".tsv")
_FILE_HEADING = re.compile(r"(image|img|photo)?(file)?(name|path|id)?s?")
_LABEL_HEADING = re.compile(r"(label|class|category|target|species|breed|y)(s|name|id|index|idx)?")
_SPLIT_HEADING = re.compile(r"(data)?(split|set|subset|partition|usage)")
_MISSING_LABEL = re.compile(r"|#?N/A|NaN|#[A-Z/0]+[!?]", re.IGNORECASE)  # as in #REF! and #NAME?
_MAX_TITLE_ROWS = 20


class NotLabelTableError(DataError):
    """The file is not text, or no column of it names the images."""


class _Entry(NamedTuple):
    path: Path
    label: str
    split: str | None
    location: str


def find_tables(root: Path) -> list[Path]:
    """List the tables in `root` and one level below it, without Kaggle's sample submissions."""
    return [
        path
        for directory in (root, *list_subdirectories(root))
        for path in list_entries(directory)
        if path.suffix.lower() in TABLE_SUFFIXES
        and not re.search(r"submission|^~\$", path.name, re.IGNORECASE)  # ~$ is Excel's lock
    ]


def read_tables(root: Path, tables: Sequence[Path]) -> dict[str, Listing]:
    """Return each split's images under `root`. Tables that name no image are skipped."""
    index, errors = ImageIndex(root), []
    entries: list[_Entry] = []
    for table in tables:
        try:
            entries += _read_entries(table, index)
        except NotLabelTableError as error:
            if infer_split(table.stem) == "train" or table.stem == "metadata":
                raise
            errors.append(error)
    if not entries:
        raise errors[0] if errors else DataError("its tables hold no labels. Add a label column")
    _check_labels(entries)
    labelled, assigned = {e.path for e in entries}, {e.path for e in entries if e.split}
    labels: dict[str, dict[Path, str]] = defaultdict(dict)
    for path, label, split, _ in entries:
        if split or path not in assigned:
            labels[split or "train"][path] = label
    if unlabelled := [path for path in index.paths if path not in labelled]:
        reasons = "".join(f" {str(error).rstrip('.')}." for error in errors)
        warnings.warn(
            f"{len(unlabelled)} images have no label and are not used, such as {unlabelled[0]}."
            + reasons,
            stacklevel=2,
        )
    # In the order of the files, so that sorting a table does not change a split or a fingerprint.
    return {s: [(p, labels[s][p]) for p in index.paths if p in labels[s]] for s in labels}


def _read_entries(table: Path, index: ImageIndex) -> Iterator[_Entry]:
    try:
        rows = read_rows(table, lambda cell: bool(index.find(cell.strip())))
    except ValueError as error:
        raise NotLabelTableError(error) from None
    header, rows, file_column = _split_header(table, rows, index)
    columns = dict(enumerate(zip(*rows.values(), strict=True)))
    split_column = next(
        (i for i, name in enumerate(header) if _SPLIT_HEADING.fullmatch(normalize_name(name))), -1
    )
    others = {i: c for i, c in columns.items() if i not in (file_column, split_column)}
    table_split = infer_split(table.stem) or index.get_split(table)
    labels = _select_labels(table, header, others, table_split) or [""] * len(rows)

    for (line, row), label in zip(rows.items(), labels, strict=True):
        location, cell, split = f"{table}, line {line}", row[file_column], table_split
        if split_column >= 0 and not (split := infer_split(row[split_column])):
            raise DataError(
                f"{location}: the split {row[split_column]!r} is not train, val or test"
            )
        if len(paths := index.resolve(cell, table.parent, split)) != 1:
            raise DataError(
                f"{location}: {cell!r} matches both {paths[0]} and {paths[1]}. Write its path"
                if paths
                else f"{location}: no image under {index.root} is {cell!r}. Fix or remove the row"
            )
        split = split or index.get_split(paths[0])
        is_missing = _MISSING_LABEL.fullmatch(label)
        if split == "test" and (is_missing or label == "-1"):  # a competition's hidden labels
            continue
        if is_missing:
            raise DataError(f"{location}: {cell!r} has no label. Add one, or remove the row")
        yield _Entry(paths[0], _normalize_label(label), split, location)


def _split_header(table: Path, rows: Rows, index: ImageIndex) -> tuple[list[str], Rows, int]:
    """Return (headings, the rows below them, the index of the column that names images)."""
    first_rows = list(rows.items())[:_MAX_TITLE_ROWS]
    header_line, header = 0, [""] * len(first_rows[0][1] if rows else ())
    best_score = 0
    for line, row in first_rows:
        if any(index.find(cell) or Path(cell).suffix.lower() in IMAGE_SUFFIXES for cell in row):
            break
        names = [normalize_name(cell) for cell in row]
        is_known = any(_is_file_heading(n) or _LABEL_HEADING.fullmatch(n) for n in names)
        # A title has fewer cells than the header, and a row with a missing image has no heading.
        if (score := (count_filled(row) + is_known) * (count_filled(row) > 1)) > best_score:
            header_line, header, best_score = line, row, score
    body = {line: row for line, row in rows.items() if line > header_line and row != header}

    def rank_column(column: int) -> tuple[bool, int, bool]:
        """A column of row numbers can match ids as well as the column of ids does."""
        cells = {row[column] for row in body.values() if index.find(row[column])}
        has_file_heading = _is_file_heading(normalize_name(header[column]))
        return has_file_heading and bool(cells), len(cells), not all(map(str.isdecimal, cells))

    ranks = {column: rank_column(column) for column in range(len(header))}
    file_column = max(ranks, key=ranks.__getitem__, default=None)
    if file_column is None or not ranks[file_column][1]:
        raise NotLabelTableError(
            f"No column of {table} names an image under {index.root}. Give it a column of file "
            "names and a column of labels"
        )
    # A row of one cell that names no image is a title or a note.
    body = {n: r for n, r in body.items() if count_filled(r) > 1 or index.find(r[file_column])}
    return header, body, file_column


def _is_file_heading(name: str) -> bool:
    return bool(name and _FILE_HEADING.fullmatch(name))


def _select_labels(
    table: Path, header: list[str], columns: dict[int, tuple[str, ...]], split: str | None
) -> Sequence[str]:
    """Return each row's label from `columns`, or () for a table that only lists test images."""
    named = {
        i: c for i, c in columns.items() if _LABEL_HEADING.fullmatch(normalize_name(header[i]))
    }
    if not named:
        if one_hot_labels := _decode_one_hot(header, columns):
            return one_hot_labels
        candidates = {i: c for i, c in columns.items() if any(c) and not _has_fractions(c)}
        repeating = {i: c for i, c in candidates.items() if len(set(c)) < len(c)}  # not row numbers
        named = repeating or candidates
    # Columns such as class_id and class_name give the same classes. The names are readable.
    combinations = set(zip(*named.values(), strict=True))
    if named and all(len(set(column)) == len(combinations) for column in named.values()):
        return min(named.values(), key=lambda column: all(map(str.isdecimal, column)))
    for column_index, column in named.items():
        if normalize_name(header[column_index]) == "label":
            return column
    if split == "test":
        return ()
    if not (names := format_names([header[i] or f"column {i + 1}" for i in named])):
        raise DataError(f"{table} has no column of labels. Add one, with the heading 'label'")
    raise DataError(f"cannot choose the labels of {table} from {names}. Head their column 'label'")


def _has_fractions(column: Sequence[str]) -> bool:
    return any(re.fullmatch(r"-?\d+[.,]\d+", _normalize_label(cell)) for cell in column)


def _decode_one_hot(header: list[str], columns: dict[int, tuple[str, ...]]) -> list[str]:
    flags = {header[i]: [*map(_normalize_label, column)] for i, column in columns.items()}
    flags = {name: column for name, column in flags.items() if name and set(column) <= {"0", "1"}}
    rows = list(zip(*flags.values(), strict=True))
    if len(flags) < 2 or any(row.count("1") != 1 for row in rows):
        return []
    return [[*flags][row.index("1")] for row in rows]


def _normalize_label(label: str) -> str:
    """Collapse whitespace, and drop the decimals or exponent that a program adds to an integer."""
    if re.fullmatch(r"\d(\.\d+)?[eE]\+\d+", label):
        return f"{float(label):.15g}"
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", " ".join(label.split()))


def _check_labels(entries: Sequence[_Entry]) -> None:
    by_path: dict[Path, _Entry] = {}
    by_spelling: dict[str, _Entry] = {}
    for entry in entries:
        if (first := by_path.setdefault(entry.path, entry)).label != entry.label:
            raise DataError(
                f"{entry.path.name} is {first.label!r} in {first.location} and {entry.label!r} in "
                f"{entry.location}. Give each image one label"
            )
        first = by_spelling.setdefault(entry.label.casefold(), entry)
        if first.label != entry.label and len(entry.label) > 1:  # a and A can be two classes
            raise DataError(
                f"{first.location} has {first.label!r} and {entry.location} has {entry.label!r}. "
                "Spell each label one way"
            )
