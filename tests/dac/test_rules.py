import json

import pytest
import torch
import torchattacks

import dac
from dac.rules import (
    AttackConfig,
    DefaultRule,
    PaperRule,
    Rule,
    ScheduledEps,
    StopDecision,
    StoppingPolicy,
)
from tests.helpers import distance, record_batch_sizes

EPS = 0.05


class FixedPolicyRule(Rule):
    def __init__(self, policy):
        self.policy = policy

    def create_policy(self, step, attack):
        return self.policy


def test_arguments_build_the_equivalent_rule(model, xy):
    attack, schedules = dac.PGD(model, EPS, random_start=False), dac.schedules
    pairs = [
        (
            {"duration": 9, "eps_ramp": 4},
            DefaultRule(eps_scheduler=ScheduledEps(schedules.ramp(4))),
        ),
        (
            {"duration": 9, "c_max": 0.1, "maximum": 7},
            PaperRule(schedules.linear(0.1, 9), maximum=7),
        ),
    ]
    for arguments, rule in pairs:
        built, explicit = dac.Curriculum(attack, **arguments), dac.Curriculum(attack, rule=rule)
        assert type(built.rule) is type(rule)
        for _ in range(10):
            assert torch.equal(built(*xy), explicit(*xy))
            built.step()
            explicit.step()


@pytest.mark.parametrize("tau", [0, 2])
def test_custom_policy_stops_tau_steps_after_first_misclassification(model, xy, tau):
    class FriendlyPolicy(StoppingPolicy):
        def select_stopped(self, batch, level):
            return StopDecision(batch.fooled, final_level=min(level + tau, 10))

    x, y = xy
    iterates = torch.stack([torchattacks.BIM(model, 0.1, 0.004, k)(x, y) for k in range(1, 11)])
    misclassified = torch.stack([model(iterate).argmax(1) != y for iterate in iterates])
    misclassified[-1] = True
    expected_levels = (misclassified.int().argmax(0) + 1 + tau).clamp(max=10)

    rule = FixedPolicyRule(FriendlyPolicy(AttackConfig(10, range(1, 10))))
    curriculum = dac.Curriculum(dac.PGD(model, 0.1, alpha=0.004, random_start=False), rule=rule)
    torch.testing.assert_close(curriculum(x, y), iterates[expected_levels - 1, range(len(x))])
    assert torch.equal(curriculum.last.levels, expected_levels)
    assert len(expected_levels.unique()) > 2


def test_rule_sets_eps_above_the_attacks_and_the_level_count(model, xy):
    rule = FixedPolicyRule(StoppingPolicy(AttackConfig(3, eps_scale=1.5)))
    with record_batch_sizes(model) as sizes:
        adversarial = dac.Curriculum(dac.PGD(model, EPS), rule=rule)(*xy)
    assert sizes == [16] * 3
    assert distance(adversarial, xy[0]).tolist() == pytest.approx([1.5 * EPS] * 16, rel=1e-4)


def test_rule_receives_statistics_summed_over_a_step_and_restores_its_state(model, xy):
    class CountingPolicy(StoppingPolicy):
        def get_statistics(self, result):
            return {"call_count": torch.tensor(1)}

    class CountingRule(FixedPolicyRule):
        def update_state(self, step, statistics):
            self.history = [*self.history, [step, int(statistics["call_count"])]]

        def state_dict(self):
            return {"history": self.history}

        def load_state_dict(self, state):
            self.history = state["history"]

    CountingRule.history = []
    rules = (CountingRule(CountingPolicy(AttackConfig(1))) for _ in range(2))
    curriculum, restored = (dac.Curriculum(dac.PGD(model), rule=rule) for rule in rules)
    for call_count in (3, 1):
        for _ in range(call_count):
            curriculum(*xy)
        curriculum.step()
    restored.load_state_dict(json.loads(json.dumps(curriculum.state_dict())))
    assert restored.rule.history == [[0, 3], [1, 1]]


def test_rule_rejects_arguments_that_it_would_ignore(model):
    rule = PaperRule(dac.schedules.constant(0.1))
    with pytest.raises(ValueError, match="eps_ramp= has no effect with rule="):
        dac.Curriculum(dac.PGD(model), rule=rule, eps_ramp=5)
    with pytest.raises(TypeError, match="must be an instance"):
        dac.Curriculum(dac.PGD(model), rule=PaperRule)


def test_custom_rule_gets_eps_control_from_its_scheduler(model, xy):
    rule = FixedPolicyRule(StoppingPolicy(AttackConfig(1)))
    rule.eps_scheduler = dac.rules.AdaptiveEps()
    curriculum, x = dac.Curriculum(dac.PGD(model, EPS), rule=rule), xy[0]
    for scale in (1, 0.755):  # a quarter of the way to the minimum of 0.02
        adversarial = curriculum(x, model(x).argmin(1))
        assert distance(adversarial, x).max().item() == pytest.approx(scale * EPS, rel=1e-3)
        curriculum.step()


def test_policy_cannot_exceed_the_attacks_levels(model, xy):
    with pytest.raises(ValueError, match="max_level=11 exceeds"):
        dac.run_attack(dac.PGD(model), *xy, StoppingPolicy(AttackConfig(11)))
