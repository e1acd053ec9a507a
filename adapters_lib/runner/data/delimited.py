"""Splitting delimited text into rows, as any spreadsheet saves it."""

import csv
import io
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from adapters_lib.runner.files import read_text

_SAMPLE_ROW_COUNT = 200


def read_rows(path: Path, is_key: Callable[[str], object]) -> dict[int, list[str]]:
    """Return the non-empty rows by line number, padded to one width.

    The delimiter is the one that separates a cell that `is_key` from another in the most rows.
    """
    text = unicodedata.normalize("NFC", read_text(path))

    def iter_rows(delimiter: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return ((reader.line_num, [cell.strip() for cell in row]) for row in reader)

    def count_keyed_rows(delimiter: str) -> int:
        rows = islice(iter_rows(delimiter), _SAMPLE_ROW_COUNT)
        return sum(sum(map(bool, row)) > 1 and any(map(is_key, row)) for _, row in rows)

    try:
        rows = dict(iter_rows(max("\t;,|", key=count_keyed_rows)))
    except csv.Error as error:
        raise ValueError(f"{path} is not a table: {error}. Check its quotes") from None
    width = max(map(len, rows.values()), default=0)
    return {line: row + [""] * (width - len(row)) for line, row in rows.items() if any(row)}
