"""Other packages' PGD, each with a random start and steps of eps / 4, on whole batches.

ART is imported where it is used, so that the other methods run without it.
"""

import copy
import io
from contextlib import redirect_stderr, suppress
from typing import Any

import foolbox
import torch
import torchattacks
from torch import Tensor, nn

from adapters_lib.runner.data import Split
from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.training import (
    Attack,
    TrainingConfig,
    TrainingResult,
    compute_pgd_step_size,
)
from benchmarks.baselines.published import STEPS
from benchmarks.harness.measurement import time_call


def build_torchattacks_pgd(model: nn.Module, eps: float, steps: int = STEPS) -> Any:
    return torchattacks.PGD(model, eps, alpha=compute_pgd_step_size(eps, steps), steps=steps)


def build_foolbox_pgd(model: nn.Module, eps: float) -> Attack:
    pgd = foolbox.attacks.LinfPGD(rel_stepsize=1 / 4, steps=STEPS)
    wrapped = foolbox.PyTorchModel(model.eval(), (0, 1), next(model.parameters()).device)

    def attack(x: Tensor, y: Tensor) -> Tensor:
        training = model.training
        trainable = [
            parameter for parameter in model.eval().parameters() if parameter.requires_grad
        ]
        model.requires_grad_(False)  # foolbox's backward() would accumulate weight gradients
        attacked: Tensor = pgd.run(wrapped, x, y, epsilon=eps)
        for parameter in trainable:
            parameter.requires_grad_()
        model.train(training)
        return attacked

    return attack


def build_art_pgd(model: nn.Module, eps: float, example_batch: Tensor) -> Attack:
    from art.attacks.evasion import ProjectedGradientDescent

    settings = {
        "max_iter": STEPS,
        "num_random_init": 1,
        "batch_size": len(example_batch),
        "verbose": False,
    }
    pgd = ProjectedGradientDescent(
        _build_art_classifier(model, example_batch), eps=eps, eps_step=eps / 4, **settings
    )
    return lambda x, y: torch.from_numpy(pgd.generate(x.cpu().numpy(), y.cpu().numpy())).to(x)


def train_with_art(
    model: nn.Module,
    config: TrainingConfig,
    split: Split,
    eps: float,
    context: ExecutionContext,
    trainer_name: str = "madry",
    attack_steps: int = STEPS,
) -> TrainingResult:
    """Run ART's "madry", "trades" or "awp" trainer, with its paper's settings.

    They count epochs, so a hook stops them after `config.steps` steps.
    """
    from art.defences import trainer as trainers

    optimizer, scheduler = config.build_optimizer(model)

    def step_scheduler(*arguments: object) -> None:
        if scheduler.last_epoch + 1 == config.steps:
            raise _StopTraining
        scheduler.step()

    optimizer.register_step_post_hook(step_scheduler)
    example_batch = split[:1].load_tensors(context.device, config.transform)[0]
    classifier = _build_art_classifier(model, example_batch, optimizer)
    trainer = trainers.AdversarialTrainerMadryPGD(
        classifier, 1, config.batch_size, eps, eps / 4, attack_steps
    )
    attack = trainer.attack
    attack.set_params(batch_size=config.batch_size, verbose=False)  # the default is 32
    if trainer_name == "trades":
        trainer = trainers.AdversarialTrainerTRADESPyTorch(classifier, attack, beta=6.0)
    elif trainer_name == "awp":
        proxy = copy.deepcopy(model)
        proxy_optimizer = torch.optim.SGD(proxy.parameters(), 0.01)
        proxy_classifier = _build_art_classifier(proxy, example_batch, proxy_optimizer)
        trainer = trainers.AdversarialTrainerAWPPyTorch(
            classifier, proxy_classifier, attack, "PGD", gamma=config.awp, beta=6.0, warmup=0
        )
    epoch_size = len(split) // config.batch_size * config.batch_size or len(split)

    def fit() -> None:
        # One autocast scope covers every step, so its weight cache would go stale.
        autocast = torch.autocast(context.device.type, torch.bfloat16, context.bf16, False)
        with autocast, suppress(_StopTraining), redirect_stderr(io.StringIO()):
            while True:  # one call per epoch, each with new augmentations
                epoch = split[torch.randperm(len(split))[:epoch_size]]
                x, y = epoch.load_tensors("cpu", config.transform)
                trainer.fit(x.numpy(), y.numpy(), batch_size=config.batch_size, nb_epochs=1)

    return TrainingResult([{"passes": attack_steps, "seconds": time_call(fit)[0]}])


class _Float32(nn.Module):
    """ART converts logits to NumPy, which has no bf16."""

    def forward(self, logits: Tensor) -> Tensor:
        return logits.float()


class _StopTraining(Exception):
    pass


def _build_art_classifier(model: nn.Module, example_batch: Tensor, optimizer: Any = None) -> Any:
    from art.estimators.classification import PyTorchClassifier

    with torch.no_grad():
        class_count = model.eval()(example_batch[:1]).shape[1]
    return PyTorchClassifier(
        nn.Sequential(model, _Float32()),
        nn.CrossEntropyLoss(),
        example_batch.shape[1:],
        class_count,
        optimizer,
        clip_values=(0, 1),
        device_type="gpu" if example_batch.is_cuda else "cpu",
    )
