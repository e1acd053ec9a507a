"""`python -m benchmarks defaults`."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import PositiveInt

from adapters_lib.runner.options import Options
from benchmarks.defaults import loop, report
from benchmarks.defaults.methods import BASELINES, CURRICULA, METHODS, REFERENCES
from benchmarks.defaults.tasks import TASKS
from benchmarks.harness.benchmark import Record


class DefaultsComparison(Options):
    """`Curriculum(attack)` with no other argument, against fixed-strength training, on a CPU."""

    data_directory: Path = Path("data")
    """The directory with cifar10.npz, svhn.npz and gtsrb.npz."""
    tasks: tuple[str, ...] = tuple(TASKS)
    methods: tuple[str, ...] = ("dac", "steps-1", "steps-3", "steps-5", "n-fgsm")
    """Also steps-2, steps-7 and dac-torchattacks. PGD-10 always runs, with and without a ramp."""
    seeds: PositiveInt = 3
    steps: PositiveInt | None = None
    """Override every task's optimiser steps, for a smoke test."""
    records: Path = Path("build/bench/defaults.jsonl")
    """A JSON Lines file. Each run is appended when it finishes, and is not repeated."""
    report_only: bool = False
    """Run nothing. Print the records of --tasks that have the same --steps."""

    def run(self) -> str:
        choices = [*BASELINES, *CURRICULA]
        for flag, names, known in ("tasks", self.tasks, TASKS), ("methods", self.methods, choices):
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"--{flag} got {unknown[0]!r}. Choose from {', '.join(known)}.")
        if not self.report_only:
            self._run_tasks()
        if not (records := self._read_records(*self.tasks)):
            raise ValueError(f"{self.records} has no record of --tasks with --steps {self.steps}.")
        return report.format_report(records)

    def _read_records(self, *task_names: str) -> list[Record]:
        records = report.read_records(self.records)
        return [r for r in records if r["task"] in task_names and r.get("steps") == self.steps]

    def _run_tasks(self) -> None:
        # Loaded first, to fail on missing data before any training.
        examples = {name: TASKS[name].load_examples(self.data_directory) for name in self.tasks}
        for name, (train, test) in examples.items():
            task = replace(TASKS[name], steps=self.steps or TASKS[name].steps)
            for method, seed in self._iter_missing_runs(name):
                record = {"task": name, "method": method, "seed": seed, "steps": self.steps}
                record |= loop.run_method(METHODS[method], task, train, test, seed)
                report.append_record(self.records, record)
                print(record, file=sys.stderr)

    def _iter_missing_runs(self, task_name: str) -> Iterator[tuple[str, int]]:
        """Yield (method, seed). The other baselines get a ramp if it made PGD-10 more robust."""
        finished = {(r["method"], r["seed"]) for r in self._read_records(task_name)}

        def list_missing(*methods: str) -> list[tuple[str, int]]:
            runs = ((method, seed) for seed in range(self.seeds) for method in methods)
            return [run for run in runs if run not in finished]

        yield from list_missing(*REFERENCES)
        is_ramped = report.select_reference(self._read_records(task_name)).endswith("-ramp")
        others = (m for m in self.methods if m not in REFERENCES)
        yield from list_missing(*(m + "-ramp" * (is_ramped and m in BASELINES) for m in others))
