"""`make bench`: the speed comparisons, in sequence. Run it on an otherwise idle machine."""

from pathlib import Path
from typing import Any

from adapters_lib.runner.options import HardwareOptions
from benchmarks.comparisons import commands, scaling, speed, training
from benchmarks.harness import results
from benchmarks.harness.benchmark import Benchmark

type Entries = dict[str, tuple[type[Benchmark], dict[str, Any]]]

_DIGITS = {"eps": 0.1, "steps": 100, "seeds": 1, "samples": 200}
_QUICK_ENTRIES: Entries = {
    "training": (training.AttackComparison, _DIGITS),
    "selection": (training.SelectionComparison, _DIGITS),
    "paper-mode": (training.PaperModeComparison, _DIGITS),
    "attack": (
        speed.AttackSpeed,
        {"cnn": (1, 64), "d3": (16,), "clip": (4,), "depth": 2, "seconds": 0},
    ),
    "clip-step": (speed.ClipStepSpeed, {"attack_steps": (2,), "depth": 2}),
    "d3": (speed.D3InferenceSpeed, {"batches": (1, 64), "seconds": 0.5}),
}


def _build_full_entries(data: str) -> Entries:
    short_run = {"data": data, "samples": 1000, "steps": 60, "seeds": 1, "suite": "pgd20"}
    minimum_norm = {"data": data, "eps": 0.5, "seeds": 1}
    return {
        "cw": (
            training.AttackComparison,
            minimum_norm | {"attack": "cw", "steps": 120, "batch_size": 64, "samples": 500},
        ),
        "ead": (
            training.AttackComparison,
            minimum_norm | {"attack": "ead", "steps": 100, "batch_size": 32, "samples": 300},
        ),
        "selection": (training.SelectionComparison, {"eps": 0.25, "steps": 400}),
        "paper-mode": (training.PaperModeComparison, short_run),
        "attack": (speed.AttackSpeed, {}),
        "clip-step": (speed.ClipStepSpeed, {}),
        "d3": (speed.D3InferenceSpeed, {}),
        "scaling": (scaling.ScalingBenchmark, {"data": data, "steps": 100, "samples": 32}),
        "commands": (commands.CommandBenchmark, {}),
    }


class Suite(HardwareOptions):
    """The default command. It takes minutes and needs no files; --full gives the docs' tables."""

    full: bool = False
    data: str = "cifar10"
    """The full suite's dataset: a name or an .npz file."""
    only: tuple[str, ...] = ()
    """Run only these benchmarks. The others keep their earlier results."""
    out: Path = Path("build/bench")
    """The directory for results.json, tables.md and the plots."""
    docs: Path | None = None
    """A page whose tables to rewrite: docs/benchmarks.md."""

    def build_benchmarks(self) -> dict[str, Benchmark]:
        entries = _build_full_entries(self.data) if self.full else _QUICK_ENTRIES
        if unknown := [name for name in self.only if name not in entries]:
            raise ValueError(f"--only got {unknown[0]!r}. Choose from {', '.join(entries)}.")
        hardware = self.model_dump(include=set(HardwareOptions.model_fields), exclude_defaults=True)
        return {
            name: benchmark_class.parse(options | hardware)
            for name, (benchmark_class, options) in entries.items()
            if not self.only or name in self.only
        }

    def run(self) -> str:
        benchmarks = self.build_benchmarks()
        for benchmark in benchmarks.values():
            benchmark.check_data()
        if self.docs and not (self.full and self.docs.is_file()):
            raise ValueError(f"--docs requires --full and an existing file, got {self.docs}.")
        self.out.mkdir(parents=True, exist_ok=True)
        for name, benchmark in benchmarks.items():
            table = benchmark.run()
            print(f"## {name}\n\n{table}\n", flush=True)
            results.save_result(self.out, name, benchmark, table)
            if self.docs:
                results.replace_table(self.docs, name, table)
        return f"Saved the results in {self.out}."
