"""Progress output during training: accuracy checks, remaining time and collapse warnings."""

import math
import sys
import time
import warnings
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from torch import nn

from adapters_lib.runner import hardware, storage
from adapters_lib.runner.terminal import escape_lines
from adapters_lib.runner.training.evaluation import EvaluationLoader, measure_curve
from dac.evaluation.progress import StageProgress
from dac.threats import Threat, build_union

_PROBES_PER_RUN = 8
_STEPS_BEFORE_ESTIMATE = 5


def print_status(text: str, context: hardware.ExecutionContext) -> None:
    if context.is_main_process:
        print(escape_lines(text), file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Probe:
    """A periodic measurement on `loader`, which must hold no test images, under a short attack."""

    loader: EvaluationLoader
    eps: Any
    norm: Any = field(default="linf", kw_only=True)

    @property
    def threats(self) -> list[Threat]:
        return build_union(self.eps, self.norm)

    def get_interval(self, step_count: int) -> int:
        return max(math.ceil(step_count / _PROBES_PER_RUN), 10)

    def is_due(self, step: int, step_count: int) -> bool:
        return step % self.get_interval(step_count) == 0 or step == step_count

    def measure_accuracy(self, model: nn.Module) -> dict[str, float]:
        clean, robust = measure_curve(model, self.loader, self.threats, [1])
        return {"clean_accuracy": clean, "robust_accuracy": robust}


class TrainingMonitor:
    """The loop's `on_step`. It prints and logs the history's last record."""

    def __init__(
        self, name: str, model: nn.Module, steps: int, probe: Probe, log: hardware.LogFunction
    ) -> None:
        self.name, self.steps, self.probe, self.log = name, steps, probe, log
        self.progress, self._steps_since_start = StageProgress(name, steps, "steps"), 0
        start_time = time.perf_counter()
        self._initial_accuracy = probe.measure_accuracy(model)
        self._probe_seconds_per_step = (time.perf_counter() - start_time) / probe.get_interval(
            steps
        )

    def __call__(self, history: storage.History) -> None:
        step, record, context = len(history), history[-1], self.probe.loader.context
        self._steps_since_start += 1
        self.progress.completed = step
        if step == 1:
            record |= {f"initial_{key}": value for key, value in self._initial_accuracy.items()}
            record["probe_samples"] = len(self.probe.loader)
        if self._steps_since_start == 1 and step > 1:
            print_status(f"{self.name}: resumed at step {step} of {self.steps}.", context)
        if self._steps_since_start == _STEPS_BEFORE_ESTIMATE and step < self.steps:
            print_status(f"{self.name}: {self._format_remaining_time(history)}.", context)
        if "clean_accuracy" in record:
            suffix = ""
            if "eps" in record and (full_eps := self.probe.threats[0].max_eps):
                suffix = f"; training at {record['eps'] / full_eps:.0%} of eps"
            suffix += f"; {self._format_remaining_time(history)}" if step < self.steps else ""
            print_status(
                f"{self.name}: step {step} of {self.steps}, clean {record['clean_accuracy']:.0%} "
                f"of {len(self.probe.loader)} images{suffix}",
                context,
            )
            self._check_collapse(history)
        self.log({f"{self.name}/{k}": v for k, v in record.items() if math.isfinite(v)}, step)

    def _format_remaining_time(self, history: storage.History) -> str:
        recent = history[-min(self._steps_since_start, 20) :]
        step_seconds = median(r["seconds"] for r in recent) + self._probe_seconds_per_step
        return (
            f"about {format_duration((self.steps - len(history)) * step_seconds)} of training left"
        )

    def _check_collapse(self, history: storage.History) -> None:
        *earlier, current = (r["clean_accuracy"] for r in history if "clean_accuracy" in r)
        best = max([self._initial_accuracy["clean_accuracy"], *earlier])
        # On a small probe, a decrease of less than 0.25 can be sampling noise.
        if current < best / 2 and best - current >= 0.25:
            history[-1]["collapsed"] = 1.0
            if self.probe.loader.context.is_main_process:
                warnings.warn(
                    f"{self.name} has collapsed: clean accuracy fell from {best:.0%} to "
                    f"{current:.0%} by step {len(history)}. If it does not recover, lower --lr or "
                    "--eps, and remove any --method pgd or --eps-ramp.",
                    stacklevel=1,
                )


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
