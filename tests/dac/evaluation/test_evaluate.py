import json
import weakref

import numpy as np
import pytest
import torch
import torchattacks
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dac
from tests import helpers
from tests.helpers import (
    DEVICE,
    Wrapped,
    assert_state_unchanged,
    distance,
    images,
    linear,
    record_batch_sizes,
)


def make_mislabelled_task(class_count, sample_count=200):
    """A linear task on images far from the bounds, with every tenth label wrong."""
    model, x, _ = helpers.make_linear_task(class_count, sample_count, (1, 6, 6))
    x = 0.25 + x / 2
    y = model(x).argmax(1)
    y[::10] = (y[::10] + 1) % class_count
    return model, x, y


def count_robust_exactly(*arguments):
    return int(helpers.find_robust_exactly(*arguments).sum())


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.008), ("l2", 0.04)])
@pytest.mark.parametrize(
    ("classes", "scale", "shift"),
    [
        *((classes, 1, 0) for classes in (2, 3, 5, 10, 40)),
        # The extremes: a single wrong class, and enough of them for class screening.
        *(
            pytest.param(classes, *distortion, marks=pytest.mark.slow)
            for classes in (2, 40)
            for distortion in [(1e4, 0), (1e-4, 0), (1, -50)]
        ),
    ],
)
def test_default_suite_equals_the_closed_form(classes, norm, eps, scale, shift):
    model, x, y = make_mislabelled_task(classes)
    distorted = Wrapped(model, after=lambda logits: scale * logits + shift)
    result = dac.evaluate(distorted, x, y, eps=eps, norm=norm, batch_size=200)
    assert 0 < result.robust == count_robust_exactly(model, x, y, eps, norm) < result.correct == 180
    assert result.warnings == ()
    assert result.attacks[1].attacked == 180 - result.attacks[0].fooled


@pytest.mark.parametrize("classes", [2, 3, 5])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.05)])
@pytest.mark.usefixtures("short_autoattack")
def test_autoattack_equals_the_closed_form(classes, norm, eps):
    model, x, y = make_mislabelled_task(classes, 20)
    result = dac.evaluate(model, x, y, eps=eps, norm=norm, suite="autoattack")
    assert 0 < result.robust == count_robust_exactly(model, x, y, eps, norm) < result.correct
    assert [attack.name for attack in result.attacks] == ["APGD-CE", "APGD-T", "FAB-T", "Square"]
    assert result.attacks[-1].passes >= 60 * result.robust


@pytest.mark.slow
def test_autoattack_has_the_standard_lengths():
    model, x, y = make_mislabelled_task(3, 20)
    result = dac.evaluate(model, x, y, eps=0.01, suite="autoattack")
    assert 0 < result.robust == count_robust_exactly(model, x, y, 0.01, "linf") < result.correct
    for attack, pass_count in zip(result.attacks, (100, 2 * 100, 2 * 100, 5000), strict=True):
        assert attack.passes >= pass_count * result.robust


@pytest.mark.parametrize("suite", ["default", "pgd20", "autoattack"])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.usefixtures("short_autoattack")
def test_single_logit_on_vectors(suite, shape):
    head, x = linear(20, 1), 0.3 + 0.4 * images(40, [20])
    head.bias.data = -head.weight.detach().sum(1) / 2
    z = head(x)[:, 0]
    model = Wrapped(head, after=lambda logit: 1e4 * logit.reshape(shape))
    result = dac.evaluate(model, x, z > 0, eps=0.01, suite=suite)
    assert 0 < result.robust == (z.abs() > 0.01 * head.weight.abs().sum()).sum() < 40


@pytest.mark.parametrize("seed", range(3))
def test_pgd20_fools_every_sample_that_torchattacks_does(digits, seed):
    model, x, y = digits
    torch.manual_seed(seed)
    attack = torchattacks.PGD(model, 0.15, 0.15 / 4, 20)
    reference = (
        model(torch.cat(list(map(attack, x.split(60), y.split(60), strict=True)))).argmax(1) == y
    )
    settings = {"suite": "pgd20", "seed": seed, "batch_size": 60, "keep_examples": True}
    actual_result = dac.evaluate(model, x, y, eps=0.15, **settings)
    assert not (actual_result.examples.robust & ~reference.cpu()).any()
    assert actual_result.robust >= reference.sum() - 6
    assert actual_result.attacks[0].passes < 20 * actual_result.correct
    if x.is_cpu:  # the total depends on the model, which trains differently on an accelerator
        assert actual_result.passes < 20 * len(x)


