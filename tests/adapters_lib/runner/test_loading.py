import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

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


def draw_uniform(count, width=augmentation.DRAW_COUNT):
    return torch.rand(count, width, generator=torch.Generator().manual_seed(0))


def test_shift_and_flip_transform_whole_images():
    x, transform = torch.zeros(400, 3, 9, 9), data.ImageTransform(9, shift=1, flip=True)
    x[:, :, 4, 2] = 1
    x = augmentation.augment_batch(x, transform, draw_uniform(400), torch.full((400, 2), 9))
    expected = {(row, column) for row in (3, 4, 5) for column in (1, 2, 3, 5, 6, 7)}
    assert set(map(tuple, x[:, 0].nonzero()[:, 1:].tolist())) == expected


def test_load_tensors_augments_from_the_global_generator(image_directory):
    split = data.load_dataset(image_directory).train[torch.zeros(20).long()]
    batches = [torch.manual_seed(0) and split.load_tensors("cpu", TRANSFORM)[0] for _ in range(2)]
    assert batches[0].shape == (20, 3, 16, 16)
    assert len(batches[0].unique(dim=0)) > 15
    assert torch.equal(*batches)


@pytest.mark.parametrize("shape", [(60, 80), (200, 20)])
def test_crop_distribution_matches_torchvision(shape):
    reference, sizes = v2.RandomResizedCrop(8, (0.3, 1)), torch.tensor([shape] * 2000)
    expected = [reference.make_params([torch.empty(3, *shape)]) for _ in range(2000)]
    expected = np.array([[box[k] for k in ("top", "left", "height", "width")] for box in expected])
    actual = augmentation.sample_boxes(sizes, 0.3, draw_uniform(2000, 22)) * sizes.repeat(1, 2)
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(actual.numpy(), 0), statistic(expected, 0), atol=1)


@pytest.mark.parametrize("box", [(0, 0, 1, 1), (0.1, 0.33, 0.8, 0.25)])
def test_resized_box_matches_pillow(box):
    x, (top, left, height, width) = draw_uniform(40, 40), 40 * np.array(box)
    image = Image.fromarray(x.numpy()).resize((16, 16), box=(left, top, left + width, top + height))
    actual = augmentation.resize_boxes(x[None, None], torch.tensor([box]).float(), 16)
    np.testing.assert_allclose(actual[0, 0], np.clip(image, 0, 1), atol=1e-4)


def test_trivial_augment_matches_torchvision():
    image = (draw_uniform(3, 1600).view(3, 40, 40) * 200 + 20).byte()
    reference = v2.TrivialAugmentWide(interpolation=Image.Resampling.BILINEAR, fill=128)
    space = [*reference._AUGMENTATION_SPACE.items()]
    cases = [(index, level) for level in (-23, 7, 29) for index in range(len(space))]
    draws = torch.zeros(len(cases), augmentation.DRAW_COUNT)
    draws[:, 3:5] = torch.tensor([((i + 0.5) / 14, (level + 30) / 60) for i, level in cases])
    x, transform = image.expand(len(cases), -1, -1, -1) / 255, data.ImageTransform(40, augment=True)
    for actual, (index, level) in zip(
        augmentation.augment_batch(x, transform, draws, None), cases, strict=True
    ):
        name, (get_magnitudes, is_signed) = space[index]
        magnitudes = get_magnitudes(31, 40, 40)
        magnitude = 0.0 if magnitudes is None else float(magnitudes[abs(level)])
        magnitude *= -1 if is_signed and level < 0 else 1
        expected = reference._apply_image_or_video_transform(
            image, name, magnitude, reference.interpolation, reference._fill
        )
        # torchvision truncates to 8 bits twice, and blends the fill twice at a warped border.
        errors = (255 * actual - expected).abs()
        assert errors.quantile(0.9 if 1 <= index <= 5 else 1) <= 2, (name, level)
