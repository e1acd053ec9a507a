"""Which columns of a label table hold the images, the labels and the splits.

A flag names a column. Without one, exactly one reading must be possible.
"""

import re
from collections.abc import Collection, Sequence
from itertools import islice
from typing import NamedTuple

from adapters_lib.runner.data.class_names import format_names, normalize_name
from adapters_lib.runner.data.discovery import infer_split
from adapters_lib.runner.data.image_files import DataError
from adapters_lib.runner.data.image_index import ImageIndex
from adapters_lib.runner.options import TableOptions

IMAGE_HEADING = r"((image|img|photo)(file)?|file|path)(name|path|id)?s?"
LABEL_HEADING = r"(label|class|category|target|species|breed)(s|name|id|index|idx)?"
_ROW_NUMBER_HEADING = r"|unnamed:0|index|idx|row|no\.?|#"
_SPLIT_HEADING = (
    r"(data)?(split|set|subset|partition|usage)(name|type|id)?"
    r"|train.*(test|val).*|(test|val).*train.*"
)
_SPLIT_NAME = r"(train|test|val|valid)(ing|ation)?(set|data|image)?"
_BOOLEANS = frozendict(
    {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
)


class Column(NamedTuple):
    """`number` counts from 1. `heading` is "" in a table without a header."""

    number: int
    heading: str
    cells: Sequence[str]

    def __str__(self) -> str:
        return f"column {self.number}" + (f" ({self.heading!r})" if self.heading else "")

    def has_heading(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, normalize_name(self.heading)))

    def is_numeric(self) -> bool:
        return all(normalize_label(cell).isdecimal() for cell in self.cells if cell)


def select_columns(
    columns: list[Column], index: ImageIndex, options: TableOptions, table_split: str | None
) -> tuple[Column | None, Column | None, Column | None]:
    """Return the (image, label, split) columns, each None if the table has none.

    `table_split` is the split that the table's name gives. A test table often has no labels.
    """
    if not any(index.find(cell) for column in columns for cell in column.cells):
        return None, None, None
    image = _find_column(columns, "image", options.image_column)
    label = _find_column(columns, "label", options.label_column, table_split == "test")
    split = _find_column(columns, "split", options.split_column, bool(table_split))
    image = image or _select_image_column([c for c in columns if c not in (label, split)], index)
    others = [column for column in columns if column not in (image, label, split)]
    if not label and (named := [column for column in others if column.has_heading(LABEL_HEADING)]):
        label = _select_one("label", [c for c in named if c.has_heading("label")] or named, named)
    if not label and (label := _decode_one_hot(others)):
        others = [column for column in others if column.heading not in label.cells]
    splits = {c.number: s for c in others if c != label and (s := _read_splits(c, bool(label)))}
    split = split or _select_one("split", splits.values())
    # Measurements and row numbers are not classes.
    others = [c for c in others if c.number not in splits and _can_be_labels(c.cells)]
    others = [column for column in others if len({*column.cells}) < len(column.cells)] or others
    if not (label or options.label_column or (table_split == "test" and len(others) > 1)):
        label = _select_one("label", others)
    return image, label, split and (_read_splits(split) or split)


def normalize_label(label: str) -> str:
    """Drop what a program adds: whitespace, an integer's decimals, and ImageNet's boxes."""
    if re.fullmatch(r"\d(\.\d+)?[eE]\+\d+", label):
        return f"{float(label):.15g}"
    return re.sub(
        r"^(?:(-?\d+)[.,]0{1,2}|(n\d{8})(?: \d+){4}.*)$", r"\1\2", " ".join(label.split())
    )


def _find_column(
    columns: list[Column], role: str, name: str | None, is_optional: bool = False
) -> Column | None:
    """Return the one column whose heading is `name`, or else whose number is."""
    matches = [c for c in columns if name and c.heading.casefold() == name.strip().casefold()]
    matches = matches or [column for column in columns if str(column.number) == name]
    if name and len(matches) != 1 and (matches or not is_optional):
        names = format_names([*map(str, columns)], limit=20)
        raise DataError(f"--{role}-column {name!r} must be the heading or number of one of {names}")
    return matches[0] if matches else None


