"""Finding a network's classification layers, and starting new ones at the class means."""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

import dac
from adapters_lib.classifier.model import ImageClassifier
from adapters_lib.runner import training
from dac.weights.averaging import estimate_norm_statistics

type Head = nn.Linear | nn.Conv2d

_LOGIT_STD = 2.0
_NORM_SAMPLES = 128


def find_heads(model: ImageClassifier) -> list[Head]:
    """Return the linear layers or 1 x 1 convolutions that give the logits, often only one."""
    outputs: list[tuple[Head, Tensor]] = []

    def cut_graph(layer: Head, inputs: object, output: Tensor) -> Tensor:
        outputs.append((layer, output.detach().requires_grad_()))
        return outputs[-1][1].clone()

    with ExitStack() as hooks, torch.enable_grad(), dac.frozen(model):
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(cut_graph))
        if (logits := model(model.create_example())).requires_grad:
            logits.sum().backward()  # which stops at the last layer on each path
    heads = [*dict.fromkeys(layer for layer, output in outputs if output.grad is not None)]
    shapes = {(len(head.weight), head.weight.shape[2:].numel()) for head in heads}
    return heads if shapes == {(len(model.class_names), 1)} else []


@torch.no_grad()
def initialize_heads(
    model: ImageClassifier,
    heads: list[Head],
    loader: training.EvaluationLoader,
    force: bool = False,
) -> bool:
    """Make each of `heads` a nearest-class-mean classifier, and return True.

    Without `force`, heads that already classify `loader` are kept, and the result is False.
    """
    for head in heads:
        if not (force := _initialize_head(model, head, loader, force)):
            break
    return force


def _initialize_head(
    model: ImageClassifier, head: Head, loader: training.EvaluationLoader, force: bool
) -> bool:
    inputs: list[Tensor] = []

    def compute_features(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        predictions, features = model(x).argmax(1), inputs[-1].float()
        inputs.clear()
        # A head that runs at each position has its outputs averaged.
        features = features.movedim(1, -1) if isinstance(head, nn.Conv2d) else features
        return features.reshape(len(x), -1, features.shape[-1]).mean(1), predictions, y

    with head.register_forward_pre_hook(lambda _, x: inputs.append(x[0])), dac.frozen(model):
        features, predictions, labels = loader.map_batches(compute_features)
    one_hot = functional.one_hot(labels, len(model.class_names)).float()
    means = one_hot.T @ features / one_hot.sum(0)[:, None].clamp(min=1)
    centre = means.mean(0)
    weight = functional.normalize(means - centre)
    logits = (features - centre) @ weight.T
    old_accuracy, new_accuracy = (
        (p == labels).float().mean() for p in (predictions, logits.argmax(1))
    )
    if is_new := force or bool(old_accuracy < (new_accuracy + 1 / len(means)) / 2):
        weight *= _LOGIT_STD / logits.std().clamp(min=1e-6)
        if head.bias is None:  # the centre cannot be subtracted, so project it out
            direction = functional.normalize(centre, dim=0)
            weight -= (weight @ direction)[:, None] * direction
        else:
            head.bias.copy_(-weight @ centre)
        head.weight.copy_(weight.view_as(head.weight))
    return is_new


@torch.no_grad()
def refit_to_batch_statistics(
    model: ImageClassifier, heads: list[Head], loader: training.EvaluationLoader
) -> None:
    """Refit new `heads` to the features that batch norms give in training mode, on this data."""
    if norms := [m for m in model.train().modules() if isinstance(m, _BatchNorm) and m.training]:
        batches = (x for x, _ in replace(loader, samples=_NORM_SAMPLES) if len(x) > 1)
        with loader.context.autocast():
            estimate_norm_statistics(model, norms, batches)
        initialize_heads(model, heads, loader, force=True)
