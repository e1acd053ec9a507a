"""Reading, matching and formatting class names."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from adapters_lib.runner.data.delimited import read_rows
from adapters_lib.runner.data.discovery import get_natural_sort_key
from adapters_lib.runner.files import read_text

_ROW_REMEDY = "Write one `directory,name` row for each class"


def read_class_names(path: Path | None, classes: list[str]) -> list[str]:
    """Return the name of each of `classes`, from `directory,name` rows or one name per line."""
    if path is None:
        return classes
    path = path.expanduser()
    names = _read_pairs(path, classes) or pair_names(path, read_given_names([str(path)]), classes)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path} repeats {format_names(repeated)}. Give each class its own name.")
    return names


def read_given_names(values: Sequence[str]) -> list[str]:
    """Return the names of `--class-names`: several, or the lines of one text file."""
    if len(values) == 1:
        if not (path := Path(values[0]).expanduser()).is_file():
            raise ValueError(
                f"--class-names {values[0]!r} is not a file. Pass a text file with one name per "
                "line, or two or more names, separated by spaces."
            )
        # Without the empty cells and the quotes that a spreadsheet adds.
        lines = (" ".join(line.split()).strip(",; ") for line in read_text(path).splitlines())
        values = [s[1:-1].replace('""', '"') if re.fullmatch('".+"', s) else s for s in lines]
    if not (
        names := [" ".join(unicodedata.normalize("NFC", v).split()) for v in values if v.strip()]
    ):
        raise ValueError("--class-names has no names. Pass two or more.")
    return names


def find_outputs(classes: Sequence[str], name_lists: Sequence[Sequence[str]]) -> list[set[int]]:
    """Return the outputs that each of `classes` can mean. Each list names all outputs, in order.

    Case and separators are ignored only for a class that no list spells exactly.
    """
    exact: list[dict[str, set[int]]] = [defaultdict(set) for _ in name_lists]
    loose: dict[str, set[int]] = defaultdict(set)
    for outputs, names in zip(exact, name_lists, strict=True):
        for output, name in enumerate(names):
            outputs[name].add(output)
            loose[normalize_name(name)].add(output)
    return [next((o[n] for o in exact if n in o), loose[normalize_name(n)]) for n in classes]


def depends_on_sorting(classes: list[str]) -> bool:
    """Whether torchvision, timm and dac disagree on the order of directories with these names."""
    return not classes == sorted(classes) == sorted(classes, key=_get_caseless_sort_key)


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def format_names(names: Sequence[str], limit: int = 8) -> str:
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def pair_names(source: Path | str, names: list[str], classes: list[str]) -> list[str]:
    """Return one of `names` for each of `classes`: by name, or by position if that is certain."""
    if len(names) != len(classes):
        raise ValueError(
            f"{source} has {len(names)} names for {len(classes)} classes. Write one per line, "
            f"with no heading, or `directory,name` rows, for {format_names(classes)}."
        )
    labels, lines = [*range(len(classes))], [*range(len(names))]  # those not yet paired
    paired: dict[int, int] = {}
    for is_match in (str.__eq__, _is_same_name, _contains_name):
        named = (label for label in labels if not classes[label].isdecimal())
        pairs = [(y, line) for y in named for line in lines if is_match(classes[y], names[line])]
        label_counts, line_counts = Counter(p[0] for p in pairs), Counter(p[1] for p in pairs)
        paired |= {y: line for y, line in pairs if label_counts[y] == line_counts[line] == 1}
        labels, lines = sorted({*labels} - {*paired}), sorted({*lines} - {*paired.values()})
    rest = [classes[label] for label in labels]
    # File managers ignore case.
    depends_on_case = (
        sorted(rest, key=get_natural_sort_key) == rest != sorted(rest, key=_get_caseless_sort_key)
    )
    if len(rest) > 1 and (depends_on_case or any(y != line for y, line in paired.items())):
        raise ValueError(
            f"{source} does not show which names belong to {format_names(rest)}, because its "
            f"order may differ from theirs. {_ROW_REMEDY}."
        )
    return [names[line] for _, line in sorted([*paired.items(), *zip(labels, lines, strict=True)])]


def _read_pairs(path: Path, classes: list[str]) -> list[str]:
    """Return [] unless a column names most of the classes. Rows of other classes are ignored."""
    # A spreadsheet drops leading zeros.
    spellings = [classes, [re.sub(r"^0+(?=\d+$)", "", name) for name in classes]]
    keys = {*map(normalize_name, names) for names in spellings}
    rows = read_rows(
        path, lambda cell: normalize_name(cell.lstrip("0") or cell[:1]) in keys or cell in classes
    )
    rows = {line: row for line, row in rows.items() if sum(map(bool, row)) > 1}
    columns = [
        find_outputs(
            [c if c in classes else re.sub(r"^0+(?=\d+$)", "", c) for c in cells], spellings
        )
        for cells in zip(*rows.values(), strict=True)
    ]
    counts = [len({*labels for labels in column}) for column in columns]
    if 2 * max(counts, default=0) < max(len(classes), 3):
        return []
    column, header = counts.index(max(counts)), map(normalize_name, next(iter(rows.values())))
    name_columns = [i for i, h in enumerate(header) if h in ("name", "classname") and i != column]
    names: dict[int, str] = {}
    for (line, row), labels in zip(rows.items(), columns[column], strict=True):
        cells = [row[i] for i in name_columns or range(len(row)) if i != column and row[i]]
        for label in labels:
            name, *extra = [" ".join(cell.split()) for cell in cells] or [classes[label]]
            if extra or names.setdefault(label, name) != name:
                raise ValueError(
                    f"{path}, line {line}: {classes[label]} has more than one name. {_ROW_REMEDY}, "
                    "with quotes around a name that has a comma."
                )
    if missing := [name for label, name in enumerate(classes) if label not in names]:
        raise ValueError(f"{path} has no row for {format_names(missing)}. {_ROW_REMEDY}.")
    return [names[label] for label in range(len(classes))]


def _is_same_name(directory: str, name: str) -> bool:
    return normalize_name(directory) == normalize_name(name)


def _contains_name(directory: str, name: str) -> bool:
    """Whether the words of one are among the other's, as in `bees` and `honey bee`."""
    shorter, longer = sorted(map(_get_words, (directory, name)), key=len)
    return any(len(word) > 2 for word in shorter) and shorter <= longer


@cache
def _get_words(name: str) -> frozenset[str]:
    return frozenset(word.removesuffix("s") for word in re.findall(r"[^\W_]+", name.casefold()))


def _get_caseless_sort_key(name: str) -> tuple[list[object], str]:
    return get_natural_sort_key(name.lower())
