"""Models and formats on which a plain attack overrates robustness."""

import random

import pytest
import torch

import dac
from adapters_lib.runner import data, training
from tests.helpers import (
    DEVICE,
    Wrapped,
    distance,
    find_robust_exactly,
    make_linear_task,
)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.08), ("l2", 0.45)])
@pytest.mark.slow
def test_1000_classes_equal_closed_form(norm, eps):
    model, _, _ = make_linear_task(class_count=1000)
    offsets = model[1].weight[:100].detach().sign() * 0.15 + torch.randn(100, 48).to(DEVICE) * 0.1
    x = (0.5 + offsets).clamp(0.25, 0.75).view(-1, 3, 4, 4)
    y = model(x).argmax(1)
    expected = find_robust_exactly(model, x, y, eps, norm).sum()
    assert 0 < dac.evaluate(model, x, y, eps=eps, norm=norm).robust == expected < 100


def test_result_has_accuracy_per_class():
    model, x, y = make_linear_task(class_count=4)
    y[:20] = (y[:20] + 1) % 4
    correct, robust = model(x).argmax(1) == y, find_robust_exactly(model, x, y, 0.01)
    result = dac.evaluate(model, x, y, eps=0.01, batch_size=64)
    for index in range(4):
        rows = y == index
        expected = rows.sum(), correct[rows].float().mean(), robust[rows].float().mean()
        actual = result.to_dict()["per_class"][str(index)]
        assert list(actual.values()) == pytest.approx([value.item() for value in expected])


def make_wide_binary_task(sample_count=40):
    model, x, _ = make_linear_task(class_count=2, sample_count=sample_count, shape=(3, 64, 64))
    x = (x * 255).round() / 255
    y = model(x).argmax(1)
    return model, x, y, (model[1].weight[1 - y] - model[1].weight[y]).detach()


@pytest.mark.slow
def test_eight_bit_l2_is_as_strong_as_rounding_to_nearest():
    model, x, y, direction = make_wide_binary_task(sample_count=12)
    candidates = ((direction * scale).round() / 255 for scale in range(400, 0, -1))
    delta = next(delta for delta in candidates if delta.norm(dim=1).max() <= 0.25)
    upper_bound = (model(x + delta.view_as(x)).argmax(1) == y).sum()
    result = dac.evaluate(model, x, y, eps=0.25, norm="l2", eight_bit=True, keep_examples=True)
    assert 0 < result.robust <= upper_bound < 9
    assert distance(result.examples.adversarial, x.cpu(), "l2").max() <= 0.25 * (1 + 1e-5)


def test_bfloat16_inputs_get_the_whole_l2_budget():
    model, x, y, _ = make_wide_binary_task()
    adversarial = dac.PGD(model.bfloat16(), 0.25, norm="l2")(x := x.bfloat16(), y)
    assert distance(adversarial, x, "l2").tolist() == pytest.approx([0.25] * 40, rel=0.01)


def test_bfloat16_inputs_of_a_float32_model_get_the_float32_curve():
    model, x, _ = make_linear_task()
    x = x.bfloat16()
    y = model(x.float()).argmax(1)
    curve = dac.robustness_curve(Wrapped(model, before=torch.Tensor.float), x, y, eps=[0.5 / 255])
    assert curve.accuracy[0] == find_robust_exactly(model, x.float(), y, 0.5 / 255).sum() / 100 < 1


@pytest.mark.parametrize("suite", ["default", "pgd20", "autoattack"])
@pytest.mark.usefixtures("short_autoattack")
def test_additive_noise_gives_the_expected_accuracy(suite):
    """A linear margin under Gaussian noise is Gaussian, so the worst case has a closed form."""
    model, x, y = make_linear_task(class_count=2)
    noisy = Wrapped(model, before=lambda x: x + 0.1 * torch.randn_like(x))
    weight, margins = model[1].weight.diff(dim=0), model(x).diff().abs()
    expected = torch.special.ndtr((margins - 0.02 * weight.norm(1)) / (0.1 * weight.norm(2))).mean()
    result = dac.evaluate(noisy, x, y, eps=0.02, suite=suite, keep_examples=True)
    examples = result.examples.adversarial.to(DEVICE)
    replayed = torch.stack([noisy(examples).argmax(1) == y for _ in range(100)]).float().mean()
    assert result.robust_accuracy == pytest.approx(expected.item(), abs=0.02)
    assert result.robust_accuracy == pytest.approx(replayed.item(), abs=0.02)


