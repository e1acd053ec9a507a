"""Normalised, structured and per-feature inputs, against a linear model's closed form."""

import json
from collections import UserDict, namedtuple

import pytest
import torch
import torchattacks
from torch import nn

import dac
from tests.helpers import (
    DEVICE,
    FunctionModule,
    distance,
    find_robust_exactly,
    images,
    make_linear_task,
    record_batch_sizes,
)

EPS = 0.01
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TORCHATTACKS = ["PGD", "MIFGSM", "RFGSM", "APGD"]  # native, whole-batch and row-dropping
FULL_STRENGTH = {"schedule": dac.schedules.constant(0)}


@pytest.fixture
def task():
    return make_linear_task(class_count=4, sample_count=40)


def normalize(x):
    return (x - x.new_tensor(MEAN).view(3, 1, 1)) / x.new_tensor(STD).view(3, 1, 1)


def denormalize(z):
    return z * z.new_tensor(STD).view(3, 1, 1) + z.new_tensor(MEAN).view(3, 1, 1)


def count_robust(*arguments):
    count = int(find_robust_exactly(*arguments).sum())
    assert 0 < count < len(arguments[1])
    return count


@pytest.mark.parametrize("source", ["PGD", "Curriculum", "Threat", "tensors"])
def test_normalization_keeps_eps_in_pixels(task, source):
    model, x, y = task
    inner, normalization = FunctionModule(model, lambda z: model(denormalize(z))), (MEAN, STD)
    as_tensors = torch.tensor(normalization).view(2, 1, 3, 1, 1)
    attack = {
        "PGD": dac.PGD(inner, EPS, normalization=normalization),
        "Curriculum": dac.Curriculum(torchattacks.FGSM(inner, EPS), 9, normalization=normalization),
        "Threat": dac.Curriculum(
            dac.PGD(inner), **FULL_STRENGTH, threat=dac.Threat(EPS, normalization=normalization)
        ),
        "tensors": dac.PGD(inner, EPS, normalization=as_tensors),
    }[source]
    adversarial = denormalize(attack(normalize(x), y))
    assert distance(adversarial, x).tolist() == pytest.approx([EPS] * len(x), abs=1e-6)


def test_evaluation_of_normalized_inputs_equals_closed_form(task):
    model, x, y = task
    inner = FunctionModule(model, lambda z: model(denormalize(z)))
    attacks = [torchattacks.CW(inner, steps=5), torchattacks.PGD(inner, EPS, EPS / 4)]
    data, options = (inner, normalize(x), y), {"normalization": (MEAN, STD), "attacks": attacks}
    assert dac.evaluate(*data, eps=EPS, **options).robust == count_robust(*task, EPS)
    curve = dac.robustness_curve(*data, eps=[EPS / 2, EPS], **options)
    assert curve.accuracy == tuple(count_robust(*task, eps) / len(x) for eps in curve.eps)
    with pytest.raises(ValueError, match=r"\. If the batch is normalised, pass normalization="):
        dac.evaluate(*data, eps=EPS)


Pair = namedtuple("Pair", ["image", "mask"])
CONTAINERS = {
    "tuple": (lambda x, mask: (x, mask), None),
    "list": (lambda x, mask: [x, mask], None),
    "namedtuple": (Pair, None),
    "mapping": (lambda x, mask: UserDict(mask=mask.bool(), image=x), None),
    "input_key": (lambda x, mask: {"mask": mask, "image": x}, "image"),
    "float mask first": (lambda x, mask: {"mask": mask, "image": x}, None),
    "list of rows": (lambda x, mask: (x, mask.tolist()), None),
    "nested": (lambda x, mask: (x, {"mask": mask}), None),
}


def make_masked_task(task):
    model, x, _ = task

    def forward(image, mask):
        mask = mask["mask"] if isinstance(mask, dict) else mask
        return model(0.5 + (image - 0.5) * torch.as_tensor(mask).to(image))

    mask = (images(len(x), (1, 4, 4)) > 0.3).float()
    masked_x = 0.5 + (x - 0.5) * mask
    return FunctionModule(model, forward), mask, masked_x, model(masked_x).argmax(1)


