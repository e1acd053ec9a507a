"""Ignored labels, labels per pixel or token, and several labels per input."""

from functools import partial

import pytest
import torch
import torchattacks
from torch import nn
from torch.nn import functional

import dac
from tests.helpers import DEVICE, find_robust_exactly, images, linear, make_linear_task

EPS = 0.05
FULL_STRENGTH = {"schedule": dac.schedules.constant(0)}


def make_dense_task(kind):
    """Return a per-position linear model, inputs, labels, and a function that puts classes last."""
    if kind == "pixels":
        model, x = nn.Conv2d(3, 5, 1), images(6, (3, 4, 4))
    else:
        model, x = nn.Linear(3, 5), images(6, (7, 3))
    model.bias.data = -model.weight.detach().flatten(1).sum(1) / 2
    model, x = model.to(DEVICE), 0.1 + 0.8 * x

    def channels_last(tensor):
        return tensor.movedim(1, -1) if kind == "pixels" else tensor

    return model, x, channels_last(model(x)).argmax(-1), channels_last


dense_kinds = pytest.mark.parametrize("kind", ["pixels", "tokens"])


@dense_kinds
@pytest.mark.parametrize("ignore_index", [-100, 255])
@pytest.mark.parametrize("name", ["dac", "BIM", "FGSM"])
def test_one_step_follows_torchs_cross_entropy_gradient(kind, ignore_index, name):
    model, x, y, channels_last = make_dense_task(kind)
    y[:, 0], y[0] = ignore_index, ignore_index
    logits = channels_last(model(x.requires_grad_())).flatten(0, -2)
    functional.cross_entropy(logits, y.flatten(), ignore_index=ignore_index).backward()
    attack = {
        "dac": dac.PGD(model, EPS, steps=1, random_start=False),
        "BIM": torchattacks.BIM(model, EPS, EPS, steps=1),
        "FGSM": torchattacks.FGSM(model, EPS),
    }[name]
    curriculum = dac.Curriculum(attack, **FULL_STRENGTH, ignore_index=ignore_index)
    torch.testing.assert_close(curriculum(x, y), x + EPS * x.grad.sign())


@dense_kinds
@pytest.mark.parametrize("name", ["PGD", "RFGSM"])
@pytest.mark.parametrize("mode", ["by_label", "by_function", "least_likely", "random"])
def test_targeted_modes_take_a_label_per_position(kind, name, mode):
    model, x, y, channels_last = make_dense_task(kind)
    attack = getattr(torchattacks, name)(model, 0.1, 0.025)
    arguments = [lambda x, y: (y + 1) % 5] if mode == "by_function" else []
    getattr(attack, f"set_mode_targeted_{mode}")(*arguments, quiet=True)
    labels = (y + 1) % 5 if mode == "by_label" else y.clone()
    labels[:, 0] = -100
    adversarial = dac.Curriculum(attack, **FULL_STRENGTH)(x, labels)
    before, after = (channels_last(model(z)).log_softmax(-1) for z in (x, adversarial))
    if mode == "random":
        assert (after - before).gather(-1, y[..., None])[:, 1:].mean() < 0
    else:
        target = before.argmin(-1) if mode == "least_likely" else (y + 1) % 5
        assert ((after - before).gather(-1, target[..., None])[:, 1:] > 0).all()


@pytest.mark.parametrize("name", ["APGD", "CW", "Square"])
def test_other_torchattacks_classes_raise_the_segmentation_loss(name):
    model, x, y, _ = make_dense_task("pixels")
    y[:, 0] = -100
    options = {"CW": {"c": 100, "lr": 0.1}, "Square": {"n_queries": 20}}.get(name, {})
    attack = getattr(torchattacks, name)(model, **options)
    adversarial = dac.Curriculum(attack, **FULL_STRENGTH)(x, y)
    assert functional.cross_entropy(model(adversarial), y) > functional.cross_entropy(model(x), y)


@dense_kinds
def test_tpgd_moves_every_labelled_position(kind):
    model, x, y, channels_last = make_dense_task(kind)
    y[:, 0] = -100
    adversarial = dac.Curriculum(torchattacks.TPGD(model, EPS), **FULL_STRENGTH)(x, y)
    assert torch.equal(channels_last(adversarial - x).abs().amax(-1) > EPS / 4, y != -100)