@pytest.mark.slow
def test_improbable_but_sensitive_class_is_targeted():
    model, x, _ = make_mislabelled_task(30)
    head = model[1]
    head.weight.data[:-1] /= 100
    head.weight.data[-1] = 20 * head.weight.data[-1].sign()
    head.bias.data = -head.weight.detach().sum(1) / 2 - torch.arange(30).to(x) / 2
    x, y = 0.5 + (x - 0.5) / 100, torch.zeros(200, dtype=torch.long, device=DEVICE)
    result = dac.evaluate(model, x, y, eps=0.02)
    assert 0 < result.robust == count_robust_exactly(model, x, y, 0.02, "linf") < 190


def test_misclassified_intermediate_iterate_counts_as_success():
    """The loss rises all the way, but the prediction is wrong only in a band on the way."""

    def logits(x):
        band = ((x - 0.535).abs() < 0.014).float()
        return torch.cat([0 * x, x - 1 + band], 1)

    model, x = Wrapped(nn.Identity(), after=logits), torch.full((1, 1), 0.5, device=DEVICE)
    stepping = dac.PGD(model, 0.1, alpha=0.02, random_start=False)
    assert model(stepping(x, [0])).argmax() == 0
    assert dac.evaluate(model, x, [0], eps=0.1, attacks=[stepping]).robust == 0


def test_stages_attack_only_robust_samples_and_counts_are_consistent(digits, tmp_path):
    model, x, y = digits
    with record_batch_sizes(model) as sizes:
        result = dac.evaluate(model, x, y, eps=0.15, suite="pgd20", attacks=[dac.PGD(model)])
    first, second = result.attacks
    assert first.attacked == result.correct == (model(x).argmax(1) == y).sum()
    assert second.attacked == first.attacked - first.fooled == result.robust + second.fooled
    padding_row_count = sum(sizes) - 2 - result.passes  # two samples run ahead to check the labels
    assert padding_row_count == 0 if x.is_cpu else padding_row_count >= 0

    p, n, z = result.robust_accuracy, len(x), 1.959964
    half = z * (p * (1 - p) / n + z**2 / 4 / n**2) ** 0.5
    wilson = [(p + z**2 / 2 / n + side * half) / (1 + z**2 / n) for side in (-1, 1)]
    result.save(tmp_path / "new" / "result.json")
    saved = json.loads((tmp_path / "new" / "result.json").read_text())
    assert saved["robust_interval"] == pytest.approx(wilson)
    assert (saved["samples"], saved["threat"]["eps"], saved["suite"]) == (120, 0.15, "pgd20")
    assert all(part in str(result) for part in ("120 samples", "eps=0.15", "PGD-20", f"{p:.1%}"))


@pytest.mark.slow
def test_loaders_datasets_and_one_hot_labels_agree():
    model, x, y = make_mislabelled_task(4)
    dataset = TensorDataset(x, y)
    sources = [[x, nn.functional.one_hot(y)], [dataset], [DataLoader(dataset, 150, shuffle=True)]]
    for source in sources:
        with record_batch_sizes(model) as sizes:
            result = dac.evaluate(model, *source, eps=0.01, batch_size=64)
        assert (result.samples, result.robust) == (
            200,
            count_robust_exactly(model, x, y, 0.01, "linf"),
        )
        assert max(sizes) == 64


def test_evaluate_releases_batch_tensors(model):
    alive = weakref.WeakSet()

    def iter_batches():
        for _ in range(6):
            assert len(alive) == 0
            x = images(8)
            yield x, model(x).argmax(1)

    tracked_model = Wrapped(model, before=lambda x: alive.add(x) or x)
    assert dac.evaluate(tracked_model, iter_batches(), eps=0.01, suite="pgd20").samples == 48


@pytest.mark.parametrize("suite", ["default", "pgd20", "autoattack"])
@pytest.mark.usefixtures("short_autoattack")
def test_no_side_effects_and_the_same_result_under_inference_mode(model, xy, suite, capsys):
    loader = DataLoader(TensorDataset(xy[0][:6], xy[1][:6]), 6, shuffle=True)
    expected = dac.evaluate(model, loader, eps=0.06, suite=suite, keep_examples=True)
    torch.manual_seed(5)
    with assert_state_unchanged(model), torch.inference_mode():
        result = dac.evaluate(model, loader, eps=0.06, suite=suite, keep_examples=True)
    assert torch.equal(result.examples.adversarial, expected.examples.adversarial)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.005), ("l2", 0.03)])
def test_extra_attacks_are_projected_into_eps(norm, eps):
    model, x, y = make_mislabelled_task(4, 60)
    targeted = torchattacks.PGD(model, 0.3)
    targeted.set_mode_targeted_least_likely(quiet=True)
    added = [
        torchattacks.CW(model, c=10),
        torchattacks.EADEN(model, initial_const=1, binary_search_steps=2, max_iterations=10),
        dac.PGD(model, 0.3),
        targeted,
        lambda x, y: torch.rand_like(x),
    ]
    result = dac.evaluate(model, x, y, eps=eps, norm=norm, attacks=added)
    assert 0 < result.robust == count_robust_exactly(model, x, y, eps, norm)
    assert [a.name for a in result.attacks[-5:]] == ["CW", "EADEN", "PGD", "PGD", "<lambda>"]
    assert all(attack.passes >= result.robust for attack in result.attacks)


