"""Small substitutes for pretrained weights and for image datasets.

The weights use no RNG, so that the saved runs in `formats/` match them on any version of torch.
"""

import json
import signal
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import open_clip
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from timm.models.resnet import BasicBlock, ResNet
from torch import nn

import adapters_lib
import dac
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.d3.evaluation.attacks import _SystemAttack
from adapters_lib.d3.model import backbone
from adapters_lib.runner.training import TrainingMonitor
from dac._attack_loop.loop import run_attack_loop

COLOURS = {"blue": (40, 60, 200), "green": (50, 180, 60), "red": (210, 50, 40)}
SMALL_RESNET = "small-resnet"
CLIP = {
    "embed_dim": 16,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 16, "patch_size": 4, "width": 32, "head_width": 16, "layers": 2},
    "text_cfg": {"context_length": 24, "vocab_size": 49408, "width": 8, "heads": 2, "layers": 2},
}


def build_deterministic_state(model):
    state = model.state_dict()
    for index, (name, tensor) in enumerate(sorted(state.items())):
        counts = torch.arange(tensor.numel()) + 1000 * index
        noise = ((counts % 8191) ** 2 * 31 + counts * 7) % 8191 / 4095.5 - 1
        if tensor.ndim > 1:
            state[name] = noise.view(tensor.shape) * (3 / tensor[0].numel()) ** 0.5
        elif tensor.ndim == 1:
            state[name] = (1 if name.endswith(("weight", "running_var")) else 0) + 0.1 * noise
    return state


def save_clip(directory):
    directory.mkdir()
    save_file(
        build_deterministic_state(open_clip.CLIP(**CLIP)), directory / "open_clip_model.safetensors"
    )
    config = {
        "model_cfg": CLIP,
        "preprocess_cfg": {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]},
    }
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    return directory


def save_resnet(path):
    save_file(build_deterministic_state(timm.create_model("resnet18")), path)
    return path


def load_small_backbone(weights, stem):
    """`load_backbone`, with a ResNet of three narrow blocks for the name `SMALL_RESNET`."""
    if weights != SMALL_RESNET:
        return backbone.load_backbone(weights, stem)
    with torch.random.fork_rng(devices=[]):
        resnet = ResNet(BasicBlock, (1, 1, 0, 1), channels=(64, 64, 64, 512), block_reduce_first=4)
        resnet.load_state_dict(build_deterministic_state(resnet))
        return backbone.Backbone(resnet, stem)


@contextmanager
def register_small_resnet():
    """Make D3 accept `SMALL_RESNET` as its weights. Its passes are several times faster."""
    with (
        patch("adapters_lib.d3.training.load_backbone", load_small_backbone),
        patch("adapters_lib.d3.serialization.load_backbone", load_small_backbone),
    ):
        yield


def build_cnn(class_count):
    """The network of `formats/classifier-2/`, so its layers must not change."""
    features = nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(64, class_count))


def save_images(root, counts, colours=COLOURS):
    """Noisy patches of colour, in `root/SPLIT/CLASS/`."""
    random = np.random.default_rng(0)
    for split, count in counts.items():
        for name, colour in colours.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = random.normal(colour, 30, (20, 26, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{index}.png")
    return root


def get_options(request, kind):
    """Return the options of the recipe `kind` with its smallest model."""
    return request.getfixturevalue("small_d3_options" if kind == "d3" else f"{kind}_options")


def train_clip(**options):
    """Train with those of the shared `options` that apply to the chosen method."""
    return adapters_lib.train_clip(**ClipConfig.drop_inactive(options))


def to_flags(options):
    arguments = []
    for key, value in options.items():
        values = value if isinstance(value, tuple) else [value]
        arguments += [f"--{key.replace('_', '-')}", *map(str, values)]
    return arguments


class ShortPolicy:
    """A stopping policy with at most `max_level` levels."""

    def __init__(self, policy, max_level):
        self.policy = policy
        self.config = replace(policy.config, max_level=min(max_level, policy.config.max_level))

    def __getattr__(self, name):
        return getattr(self.policy, name)


def run_short_attack_loop(attack, batch, policy, max_level=2):
    return run_attack_loop(attack, batch, ShortPolicy(policy, max_level))


@contextmanager
def shorten_evaluations(step_count=2):
    """Limit the attacks of probes, calibration and evaluation to `step_count` steps.

    They take most of a tiny run's time. Use it where their strength is not under test.
    The attacks of training do not change.
    """
    call_pgd, construct_system_attack = dac.PGD.__call__, _SystemAttack.__init__

    def call_short_pgd(attack, *arguments, **options):  # a curriculum does not use __call__
        attack.steps = min(attack.steps, step_count)
        return call_pgd(attack, *arguments, **options)

    def construct_short_attack(*arguments, **options):
        construct_system_attack(*arguments, **options | {"steps": step_count})

    run_loop = partial(run_short_attack_loop, max_level=step_count)
    with (
        patch("dac.evaluation.stages.run_attack_loop", run_loop),
        patch.object(dac.PGD, "__call__", call_short_pgd),
        patch.object(_SystemAttack, "__init__", construct_short_attack),
    ):
        yield


@contextmanager
def interrupt_after_step(step):
    """Send SIGINT when a recipe completes `step`, and expect the block to stop."""
    on_step = TrainingMonitor.__call__

    def interrupt(monitor, history):
        on_step(monitor, history)
        if len(history) == step:
            signal.raise_signal(signal.SIGINT)

    with patch.object(TrainingMonitor, "__call__", interrupt), pytest.raises(KeyboardInterrupt):
        yield
