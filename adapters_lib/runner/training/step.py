"""One optimiser step, which queues its work on the device and never waits for it."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import dac
from adapters_lib.runner import hardware, storage
from adapters_lib.runner.training.attacks import StatefulAttack
from adapters_lib.runner.training.config import TrainingConfig
from adapters_lib.runner.training.method import Batch, Method, Metrics
from dac.replay import Replay

type _AttackedBatch = tuple[Batch, Tensor, Callable[[], dict[str, float]]]


class PendingRecord(NamedTuple):
    """The statistics of one micro-batch. Reading them waits for the device."""

    sample_count: int
    metrics: dict[str, Any]
    summarize_attack: Callable[[], dict[str, float]]

    def read(self) -> tuple[int, dict[str, float]]:
        metrics = {name: float(value) for name, value in self.metrics.items()}
        return self.sample_count, self.summarize_attack() | metrics


class Trainer:
    """The optimiser of `model`, with its schedule, weight average and weight perturbation."""

    def __init__(
        self, model: nn.Module, config: TrainingConfig, context: hardware.ExecutionContext
    ) -> None:
        self._config, self._context = config, context
        self.optimizer, self.scheduler = config.build_optimizer(model)
        self.average = config.average and dac.WeightAverage(model, self.optimizer, config.average)
        limit = {"max_loss_increase": math.inf} if config.awp_gradient == "current" else {}
        self.perturbation = config.awp and dac.WeightPerturbation(model, None, config.awp, **limit)
        tensors = [t for t in storage.get_trainable_state(model).values() if t.is_floating_point()]
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._buffers = [tensor for tensor in tensors if not tensor.requires_grad]
        self._saved_buffers = [buffer.clone() for buffer in self._buffers]
        for parameter in self._parameters:  # a graph needs them at fixed addresses
            parameter.grad = torch.zeros_like(parameter)
        self._module: Any = _LossModule(model)
        self._accumulate: Callable[..., Metrics] = self._accumulate_gradients
        self._update: Callable[..., Tensor] = self._update_weights
        if context.process_count > 1:
            # Attacks call the inner model, so their number of passes may differ by process.
            self._module = DistributedDataParallel(
                self._module, forward_sync_buffers=False, find_unused_parameters=True
            )
        elif config.replay:
            self._accumulate = Replay(self._accumulate)
        if config.replay and config.schedule != "one-cycle":  # which also varies a host value
            self._update = Replay(self._update)

    def run_step(self, method: Method, batch: Sequence[Batch]) -> list[PendingRecord]:
        """Update the weights on `batch`, which lists this process's micro-batches."""
        context = self._context
        if self._buffers:
            torch._foreach_copy_(self._saved_buffers, self._buffers)
        attacked: Iterable[_AttackedBatch] = (self._attack_batch(method, part) for part in batch)
        if self.perturbation and self._config.awp_gradient == "current":
            self._backpropagate(method, attacked := [*attacked], len(batch))
            self.perturbation.update_direction()
            for buffer, saved_buffer in zip(self._buffers, self._saved_buffers, strict=True):
                buffer.copy_(saved_buffer)
        with self.perturbation or nullcontext():  # a generator's attacks run here too
            records = self._backpropagate(method, attacked, len(batch))
        context.all_reduce_mean(self._buffers)
        lr = self.optimizer.param_groups[0]["lr"]
        is_skipped = self._update(torch.full((), lr, device=context.device))
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scheduler.step()
        if isinstance(method.attack, StatefulAttack):
            method.attack.step()
        for record in records:
            record.metrics.update(lr=lr, skipped=is_skipped)
        return records

    def _attack_batch(self, method: Method, batch: Batch) -> _AttackedBatch:
        with self._context.autocast(), torch.no_grad():
            targets = method.prepare_targets(batch)
        with self._context.autocast():
            adversarial, summarize_attack = _run_attack(method, batch.x, targets)
            extra = None if batch.extra is None else method.prepare_extra(batch.extra)
        return batch._replace(targets=targets, extra=extra), adversarial, summarize_attack

    def _backpropagate(
        self, method: Method, attacked: Iterable[_AttackedBatch], count: int
    ) -> list[PendingRecord]:
        """Set the weights' gradients, from `count` micro-batches."""
        records = []
        self.optimizer.zero_grad(set_to_none=False)
        for number, (batch, adversarial, summarize_attack) in enumerate(attacked, 1):
            is_local = self._context.process_count > 1 and number < count
            with self._module.no_sync() if is_local else nullcontext():
                metrics = self._accumulate(method, batch, adversarial)
            records.append(PendingRecord(len(adversarial), metrics, summarize_attack))
        return records

    def _accumulate_gradients(self, method: Method, batch: Batch, adversarial: Tensor) -> Metrics:
        with self._context.autocast():
            loss, metrics = self._module(method, batch, adversarial)
        weight = len(adversarial) * self._context.process_count / self._config.batch_size
        # A non-finite loss makes the gradients NaN, which reach every process.
        loss.backward(0 * loss.detach() + weight)
        return {name: value.detach() for name, value in {"loss": loss, **metrics}.items()}

    @torch.no_grad()
    def _update_weights(self, lr: Tensor) -> Tensor:
        """Return whether the gradient was non-finite. Then no weight or buffer changes."""
        gradients: Any = [parameter.grad for parameter in self._parameters]
        norm = nn.utils.get_total_norm(gradients)
        is_skipped = ~norm.isfinite()
        if self._config.clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self._config.clip_norm, norm)
        for gradient in gradients:
            gradient.masked_fill_(is_skipped, 0)
        for buffer, saved_buffer in zip(self._buffers, self._saved_buffers, strict=True):
            torch.where(is_skipped, saved_buffer, buffer, out=buffer)
        for group in self.optimizer.param_groups:
            group.update(lr=lr.masked_fill(is_skipped, 0), capturable=lr.is_cuda)
        self.optimizer.step()
        return is_skipped


class _LossModule(nn.Module):
    """DDP needs all of a step's passes through `model` inside one call of a module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, method: Method, batch: Batch, adversarial: Tensor) -> tuple[Tensor, Metrics]:
        return method.compute_loss(batch, adversarial)


def _run_attack(
    method: Method, x: Tensor, targets: Any
) -> tuple[Tensor, Callable[[], dict[str, float]]]:
    """Return the attacked images, and a function that reads the attack's statistics."""
    if isinstance(attack := method.attack, StatefulAttack):
        return attack(x, targets), attack.last.summary
    with dac.count_passes(method.model) as counter:
        adversarial = attack(x, targets).detach() if attack else x
    return adversarial, lambda: {"passes": counter.count / len(adversarial)}
