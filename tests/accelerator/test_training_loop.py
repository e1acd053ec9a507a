import pytest
import torch

import dac
from adapters_lib.runner.data import ImageArray, ImageTransform, Split
from adapters_lib.runner.training import TrainingConfig, build_small_cnn, train
from tests.fake_accelerator import record_activity


@pytest.fixture
def split():
    return Split.from_images(ImageArray(torch.rand(12, 3, 8, 8).numpy()), torch.arange(12) % 3)


@pytest.mark.parametrize("micro_batch", [12, 4])
@pytest.mark.parametrize(("attacked", "syncs_per_step"), [(False, 1), (True, 2)])
def test_syncs_per_step(device, split, micro_batch, attacked, syncs_per_step):
    model = build_small_cnn(3, 3).to(device)
    attack = dac.Curriculum(dac.PGD(model, steps=1), schedule=dac.schedules.constant(0))
    transform = ImageTransform(8, crop=0.5, flip=True)
    config = TrainingConfig(4, 12, micro_batch, clip_norm=1, transform=transform)
    counts = []
    with record_activity(allow_float64=False) as activity:
        train(
            model,
            split,
            attack if attacked else None,
            config,
            on_step=lambda history: counts.append(activity.sync_count),
        )
    assert torch.tensor(counts).diff().tolist() == [syncs_per_step] * 3, activity.syncs


def test_non_finite_step_is_skipped(device, split):
    model, multipliers = build_small_cnn(3, 3).to(device), iter([1, torch.nan, 1])
    model[0][0].register_forward_hook(lambda module, inputs, output: output * next(multipliers))
    with pytest.warns(UserWarning, match="Step 1 had a non-finite gradient"):
        result = train(model, split, None, TrainingConfig(3))
    assert result.summarize()["skipped_steps"] == 1
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
