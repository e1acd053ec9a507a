"""The training loop that every method runs in."""

import time

import torch
from torch import Tensor, nn, optim
from torch.nn import functional

import dac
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
    (images, labels), classifier = train, adapt_model(model, task)
    batch_indices = sample_batch_indices(labels, task, seed)
    weight = torch.tensor(task.class_weights, dtype=torch.float) if task.class_weights else None
    optimizer = optim.AdamW(model.parameters(), task.lr, fused=True)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, task.lr, total_steps=task.steps)
    attack = method(model.train(), task)
    with dac.count_passes(model) as counter:
        start_time = time.process_time()
        for indices in batch_indices:
            x, y = images[indices], labels[indices]
            loss = functional.cross_entropy(classifier(attack(x, y)), y, weight)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if isinstance(attack, dac.Curriculum):
                attack.step()
        seconds = time.process_time() - start_time
    # The weight update is one of the counted passes.
    return {"passes": counter.count / batch_indices.numel() - 1, "seconds": seconds}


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