def test_random_flip_per_batch_is_detected_with_a_masked_class():
    model, x, y = make_linear_task(class_count=3, sample_count=20)
    mask = torch.full((1,), -1e9, device=DEVICE)
    flipping = Wrapped(
        model,
        before=lambda x: x.flip(3) if torch.rand(()) < 0.5 else x,
        after=lambda z: torch.cat([z, mask.expand(len(z), 1)], 1),
    )
    expected = (1 + (model(x.flip(3)).argmax(1) == y).float().mean().item()) / 2
    for _ in range(4):
        result = dac.evaluate(flipping, x, y, eps=0.001, suite="pgd20")
        assert result.clean_accuracy == pytest.approx(expected, abs=0.12)


QUANTIZERS = {
    "round": lambda x: (x * 15).round() / 15,
    "floor_": lambda x: (x * 15 + 0.5).floor_() / 15,
    "integer cast": lambda x: (x * 15 + 0.5).to(torch.uint8).float() / 15,
    "permuted integers": lambda x: (x.mT * 15 + 0.5).byte().permute(0, 1, 3, 2) / 15,
    "floor division": lambda x: (x + 1 / 30) // (1 / 15) / 15,
    "numpy": lambda x: torch.from_numpy((x.detach().cpu().numpy() * 15).round() / 15).to(x),
}


@pytest.mark.parametrize("quantize", QUANTIZERS.values(), ids=QUANTIZERS)
@pytest.mark.slow
def test_quantized_input_equals_closed_form(quantize):
    model, x, _ = make_linear_task(class_count=3, sample_count=40)
    quantized = Wrapped(model, before=quantize)
    y = quantized(x).argmax(1)
    low, high = quantize(x - 0.01), quantize(x + 0.01)
    expected = find_robust_exactly(model, (low + high) / 2, y, (high - low) / 2).sum()
    assert 0 < dac.evaluate(quantized, x, y, eps=0.01).robust == expected < 40


@pytest.mark.parametrize("suite", ["default", "pgd20", "autoattack"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.slow
@pytest.mark.usefixtures("short_autoattack")
def test_any_image_size_and_channel_count(suite, norm):
    generator = random.Random(0)
    shapes = [
        (generator.choice([1, 2, 3, 4]), generator.randint(1, 34), generator.randint(1, 34))
        for _ in range(4)
    ]
    # L2 Square's padding has a case for each side up to 17.
    sides = range(1, 18) if (suite, norm) == ("autoattack", "l2") else (1, 2, 3)
    for shape in [*shapes, *((3, side, side) for side in sides)]:
        model, x, y = make_linear_task(class_count=2, sample_count=3, shape=shape)
        result = dac.evaluate(model, x, y, eps=1e-4, norm=norm, suite=suite)
        assert result.robust == find_robust_exactly(model, x, y, 1e-4, norm).sum(), shape


@pytest.mark.slow
def test_collapsed_model_is_attacked_as_hard_as_by_autoattack():
    torch.manual_seed(0)
    dataset, model = data.load_dataset("digits"), training.build_small_cnn(1, 10).to(DEVICE)
    training.train(
        training.Method(model, dac.PGD(model, 0.5)), dataset.train, training.TrainingConfig(30)
    )
    x, y = dataset.test[:200].load_tensors(DEVICE)
    options = {"eps": 0.5, "batch_size": 200}
    default = dac.evaluate(model, x, y, keep_examples=True, **options)
    assert any("the same class" in warning for warning in default.warnings)
    examples = default.examples
    assert distance(examples.adversarial, examples.clean).max() <= 0.5 + 1e-6
    assert (model.eval()(examples.adversarial.to(DEVICE)).argmax(1) == y).sum() == default.robust
    reference_count = 0  # a lower bound, which suffices unless several samples are robust
    if default.robust > 1:
        reference_count = dac.evaluate(model, x, y, suite="autoattack", **options).robust
    assert default.robust <= reference_count + 1 < default.correct
