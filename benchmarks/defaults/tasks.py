"""The tasks: each is a model, a dataset, an optimiser, an objective and a threat."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import timm
import torch
from torch import Tensor, nn

import dac
from adapters_lib.clip_lora.classifier import ClipClassifier
from adapters_lib.clip_lora.training import ClipMethod, build_training_config
from adapters_lib.models.clip import backbone
from adapters_lib.runner import data
from adapters_lib.runner.options import Options
from adapters_lib.runner.training import Method, TrainingConfig, build_small_cnn
from benchmarks.harness.models import CLIP_DEFAULTS

type Norm = Literal["linf", "l2"]


class TaskSources(Options):
    data_directory: Path = Path("data")
    """The directory with cifar10.npz, svhn.npz, gtsrb.npz and caltech101/."""
    resnet_weights: str = "resnet18.tv_in1k"
    """A timm name, or a file of ResNet-18 weights."""
    clip_weights: str = "openai"
    """An open_clip tag of ViT-B/32, a file of OpenAI's weights, or an open_clip directory."""
    samples: int = 1000
    """The maximum number of images to evaluate on."""
    validation: bool = False
    """Evaluate on a held-out quarter of the training images. Use it for any tuning."""


@dataclass(frozen=True)
class TaskData:
    """(images in [0, 1], labels) for each split, on the device."""

    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    class_names: list[str]


@dataclass(frozen=True)
class Task:
    """One training problem.

    Attributes:
        source: A path under `TaskSources.data_directory`, or None for the built-in digits.
        config: The steps, batch size, optimiser, schedule and transform of the training images.
        objective: Builds the `Method` that has the loss, from the model.
        shots: Training images per class.
        finalize_model: Called on the trained model, before its evaluation.
    """

    source: str | None
    build_model: Callable[[TaskData, TaskSources], nn.Module]
    config: TrainingConfig
    eps: float
    norm: Norm = "linf"
    objective: Callable[[Any], Method] = Method
    shots: int | Literal["all"] = "all"
    finalize_model: Callable[[Any], None] = lambda model: None
    evaluation_batch_size: int = 1000

    def with_steps(self, steps: int) -> Self:
        return replace(self, config=replace(self.config, steps=steps))

    def load_dataset(self, sources: TaskSources) -> data.Dataset:
        dataset = data.load_dataset(
            "digits" if self.source is None else sources.data_directory / self.source
        )
        if sources.validation:
            return data.hold_out_test_split(dataset.train, dataset.classes)
        return dataset

    def load_data(self, sources: TaskSources, device: torch.device) -> TaskData:
        dataset, transform = self.load_dataset(sources), self.config.transform
        resize = data.ImageTransform(transform.size) if transform else None
        split = dataset.sample_few_shot(self.shots, seed=0)[0]
        if transform != resize:
            # Augment one image per training sample in advance, to keep PIL out of the timed loop.
            split = split[torch.arange(self.config.steps * self.config.batch_size) % len(split)]
        with dac.fork_rng(torch.device("cpu"), seed=0):
            train = split.load_tensors(device, transform)
        test = dataset.test.sample(sources.samples).load_tensors(device, resize)
        return TaskData(train, test, dataset.classes)


class PretrainedResNet(nn.Module):
    """An ImageNet ResNet-18 with a new head, which normalises its inputs."""

    def __init__(self, task_data: TaskData, sources: TaskSources, *, freeze_norms: bool) -> None:
        super().__init__()
        weights = sources.resnet_weights
        is_file = Path(weights).is_file()
        self.freeze_norms = freeze_norms
        self.resnet = timm.create_model(
            "resnet18" if is_file else weights,
            pretrained=True,
            pretrained_cfg_overlay={"file": weights} if is_file else None,
            num_classes=len(task_data.class_names),
        )
        self.mean, self.std = (
            nn.Buffer(torch.tensor(self.resnet.pretrained_cfg[key]).view(3, 1, 1))
            for key in ("mean", "std")
        )
        self.train()

    def forward(self, x: Tensor) -> Any:
        return self.resnet((x - self.mean) / self.std)

    def train(self, mode: bool = True) -> Self:
        # An override, because torchattacks calls train() after every attack. The norms are the
        # only layers of a ResNet-18 that depend on the mode.
        self.training = mode
        self.resnet.train(mode and not self.freeze_norms)
        return self


def build_cnn(task_data: TaskData, sources: TaskSources) -> nn.Module:
    return build_small_cnn(task_data.train[0].shape[1], len(task_data.class_names))


def build_clip(task_data: TaskData, sources: TaskSources) -> nn.Module:
    # A weights file does not record its activation.
    name = "ViT-B-32-quickgelu" if Path(sources.clip_weights).is_file() else "ViT-B-32"
    pretrained = backbone.load_backbone(name, sources.clip_weights)
    model = ClipClassifier(pretrained, task_data.class_names, CLIP_DEFAULTS.prompt)
    model.add_adapters(CLIP_DEFAULTS)
    return model


_FINE_TUNING = TrainingConfig(150, 32, lr=3e-4, transform=data.ImageTransform(64))
_CLIP = CLIP_DEFAULTS.model_copy(
    update={"steps": 120, "batch_size": 16, "flip": True, "augment": True}
)

TASKS: frozendict[str, Task] = frozendict(
    {
        "cifar10": Task("cifar10.npz", build_cnn, TrainingConfig(624, 128), 8 / 255),
        "svhn": Task("svhn.npz", build_cnn, TrainingConfig(400, 128), 8 / 255),
        "digits": Task(None, build_cnn, TrainingConfig(600, 128), 0.3),
        "l2": Task("gtsrb.npz", build_cnn, TrainingConfig(400, 128), 0.5, "l2"),
        "frozen-norms": Task(
            "caltech101", partial(PretrainedResNet, freeze_norms=True), _FINE_TUNING, 4 / 255
        ),
        "trainable-norms": Task(
            "caltech101", partial(PretrainedResNet, freeze_norms=False), _FINE_TUNING, 4 / 255
        ),
        "clip": Task(
            "caltech101",
            build_clip,
            build_training_config(_CLIP, data.ImageTransform(224)),
            2 / 255,
            objective=partial(ClipMethod, config=_CLIP),
            shots=4,
            finalize_model=lambda model: model.scale_update(_CLIP.keep),
            evaluation_batch_size=128,
        ),
    }
)
