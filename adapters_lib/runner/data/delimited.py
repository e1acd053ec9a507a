"""Splitting delimited text into rows, as any spreadsheet saves it."""

import csv
import io
import unicodedata
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from adapters_lib.runner.data.image_files import DataError
from adapters_lib.runner.files import read_text

type Rows = dict[int, list[str]]  # cells, by line number

_DELIMITERS = "\t;,|"
_SAMPLE_ROW_COUNT = 200


def read_rows(path: Path, is_key: Callable[[str], bool]) -> Rows:
    """Return the non-empty rows, padded to one width.

    The delimiter is the one that gives the most rows with a cell that `is_key`, and another cell.
    """
    text = unicodedata.normalize("NFC", read_text(path))

    def count_keyed_rows(delimiter: str) -> int:
        rows = islice(_parse(text, delimiter), _SAMPLE_ROW_COUNT)
        return sum(count_filled(row) > 1 and any(map(is_key, row)) for row in rows)

    try:
        reader = _parse(text, max(_DELIMITERS, key=count_keyed_rows))
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise DataError(f"{path} is not a table: {error}. Check its quotes") from None
    width = max((len(row) for _, row in rows), default=0)
    return {line: row + [""] * (width - len(row)) for line, row in rows if any(row)}


def count_filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _parse(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
