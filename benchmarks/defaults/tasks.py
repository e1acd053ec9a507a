"""The tasks: each is a model, a dataset, a training length and a threat."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from adapters_lib.runner import data
from benchmarks.defaults.models import (
    PretrainedResNet,
    PrototypeDistances,
    build_cnn,
    build_mlp,
    build_segmenter,
)

type Examples = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Task:
    """One training problem, under AdamW on a one-cycle schedule.

    Attributes:
        source: "digits", or a file under the data directory.
        build_model: Takes the shape of one image and the number of outputs.
        is_held_out: The rule was not tuned on this task, which is evaluated on test images. The
            other tasks are evaluated on a third of the training images, which they do not train on.
        relabel: (images, class indices) -> the targets, which have `output_count` classes.
        compute_logits: Converts the model's outputs to class logits, unless they already are.
        attack_options: What a user must pass to `dac.PGD` for such outputs.
        class_weights: The weights in the training loss. Classes are sampled in inverse proportion.
        sample_count: The maximum number of images to evaluate on.
    """

    source: str
    build_model: Callable[[Sequence[int], int], nn.Module]
    eps: float
    steps: int
    batch_size: int
    _: KW_ONLY
    is_held_out: bool = False
    norm: Literal["linf", "l2"] = "linf"
    lr: float = 1e-2
    image_size: int = 8
    output_count: int = 10
    relabel: Callable[[Tensor, Tensor], Tensor] = lambda images, labels: labels
    compute_logits: Callable[[Tensor], Tensor] | None = None
    attack_options: Mapping[str, Any] = field(default_factory=dict)
    class_weights: Sequence[float] | None = None
    sample_count: int = 1000

    def load_examples(self, data_directory: Path) -> tuple[Examples, Examples]:
        """Return (images in [0, 1], targets) to train on, and to evaluate on."""
        is_file = self.source != "digits"
        dataset = data.load_dataset(data_directory / self.source if is_file else self.source)
        x, y = self._load_split(dataset.train)
        if self.is_held_out:
            test_x, test_y = self._load_split(dataset.test)
        else:
            count = len(x) // 3
            x, y, test_x, test_y = x[count:], y[count:], x[:count], y[:count]
        return (x, y), (test_x[: self.sample_count], test_y[: self.sample_count])

    def _load_split(self, split: data.Split) -> Examples:
        images, labels = split.load_tensors()
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        images = functional.adaptive_avg_pool2d(images[order], self.image_size).contiguous()
        return images, self.relabel(images, labels[order])


def _compute_distance_loss(distances: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(-distances, labels, reduction="none")


def _compute_binary_logits(logits: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(logits), logits], 1)


def _compute_label_bits(images: Tensor, labels: Tensor) -> Tensor:
    return labels[:, None] >> torch.arange(4) & 1


def _compute_intensity_classes(images: Tensor, labels: Tensor) -> Tensor:
    return torch.bucketize(images[:, 0], torch.tensor([0.2, 0.7]))


_build_batch_norm_cnn = partial(build_cnn, norm=nn.BatchNorm2d)
_build_resnet = partial(PretrainedResNet, stage_count=1)
_FINE_TUNING: dict[str, Any] = {"image_size": 16, "lr": 2e-3, "sample_count": 400}

TASKS: frozendict[str, Task] = frozendict(
    {
        "digits-gelu": Task("digits", partial(build_cnn, activation=nn.GELU), 0.3, 400, 32),
        "digits-batch-norm": Task("digits", _build_batch_norm_cnn, 0.3, 300, 32),
        "digits-l2": Task(
            "digits", partial(build_mlp, widths=(64, 64), norm=nn.LayerNorm), 1, 300, 64, norm="l2"
        ),
        "svhn": Task(
            *("svhn.npz", _build_batch_norm_cnn, 8 / 255, 400, 32),
            lr=5e-3,
            image_size=16,
            sample_count=600,
        ),
        "cifar10": Task(
            "cifar10.npz",
            partial(build_cnn, activation=nn.SiLU, norm=partial(nn.GroupNorm, 2)),
            eps=4 / 255,
            steps=200,
            batch_size=64,
        ),
        "short-run": Task("cifar10.npz", build_mlp, 8 / 255, 142, 128, lr=3e-3),
        "imbalanced": Task(
            *("digits", build_mlp, 0.1, 400, 128),
            output_count=2,
            relabel=lambda images, labels: labels // 5,
            class_weights=(1, 49),
        ),
        "custom-loss": Task(
            *("digits", PrototypeDistances, 0.15, 300, 64),
            compute_logits=torch.neg,
            attack_options={"loss": _compute_distance_loss},
        ),
        "multi-label": Task(
            *("digits", partial(build_mlp, activation=nn.Tanh), 0.15, 300, 64),
            output_count=4,
            relabel=_compute_label_bits,
            compute_logits=_compute_binary_logits,
        ),
        "frozen-norms": Task(
            *("cifar10.npz", partial(_build_resnet, freeze_norms=True), 8 / 255, 150, 16),
            **_FINE_TUNING,
        ),
        "digits-wide": Task(
            *("digits", partial(build_cnn, width=16, activation=nn.Mish), 0.28, 300, 16),
            is_held_out=True,
        ),
        "svhn-mlp": Task(
            "svhn.npz",
            partial(build_mlp, widths=(128, 64), norm=nn.BatchNorm1d),
            eps=6 / 255,
            steps=400,
            batch_size=64,
            is_held_out=True,
        ),
        "gtsrb-l2": Task(
            *("gtsrb.npz", _build_batch_norm_cnn, 0.25, 300, 32),
            is_held_out=True,
            norm="l2",
            image_size=16,
            output_count=43,
            sample_count=600,
        ),
        "segmentation": Task(
            *("digits", build_segmenter, 0.2, 150, 16),
            is_held_out=True,
            output_count=3,
            relabel=_compute_intensity_classes,
            sample_count=100,
        ),
        "trainable-norms": Task(
            *("cifar10.npz", partial(_build_resnet, freeze_norms=False), 4 / 255, 120, 16),
            is_held_out=True,
            **_FINE_TUNING,
        ),
    }
)
