"""`python -m benchmarks defaults`."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from pydantic import PositiveInt

from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.options import HardwareOptions, Precision
from benchmarks.defaults import loop, report
from benchmarks.defaults.methods import LINF_ONLY_METHODS, METHODS, RIVALS
from benchmarks.defaults.tasks import TASKS, TaskSources
from benchmarks.harness.benchmark import Record


class DefaultsComparison(TaskSources, HardwareOptions):
    """`Curriculum(attack)` with no other argument, against fixed-strength training."""

    tasks: tuple[str, ...] = tuple(TASKS)
    methods: tuple[str, ...] = (*RIVALS, "dac")
    """Also dac-duration, dac-duration-short, dac-duration-long, dac-torchattacks and dac-bim."""
    seeds: PositiveInt = 3
    """The number of seeds."""
    first_seed: int = 0
    steps: PositiveInt | None = None
    """Override every task's optimiser steps, for a smoke test."""
    precision: Precision = "fp32"
    records: Path = Path("build/bench/defaults.jsonl")
    """A JSON Lines file. Each run is appended when it finishes; processes can share the file."""
    report_only: bool = False
    """Run nothing. Print the records of --tasks that have the same --validation and --steps."""

    def run(self) -> str:
        for flag, names, known in ("tasks", self.tasks, TASKS), ("methods", self.methods, METHODS):
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"--{flag} got {unknown[0]!r}. Choose from {', '.join(known)}.")
        options = self.model_dump(include={"validation", "steps"})
        if not self.report_only:
            return report.format_report(list(self._run_tasks(options)))
        records = report.read_records(self.records)
        matching = [r for r in records if r["options"] == options and r["task"] in self.tasks]
        if not matching:
            raise ValueError(f"{self.records} has no record of --tasks with options {options}.")
        return report.format_report(matching)

    def _run_tasks(self, options: Record) -> Iterator[Record]:
        context = ExecutionContext.from_options(self)
        for name in self.tasks:  # fail on missing data before any training
            TASKS[name].load_dataset(self)
        for name in self.tasks:
            task = TASKS[name].with_steps(self.steps) if self.steps else TASKS[name]
            task_data = task.load_data(self, context.device)
            methods = [m for m in self.methods if task.norm == "linf" or m not in LINF_ONLY_METHODS]
            for seed in range(self.first_seed, self.first_seed + self.seeds):
                torch.manual_seed(seed)
                model = task.build_model(task_data, self)
                for method in methods:
                    record = {
                        **{"task": name, "method": method, "seed": seed},
                        **loop.run_method(model, task, task_data, METHODS[method], context, seed),
                        **{"options": options, "hardware": str(context)},
                    }
                    report.append_record(self.records, record)
                    print(record, file=sys.stderr)
                    yield record
