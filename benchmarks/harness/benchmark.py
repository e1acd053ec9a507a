"""The base class of the benchmarks, and the table that each returns."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import tyro

from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.options import HardwareOptions
from adapters_lib.runner.options.base import parse_fraction

type Record = dict[str, Any]

Eps = Annotated[
    float,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="8/255",
        instance_from_str=lambda arguments: parse_fraction(arguments[0]),
        is_instance=lambda value: isinstance(value, float),
        str_from_instance=lambda value: [f"{value:g}"],
    ),
]


@dataclass(frozen=True)
class Table:
    """Prints as Markdown. `records` are the individual measurements that the cells summarise."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    records: list[Record] = field(default_factory=list)

    def __str__(self) -> str:
        lines = self.headings, ["---"] * len(self.headings), *self.rows
        grid = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        return f"{self.caption}\n\n{grid}".lstrip()


class Benchmark(HardwareOptions):
    """A subclass's fields are its command-line options."""

    @cached_property
    def context(self) -> ExecutionContext:
        return ExecutionContext.from_options(self)

    def check_data(self) -> None:
        """Raise ValueError if the data is unusable. The suite calls this before any `run`."""

    @abstractmethod
    def run(self) -> Table: ...


def group_records(records: list[Record], key: str) -> dict[str, list[Record]]:
    return {r[key]: [other for other in records if other[key] == r[key]] for r in records}


def compute_mean(records: list[Record], key: str) -> float:
    return float(np.mean([record[key] for record in records]))


def format_percentage(records: list[Record], key: str) -> str:
    """Format the mean of the fraction `key`, with its standard deviation if there are several."""
    values = [100 * record[key] for record in records]
    return f"{np.mean(values):.1f}" + (f" ± {np.std(values):.1f}" if len(values) > 1 else "")


def build_training_table(records: list[Record], reference: str, caption: str = "") -> Table:
    """Return one row per method, with speed-ups relative to the method `reference`."""
    groups = group_records(records, "method")
    rows = [
        [
            method,
            *(format_percentage(runs, key) for key in ("clean", "robust")),
            *(f"{compute_mean(runs, key):.1f}" for key in ("passes", "seconds")),
            f"{compute_mean(groups[reference], 'seconds') / compute_mean(runs, 'seconds'):.2f}x",
        ]
        for method, runs in groups.items()
    ]
    headings = ["Training", "Clean %", "Robust %", "Passes", "Seconds", "Speed-up"]
    return Table(headings, rows, caption, records)
