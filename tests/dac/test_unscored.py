"""The unscored attack: one pure function, which shares its step with the scored loop."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import dac
from tests.helpers import assert_state_unchanged

NORMS = pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.3), ("l1", 2.0)])


@NORMS
def test_unscored_call_equals_the_attack_loop(model, xy, norm, eps):
    attack = dac.PGD(model, eps, steps=4, norm=norm)
    attack(*xy)  # a classifier's first call takes the loop, as `run_attack` always does
    torch.manual_seed(0)
    expected, _ = dac.run_attack(attack, *xy)
    torch.manual_seed(0)
    assert torch.equal(attack(*xy), expected)


@pytest.mark.parametrize("loss", [dac.losses.cross_entropy, dac.losses.margin])
def test_unscored_call_reports_invalid_labels(model, xy, loss):
    attack = dac.PGD(model.cpu(), loss=loss)
    x, y = (tensor.cpu() for tensor in xy)
    attack(x, y)
    with pytest.raises(ValueError, match="Number them from 0 to 4"):
        attack(x, y + 5)


def run_steps(model, x, y, **options):
    """Return the examples of five unscored calls, with a growing eps and two step counts."""

    class GrowingRule(dac.rules.Rule):
        eps_scheduler = dac.rules.ScheduledEps(dac.schedules.ramp(5))

        def create_policy(self, step, attack):
            return dac.rules.StoppingPolicy(dac.rules.AttackConfig(1 + step % 2))

    torch.manual_seed(0)
    curriculum, results = dac.Curriculum(dac.PGD(model, **options), rule=GrowingRule()), []
    for _ in range(5):
        results.append(curriculum(x, y, mask=torch.arange(8) > 1))
        curriculum.step()
    return results, curriculum.last.passes


@NORMS
def test_replay_equals_eager_calls(model, xy, norm, eps):
    expected = run_steps(model, *xy, eps=eps, norm=norm)
    torch.testing.assert_close(run_steps(model, *xy, eps=eps, norm=norm, replay=True), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"eps": 0.03},
        {"eps": 0.3, "norm": "l2", "loss": dac.losses.margin},
        {"eps": 2.0, "norm": "l1", "task": dac.tasks.Classification(torch.arange(1.0, 6))},
        {"eps": torch.linspace(0, 0.1, 8), "normalization": ([0.0] * 3, [0.5] * 3)},
    ],
)
def test_compiled_attack_has_one_graph_per_step_count(model, xy, options, monkeypatch):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    with assert_state_unchanged(model), dac.fork_rng(xy[0].device):
        actual = run_steps(model, *xy, **options, replay="compile")
    torch.testing.assert_close(actual, run_steps(model, *xy, **options))
    assert counter.frame_count == 2