@pytest.mark.parametrize(("pack", "input_key"), CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.slow
def test_masks_follow_their_rows(task, pack, input_key):
    (model, x, _), (masked, mask, masked_x, y) = task, make_masked_task(task)
    attack = dac.PGD(masked, EPS, alpha=EPS / 5, random_start=False, input_key=input_key)
    curriculum = dac.Curriculum(attack, 9, criterion=dac.criteria.misclassified)
    batch = pack(x, mask)
    result = curriculum(batch, y)
    assert type(result) is type(batch)
    adversarial = result["image" if hasattr(result, "keys") else 0]
    assert len(curriculum.last.levels.unique()) > 2  # rows left at different levels
    assert torch.equal(adversarial != x, mask.bool().expand_as(x))
    evaluation = dac.evaluate(masked, batch, y, eps=EPS, input_key=input_key, batch_size=16)
    assert evaluation.robust == count_robust(model, masked_x, y, EPS * mask)


@pytest.mark.parametrize("name", [*TORCHATTACKS, "DeepFool"])
def test_masks_follow_their_rows_inside_torchattacks(task, name):
    (_, x, _), (masked, mask, _, y) = task, make_masked_task(task)
    x, mask, y = x[:6], mask[:6], y[:6]
    attack = getattr(torchattacks, name)(masked, **{} if name == "DeepFool" else {"eps": 0.1})
    attack.alpha = 0.025
    adversarial, returned_mask = dac.Curriculum(attack, **FULL_STRENGTH)((x, mask), y)
    assert returned_mask is mask
    assert (masked(adversarial, mask).argmax(1) != y).all()


def test_loader_of_mappings_is_merged_and_evaluated(task):
    (model, x, _), (masked, mask, masked_x, y) = task, make_masked_task(task)
    rows = [{"image": a, "mask": b, "labels": c} for a, b, c in zip(x, mask, y, strict=True)]
    loader = torch.utils.data.DataLoader(rows)  # batches of one
    with record_batch_sizes(model) as sizes:
        result = dac.evaluate(masked, loader, eps=EPS)
    assert result.robust == count_robust(model, masked_x, y, EPS * mask)
    assert max(sizes) == len(x)


def test_sequence_lengths_stay_on_the_cpu_and_follow_their_rows():
    layers = nn.ModuleList([nn.LSTM(3, 8, 2, dropout=0.5), nn.Linear(8, 2)]).to(DEVICE)

    def forward(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False)
        return layers[1](layers[0](packed)[1][0][-1])

    x, lengths = images(12, (5, 3)), torch.arange(12) % 5 + 1
    attack = dac.PGD(FunctionModule(layers, forward), 0.1, alpha=0.03, random_start=False)
    curriculum = dac.Curriculum(attack, 9, criterion=lambda batch: (batch.indices % 3).float())
    adversarial, _ = curriculum((x, lengths), torch.zeros(12))
    assert torch.equal((adversarial != x).any(2).sum(1).cpu(), lengths)
    assert (layers[0].training, layers[0].dropout) == (True, 0.5)


@pytest.mark.parametrize("name", ["dac", *TORCHATTACKS])
def test_per_feature_eps_and_bounds_are_respected_and_used(task, name):
    model, x, y = task
    eps, bounds = torch.linspace(0, 0.2, 48).view(3, 4, 4), (x.amin(0), x.amax(0))
    attack = dac.PGD(model) if name == "dac" else getattr(torchattacks, name)(model)
    curriculum = dac.Curriculum(attack, **FULL_STRENGTH, threat=dac.Threat(eps, bounds=bounds))
    adversarial = curriculum(x[:8], y[:8])
    deltas = (adversarial - x[:8]).abs().amax(0).cpu()
    assert ((deltas <= eps + 1e-6) & (deltas >= 0.9 * eps)).all()
    assert ((bounds[0] <= adversarial) & (adversarial <= bounds[1])).all()
    assert (model(adversarial).argmax(1) != y[:8]).all()


def test_per_feature_eps_is_evaluated_and_saved(task, tmp_path):
    eps = torch.linspace(0, 2 * EPS, 48).view(3, 4, 4)
    result = dac.evaluate(*task, eps=eps, bounds=(torch.linspace(0, 0.01, 3).view(3, 1, 1), 1))
    assert result.robust == count_robust(*task, eps)
    result.save(tmp_path / "result.json")
    saved = json.loads((tmp_path / "result.json").read_text())["threat"]
    assert dac.Threat(saved["eps"], bounds=saved["bounds"]) == result.threat
    assert "eps per feature from 0 to 0.02" in str(result)
    curve = dac.robustness_curve(*task, eps=[eps, eps / 2])
    assert curve.accuracy == tuple(count_robust(*task, e) / 40 for e in (eps / 2, eps))


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("suite", ["default", "autoattack"])
@pytest.mark.usefixtures("short_autoattack")
def test_pixels_from_0_to_255_are_evaluated(task, suite, eight_bit):
    model, x, y = task
    x, y = (x[:12] * 255).round(), y[:12]
    scaled = FunctionModule(model, lambda z: model(z / 255))
    options = {"bounds": (0, 255), "suite": suite, "eight_bit": eight_bit, "keep_examples": True}
    result = dac.evaluate(scaled, x, y, eps=3.5, **options)
    assert result.robust == count_robust(model, x / 255, y, (3 if eight_bit else 3.5) / 255)
    assert (
        torch.equal(result.examples.adversarial, result.examples.adversarial.round()) == eight_bit
    )


@pytest.mark.parametrize("name", ["BIM", "NIFGSM"])
@pytest.mark.parametrize("unit", [1, 1 / 255])
def test_torchattacks_takes_pixels_from_0_to_255(task, name, unit):
    model, x, y = task
    scaled = FunctionModule(model, lambda z: model(z / 255))
    attack = getattr(torchattacks, name)(scaled, 8 * unit, 2 * unit, steps=3)
    curriculum = dac.Curriculum(attack, **FULL_STRENGTH, threat=dac.Threat(8, bounds=(0, 255)))
    expected = getattr(torchattacks, name)(model, 8 / 255, 2 / 255, steps=3)(x, y)
    torch.testing.assert_close(curriculum(x * 255, y) / 255, expected)


@pytest.mark.parametrize("make", [dac.PGD, torchattacks.BIM, torchattacks.NIFGSM])
def test_micro_batch_size_bounds_each_pass_and_keeps_the_result(model, xy, make):
    results, attack = [], make(model)
    for size in (None, 5):
        with record_batch_sizes(model) as sizes:
            results.append(dac.Curriculum(attack, 9, c_max=0.01, micro_batch_size=size)(*xy))
        assert max(sizes) == (size or 16)
    torch.testing.assert_close(*results)
