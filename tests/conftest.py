import gc
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from adapters_lib.runner import data
from adapters_lib.runner.hardware.allocator import configure_allocator
from adapters_lib.runner.training import Method, TrainingConfig, train
from dac import PGD
from tests.helpers import DEVICE, images, tiny_cnn

collect_ignore = ["accelerator"]  # test_accelerator.py runs it in a subprocess


@pytest.hookimpl(tryfirst=True)  # before -m deselects any
def pytest_collection_modifyitems(items):
    """Start with the longest files and end with the quick ones, so the workers finish together."""
    slow_paths = {
        item.path
        for item in items
        if item.get_closest_marker("slow") or item.get_closest_marker("download")
    }
    # The files in this directory run whole examples, tutorials and benchmarks.
    top_directory = Path(__file__).parent
    items.sort(key=lambda item: (item.path.parent != top_directory, item.path not in slow_paths))


def pytest_collection_finish():
    gc.freeze()  # so that no later collection traverses the imported libraries


def pytest_sessionfinish():
    gc.unfreeze()  # extension modules report uncollected objects as leaks at exit


@pytest.fixture(scope="session", autouse=True)
def _configure_process():
    """Session-scoped, so that it also applies to the other session-scoped fixtures."""
    configure_allocator()  # as the first test of a command would
    # Comparisons with other libraries are exact, which TF32 and nondeterministic kernels break.
    cudnn_flags = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with cudnn_flags, pytest.MonkeyPatch.context() as patch:
        # Subprocesses import this checkout from any directory, whether or not it is installed.
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def model():
    return tiny_cnn()


@pytest.fixture
def xy(model):
    """Images, labelled with the model's predictions."""
    x = images(16)
    return x, model(x).argmax(1)


@pytest.fixture
def short_autoattack(monkeypatch):
    """Shorten AutoAttack's members, whose standard lengths take seconds even on a linear model."""
    import pyautoattack

    construct = pyautoattack.AutoAttack.__init__

    def construct_short(ensemble, *args, **kwargs):
        construct(ensemble, *args, **kwargs)
        # Square's window sizes follow the fraction of its queries used, so fewer still cover them.
        ensemble.square.n_queries, ensemble.square.resc_schedule = 60, True
        ensemble.apgd.n_iter = ensemble.apgd_targeted.n_iter = ensemble.fab.n_iter = 5

    monkeypatch.setattr(pyautoattack.AutoAttack, "__init__", construct_short)


@pytest.fixture(scope="session")
def digits():
    """A CNN trained at eps=0.1, with 120 test images. Tests must not modify it."""
    torch.manual_seed(0)
    features = nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    network = nn.Sequential(*features, nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)).to(DEVICE)
    dataset, config = data.load_dataset("digits"), TrainingConfig(150, 64, 64, lr=0.02)
    train(Method(network, PGD(network, 0.1, steps=2)), dataset.train, config)
    return network.eval(), *dataset.test[:120].load_tensors(DEVICE)
