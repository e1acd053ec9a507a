"""The training loop that every recipe uses: steps, validation, checkpoints and interrupts."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

import dac
from adapters_lib.runner import data, hardware, storage
from adapters_lib.runner.training.attacks import StatefulAttack
from adapters_lib.runner.training.batches import iter_step_batches
from adapters_lib.runner.training.config import TrainingConfig
from adapters_lib.runner.training.interrupts import defer_interrupts
from adapters_lib.runner.training.method import Method
from adapters_lib.runner.training.monitoring import Probe
from adapters_lib.runner.training.selection import BestWeights, iter_norm_batches
from adapters_lib.runner.training.step import Trainer

# The statistics are read after this many seconds, or this fraction of the steps so far if sooner.
_READ_INTERVAL_SECONDS, _READ_INTERVAL_FRACTION = 0.25, 1 / 16
_SOURCES = str(Path(dac.__file__).parent), str(Path(__file__).parents[2])


@dataclass(frozen=True)
class TrainingResult:
    """`history` has each step's loss, accuracy, seconds and curriculum statistics."""

    history: storage.History
    warnings: list[str] = field(default_factory=list)

    @property
    def passes(self) -> float:
        """Attack passes per training sample."""
        return sum(step["passes"] for step in self.history) / max(1, len(self.history))

    @property
    def seconds(self) -> float:
        return sum(step["seconds"] for step in self.history)

    def summarize(self) -> dict[str, Any]:
        skipped_count = sum("skipped" in step for step in self.history)
        text = f"{skipped_count} of {len(self.history)} steps were non-finite, and were skipped."
        return {
            "steps": len(self.history),
            "skipped_steps": skipped_count,
            "passes": self.passes,
            "seconds": self.seconds,
            "warnings": self.warnings + [text] * bool(skipped_count),
        }


def train(
    method: Method,
    split: data.Split,
    config: TrainingConfig,
    *,
    context: hardware.ExecutionContext | None = None,
    checkpoint: storage.Checkpoint | None = None,
    probe: Probe | None = None,
    on_step: Callable[[storage.History], None] = lambda history: None,
) -> TrainingResult:
    """Train `method.model` on `split`, resuming from `checkpoint` if it exists.

    `probe` periodically adds its accuracies to the history. The model ends with the weights that
    `config.average` and `config.keep_best` select. `on_step` may run a few steps late.
    """
    model, config = method.model, replace(config, batch_size=min(config.batch_size, len(split)))
    context = context or hardware.ExecutionContext(next(model.parameters()).device)
    trainer = Trainer(model, config, context)
    average = trainer.average
    best = BestWeights(model, len(probe.loader)) if config.keep_best and probe else None
    entries: dict[str, Any] = {
        **{"optimizer": trainer.optimizer, "scheduler": trainer.scheduler, "best": best},
        **{"average": average, "perturbation": trainer.perturbation},
        "curriculum": isinstance(method.attack, StatefulAttack) and method.attack,
    }
    components = {name: component for name, component in entries.items() if component}
    history: list[Any] = checkpoint.restore(model, components) if checkpoint else []
    batches = iter_step_batches(split, config, context, len(history))

    def run_steps() -> storage.History:
        """Queue the steps up to the next read, and return their records."""
        start_time, pending = time.perf_counter(), []
        for step in range(len(history), len(history) + _get_read_interval(history)):
            batch = next(batches)
            with context.fork_rng(config.seed, step, context.rank):
                pending.append(trainer.run_step(method, batch))
            if step + 1 == config.steps or (probe and probe.is_due(step + 1, config.steps)):
                break
        records = [[record.read() for record in step_records] for step_records in pending]
        seconds = (time.perf_counter() - start_time) / len(records)
        # Every process gets the same records, and so reads at the same steps.
        all_records, all_seconds = zip(*context.all_gather((records, seconds)), strict=True)
        steps = zip(*all_records, strict=True)
        return [
            _average_records([*r for r in step]) | {"seconds": all_seconds[0]} for step in steps
        ]

    def get_norm_batches() -> Iterator[Tensor]:
        eps, norm = history[-1].get("eps", 0), probe.threats[0].norm if probe else "linf"
        return iter_norm_batches(model, split, config, context, eps, norm)

    model.train()
    shown_warnings = set[str]()
    with defer_interrupts() as interrupted, closing(batches):
        while len(history) < config.steps:
            first_step = len(history)
            with _store_warnings(history, shown_warnings):
                for record in run_steps():
                    history.append(record)
                    if probe and probe.is_due(len(history), config.steps):
                        with average.applied(get_norm_batches()) if average else nullcontext():
                            record |= probe.measure_accuracy(model)
                            if best:
                                best.update(history)
                    on_step(history)
            for step in range(first_step, len(history)):
                if "skipped" in history[step]:
                    message = f"Step {step} had a non-finite gradient and was skipped."
                    warnings.warn(message, stacklevel=2)
            should_stop = any(context.all_gather(interrupted.is_set()))
            is_last_step = should_stop or len(history) == config.steps
            if checkpoint and context.is_main_process and (is_last_step or checkpoint.is_due):
                checkpoint.save(model, components, history)
            if should_stop:
                context.all_gather(None)  # a barrier: launchers kill all ranks when one exits
                break
    if interrupted.is_set() or len(history) < config.steps:
        raise KeyboardInterrupt
    model.zero_grad()
    if average:
        average.apply(get_norm_batches())
    if best:
        best.restore(history)
    return TrainingResult(history, [*dict.fromkeys(*r.pop("warnings", ()) for r in history)])


def _get_read_interval(history: storage.History) -> int:
    if not history:
        return 1
    count = _READ_INTERVAL_SECONDS / history[-1]["seconds"]
    return max(1, int(min(count, _READ_INTERVAL_FRACTION * len(history))))


def _average_records(records: list[tuple[int, dict[str, float]]]) -> dict[str, float]:
    """Average the (sample count, statistics) of one step's micro-batches, per sample."""
    counts, statistics = zip(*records, strict=True)
    means = {k: float(np.average([s[k] for s in statistics], 0, counts)) for k in statistics[0]}
    return {key: value for key, value in means.items() if value or key != "skipped"}


@contextmanager
def _store_warnings(history: list[Any], shown: set[str]) -> Iterator[None]:
    """Add the block's warnings to the last record, whatever the filters, and then raise them.

    A checkpoint saves the history, so they outlast an interruption.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for item in caught:
        if (text := str(item.message)) not in shown:
            shown.add(text)
            # Deprecations and the advice of other libraries say nothing about the result.
            if item.category in (UserWarning, RuntimeWarning) and item.filename.startswith(
                _SOURCES
            ):
                history[-1].setdefault("warnings", []).append(text)
            warnings.warn_explicit(item.message, item.category, item.filename, item.lineno)
