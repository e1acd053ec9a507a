import pytest
import torch
from torch import nn

import dac
from adapters_lib.runner.data import ImageArray, ImageTransform, Split
from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.training import (
    Batch,
    Method,
    Trainer,
    TrainingConfig,
    build_small_cnn,
    train,
)
from adapters_lib.runner.training.batches import iter_micro_batches
from tests.fake_accelerator import record_activity


@pytest.fixture
def split():
    return Split.from_images(ImageArray(torch.rand(12, 3, 8, 8).numpy()), torch.arange(12) % 3)


@pytest.mark.parametrize("micro_batch", [12, 4])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("schedule", ["cosine", "one-cycle"])
def test_unscored_step_does_not_sync(device, split, micro_batch, optimizer, schedule):
    model = build_small_cnn(3, 3).to(device)
    attack = dac.Curriculum(dac.PGD(model, steps=2), schedule=dac.schedules.constant(0))
    options = {"optimizer": optimizer, "schedule": schedule, "average": 0.1, "awp": 0.01}
    config = TrainingConfig(9, 12, clip_norm=1, **options)
    trainer, method = Trainer(model, config, ExecutionContext(device)), Method(model, attack)
    x, y = split.load_tensors(device)
    batch = [*map(Batch, x.split(micro_batch), y.split(micro_batch), strict=True)]
    trainer.run_step(method, batch)
    with record_activity(allow_float64=False) as activity:
        for _ in range(3):
            trainer.run_step(method, batch)
    assert activity.sync_count == 0, activity.syncs


def test_loop_reads_statistics_for_several_steps_at_once(device, split, monkeypatch):
    monkeypatch.setattr("adapters_lib.runner.training.loop._READ_INTERVAL_SECONDS", 1e3)
    model, counts = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)).to(device), []
    config = TrainingConfig(60, transform=ImageTransform(8, crop=0.5, flip=True))
    with record_activity(allow_float64=False) as activity:
        model.register_forward_pre_hook(lambda *_: counts.append(activity.sync_count))
        history = train(Method(model), split, config).history
    assert (len(history), len(set(counts[48:]))) == (60, 4), activity.syncs


@pytest.mark.parametrize("device_mib", [0, 1])
def test_augmented_batches_equal_the_cpus_with_no_sync(device, monkeypatch, device_mib):
    monkeypatch.setenv("DAC_DEVICE_MIB", str(device_mib))
    pixels = torch.randint(256, (30, 3, 12, 12), dtype=torch.uint8).numpy()
    split = Split.from_images(ImageArray(pixels, 255), torch.arange(30))
    transform = ImageTransform(8, crop=0.4, shift=1, flip=True, augment=True)
    arguments = split, TrainingConfig(12, 14, transform=transform), torch.arange(14).split(7), 3
    expected = list(iter_micro_batches(*arguments, torch.device("cpu")))
    batches = iter_micro_batches(*arguments, device)
    actual = [next(batches)]
    if device_mib:  # the images are on the device by now
        monkeypatch.delattr(ImageArray, "load_pixels")
    with record_activity(allow_float64=False) as activity:
        actual += batches
    assert activity.sync_count == 0, activity.syncs
    torch.testing.assert_close([(x.cpu(), y.cpu()) for x, y in actual], expected, atol=0, rtol=0)


def test_non_finite_step_is_skipped(device, split):
    model, multipliers = build_small_cnn(3, 3).to(device), iter([1, torch.nan, 1])
    model[0][0].register_forward_hook(lambda module, inputs, output: output * next(multipliers))
    with pytest.warns(UserWarning, match="Step 1 had a non-finite gradient"):
        result = train(Method(model), split, TrainingConfig(3))
    assert result.summarize()["skipped_steps"] == 1
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
