import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from adapters_lib.runner import data
from adapters_lib.runner.data import augmentation
from adapters_lib.runner.training import TrainingConfig
from adapters_lib.runner.training.batches import iter_micro_batches
from tests.helpers import DEVICE

TRANSFORM = data.ImageTransform(16, crop=0.3, shift=1, flip=True, augment=True)


def load_steps(directory, micro_batch=6, first_step=0):
    split, config = data.load_dataset(directory).train, TrainingConfig(8, 6, transform=TRANSFORM)
    assignment = torch.arange(6).split(micro_batch)
    batches = iter_micro_batches(split, config, assignment, first_step, torch.device(DEVICE))
    return [torch.cat(column) for column in zip(*batches, strict=True)]


@pytest.mark.parametrize(
    ("workers", "cache_mib", "micro_batch", "first_step"),
    [(0, 0, 6, 0), (1, 1, 6, 0), (5, 1, 6, 0), (3, 1, 4, 0), (3, 1, 6, 5)],
)
def test_batches_depend_only_on_seed_and_step(
    image_directory, monkeypatch, workers, cache_mib, micro_batch, first_step
):
    expected = load_steps(image_directory)
    assert len(expected[0].unique(dim=0)) > 36  # the split's size: each epoch is augmented anew
    expected = [column[6 * first_step :] for column in expected]
    monkeypatch.setenv("DAC_WORKERS", str(workers))
    monkeypatch.setenv("DAC_CACHE_MIB", str(cache_mib))
    state, thread_count = torch.get_rng_state(), torch.get_num_threads()
    actual = load_steps(image_directory, micro_batch, first_step)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == thread_count


def test_cache_keeps_only_the_images_that_fit(image_directory, monkeypatch):
    monkeypatch.setenv("DAC_CACHE_MIB", "1")
    split, decoded = data.load_dataset(image_directory).test, []
    load_image = data.ImageFiles.load_image
    monkeypatch.setattr(
        data.ImageFiles, "load_image", lambda *args: decoded.append(args) or load_image(*args)
    )
    epochs = [split.load_tensors(transform=data.ImageTransform(224))[0] for _ in range(3)]
    assert len(decoded) == 12 + 2 * (12 - 2**20 // (3 * 224**2))
    assert torch.equal(epochs[0], epochs[2])


def test_prefetch_is_bounded_and_propagates_errors(monkeypatch):
    monkeypatch.setenv("DAC_WORKERS", "2")
    started = [threading.Event() for _ in range(10)]

    def load_batch(index):
        started[index].set()
        if index == 1:
            raise data.DataError("corrupt")
        return torch.zeros(1), torch.tensor([index])

    batches = data.prefetch_batches((partial(load_batch, index) for index in range(10)), DEVICE)
    assert next(batches)[1].item() == 0
    assert started[2].wait(timeout=60)
    assert not started[3].is_set()
    with pytest.raises(data.DataError, match="corrupt"):
        next(batches)
    assert not [thread for thread in threading.enumerate() if "dac-loader" in thread.name]


def test_prefetch_keeps_the_thread_count_of_later_threads(monkeypatch, request):
    monkeypatch.setenv("DAC_WORKERS", "2")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    list(data.prefetch_batches([lambda: (torch.zeros(1), torch.zeros(1))], "cpu"))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == 2


def test_invalid_worker_count_names_the_variable(monkeypatch):
    monkeypatch.setenv("DAC_WORKERS", "-1")
    with pytest.raises(ValueError, match="DAC_WORKERS must be an integer >= 0"):
        next(data.prefetch_batches([], "cpu"))


@pytest.mark.parametrize("shape", [(60, 80), (200, 20)])
def test_crop_distribution_matches_torchvision(shape):
    reference, random = v2.RandomResizedCrop(8, (0.3, 1)), Random(0)
    expected = [reference.make_params([torch.empty(3, *shape)]) for _ in range(2000)]
    expected = np.array([[box[k] for k in ("top", "left", "height", "width")] for box in expected])
    crops = (augmentation.sample_crop(*shape, 0.3, random) for _ in range(2000))
    actual = np.array([[r.start, c.start, r.stop - r.start, c.stop - c.start] for r, c in crops])
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(actual, 0), statistic(expected, 0), atol=1)


def test_trivial_augment_operations_match_torchvision():
    image = Image.fromarray(np.random.default_rng(0).integers(20, 220, (40, 40, 3), np.uint8))
    reference = v2.TrivialAugmentWide(interpolation=Image.Resampling.BILINEAR, fill=128)
    space, errors = reference._AUGMENTATION_SPACE.items(), Counter()
    for operation, (name, (get_magnitudes, signed)) in zip(
        augmentation._OPERATIONS, space, strict=True
    ):
        magnitudes = get_magnitudes(31, 40, 40)
        for strength in (-23, 7, 30):
            magnitude = 0.0 if magnitudes is None else float(magnitudes[abs(strength)])
            magnitude *= -1 if signed and strength < 0 else 1
            expected = reference._apply_image_or_video_transform(
                image, name, magnitude, reference.interpolation, reference._fill
            )
            difference = np.asarray(operation(image, strength / 30), int) - np.asarray(expected)
            errors[name] += int((np.abs(difference) > 1).sum())
    assert not +errors
