"""Finding a network's classification layer, and starting a new one at the class means."""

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


def find_head(model: ImageClassifier) -> Head | None:
    """Return the last linear layer or 1 x 1 convolution to run, if it gives the logits."""
    executed: list[Head] = []
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    hooks = [m.register_forward_hook(lambda layer, *_: executed.append(layer)) for m in layers]
    with torch.no_grad(), dac.frozen(model):
        model(model.mean.new_zeros(2, 3, model.image_size, model.image_size))
    for hook in hooks:
        hook.remove()
    shape = executed[-1].weight.shape if executed else torch.Size([0])
    return executed[-1] if shape[0] == len(model.class_names) and shape[2:].numel() == 1 else None


@torch.no_grad()
def initialize_head(
    model: ImageClassifier, head: Head, loader: training.EvaluationLoader, force: bool = False
) -> bool:
    """Make `head` a nearest-class-mean classifier, and return True.

    Without `force`, a head that already classifies `loader` is kept, and the result is False.
    """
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
    model: ImageClassifier, head: Head, loader: training.EvaluationLoader
) -> None:
    """Refit a new `head` to the features that batch norms give in training mode, on this data."""
    if norms := [m for m in model.train().modules() if isinstance(m, _BatchNorm) and m.training]:
        batches = (x for x, _ in replace(loader, samples=_NORM_SAMPLES) if len(x) > 1)
        with loader.context.autocast():
            estimate_norm_statistics(model, norms, batches)
        initialize_head(model, head, loader, force=True)
