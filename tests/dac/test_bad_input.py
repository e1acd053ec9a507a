import warnings

import pytest
import torch
import torchattacks
from torch import nn

from dac import PGD, Curriculum, Rerun, Threat, criteria, schedules
from tests.helpers import Wrapped, distance


def replace_first_pixel(x, value):
    x = x.clone()
    x[0, 0, 0, 0] = value
    return x


@pytest.mark.parametrize("attack", [PGD, torchattacks.PGD, torchattacks.CW])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x, y: (replace_first_pixel(x, -2), y), "normalise inside the model"),
        (lambda x, y: (x * 255, y), "outside the bounds"),
        (lambda x, y: (replace_first_pixel(x, torch.nan), y), "NaN"),
        (lambda x, y: ((x * 255).byte(), y), r"x.float\(\) / 255"),
        (lambda x, y: (x.cpu().numpy(), y), "torch.as_tensor"),
        (lambda x, y: (x, y + 5), "Number them from 0 to 4"),
        (lambda x, y: (x, y - 100), "Number them from 0 to 4"),
        (lambda x, y: (x, y / 3), "fractions"),
        (lambda x, y: (x, y[:3]), "one label per input"),
        (lambda x, y: (x, nn.functional.one_hot(y, 7)), "do not fit a model with 5 classes"),
        (lambda x, y: (x, torch.ones(len(x), 5) / 2), "sum to 1"),
        (lambda x, y: (x, ["cat"] * len(x)), "Pass class indices"),
    ],
)
def test_invalid_data_is_rejected(model, xy, attack, corrupt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Curriculum(attack(model), 10)(*corrupt(*xy))


def test_rounding_error_in_the_inputs_is_accepted(model, xy):
    assert PGD(model)(replace_first_pixel(xy[0], -3e-8), xy[1]).min() >= 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: PGD(m, eps=8), "pass eps=8/255"),
        (lambda m: PGD(m, alpha=2), "pass alpha=2/255"),
        (lambda m: PGD(m, eps=-0.1), ">= 0"),
        (lambda m: PGD(m, eps="8/255"), "finite number"),
        (lambda m: PGD(m, eps=None), "finite number"),
        (lambda m: PGD(m, eps=-torch.ones(3) / 255), "finite number"),
        (lambda m: PGD(m, eps=torch.ones(3) / 255, norm="l2"), "only with norm='linf'"),
        (lambda m: PGD(m, eps=torch.full((3, 1, 1), 8.0)), "pass eps=8/255"),
        (lambda m: PGD(m, eps=8 / 255, bounds=(0, 255)), "Pass eps=8"),
        (lambda m: PGD(m, 8 / 255, bounds=(0, torch.full((3, 1, 1), 255))), "Pass eps=8"),
        (lambda m: PGD(m, eps=8, alpha=2 / 255, bounds=(0, 255)), "Pass alpha=2"),
        (lambda m: PGD(m, normalization=(0.5, 0.0)), "std > 0"),
        (lambda m: PGD(m, normalization=(0.5, 0.5, 0.5)), r"must be \(mean, std\)"),
        (lambda m: PGD(m, restarts=2, random_start=False), "random_start=True"),
        (lambda m: PGD(m, micro_batch_size=0), "micro_batch_size must be"),
        (
            lambda m: Curriculum(PGD(m, normalization=(0.5, 1)), 9, normalization=(0.4, 1)),
            "different",
        ),
        (lambda m: PGD(m, steps=0), "integer >= 1"),
        (lambda m: PGD(m, norm="l3"), "linf, l2, l1"),
        (lambda m: PGD(m, bounds=(1, 0)), "lowest, highest"),
        (lambda m: PGD(lambda x: m(x)), "must be a torch.nn.Module"),
        (lambda m: Curriculum(torchattacks.PGD(m, eps=8), 10), "pass eps=8/255"),
        (lambda m: Curriculum(m, 10), "not an attack"),
        (lambda m: Curriculum(lambda x, y, potency: x, 10), "dac.Rerun"),
        (lambda m: Curriculum(PGD(m), c_max=1), "Pass duration="),
        (lambda m: Curriculum(PGD(m), 0), "duration must be"),
        (lambda m: Curriculum(PGD(m), 10, c_max=-1), ">= 0"),
        (lambda m: Curriculum(PGD(m), c_max=1, schedule=schedules.constant(1)), "one of them"),
        (lambda m: Curriculum(PGD(m), schedule=0.1), "function of the step"),
        (lambda m: Curriculum(PGD(m), 10, criterion="margin"), "dac.criteria"),
        (lambda m: Curriculum(PGD(m), 10, criterion=criteria.FOSC()), "no natural scale"),
        (lambda m: Curriculum(PGD(m), 10, maximum=11), "Raise its steps"),
        (lambda m: Curriculum(PGD(m), 10, threat=Threat(1, "l2")), "one norm"),
        (lambda m: Curriculum(PGD(m), 10, eps_ramp=lambda step: 8), "from 0 to 1"),
        (lambda m: Curriculum(torchattacks.CW(m), 10, eps_ramp=5), "Pass threat="),
        (lambda m: Curriculum(PGD(m), 10).load_state_dict(m.state_dict()), "not a curriculum's"),
    ],
)
def test_invalid_settings_are_rejected_at_construction(model, build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(model)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: PGD(m, torch.ones(3) / 255), "C x 1 x 1"),
        (lambda m: PGD(m, 8, bounds=(0, 255)), "no pixel exceeds"),
        (lambda m: PGD(m, normalization=([0.5] * 3, [0.25] * 3)), "Normalise the batch"),
        (lambda m: PGD(m, normalization=([0.5] * 2, [0.25] * 2)), "2 channels"),
        (lambda m: PGD(m, 128, norm="l2"), "pass eps=128/255"),
        (lambda m: PGD(m, loss=nn.CrossEntropyLoss()), "reduction='none'"),
        (lambda m: PGD(Wrapped(m, before=torch.detach)), "no gradient"),
        (lambda m: torchattacks.CW(Wrapped(m, after=torch.detach)), "no gradient"),
        (lambda m: PGD(Wrapped(m, after=lambda z: {"scores": z})), "no logits"),
        (lambda m: Rerun(lambda x, y, _: (x, y), m, levels=2, threat=Threat()), "inputs alone"),
    ],
)
def test_invalid_components_are_rejected_at_first_call(model, xy, build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Curriculum(build(model), 10)(*xy)


def test_zero_gradient_is_reported_and_is_not_convergence(model, xy):
    curriculum = Curriculum(PGD(Wrapped(model, before=torch.round)), 10, c_max=1)
    with pytest.warns(RuntimeWarning, match="gradient was zero"):
        curriculum(*xy)
    assert curriculum.last.scores.isinf().all()


def test_nan_gradient_is_reported_and_does_not_reach_the_images(model, xy):
    x = replace_first_pixel(xy[0], 0)
    attack = PGD(Wrapped(model, before=lambda x: x.square().sqrt()), 0.1, random_start=False)
    with pytest.warns(RuntimeWarning, match="NaN"):
        adversarial = Curriculum(attack, 10)(x, xy[1])
    assert distance(adversarial, x).tolist() == pytest.approx([0.1] * 16, rel=1e-4)


def test_nan_in_third_party_attack_is_reported(model, xy):
    broken = Rerun(lambda x, y, _: x / 0 * 0, model, levels=1, threat=Threat(0.1))
    for attack in broken, torchattacks.CW(Wrapped(model, after=lambda z: z * torch.nan), steps=1):
        with pytest.warns(RuntimeWarning, match="NaN"):
            assert torch.equal(Curriculum(attack, 10)(*xy), xy[0])


def test_missing_step_warns_except_in_validation(model, xy):
    def call_100_times():
        curriculum = Curriculum(PGD(model, steps=1), 1000)
        for _ in range(100):
            curriculum(*xy)

    with pytest.warns(UserWarning, match=r"Call curriculum.step\(\)"):
        call_100_times()
    with warnings.catch_warnings(action="error"), torch.no_grad():
        call_100_times()
