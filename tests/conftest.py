import os
from pathlib import Path

import pytest
import torch

from adapters_lib.runner import data
from adapters_lib.runner.training import Method, TrainingConfig, build_small_cnn, train
from dac import PGD, Curriculum
from tests.helpers import DEVICE, images, tiny_cnn

collect_ignore = ["accelerator"]  # test_accelerator.py runs it in a subprocess


@pytest.hookimpl(tryfirst=True)  # before -m deselects any
def pytest_collection_modifyitems(items):
    """Start with the files whose tests are all slow, so that the workers finish together."""
    paths_with_quick_tests = {
        item.path
        for item in items
        if not (item.get_closest_marker("slow") or item.get_closest_marker("download"))
    }
    items.sort(key=lambda item: item.path in paths_with_quick_tests)


@pytest.fixture(scope="session", autouse=True)
def _configure_process():
    """Session-scoped, so that it also applies to the other session-scoped fixtures."""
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


@pytest.fixture(scope="session")
def digits():
    """A CNN trained at eps=0.1, with 120 test images. Tests must not modify it."""
    torch.manual_seed(0)
    dataset, network = data.load_dataset("digits"), build_small_cnn(1, 10).to(DEVICE)
    train(Method(network, Curriculum(PGD(network, 0.1), 80)), dataset.train, TrainingConfig(80, 64))
    return network.eval(), *dataset.test[:120].load_tensors(DEVICE)