@dense_kinds
def test_accuracy_per_position_equals_closed_form(kind):
    model, x, y, channels_last = make_dense_task(kind)
    head = linear(3, 5)
    head.load_state_dict({"weight": model.weight.flatten(1), "bias": model.bias})
    flat = nn.Sequential(nn.Flatten(), head), channels_last(x).flatten(0, -2), y.flatten()
    robust = find_robust_exactly(*flat, EPS).view_as(y)[:, 1:]
    y[:, 0] = 255
    result = dac.evaluate(model, x, y.byte(), eps=EPS, ignore_index=255)
    assert (result.samples, result.label_count) == (len(x), robust.numel())
    assert 0 < result.robust == robust.sum() < result.correct == robust.numel()
    for bound in result.robust_interval:  # Wilson's bounds solve the score test's equation
        standard_error = (bound * (1 - bound) / len(x)) ** 0.5
        assert abs(result.robust_accuracy - bound) == pytest.approx(1.959964 * standard_error)


@pytest.mark.parametrize("make", [dac.PGD, torchattacks.FGSM, torchattacks.CW])
def test_ignored_samples_are_not_attacked_or_counted(make):
    model, x, y = make_linear_task(sample_count=30)
    expected = find_robust_exactly(model, x, y, 0.01)[10:]
    y[:10] = -100
    attack = make(model)
    attack.random_start = False
    adversarial = dac.Curriculum(attack, **FULL_STRENGTH)(x, y)
    assert torch.equal(adversarial[:10], x[:10])
    assert not torch.equal(adversarial[10:], x[10:])
    result = dac.evaluate(model, x, y, eps=0.01, attacks=[attack])
    assert (result.samples, result.robust) == (20, expected.sum())


@pytest.mark.parametrize("name", ["dac", "BIM", "FGSM"])
def test_multi_label_step_follows_binary_cross_entropy(name):
    model, x, _ = make_linear_task(sample_count=20)
    y = (model(x.requires_grad_()) > 0).float()
    functional.binary_cross_entropy_with_logits(model(x), y).backward()
    attack = {
        "dac": dac.PGD(model, EPS, steps=1, random_start=False),
        "BIM": torchattacks.BIM(model, EPS, EPS, steps=1),
        "FGSM": torchattacks.FGSM(model, EPS),
    }[name]
    torch.testing.assert_close(
        dac.Curriculum(attack, **FULL_STRENGTH)(x, y), x + EPS * x.grad.sign()
    )


def test_multi_label_accuracy_equals_closed_form_for_each_output():
    model, x, _ = make_linear_task(class_count=6, sample_count=30)
    robust = model(x).abs() > 0.02 * model[1].weight.abs().sum(1)
    result = dac.evaluate(model, x, model(x) > 0, eps=0.02)
    assert 0 < result.robust == robust.sum() < result.label_count == 180
    accuracies = [result.per_class[index].robust_accuracy for index in range(6)]
    assert accuracies == pytest.approx(robust.float().mean(0).tolist())


@pytest.mark.parametrize("objective", [dac.objectives.trades, dac.objectives.mart])
def test_objectives_skip_ignored_tokens(objective):
    clean, adversarial, y = torch.randn(4, 6, 5), torch.randn(4, 6, 5), torch.randint(5, (4, 6))
    y[0, :4] = -100
    counted = y != -100
    expected = objective(clean[counted], adversarial[counted], y[counted])
    torch.testing.assert_close(objective(clean, adversarial, y), expected)


def test_as_many_tokens_as_classes_needs_a_task():
    model, x, y, _ = make_dense_task("tokens")
    x, y, task = x[:, :5].clone().requires_grad_(), y[:, :5], dac.tasks.TokenClassification()
    with pytest.raises(ValueError, match=r"ambiguous.*TokenClassification"):
        dac.PGD(model)(x, y)
    functional.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
    adversarial = dac.PGD(model, EPS, steps=1, random_start=False, task=task)(x, y)
    torch.testing.assert_close(adversarial, x + EPS * x.grad.sign())


def test_ignored_one_hot_row_does_not_make_the_task_multi_label():
    model, x, y = make_linear_task(sample_count=30)
    one_hot = functional.one_hot(y, 10).float()
    one_hot[0] = -100
    result = dac.evaluate(model, x, one_hot, eps=0.01)
    assert (result.label_count, result.robust) == (
        29,
        find_robust_exactly(model, x, y, 0.01)[1:].sum(),
    )


def test_multi_label_objective_and_extra_attack_use_binary_cross_entropy():
    model, x, _ = make_linear_task(sample_count=12)
    y, binary_loss = (model(x) > 0).float(), functional.binary_cross_entropy_with_logits
    torch.testing.assert_close(dac.objectives.adversarial_ce(model(x), y), binary_loss(model(x), y))
    attack = dac.PGD(model, 0.01, loss=partial(binary_loss, reduction="none"))
    assert dac.evaluate(model, x, y, eps=0.01, attacks=[attack]).attacks[-1].passes >= 10 * 12
