"""A `Table` as text, HTML, Markdown, LaTeX, CSV or JSON."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from statistics import mean, stdev
from typing import Any, NamedTuple

from adapters_lib.reports.tables import SETTING_KEYS, UPDATE_KEYS, Group, Table
from adapters_lib.runner import files, results
from adapters_lib.runner.terminal import escape_controls
from dac.evaluation.markup import encode_csv, format_html_table

_MARKDOWN_MARKER, _LATEX_MARKER = "<!-- dac report -->", "% dac report"
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they are arguments
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"},
    }
)


class _Grid(NamedTuple):
    """Cells for people to read. A heading is (the pivot's value or "", the column's name)."""

    headings: list[tuple[str, str]]
    rows: list[list[str]]
    notes: list[str]

    @property
    def flat_headings(self) -> list[str]:
        return [" ".join(heading).strip() for heading in self.headings]


def format_text(table: Table) -> str:
    grid = _build_grid(table)
    rows = [grid.flat_headings, *grid.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
    return "\n".join([*lines, "", *grid.notes])


def format_html(table: Table) -> str:
    grid = _build_grid(table)
    return format_html_table(grid.flat_headings, grid.rows, grid.notes)


def _format_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", _escape_markdown, text)

    grid = _build_grid(table)
    rows = [grid.flat_headings, ["---"] * len(grid.headings), *grid.rows]
    lines = "\n".join(f"| {' | '.join(map(escape, row))} |" for row in rows)
    return "\n\n".join([lines, *map(escape, grid.notes), _MARKDOWN_MARKER]) + "\n"


def _escape_markdown(match: re.Match[str]) -> str:
    # Some renderers ignore a backslash before HTML.
    return {"<": "&lt;", ">": "&gt;", "&": "&amp;"}.get(match[0], f"\\{match[0]}")


def _format_latex(table: Table) -> str:
    def escape(text: str) -> str:
        return text.translate(_LATEX_ESCAPES)

    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(map(escape, cells)) + r" \\"

    grid = _build_grid(table)
    spans = ((label, len([*items])) for label, items in groupby(h[0] for h in grid.headings))
    top_row = " & ".join(rf"\multicolumn{{{n}}}{{c}}{{{escape(label)}}}" for label, n in spans)
    lines = [
        _LATEX_MARKER,
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape(' '.join(grid.notes))}}}",
        rf"\begin{{tabular}}{{{'l' * len(grid.headings)}}}",
        r"\hline",
        *([top_row + r" \\"] if table.pivot else []),
        format_row([name for _, name in grid.headings]),
        r"\hline",
        *map(format_row, grid.rows),
        r"\hline",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _list_records(table: Table) -> list[dict[str, Any]]:
    """Return the rows with equal keys, and with accuracies as unrounded fractions."""
    records = []
    for row in table.rows:
        record = {name: next(iter(row.values())).keys.get(name) for name in table.columns}
        for value, group in row.items():
            prefix = f"{_format_value(table.pivot, value)}_" if table.pivot else ""
            fields = {name: group.keys.get(name) for name in table.tied_keys}
            fields["run_count"] = len(group.runs)
            for name, values in group.values.items():
                fields[f"{name}_accuracy_mean"] = mean(values)
                fields[f"{name}_accuracy_std"] = stdev(values) if len(values) > 1 else None
            fields["seeds"] = " ".join(str(run.manifest.config["seed"]) for run in group.runs)
            fields["runs"] = "; ".join(str(run.folder) for run in group.runs)
            fields["warnings"] = " ".join(group.warnings)
            record |= {prefix + name: field for name, field in fields.items()}
        records.append(record)
    names = dict.fromkeys(*record for record in records)
    return [{name: record.get(name) for name in names} for record in records]


def _encode_csv(table: Table) -> bytes:
    records = _list_records(table)
    return encode_csv(list(records[0]), [list(record.values()) for record in records])


def _build_grid(table: Table) -> _Grid:
    groups = table.groups
    settings = [name for name in (*UPDATE_KEYS, *SETTING_KEYS) if name in table.columns]
    constant = [name for name in settings if len({g.keys.get(name) for g in groups}) == 1]
    columns = [name for name in table.columns if name not in constant]
    measures = list(dict.fromkeys(*group.values for group in groups))
    by_value = {value: group for row in table.rows for value, group in row.items()}
    labels = {v: _format_value(table.pivot, v) if table.pivot else "" for v in by_value}
    counts = {len(group.runs) for group in groups}
    names = measures if table.pivot and len(counts) == 1 else [*measures, "runs"]
    numbers = {w: n for n, w in enumerate(dict.fromkeys(*g.warnings for g in groups), 1)}
    names = [*names, "warnings"] if numbers else names

    def format_cell(group: Group | None, name: str) -> str:
        if group and name == "runs":
            return str(len(group.runs))
        if group and name == "warnings":
            return " ".join(f"({numbers[warning]})" for warning in group.warnings) or "-"
        if not (values := group and group.values.get(name)):
            return "-"
        spread = f" ± {100 * stdev(values):.2f}" if len(values) > 1 else ""
        return f"{100 * mean(values):.2f}{spread}"

    rows = [
        [_format_value(name, next(iter(row.values())).keys.get(name)) for name in columns]
        + [format_cell(row.get(value), name) for value in labels for name in names]
        for row in table.rows
    ]
    spread = ", as mean ± sample standard deviation over seeds" if max(counts) > 1 else ""
    notes = [f"Accuracy in percent{spread}."]
    if "runs" not in names:
        notes.append(f"Runs per cell: {max(counts)}.")
    for verb, keys in ("Trained", UPDATE_KEYS), ("Measured", SETTING_KEYS):
        if text := _format_keys(groups[0], [name for name in constant if name in keys]):
            notes.append(f"{verb} with {text}.")
    for value, group in by_value.items():
        if text := _format_keys(group, table.tied_keys):
            notes.append(f"For {table.pivot} {labels[value]}: {text}.")
    if any(group.keys.get("adapter") == "system" for group in groups):
        notes.append("The system is robust on an image unless it is wrong and not rejected.")
    notes += [f"({number}) Warning: {text}" for text, number in numbers.items()]
    headings = [("", name) for name in columns] + [(v, n) for v in labels.values() for n in names]
    return _Grid(headings, rows, [*map(escape_controls, notes)])


def _format_keys(group: Group, names: Sequence[str]) -> str:
    keys = group.keys
    return ", ".join(
        f"{name} = {_format_value(name, keys[name])}" for name in names if name in keys
    )


def _format_value(name: str | None, value: Any) -> str:
    if isinstance(value, float):
        return (
            results.format_eps(value) if name in ("eps", "test_eps") and value < 1 else f"{value:g}"
        )
    return "-" if value is None else escape_controls(str(value))


# By suffix: (the encoder, bytes that show an existing file to be such a table).
FILE_FORMATS: frozendict[str, tuple[Callable[[Table], bytes], bytes]] = frozendict(
    {
        ".csv": (_encode_csv, b"run_count"),
        ".md": (lambda t: _format_markdown(t).encode(errors="replace"), _MARKDOWN_MARKER.encode()),
        ".tex": (lambda t: _format_latex(t).encode(errors="replace"), _LATEX_MARKER.encode()),
        ".json": (lambda t: f"{files.to_json(_list_records(t))}\n".encode(), b'run_count":'),
    }
)
