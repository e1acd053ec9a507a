"""Host syncs and batch sizes of attacks and evaluation."""

import pytest
import torch
import torchattacks

import dac
from adapters_lib.runner.training import build_small_cnn
from tests.fake_accelerator import record_activity

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)


@pytest.fixture
def task(device):
    model = build_small_cnn(3, 10).to(device).eval()
    x = torch.rand(32, 3, 8, 8).to(device)
    return model, x, model(x).argmax(1)


@pytest.mark.parametrize(
    "options", ["plain", "replay", "normalized", "per feature", "torchattacks"]
)
def test_unscored_call_does_not_sync(task, options):
    model, x, y = task
    attack = dac.PGD(model, torch.rand(3, 1, 1) / 20 if options == "per feature" else 0.03, steps=2)
    attack.replay = options == "replay"
    if options in ("normalized", "torchattacks"):
        attack.normalization, x = (MEAN, STD), dac.Threat(normalization=(MEAN, STD)).normalize(x)
    if options == "torchattacks":
        wrapped = torchattacks.PGD(model, steps=2)
        wrapped.set_normalization_used(MEAN, STD)
        attack = dac.Curriculum(wrapped, schedule=dac.schedules.constant(0))
    attack(x, y)
    with record_activity(allow_float64=False) as activity:
        for _ in range(3):
            adversarial = attack(x, y)
    assert activity.sync_count == 0, activity.syncs
    assert not torch.equal(adversarial, x)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [(lambda x, y: (x - 1, y), "outside the bounds"), (lambda x, y: (x, y + 10), "10 classes")],
)
def test_invalid_batch_is_reported_at_once_on_the_first_call_and_then_on_the_next(
    task, corrupt, message
):
    model, x, y = task
    attack = dac.PGD(model, steps=1)
    with pytest.raises(ValueError, match=message):
        attack(*corrupt(x, y))
    attack(x, y)
    attack(*corrupt(x, y))
    with pytest.raises(ValueError, match=message):
        attack(x, y)
    assert attack(x, y).shape == x.shape


def test_default_curriculum_syncs_only_on_every_fourth_step(task):
    model, x, y = task
    curriculum = dac.Curriculum(dac.PGD(model, 0.1))
    for step in range(20):
        with record_activity(allow_float64=False) as activity:
            curriculum(x, y)
            curriculum.step()
        assert step == 0 or activity.sync_count <= (step % 4 == 0), (step, activity.syncs)


def test_shrinking_batch_has_at_most_four_sizes_and_the_cpus_result(task):
    def attack(model, x, y):
        pgd = dac.PGD(model, 0.1, alpha=0.01, random_start=False)
        curriculum = dac.Curriculum(pgd, 9, criterion=lambda b: (b.indices < len(b) - 3).float())
        return curriculum(x, y).cpu(), curriculum.last.levels

    with record_activity(allow_float64=False) as activity:
        adversarial, levels = attack(*task)
    assert len(levels.unique()) == 10
    assert set(activity.convolution_batch_sizes) == {32, 16, 8}
    torch.testing.assert_close(adversarial, attack(*(part.cpu() for part in task))[0])


def test_evaluate_syncs_rarely_and_equals_the_cpus_result(task):
    model, x, y = task
    with record_activity(allow_float64=False) as activity:
        result = dac.evaluate(model, x, y.cpu().numpy().astype(float), eps=0.03)
    assert activity.sync_count <= 76, activity.syncs
    assert len(activity.convolution_batch_sizes) <= 4
    assert 0 < result.robust == dac.evaluate(model.cpu(), x.cpu(), y.cpu(), eps=0.03).robust
