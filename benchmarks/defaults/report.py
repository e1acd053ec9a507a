"""The records file of the `defaults` benchmark, and its tables."""

import json
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks.defaults.methods import METHODS, REFERENCE, RIVALS
from benchmarks.defaults.tasks import TASKS
from benchmarks.harness.benchmark import (
    Record,
    Table,
    compute_mean,
    format_percentage,
    group_records,
)

# The runs of one task, by method.
type TaskRuns = dict[str, list[Record]]


def append_record(path: Path, record: Record) -> None:
    """Append one line in one write, so that several processes can share `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        file.write(f"{json.dumps(record)}\n".encode())


def read_records(path: Path) -> list[Record]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines]


def format_report(records: list[Record]) -> str:
    """Format the last record of each task, method and seed, and summarise each dac method."""
    latest = {(r["task"], r["method"], r["seed"]): r for r in records}.values()
    ordered = sorted(
        latest, key=lambda r: (list(TASKS).index(r["task"]), list(METHODS).index(r["method"]))
    )
    tasks = {
        task: group_records(runs, "method") for task, runs in group_records(ordered, "task").items()
    }
    rows = [
        [
            *(task, method, str(len(runs)), str(runs[0]["samples"])),
            *(format_percentage(runs, key) for key in ("clean", "robust")),
            *(f"{compute_mean(runs, key):.1f}" for key in ("passes", "seconds")),
            f"{_compute_speed_up(task_runs, method):.2f}x" if _get_timed_runs(task_runs) else "",
        ]
        for task, task_runs in tasks.items()
        for method, runs in task_runs.items()
    ]
    headings = ["Task", "Training", "Seeds", "Images", "Clean %", "Robust %", "Passes", "Seconds"]
    caption = f"The default suite; {' and '.join(sorted({r['hardware'] for r in ordered}))}."
    summaries = (_build_summary(tasks, method) for method in METHODS if method not in RIVALS)
    tables = Table([*headings, "Speed-up"], rows, caption), *(s for s in summaries if s.rows)
    return "\n\n".join(map(str, tables))


def _build_summary(tasks: dict[str, TaskRuns], method: str) -> Table:
    """Compare `method` with the rivals, on the tasks that have runs of it and of a PGD-10."""
    rows, gaps, speed_ups = [], [], []
    for task, task_runs in tasks.items():
        if method not in task_runs or not _get_timed_runs(task_runs):
            continue
        robust = {name: 100 * compute_mean(runs, "robust") for name, runs in task_runs.items()}
        best = max((name for name in robust if name in RIVALS), key=robust.__getitem__)
        speed_ups.append(_compute_speed_up(task_runs, method))
        best_gap, gap_cell = robust[method] - robust[best], ""
        if REFERENCE in robust:
            gaps.append(robust[method] - robust[REFERENCE])
            gap_cell = f"{gaps[-1]:+.1f}"
        rows.append([task, best, f"{best_gap:+.1f}", gap_cell, f"{speed_ups[-1]:.2f}x"])
    if rows:
        mean_gap = f"{fmean(gaps):+.1f}" if gaps else ""
        rows.append(["Mean", "", "", mean_gap, f"{geometric_mean(speed_ups):.2f}x"])
    headings = ["Task", "Best rival", "Gap to it", f"Gap to {REFERENCE}", "Speed-up"]
    caption = f"{method}: gaps in points of robust accuracy. The mean speed-up is geometric."
    return Table(headings, rows, caption)


def _get_timed_runs(task_runs: TaskRuns) -> list[Record]:
    """The runs that speed-ups are relative to. A ramp does not change the cost of PGD-10."""
    return task_runs.get(REFERENCE) or task_runs.get(f"{REFERENCE}-ramp", [])


def _compute_speed_up(task_runs: TaskRuns, method: str) -> float:
    reference_seconds = compute_mean(_get_timed_runs(task_runs), "seconds")
    return reference_seconds / compute_mean(task_runs[method], "seconds")
