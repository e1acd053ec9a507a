"""Inputs, labels, models and autograd contexts of every kind."""

import itertools
import pickle
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import loralib
import pytest
import torch
import torchattacks
from torch import distributed, nn

import dac
from dac import PGD, Curriculum
from tests.helpers import (
    DEVICE,
    Wrapped,
    advance_to_step,
    assert_state_unchanged,
    distance,
    images,
    linear,
    record_batch_sizes,
)

EPS = 2 / 255
ATTACKS = {
    "native": lambda model: PGD(model, EPS),
    "stepper": lambda model: torchattacks.PGDL2(model, 0.3),
    "re-run": lambda model: torchattacks.CW(model, c=10, steps=9, lr=0.05),
}
any_attack = pytest.mark.parametrize("make", ATTACKS.values(), ids=ATTACKS)


def run(attack, x, y):
    with dac.fork_rng(x.device, seed=0):
        return advance_to_step(Curriculum(attack, schedule=dac.schedules.inverse_sqrt(10)), 5)(x, y)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("shape", [(), (24,), (4, 6), (2, 3, 4), (1, 2, 3, 4)])
def test_any_input_shape(norm, shape):
    x = images(5, shape)
    model = Wrapped(linear(x[0].numel(), 3), before=lambda x: x.reshape(len(x), -1))
    y = model(x).argmax(1)
    adversarial = run(PGD(model, 0.1, norm=norm), x, y)
    assert adversarial.shape == x.shape
    assert (dac.losses.cross_entropy(model(adversarial), y) > PGD(model).loss(model(x), y)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.3), ("l1", 1.0)])
def test_rounding_never_leaves_the_ball(model, xy, dtype, norm, eps):
    x = xy[0].to(dtype)
    adversarial = run(PGD(model.to(dtype), eps, norm=norm), x, xy[1])
    assert adversarial.dtype == dtype
    assert eps / 2 < distance(adversarial, x, norm).max() <= eps * (1 + 1e-4)


@any_attack
@pytest.mark.parametrize(
    "convert",
    [
        lambda y: y.to(torch.uint8),
        lambda y: y.float(),
        lambda y: y[:, None],
        lambda y: y.tolist(),
        lambda y: y.cpu().numpy(),
        lambda y: nn.functional.one_hot(y, 5),
        lambda y: nn.functional.one_hot(y, 5).double(),
    ],
)
def test_label_formats_agree(model, xy, make, convert):
    x, y = xy
    torch.testing.assert_close(run(make(model), x, convert(y)), run(make(model), x, y))


def test_mixup_labels_raise_the_mixed_loss(model, xy):
    x, y = xy
    mixed = 0.6 * nn.functional.one_hot(y, 5) + 0.4 * nn.functional.one_hot((y + 1) % 5, 5)
    x.requires_grad_()
    nn.functional.cross_entropy(model(x), mixed).backward()
    adversarial = PGD(model, EPS, steps=1, random_start=False)(x, mixed)
    torch.testing.assert_close(adversarial, (x + EPS * x.grad.sign()).clamp(0, 1))
    assert not adversarial.requires_grad


@any_attack
@pytest.mark.parametrize(
    "wrap", [lambda z: (z, None), lambda z: {"logits": z}, lambda z: SimpleNamespace(logits=z)]
)
def test_output_formats_agree(model, xy, make, wrap):
    assert torch.equal(run(make(Wrapped(model, after=wrap)), *xy), run(make(model), *xy))


@pytest.mark.parametrize("squeeze", [False, True])
def test_single_logit_is_a_binary_classifier(squeeze):
    head, x, y = linear(20, 1), 0.25 + images(6, [20]) / 2, torch.tensor([0.0, 1.0] * 3)
    model = Wrapped(head, after=lambda z: z.squeeze(1) if squeeze else z)
    expected = x + EPS * head.weight.sign() * (1 - 2 * y.to(x))[:, None]
    torch.testing.assert_close(PGD(model, EPS)(x, y), expected)


def test_segmentation_labels():
    model, x = nn.Conv2d(3, 4, 1).to(DEVICE), images(4)
    y = model(x).argmax(1)
    assert (model(run(PGD(model, 0.2), x, y)).argmax(1) != y).float().mean() > 0.2


@pytest.mark.parametrize("bounds", [(-3.0, 3.0), None])
def test_regression_with_a_custom_loss_and_bounds(bounds):
    model, x = linear(20, 1), 6 * images(8, [20]) - 3
    y = model(x).detach()[:, 0] - 100
    attack = PGD(model, 2.0, bounds=bounds, loss=lambda out, y: (out[:, 0] - y).square())
    expected = x + 2 * model.weight.sign()
    torch.testing.assert_close(run(attack, x, y), expected.clamp(*bounds) if bounds else expected)


def test_targeted_attack_reaches_its_target(model, xy):
    target = (xy[1] + 1) % 5
    assert torch.equal(model(run(PGD(model, 0.3, targeted=True), xy[0], target)).argmax(1), target)