def _select_one(
    role: str, candidates: Collection[Column], synonyms: Collection[Column] = ()
) -> Column | None:
    """Columns such as class_id and class_name partition the rows alike, so they are one reading."""
    for columns in filter(None, (synonyms, candidates)):
        row_count = len(set(zip(*(column.cells for column in columns), strict=True)))
        if all(len(set(c.cells)) == row_count for c in columns):
            return min(columns, key=Column.is_numeric)
    if candidates:
        raise _describe_ambiguity(role, candidates)
    return None


def _describe_ambiguity(role: str, candidates: Collection[Column]) -> DataError:
    names = format_names([*map(str, candidates)])
    return DataError(f"the {role}s could be in any of {names}. Pass --{role}-column")


def _select_image_column(columns: list[Column], index: ImageIndex) -> Column | None:
    """Any column of integers matches images that are named by number, so that alone is no proof."""
    columns = [column for column in columns if not column.has_heading(LABEL_HEADING)]
    counts = [sum(bool(index.find(cell)) for cell in set(column.cells)) for column in columns]
    candidates = [
        column
        for column, count in zip(columns, counts, strict=True)
        if 2 * count > max(counts) or (count and column.has_heading(IMAGE_HEADING))
    ]
    # Each test that any candidate passes rules out those that fail it. The order has no effect.
    passed = [
        [column for column in candidates if column.has_heading(IMAGE_HEADING)],
        [column for column in candidates if not column.has_heading(_ROW_NUMBER_HEADING)],
        [column for column in candidates if not column.is_numeric()],
    ]
    candidates = [c for c in candidates if all(c in p for p in passed if p)] or candidates
    # An id and a path can name the same images, and the path is then the more specific.
    first = max(candidates, key=lambda column: len("".join(column.cells)), default=None)
    if first and not all(
        set(index.find(cell)) <= set(index.find(other_cell))
        for other in candidates
        if other != first
        for cell, other_cell in islice(zip(first.cells, other.cells, strict=True), 1000)
    ):
        raise _describe_ambiguity("image", candidates)
    return first


def _read_splits(column: Column, has_labels: bool = True) -> Column | None:
    """Return `column` with a split's name in each cell, or None if it does not assign splits."""
    values = {normalize_name(normalize_label(cell)) for cell in set(column.cells)}
    if values <= set(_BOOLEANS) and column.has_heading(f"(is|in|for)?{_SPLIT_NAME}"):
        split = infer_split(re.sub(r"(?i)^(is|in|for)", "", column.heading)) or ""
        names = "test" if split == "train" else "train", split
        cells = [names[_BOOLEANS[normalize_label(cell).lower()]] for cell in column.cells]
        return column._replace(cells=cells)
    # A column of classes can have "train" among other values.
    others = {value for value in values if not re.fullmatch(_SPLIT_NAME, value)}
    has_names = len(values - others) > (0 if len(others) <= 2 * has_labels else 1)
    return column if has_names or column.has_heading(_SPLIT_HEADING) else None


def _can_be_labels(cells: Sequence[str]) -> bool:
    return any(cells) and not any(
        re.fullmatch(r"-?\d+[.,]\d+", normalize_label(cell)) for cell in set(cells)
    )


def _decode_one_hot(columns: list[Column]) -> Column | None:
    flags = [
        c for c in columns if c.heading and {*map(normalize_label, set(c.cells))} <= {"0", "1"}
    ]
    rows = zip(*(column.cells for column in flags), strict=True)
    names = [[c.heading for c, x in zip(flags, row, strict=True) if x[0] == "1"] for row in rows]
    if len(flags) < 2 or any(len(row) != 1 for row in names):
        return None
    heading = f"one-hot: {format_names([column.heading for column in flags])}"
    return Column(flags[0].number, heading, [row[0] for row in names])
