"""Training and evaluating one method on one task, with the recipes' own step."""

import time
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn import functional

import dac
from adapters_lib.runner import training
from adapters_lib.runner.hardware import ExecutionContext
from benchmarks.defaults.methods import Method, adapt_model
from benchmarks.defaults.models import PretrainedResNet
from benchmarks.defaults.tasks import Examples, Task
from benchmarks.harness.benchmark import Record


def run_method(method: Method, task: Task, train: Examples, test: Examples, seed: int) -> Record:
    """Train a new model, and evaluate it by the default suite."""
    torch.manual_seed(seed)
    model = task.build_model(train[0].shape[1:], task.output_count)
    # oneDNN's overhead per call doubles the time of the smallest convolutions.
    with torch.backends.mkldnn.flags(isinstance(model, PretrainedResNet), allow_tf32=None):
        costs = train_model(model, method, task, train, seed)
        result = dac.evaluate(
            adapt_model(model, task).eval(),
            *test,
            eps=task.eps,
            norm=task.norm,
            batch_size=len(test[0]),
            progress=False,
        )
    accuracies = {"clean": result.clean_accuracy, "robust": result.robust_accuracy}
    return accuracies | costs | {"samples": result.samples, "warnings": result.warnings}


def train_model(model: nn.Module, method: Method, task: Task, train: Examples, seed: int) -> Record:
    """Train `model` in place. Return the attack passes per sample and the loop's CPU seconds."""
    images, labels = train
    batch_indices = sample_batch_indices(labels, task, seed)
    weight = torch.tensor(task.class_weights, dtype=torch.float) if task.class_weights else None
    config = training.TrainingConfig(task.steps, task.batch_size, lr=task.lr)
    trainer = training.Trainer(model, config, ExecutionContext(images.device))
    step_method = _TaskMethod(model, method(model.train(), task), task=task, weight=weight)
    start_time = time.process_time()
    steps = [
        trainer.run_step(step_method, [training.Batch(images[i], labels[i])]) for i in batch_indices
    ]
    seconds = time.process_time() - start_time
    return {"passes": fmean(record.read()[1]["passes"] for (record,) in steps), "seconds": seconds}


@dataclass(eq=False, kw_only=True)
class _TaskMethod(training.Method):
    task: Task
    weight: Tensor | None

    def compute_loss(
        self, batch: training.Batch, adversarial: Tensor
    ) -> tuple[Tensor, training.Metrics]:
        logits = adapt_model(self.model, self.task)(adversarial)
        return functional.cross_entropy(logits, batch.y, self.weight), {}


def sample_batch_indices(labels: Tensor, task: Task, seed: int) -> Tensor:
    """Return steps x batch_size indices: consecutive shuffles, or draws by class frequency."""
    generator, total = torch.Generator().manual_seed(seed), task.steps * task.batch_size
    if task.class_weights:
        frequencies = 1 / torch.tensor(task.class_weights)[labels]
        indices = torch.multinomial(frequencies, total, replacement=True, generator=generator)
    else:
        starts = range(0, total, len(labels))
        indices = torch.cat([torch.randperm(len(labels), generator=generator) for _ in starts])
    return indices[:total].view(task.steps, -1)
