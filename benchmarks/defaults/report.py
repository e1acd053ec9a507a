"""The records file of the `defaults` benchmark, and its tables."""

import json
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks.defaults.methods import METHODS, REFERENCES
from benchmarks.defaults.tasks import TASKS
from benchmarks.harness.benchmark import (
    Record,
    Table,
    compute_mean,
    format_percentage,
    group_records,
)


def append_record(path: Path, record: Record) -> None:
    """Append one line in one write, so that several processes can share `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        file.write(f"{json.dumps(record)}\n".encode())


def read_records(path: Path) -> list[Record]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines]


def select_reference(task_records: list[Record]) -> str:
    """Return the more robust of PGD-10 and PGD-10 with a ramp."""
    runs = group_records([r for r in task_records if r["method"] in REFERENCES], "method")
    return max(runs, key=lambda method: compute_mean(runs[method], "robust"))


def format_report(records: list[Record]) -> str:
    """Format each task and method, and then each method's means over both groups of tasks."""
    ordered = sorted(
        records, key=lambda r: (list(TASKS).index(r["task"]), list(METHODS).index(r["method"]))
    )
    rows, comparisons = [], []
    for task, task_records in group_records(ordered, "task").items():
        runs_by_method = group_records(task_records, "method")
        reference = runs_by_method[select_reference(task_records)]
        for method, runs in runs_by_method.items():
            comparison: Record = {
                "group": "Held out" if TASKS[task].is_held_out else "Tuning",
                "method": method if method in REFERENCES else method.removesuffix("-ramp"),
                "lead": 100 * (compute_mean(runs, "robust") - compute_mean(reference, "robust")),
                "passes": compute_mean(runs, "passes"),
                "speed_up": compute_mean(reference, "seconds") / compute_mean(runs, "seconds"),
            }
            comparisons.append(comparison)
            rows.append(
                [
                    *(task, method, str(len(runs)), str(runs[0]["samples"])),
                    *(format_percentage(runs, key) for key in ("clean", "robust")),
                    *_format_means([comparison]),
                ]
            )
    summary_rows = [
        [
            group,
            method,
            str(len(tasks)),
            f"{min(t['lead'] for t in tasks):+.1f}",
            *_format_means(tasks),
        ]
        for group, members in group_records(comparisons, "group").items()
        for method, tasks in group_records(members, "method").items()
    ]
    means = ["Lead", "Passes", "Speed-up"]
    caption = (
        "Leads are in points of robust accuracy under the default suite, and speed-ups in CPU "
        "time, both over the more robust of PGD-10 and PGD-10 with a ramp."
    )
    tables = (
        Table(["Task", "Training", "Seeds", "Images", "Clean %", "Robust %", *means], rows),
        Table(["Group", "Training", "Tasks", "Worst lead", *means], summary_rows, caption),
    )
    return "\n\n".join(map(str, tables))


def _format_means(comparisons: list[Record]) -> list[str]:
    return [
        f"{fmean(c['lead'] for c in comparisons):+.1f}",
        f"{fmean(c['passes'] for c in comparisons):.1f}",
        f"{geometric_mean(c['speed_up'] for c in comparisons):.1f}x",
    ]
