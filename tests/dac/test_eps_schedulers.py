import json
import math

import pytest
import torch
from torch import nn

import dac
from tests.helpers import DEVICE, distance

EPS = 0.1


class ScriptedLoss(nn.Module):
    """Two logits whose cross-entropy against class 0 is `loss`, with a negligible gradient."""

    loss = 0.0

    def forward(self, x):
        log_odds = math.log(math.expm1(self.loss))
        sign = 1 - 2 * (x[:, :1] > 0.5).float()  # the first feature holds the label
        return torch.cat([0 * sign, sign * log_odds], 1) + 1e-4 * x[:, 1:]


def run_steps(curriculum, losses, minority_count=8, calls_per_step=1):
    """Return the fraction of eps that each step's examples use."""
    y = (torch.arange(16, device=DEVICE) < minority_count).long().view(2, 8).T.flatten()
    x, scales = torch.stack([y.float(), *torch.full((2, 16), 0.5, device=DEVICE)], 1), []
    for loss in losses:
        curriculum.attack.model.loss = loss
        parts = zip(x.chunk(calls_per_step), y.chunk(calls_per_step), strict=True)
        adversarial = torch.cat([curriculum(*part) for part in parts])
        assert distance(adversarial, x).max().item() == pytest.approx(curriculum.last.eps, rel=1e-3)
        scales.append(curriculum.last.summary()["eps"] / EPS)
        curriculum.step()
    return scales


def build_curriculum(*arguments):
    options = {"task": dac.tasks.Classification(), "loss": lambda z, y: z[:, 0]}
    attack = dac.PGD(ScriptedLoss(), EPS, steps=2, random_start=False, **options)
    return dac.Curriculum(attack, *arguments)


@pytest.mark.parametrize("calls_per_step", [1, 4])
def test_eps_grows_below_chance_level_and_shrinks_above(calls_per_step):
    scales = run_steps(build_curriculum(), [0.7, 0.623, 0.623, 0.7, 0.3, 0.3], 8, calls_per_step)
    jump = 0.5 * (0.9011 - 0.3 / math.log(2))  # in proportion to the distance below the limit
    expected = [1, 0.02, 0.022, 0.0242, 0.02178, 0.02178 + jump]
    assert scales == pytest.approx(expected, rel=1e-3)


def test_eps_stays_full_for_a_model_that_is_already_below_chance_level():
    assert run_steps(build_curriculum(), [0.3] * 20) == [1] * 20


def test_short_duration_reaches_the_full_eps_sooner():
    hinted, plain = (run_steps(build_curriculum(d), [0.7] + [0.623] * 44) for d in (45, None))
    assert (hinted.index(1, 1), plain.index(1, 1)) == (16, 43)


def test_eps_that_stays_small_is_reported():
    with pytest.warns(UserWarning, match="After 30 steps, training has reached only 2% of eps"):
        run_steps(build_curriculum(30), [0.7] * 30)
    with pytest.warns(UserWarning, match="After 200 steps"):
        run_steps(build_curriculum(), [0.7] * 200)


@pytest.mark.filterwarnings("error")
def test_long_run_reports_a_small_eps_after_a_quarter_of_its_duration():
    curriculum = build_curriculum(1000)
    run_steps(curriculum, [0.7] * 249)
    with pytest.warns(UserWarning, match="After 250 steps"):
        run_steps(curriculum, [0.7])


def test_state_resumes_exactly():
    losses = [0.7, 0.3, 0.62, 0.63, 0.3, 0.3, 0.7, 0.3]
    first, resumed = build_curriculum(), build_curriculum()
    run_steps(first, losses[:4])
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert run_steps(resumed, losses[4:]) == run_steps(build_curriculum(), losses)[4:]


def build_overshooting_curriculum():
    curriculum = build_curriculum()
    curriculum.rule.eps_scheduler = dac.rules.OvershootEps(curriculum.rule.eps_scheduler, 1.5)
    return curriculum


def test_overshoot_follows_accuracy_within_its_bounds():
    # Every sample is correct at a loss of 0.3. The wrong steps avoid the base's measurements.
    losses = [0.3] * 40 + ([0.8] * 8 + [0.3] * 8) + [0.3]
    scales = run_steps(build_overshooting_curriculum(), losses)
    assert scales[1::8] == pytest.approx([1, 1.2, 1.4, 1.5, 1.5, 1.3, 1.5])


def test_overshoot_waits_for_the_full_eps():
    losses = [0.7] + [0.623] * 30
    assert run_steps(build_overshooting_curriculum(), losses) == run_steps(
        build_curriculum(), losses
    )


def test_overshoot_state_resumes():
    first, resumed = build_overshooting_curriculum(), build_overshooting_curriculum()
    run_steps(first, [0.3] * 9)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert run_steps(resumed, [0.3]) == pytest.approx([1.2])