@pytest.mark.parametrize(("scale", "dtype"), [(1e4, torch.float32), (200, torch.float16)])
def test_confident_model_is_still_attacked(scale, dtype):
    head, x = linear(), 0.25 + images(8, [20]) / 2
    head.bias.data[0] = 3
    model = Wrapped(head.to(dtype), after=lambda z: scale * z)
    adversarial = PGD(model, 0.01)(x.to(dtype), [0] * 8)
    direction = (head.weight[1] - head.weight[0]).sign()
    torch.testing.assert_close(adversarial.float(), x + 0.01 * direction.float(), atol=1e-3, rtol=0)


@any_attack
@pytest.mark.parametrize("scope", [torch.no_grad, torch.inference_mode])
def test_works_without_autograd(model, xy, make, scope):
    expected, attack = run(make(model), *xy), make(model)
    with assert_state_unchanged(model), scope():
        assert torch.equal(run(attack, xy[0].clone(), xy[1].clone()), expected)


@any_attack
def test_training_under_autocast_keeps_weight_gradients(model, xy, make):
    x, y = xy
    with torch.autocast(DEVICE, torch.bfloat16):
        adversarial = run(make(model), x, y)
        logits = model(adversarial)
    nn.functional.cross_entropy(logits, y).backward()
    assert adversarial.dtype == torch.float32
    assert (logits.argmax(1) != y).any()
    assert all(parameter.grad.any() for parameter in model.parameters())


@any_attack
@pytest.mark.parametrize("fails", [False, True])
def test_attack_leaves_model_and_inputs_unchanged(model, xy, make, fails):
    calls, before = itertools.count(), xy[0].clone()

    def fail_on_the_second_pass(x):
        if fails and next(calls):
            raise MemoryError
        return x

    failing_model = Wrapped(model, before=fail_on_the_second_pass)
    curriculum = Curriculum(make(failing_model), 10)
    with (
        assert_state_unchanged(failing_model),
        pytest.raises(MemoryError) if fails else nullcontext(),
    ):
        curriculum(*xy)
    assert torch.equal(xy[0], before)


@any_attack
def test_channels_last_an_empty_batch_and_a_model_that_writes_to_its_input(model, xy, make):
    x, y = xy
    expected = run(make(model), x, y)
    actual = run(make(model), x.to(memory_format=torch.channels_last), y)
    assert distance(actual, x).mean().item() == pytest.approx(
        distance(expected, x).mean().item(), rel=0.2
    )
    assert run(make(model), x[:0], y[:0]).shape == (0, 3, 8, 8)
    mutating_model = Wrapped(model, before=lambda x: x.mul_(2) / 2)
    torch.testing.assert_close(run(make(mutating_model), x, y), expected)


@any_attack
def test_model_may_move_after_the_attack_is_built(model, xy, make):
    curriculum = Curriculum(make(model.cpu()), 10)
    model.to(DEVICE, torch.float64)
    x = xy[0].cpu().double()
    adversarial = curriculum(x, xy[1].cpu())
    assert (adversarial.device, adversarial.dtype) == (x.device, x.dtype)
    assert not torch.equal(adversarial, x)


def test_frozen_does_not_merge_lora_and_holds_caches():
    class Caching(loralib.Linear):
        cached = False

        @contextmanager
        def while_frozen(self):
            self.cached = not self.training
            yield
            self.cached = False

    layer = Caching(4, 4, r=2)
    nn.init.ones_(layer.lora_B)
    weight = layer.weight.clone()
    with dac.frozen(nn.Sequential(layer)):
        assert layer.cached
        assert torch.equal(layer.weight, weight)
        assert not layer.lora_A.requires_grad
    assert (layer.cached, layer.training, layer.lora_A.requires_grad) == (False, True, True)


def test_perturbation_rounded_to_zero_is_reported_as_unperturbed(model, xy):
    x = (0.6 + xy[0] / 4).bfloat16()
    curriculum = Curriculum(PGD(model.bfloat16(), 0.5 / 255), 10)
    assert torch.equal(curriculum(x, xy[1]), x)
    assert curriculum.last.unperturbed.all()


@any_attack
def test_model_that_squeezes_a_batch_of_one(model, xy, make):
    x, y = xy[0][:1], xy[1][:1]
    assert torch.equal(run(make(Wrapped(model, after=torch.squeeze)), x, y), run(make(model), x, y))


@any_attack
def test_attack_bypasses_ddp(model, xy, make, tmp_path):
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        with record_batch_sizes(wrapped) as sizes:
            assert torch.equal(run(make(wrapped), *xy), run(make(model), *xy))
        assert sizes == []
    finally:
        distributed.destroy_process_group()


def test_curriculum_can_be_pickled(model, xy):
    curriculum = advance_to_step(Curriculum(PGD(model), 10, eps_ramp=5), 2)
    assert torch.equal(pickle.loads(pickle.dumps(curriculum))(*xy), curriculum(*xy))
