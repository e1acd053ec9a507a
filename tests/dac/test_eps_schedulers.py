import gc
import json

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import dac
from tests.helpers import DEVICE, distance

EPS = 0.1

pytestmark = pytest.mark.filterwarnings("ignore:Training is at only")


def build_curriculum(*arguments, weight=0.01, bias=0.0, **options):
    """A linear model of one input, whose one output is `weight * x + bias`."""
    model = nn.Linear(1, 1).to(DEVICE)
    nn.init.constant_(model.weight, weight)
    nn.init.constant_(model.bias, bias)
    return dac.Curriculum(dac.PGD(model, EPS, steps=1, bounds=None, **options), *arguments)


def run_steps(curriculum, margins, calls_per_step=1):
    """Return each step's fraction of eps. The classes lie at plus and minus `margin * EPS`."""
    y, scales = torch.arange(16, device=DEVICE)[:, None] % 2.0, []
    for margin in margins:
        x = (2 * y - 1) * margin * EPS
        parts = zip(x.chunk(calls_per_step), y.chunk(calls_per_step), strict=True)
        adversarial = torch.cat([curriculum(*part) for part in parts])
        assert distance(adversarial, x).max().item() == pytest.approx(curriculum.last.eps, rel=1e-3)
        scales.append(curriculum.last.summary()["eps"] / EPS)
        curriculum.step()
    return scales


def compute_negated_loss(output, y):
    return nn.functional.binary_cross_entropy_with_logits(-output, y, reduction="none")[:, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"weight": 1},
        {"weight": 1, "bias": 3},  # miscalibrated, as under class weights in the training loss
        {"weight": -1, "loss": compute_negated_loss},
        {"weight": 1, "bias": 0.5, "loss": lambda output, y: (output - y).square()[:, 0] + 5},
        {"weight": 1, "bias": 0.5, "task": dac.tasks.Regression()},
    ],
)
@pytest.mark.parametrize("calls_per_step", [1, 4])
def test_eps_converges_to_the_margin_at_which_the_classes_meet(options, calls_per_step):
    scales = run_steps(build_curriculum(**options), [0.4] * 14, calls_per_step)
    expected = [0.4 + 0.6 * 0.75**measurement_count for measurement_count in range(5)]
    assert [scales[0], *scales[1::4]] == pytest.approx(expected, abs=0.01)


def test_eps_stays_full_while_the_classes_are_separable():
    assert run_steps(build_curriculum(), [1.1] * 20) == [1] * 20


def test_eps_returns_to_full_size_with_the_margin():
    scales = run_steps(build_curriculum(weight=1), [0.1] * 32 + [1.5] * 22)
    assert (scales[31] < 0.2, scales[-1]) == (True, 1)


def test_targeted_attack_stays_at_the_full_eps():
    assert run_steps(build_curriculum(targeted=True), [0.1] * 3) == [1] * 3


def test_class_weights_in_the_training_loss_reach_the_full_eps():
    digits = load_digits()
    x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target == 8).long()
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    curriculum, scales = dac.Curriculum(dac.PGD(model, EPS, steps=2)), []
    for rows in torch.multinomial(torch.where(y == 1, 0.2, 1), 150 * 256, True).view(150, -1):
        logits = model(curriculum(x[rows], y[rows]))
        optimizer.zero_grad()
        cross_entropy(logits, y[rows], weight=torch.tensor([1.0, 45.0])).backward()
        optimizer.step()
        curriculum.step()
        scales.append(curriculum.last.eps / EPS)
    assert min(scales[-50:]) == 1


@pytest.mark.parametrize(("duration", "step_count"), [(30, 30), (None, 130)])
def test_reduced_eps_is_reported_at_duration_or_after_64_lost_steps(duration, step_count):
    curriculum = build_curriculum(duration, weight=1)
    with pytest.warns(UserWarning, match=r"Training is at only 4\d% of eps"):
        run_steps(curriculum, [0.4] * step_count)


def test_short_run_of_unknown_length_reports_a_reduced_eps_when_it_is_deleted(recwarn):
    gc.collect()  # finalises the curricula of earlier tests
    recwarn.clear()
    reduced, recovered = build_curriculum(weight=1), build_curriculum(weight=1)
    run_steps(reduced, [0.2] * 6)
    run_steps(recovered, [0.2] * 6 + [2] * 9)
    assert not recwarn
    del reduced, recovered
    assert [str(warning.message)[:30] for warning in recwarn] == ["Training is at only 65% of eps"]


def test_state_resumes_exactly():
    margins = [0.1, 0.5, 0.9, 0.3] * 3 + [0.7] * 9
    first, resumed = build_curriculum(), build_curriculum()
    run_steps(first, margins[:6])
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert run_steps(resumed, margins[6:]) == run_steps(build_curriculum(), margins)[6:]


def test_format_2_state_keeps_its_scale():
    eps_state = {"scale": 0.3, "loss_ratio": 0.9, "class_counts": [8, 8], "steps_below_full": 5}
    curriculum = build_curriculum()
    curriculum.load_state_dict({"step": 5, "calls": [5] * 3, "rule": {}, "eps": eps_state})
    assert run_steps(curriculum, [2] * 5) == pytest.approx([0.3] * 4 + [0.725], abs=0.01)


def build_overshooting_curriculum():
    curriculum = build_curriculum()
    curriculum.rule.eps_scheduler = dac.rules.OvershootEps(curriculum.rule.eps_scheduler, 1.5)
    return curriculum


def test_overshoot_follows_accuracy_within_its_bounds():
    # Every sample is correct at a margin of 3. The wrong steps avoid the base's measurements.
    margins = [3] * 40 + ([0.5] * 8 + [3] * 8) + [3]
    scales = run_steps(build_overshooting_curriculum(), margins)
    assert scales[1::8] == pytest.approx([1, 1.2, 1.4, 1.5, 1.5, 1.3, 1.5])


def test_overshoot_waits_for_the_full_eps():
    margins = [0.4] * 30
    expected = run_steps(build_curriculum(), margins)
    assert run_steps(build_overshooting_curriculum(), margins) == expected


def test_overshoot_state_resumes():
    first, resumed = build_overshooting_curriculum(), build_overshooting_curriculum()
    run_steps(first, [3] * 9)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert run_steps(resumed, [3]) == pytest.approx([1.2])
