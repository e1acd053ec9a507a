"""The training loop that every method runs in. It adds no host synchronisation to a step."""

import copy

import torch
from torch import Tensor, nn

import dac
from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.training import Batch
from benchmarks.defaults.methods import Method
from benchmarks.defaults.tasks import Task, TaskData
from benchmarks.harness.benchmark import Record
from benchmarks.harness.measurement import time_call

_WARM_UP_STEPS = 5


def run_method(
    initial_model: nn.Module,
    task: Task,
    task_data: TaskData,
    method: Method,
    context: ExecutionContext,
    seed: int,
) -> Record:
    """Train a copy of `initial_model`, after a warm-up on another copy, and evaluate it."""
    for run_task in (task.with_steps(min(_WARM_UP_STEPS, task.config.steps)), task):
        model = copy.deepcopy(initial_model).to(context.device)
        costs = train_model(model, run_task, task_data, method, context, seed)
    task.finalize_model(model)
    with context.autocast():
        result = dac.evaluate(
            model.eval(),
            *task_data.test,
            eps=task.eps,
            norm=task.norm,
            batch_size=task.evaluation_batch_size,
            progress=False,
        )
    accuracies = {"clean": result.clean_accuracy, "robust": result.robust_accuracy}
    return accuracies | costs | {"samples": result.samples, "warnings": result.warnings}


def train_model(
    model: nn.Module,
    task: Task,
    task_data: TaskData,
    method: Method,
    context: ExecutionContext,
    seed: int,
) -> Record:
    """Train `model` in place. Return the attack passes per sample and the loop's seconds."""
    torch.manual_seed(seed)
    (images, labels), config = task_data.train, task.config
    batch_indices = sample_batch_indices(len(labels), task, seed).to(context.device)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, scheduler = config.build_optimizer(model)
    attack = method(model.train(), task)

    def run_attack(x: Tensor, y: Tensor) -> tuple[Tensor, int]:
        if isinstance(attack, dac.Curriculum):
            return attack(x, y), attack.last.passes
        with dac.count_passes(model) as counter:
            return attack(x, y), counter.count

    def run_step(indices: Tensor) -> int:
        x, y = images[indices], labels[indices]
        with context.autocast():
            attacked, pass_count = run_attack(x, y)
            loss, _ = task.objective(model).compute_loss(Batch(x, y), attacked)
        optimizer.zero_grad()
        loss.backward()
        if config.clip_norm:
            nn.utils.clip_grad_norm_(parameters, config.clip_norm)
        optimizer.step()
        scheduler.step()
        if isinstance(attack, dac.Curriculum):
            attack.step()
        return pass_count

    seconds, pass_count = time_call(lambda: sum(map(run_step, batch_indices)))
    return {"passes": pass_count / batch_indices.numel(), "seconds": seconds}


def sample_batch_indices(sample_count: int, task: Task, seed: int) -> Tensor:
    """Return steps x batch_size indices: consecutive shuffles of `range(sample_count)`."""
    generator = torch.Generator().manual_seed(seed)
    total = task.config.steps * task.config.batch_size
    epochs = [
        torch.randperm(sample_count, generator=generator) for _ in range(0, total, sample_count)
    ]
    return torch.cat(epochs)[:total].view(task.config.steps, -1)
