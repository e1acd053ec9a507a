"""The training loop that every recipe uses."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import dac
from adapters_lib.runner import data, hardware, storage
from adapters_lib.runner.training.batches import assign_micro_batches, iter_micro_batches
from adapters_lib.runner.training.config import TrainingConfig
from adapters_lib.runner.training.interrupts import defer_interrupts
from adapters_lib.runner.training.monitoring import Probe
from adapters_lib.runner.training.selection import BestWeights, iter_norm_batches

type Attack = Callable[[Tensor, Tensor], Tensor]
# (model, clean images, attacked images, labels) -> (mean loss, logits)
type Objective = Callable[[Any, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class TrainingResult:
    """`history` has each step's loss, accuracy, seconds and curriculum statistics."""

    history: storage.History

    @property
    def passes(self) -> float:
        """Attack passes per training sample."""
        return sum(step["passes"] for step in self.history) / max(1, len(self.history))

    @property
    def seconds(self) -> float:
        return sum(step["seconds"] for step in self.history)

    def summarize(self) -> dict[str, float]:
        return {
            "steps": len(self.history),
            "skipped_steps": sum("skipped" in step for step in self.history),
            "passes": self.passes,
            "seconds": self.seconds,
        }


def compute_cross_entropy(
    model: Any, clean: Tensor, attacked: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    logits = model(attacked)
    return dac.objectives.adversarial_ce(logits, y), logits


def train(
    model: nn.Module,
    split: data.Split,
    attack: Attack | None,
    config: TrainingConfig,
    *,
    objective: Objective = compute_cross_entropy,
    context: hardware.ExecutionContext | None = None,
    checkpoint: storage.Checkpoint | None = None,
    probe: Probe | None = None,
    before_step: Callable[[storage.History], None] = lambda history: None,
    on_step: Callable[[storage.History], None] = lambda history: None,
) -> TrainingResult:
    """Train `model` on the attacked batches of `split`, resuming from `checkpoint` if it exists.

    `probe` periodically adds its accuracies to the history. `model` ends with the weights that
    `config.average` and `config.keep_best` select.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    context = context or hardware.ExecutionContext(parameters[0].device)
    optimizer, scheduler = config.build_optimizer(model)
    schedules: dict[str, Any] = {"scheduler": scheduler}
    if isinstance(attack, dac.Curriculum):
        schedules["curriculum"] = attack
    average = dac.WeightAverage(model, optimizer, config.average) if config.average else None
    perturbation = dac.WeightPerturbation(model, optimizer, config.awp) if config.awp else None
    best = BestWeights(model, len(probe.loader)) if config.keep_best and probe else None
    optional = {"average": average, "perturbation": perturbation, "best": best}
    # The checkpoint's named entries.
    components = {"optimizer": optimizer, **schedules} | {k: v for k, v in optional.items() if v}
    history = checkpoint.restore(model, components) if checkpoint else []
    state = storage.get_trainable_state(model).values()
    buffers = [
        tensor for tensor in state if tensor.is_floating_point() and not tensor.requires_grad
    ]
    gradients = [torch.zeros_like(parameter) for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient

    batch_size = min(config.batch_size, len(split))
    assignment = assign_micro_batches(batch_size, config.micro_batch, context)
    micro_batches = iter_micro_batches(split, config, assignment, len(history), context.device)

    def compute_gradients() -> tuple[dict[str, float], Tensor, bool]:
        """Return (the step's record, the gradient norm, whether it and the loss are finite)."""
        totals, outcomes = torch.zeros(2, device=context.device), []
        for x, y in islice(micro_batches, len(assignment)):
            with context.autocast():
                attacked, outcome = _run_attack(model, attack, x, y)
                loss, logits = objective(model, x, attacked, y)
            (loss := loss * (len(x) / batch_size)).backward()
            totals += torch.stack([loss.detach().float(), (logits.argmax(1) == y).float().sum()])
            outcomes.append(outcome)
        # Collectives come after the attacks, whose number of passes differs by process.
        if context.process_count > 1:
            scaled_buffers = [buffer.div_(context.process_count) for buffer in buffers]
            context.all_reduce_sum([totals, *gradients, *scaled_buffers])
        norm = nn.utils.get_total_norm(gradients)
        # The host waits for the device only here, once all of the step's passes are queued.
        mean_loss, correct_count, norm_value = torch.cat([totals, norm[None]]).tolist()
        record = _summarize_attacks(outcomes, sum(map(len, assignment)), context)
        record |= {"loss": mean_loss, "accuracy": correct_count / batch_size}
        return record, norm, math.isfinite(mean_loss + norm_value)

    def get_norm_batches() -> Iterator[Tensor]:
        return iter_norm_batches(model, split, config, context, history[-1].get("eps", 0))

    model.train()
    with defer_interrupts() as interrupted, closing(micro_batches):
        for step in range(len(history), config.steps):
            before_step(history)
            start_time, saved_buffers = time.perf_counter(), [buffer.clone() for buffer in buffers]
            optimizer.zero_grad(set_to_none=False)
            with context.fork_rng(config.seed, step, context.rank), perturbation or nullcontext():
                record, norm, is_finite = compute_gradients()
            record["lr"] = float(optimizer.param_groups[0]["lr"])
            if is_finite:
                if config.clip_norm:
                    nn.utils.clip_grads_with_norm_(parameters, config.clip_norm, norm)
                optimizer.step()
            else:
                warnings.warn(
                    f"Step {step} had a non-finite gradient and was skipped.", stacklevel=2
                )
                record["skipped"] = 1.0
                for buffer, saved_buffer in zip(buffers, saved_buffers, strict=True):
                    buffer.copy_(saved_buffer)
            with warnings.catch_warnings():  # torch warns if step 0 was skipped
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")
                for schedule in schedules.values():
                    schedule.step()
            history.append(record | {"seconds": time.perf_counter() - start_time})
            if probe and probe.is_due(len(history), config.steps):
                with average.applied(get_norm_batches()) if average else nullcontext():
                    history[-1] |= probe.measure_accuracy(model)
                    if best:
                        best.update(history)
            on_step(history)

            should_stop = any(context.all_gather(interrupted.is_set()))
            is_last_step = should_stop or len(history) == config.steps
            if checkpoint and context.is_main_process and (is_last_step or checkpoint.is_due):
                checkpoint.save(model, components, history)
            if should_stop:
                context.all_gather(None)  # a barrier: launchers kill all ranks when one exits
                raise KeyboardInterrupt
    if interrupted.is_set():
        raise KeyboardInterrupt
    optimizer.zero_grad()
    if average:
        average.apply(get_norm_batches())
    if best:
        best.restore(history)
    return TrainingResult(history)


def _run_attack(
    model: nn.Module, attack: Attack | None, x: Tensor, y: Tensor
) -> tuple[Tensor, dac.Outcome | int]:
    """Return the attacked images, and a curriculum's outcome or any other attack's pass count."""
    if attack is None:
        return x, 0
    if isinstance(attack, dac.Curriculum):
        return attack(x, y), attack.last
    with dac.count_passes(model) as counter:
        attacked = attack(x, y).detach()
    return attacked, counter.count


def _summarize_attacks(
    outcomes: list[Any], sample_count: int, context: hardware.ExecutionContext
) -> dict[str, float]:
    """Average `_run_attack`'s results per sample, over all micro-batches and processes."""
    if isinstance(outcomes[0], dac.Outcome):
        per_sample = {
            name: torch.cat([getattr(outcome, name) for outcome in outcomes])
            for name, value in vars(outcomes[0]).items()
            if isinstance(value, Tensor)
        }
        fields: dict[str, Any] = {**per_sample, "passes": sum(o.passes for o in outcomes)}
        summary = replace(outcomes[0], **fields).summary()
    else:
        summary = {"passes": sum(outcomes) / sample_count}
    counts, summaries = zip(*context.all_gather((sample_count, summary)), strict=True)
    return {key: float(np.average([s[key] for s in summaries], weights=counts)) for key in summary}