def test_examples_are_adversarial_and_plottable(digits, tmp_path):
    model, x, y = digits
    result = dac.evaluate(model, x, y, eps=0.15, suite="pgd20", keep_examples=True, batch_size=50)
    examples = result.examples
    assert torch.equal(examples.clean, x.cpu())
    assert distance(examples.adversarial, examples.clean).max() <= 0.15 + 1e-6
    assert torch.equal(model(examples.adversarial.to(DEVICE)).argmax(1).cpu(), examples.predictions)
    assert torch.equal(examples.predictions == y.cpu(), examples.robust)
    assert examples.robust.sum() == result.robust
    figure = examples.plot(tmp_path / "examples.png", count=4)
    assert [axes.get_title()[:14] for axes in figure.axes[4:8]] == ["perturbation x"] * 4
    assert Image.open(tmp_path / "examples.png").width > 500


@pytest.mark.parametrize(("norm", "eps"), [("linf", 2.6 / 255), ("l2", 0.1)])
@pytest.mark.slow
def test_eight_bit_examples_remain_adversarial_after_png_round_trip(model, tmp_path, norm, eps):
    x = (images(24) * 255).round() / 255
    y = model(x).argmax(1)
    result = dac.evaluate(model, x, y, eps=eps, norm=norm, eight_bit=True, keep_examples=True)
    strip = result.examples.adversarial.permute(0, 2, 3, 1).reshape(-1, 8, 3)
    Image.fromarray((strip * 255).round().byte().numpy()).save(tmp_path / "strip.png")
    pixels = torch.tensor(np.array(Image.open(tmp_path / "strip.png")), device=DEVICE)
    reread = pixels.reshape(24, 8, 8, 3).permute(0, 3, 1, 2) / 255
    assert distance(reread, x, norm).max() <= eps
    assert 0 < (model(reread).argmax(1) == y).sum() == result.robust < 24


@pytest.mark.slow
def test_curve_equals_the_closed_form(tmp_path):
    model, x, y = make_mislabelled_task(5)
    curve = dac.robustness_curve(model, x, y, eps=[0.02, 0, 0.005, 0.01, 0.25])
    assert curve.eps == (0, 0.005, 0.01, 0.02, 0.25)
    assert curve.accuracy == tuple(
        count_robust_exactly(model, x, y, e, "linf") / 200 for e in curve.eps
    )
    (line,) = curve.plot(tmp_path / "curve.png").axes[0].lines
    assert list(line.get_ydata()) == [100 * accuracy for accuracy in curve.accuracy]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, y: {"eps": 8}, "eps=8/255"),
        (lambda x, y: {"eps": "8/255"}, "finite number"),
        (lambda x, y: {"suite": "apgd"}, "default, pgd20, autoattack"),
        (lambda x, y: {"norm": "l3"}, "linf"),
        (lambda x, y: {"y": None}, "Labels are missing"),
        (lambda x, y: {"x": torch.cat([x[:-1], x[-1:] - 1])}, "normalise inside"),
        (lambda x, y: {"y": torch.cat([y[:-1], y[-1:] + 5])}, "Number them from 0 to 4"),
        (lambda x, y: {"x": x[:0], "y": y[:0]}, "no samples"),
        (lambda x, y: {"x": [{"image": x}], "y": None}, r"\(inputs, labels\)"),
        (lambda x, y: {"x": [(x, x > 0, y)], "y": None}, "mask or the labels"),
        (lambda x, y: {"attacks": [3]}, "not an attack"),
        (lambda x, y: {"attacks": [dac.PGD(nn.Identity(), targeted=True)]}, "untargeted"),
        (lambda x, y: {"eight_bit": True}, "whole 255ths"),
        (lambda x, y: {"x": x * 255, "bounds": (0, 255), "eps": 8 / 255}, "Pass eps=8"),
        (lambda x, y: {"x": x * 255, "bounds": (0, 255), "eps": 0.5, "norm": "l2"}, "eps=127.5"),
    ],
)
def test_invalid_input_is_rejected_before_any_attack(model, xy, arguments, message):
    settings = {"x": xy[0], "y": xy[1], "eps": 0.01, "batch_size": 4} | arguments(*xy)
    with record_batch_sizes(model) as sizes, pytest.raises((ValueError, TypeError), match=message):
        dac.evaluate(model, **settings)
    assert sum(sizes) <= 2
