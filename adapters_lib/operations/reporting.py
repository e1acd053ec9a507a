"""`dac report`, and the table of a training command with several runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from adapters_lib.registry import get_recipe
from adapters_lib.reports import table_formats
from adapters_lib.reports.tables import Table, build_table
from adapters_lib.runner import files
from adapters_lib.runner.options import ReportOptions
from adapters_lib.runner.storage import Run
lazy from adapters_lib.reports.page import write_report


class Runs(list[Run]):
    """The runs of one command. Print it, or display it in a notebook, for their table."""

    def __str__(self) -> str:
        return table_formats.format_text(self._build_table())

    def _repr_html_(self) -> str:
        return table_formats.format_html(self._build_table())

    def _build_table(self) -> Table:
        methods, presets = ({r.manifest.config.get(n) for r in self} for n in ("method", "preset"))
        return _tabulate_runs(self, "method" if len(methods) > len(presets) == 1 else None)


def write_runs_report(options: ReportOptions) -> Path:
    path, runs = options.out.expanduser(), _open_runs(options.runs)
    suffix, suffixes = path.suffix.lower(), [".html", *table_formats.FILE_FORMATS]
    if path.is_dir() or suffix not in (".htm", *suffixes):
        raise ValueError(f"--out {path} must name a file that ends in {', '.join(suffixes)}.")
    table = _tabulate_runs(runs, options.pivot and options.pivot.replace("-", "_"))
    if suffix not in table_formats.FILE_FORMATS:
        has_summary = len(runs) > 1 or len(runs[0].evaluations) > 1
        return write_report(runs, path, table_formats.format_html(table) if has_summary else "")
    encode_table, marker = table_formats.FILE_FORMATS[suffix]
    files.check_replaceable(path, marker, "a report")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(path, encode_table(table))
    return path


def _open_runs(directories: Iterable[Path]) -> list[Run]:
    """Open each run once. A directory that is not a run stands for the runs in it."""
    runs: dict[Path, Run] = {}
    for directory in directories:
        is_run = (directory.expanduser() / "run.json").exists()
        children = [] if is_run else sorted(directory.expanduser().glob("*/run.json"))
        for run in map(Run.open, [path.parent for path in children] or [directory]):
            runs.setdefault(run.folder.resolve(), run)
    return list(runs.values())


def _tabulate_runs(runs: Sequence[Run], pivot: str | None) -> Table:
    return build_table([(run, get_recipe(run).config_class) for run in runs], pivot)
