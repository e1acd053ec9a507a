"""Reading, comparing and formatting class names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from adapters_lib.runner.data.delimited import count_filled, read_rows
from adapters_lib.runner.data.discovery import get_natural_sort_key
from adapters_lib.runner.files import read_text

DIGIT_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_NAME_HEADINGS = ("name", "classname")
_ROW_REMEDY = "Write one `directory,name` row for each class"


def read_class_names(path: Path | None, classes: list[str]) -> list[str]:
    """Return the name of each of `classes`, from `directory,name` rows or one name per line."""
    if path is None:
        return classes
    path = path.expanduser()
    names = _read_pairs(path, classes) or match_names(path, read_name_list(path), classes)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path} repeats {format_names(repeated)}. Give each class its own name.")
    return names


def read_name_list(path: Path) -> list[str]:
    """Read one name per line, without the quotes and empty cells that a spreadsheet adds."""
    lines = unicodedata.normalize("NFC", read_text(path)).splitlines()
    cells = (" ".join(line.split()).strip(",; ") for line in lines)
    return [c[1:-1].replace('""', '"') if re.fullmatch('".+"', c) else c for c in cells if c]


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def format_names(names: Sequence[str], limit: int = 8) -> str:
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def _read_pairs(path: Path, classes: list[str]) -> list[str]:
    """Return [] unless a column names most of the classes. Rows of other classes are ignored."""

    def get_key(name: str) -> str:  # a spreadsheet drops leading zeros
        return name.lstrip("0") or "0" if name.isdecimal() else normalize_name(name)

    by_key = {get_key(name): name for name in classes} | {name: name for name in classes}

    def find_class(cell: str) -> str | None:
        return by_key.get(cell.strip(), by_key.get(get_key(cell.strip())))

    rows = read_rows(path, lambda cell: find_class(cell) is not None)
    rows = {line: row for line, row in rows.items() if count_filled(row) > 1}
    counts = [len({*map(find_class, c)} - {None}) for c in zip(*rows.values(), strict=True)]
    if 2 * max(counts, default=0) < max(len(classes), 3):
        return []
    column = counts.index(max(counts))
    header = map(normalize_name, next(iter(rows.values())))
    name_columns = [i for i, text in enumerate(header) if text in _NAME_HEADINGS and i != column]
    names: dict[str, str] = {}
    for line, row in rows.items():
        if (directory := find_class(row[column])) is None:
            continue
        cells = [row[i] for i in name_columns or range(len(row)) if i != column and row[i]]
        name, *extra = [" ".join(cell.split()) for cell in cells] or [directory]
        if extra or names.setdefault(directory, name) != name:
            raise ValueError(
                f"{path}, line {line}: {directory} has more than one name. {_ROW_REMEDY}, with "
                "quotes around a name that has a comma."
            )
    if missing := [name for name in classes if name not in names]:
        raise ValueError(f"{path} has no row for {format_names(missing)}. {_ROW_REMEDY}.")
    return [names[name] for name in classes]


def match_names(source: Path | str, names: list[str], classes: list[str]) -> list[str]:
    """Pair by name where possible, and by position if nothing contradicts that."""
    if len(names) != len(classes):
        raise ValueError(
            f"{source} has {len(names)} names for {len(classes)} classes. Write one per line, "
            f"with no heading, or `directory,name` rows, for {format_names(classes)}."
        )
    line_by_label: dict[int, int] = {}
    for is_match in (str.__eq__, _is_same_name, _contains_name):
        line_by_label |= _find_unique_matches(classes, names, line_by_label, is_match)
    labels = [label for label in range(len(classes)) if label not in line_by_label]
    lines = sorted(set(range(len(names))) - set(line_by_label.values()))
    unmatched = [classes[label] for label in labels]
    is_reordered = any(label != line for label, line in line_by_label.items())
    if len(labels) > 1 and (is_reordered or _depends_on_case(unmatched)):
        raise ValueError(
            f"{source} does not show which names belong to {format_names(unmatched)}, because "
            f"its order may differ from theirs. {_ROW_REMEDY}."
        )
    line_by_label |= zip(labels, lines, strict=True)
    return [names[line_by_label[label]] for label in range(len(classes))]


def _find_unique_matches(
    classes: list[str],
    names: list[str],
    matched: dict[int, int],
    is_match: Callable[[str, str], bool],
) -> dict[int, int]:
    """Return {label: line} for the pairs outside `matched` in which neither has another match."""
    lines = sorted(set(range(len(names))) - set(matched.values()))
    pairs = [
        (label, line)
        for label, directory in enumerate(classes)
        if label not in matched and not directory.isdecimal()
        for line in lines
        if is_match(directory, names[line])
    ]
    label_counts, line_counts = Counter(p[0] for p in pairs), Counter(p[1] for p in pairs)
    return {label: line for label, line in pairs if label_counts[label] == line_counts[line] == 1}


def _is_same_name(directory: str, name: str) -> bool:
    return normalize_name(directory) == normalize_name(name)


def _contains_name(directory: str, name: str) -> bool:
    """Whether the words of one are among the other's, as in `bees` and `honey bee`."""
    shorter, longer = sorted(map(_get_words, (directory, name)), key=len)
    return any(len(word) > 2 for word in shorter) and shorter <= longer


@cache
def _get_words(name: str) -> frozenset[str]:
    return frozenset(word.removesuffix("s") for word in re.findall(r"[^\W_]+", name.casefold()))


def _depends_on_case(classes: list[str]) -> bool:
    """Whether file managers, which ignore case, list sorted `classes` in another order."""
    is_sorted = classes == sorted(classes, key=get_natural_sort_key)
    return is_sorted and classes != sorted(classes, key=lambda c: get_natural_sort_key(c.lower()))
