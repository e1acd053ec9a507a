import json

import pytest
import torch
import torchattacks
from torch import nn

from dac import PGD, Curriculum, Rerun, Stop, Threat, criteria, schedules
from dac.rules import DefaultRule, EpsScheduler
from tests.helpers import (
    Wrapped,
    advance_to_step,
    distance,
    get_padded_size,
    gradient,
    images,
    linear,
    record_batch_sizes,
)

EPS = 0.1


@pytest.fixture
def model(model):
    return Wrapped(model, before=lambda x: 2 * x**3).eval()


@pytest.fixture
def xy(model):
    """Brighter images get larger gradients, and so a larger absolute FOSC."""
    x = images(16)
    x *= torch.linspace(0.1, 1, 16).to(x).view(16, 1, 1, 1)
    return x, model(x).argmax(1)


def algorithm_2(model, x0, y, threshold, potencies):
    """One sample, line by line from the paper."""
    for potency in potencies:
        x = torchattacks.BIM(model, EPS, EPS / 4, steps=potency)(x0, y)
        g = gradient(model, x, y)
        if max(EPS * g.abs().sum() - ((x - x0) * g).sum(), 0) < threshold:  # max undoes rounding
            break
    return x, potency


def bim(model):
    return PGD(model, EPS, alpha=EPS / 4, random_start=False)


def rerun_bim(model):
    def attack(x, y, steps):
        return torchattacks.BIM(model, EPS, EPS / 4, steps)(x, y)

    return Rerun(attack, model, levels=10, threat=Threat(EPS))


@pytest.mark.parametrize("make", [bim, rerun_bim])
@pytest.mark.parametrize(("initial", "maximum", "increment"), [(1, 10, 1), (2, 8, 3)])
def test_paper_mode_is_algorithm_2(model, xy, make, initial, maximum, increment):
    x, y = xy
    options = {"initial": initial, "maximum": maximum, "increment": increment}
    curriculum, seen = Curriculum(make(model), 4, c_max=0.4, **options), set()
    for t in range(5):
        assert curriculum.threshold == pytest.approx(max(0.4 - t * 0.4 / 4, 0))
        potencies = range(initial, maximum + 1, increment)
        literal = [
            algorithm_2(model, a[None], b[None], curriculum.threshold, potencies)
            for a, b in zip(x, y, strict=True)
        ]
        torch.testing.assert_close(curriculum(x, y), torch.cat([point for point, _ in literal]))
        assert curriculum.last.levels.tolist() == [level for _, level in literal]
        seen |= {level for _, level in literal}
        curriculum.step()
    assert len(seen) >= 3


def test_paper_mode_result_is_independent_of_batch(model, xy):
    curriculum = Curriculum(bim(model), 10, c_max=0.15)
    batched, last = curriculum(*xy), curriculum.last
    assert len(last.levels.unique()) > 1
    for row, (x, y) in enumerate(zip(*xy, strict=True)):
        torch.testing.assert_close(curriculum(x[None], y[None])[0], batched[row])
        torch.testing.assert_close(curriculum.last.scores[0], last.scores[row], rtol=1e-3, atol=0)


def test_loop_reuses_scoring_gradient_and_removes_stopped_samples(model, xy):
    curriculum = Curriculum(bim(model), 10, c_max=0.15)
    with record_batch_sizes(model) as sizes:
        curriculum(*xy)
    levels = curriculum.last.levels
    row_counts = [n for k in range(10) if (n := int((levels >= k).sum()))]
    assert sizes == [get_padded_size(row_count, len(levels)) for row_count in row_counts]
    assert curriculum.last.passes == sum(row_counts)
    assert curriculum.last.reasons.tolist() == [Stop(int(k < 10)) for k in levels]


def build_default(attack, **options):
    """The default rule at the full eps, so that only its choice of steps is tested."""
    return Curriculum(attack, rule=DefaultRule(eps_scheduler=EpsScheduler(), **options))


def count_passes_per_step(curriculum, xy, steps):
    passes_per_step = []
    for _ in range(steps):
        curriculum(xy[0], xy[1] % 2)
        passes_per_step.append(curriculum.last.summary()["passes"])
        curriculum.step()
    return passes_per_step


CHECK_PASSES = 12  # ten gradients, and the outputs on the final and on the clean inputs


def test_linear_model_gets_single_step_between_checks(xy):
    flat = nn.Sequential(nn.Flatten(), linear(192))
    curriculum = build_default(PGD(flat, EPS))
    expected = [CHECK_PASSES if step in (0, 4, 16, 64) else 1 for step in range(66)]
    assert count_passes_per_step(curriculum, xy, 66) == expected
    assert set(curriculum.last.reasons.tolist()) == {Stop.TRUSTED}
    assert curriculum.last.scores.isnan().all()
    x, y = xy[0], xy[1] % 2
    torch.testing.assert_close(curriculum(x, y), torchattacks.FGSM(flat, EPS)(x, y))


def test_default_rule_follows_changes_in_nonlinearity(xy):
    nonlinear = [False]
    model = Wrapped(
        nn.Sequential(nn.Flatten(), linear(192)),
        before=lambda x: (20 * x).sin() if nonlinear[0] else 20 * x,
    )
    curriculum = advance_to_step(build_default(PGD(model, EPS)), 62)
    assert count_passes_per_step(curriculum, xy, 1) == [CHECK_PASSES]
    nonlinear[0] = True
    before, _, after = count_passes_per_step(curriculum, xy, 3)
    assert before == 1 < after
    nonlinear[0] = False
    assert count_passes_per_step(advance_to_step(curriculum, 30), xy, 2)[1] < after


@pytest.mark.parametrize("targeted", [False, True])
def test_default_rule_takes_fewest_steps_within_5_percent_of_the_full_gain(model, xy, targeted):
    (x, y), bare = xy, {"alpha": EPS / 6, "random_start": False, "targeted": targeted}
    y = (y + targeted) % 5

    def compute_loss(inputs):
        return nn.functional.cross_entropy(model(inputs), y).item()

    iterates = [PGD(model, EPS, steps=k, **bare)(x, y) for k in range(1, 11)]
    gains = [abs(compute_loss(iterate) - compute_loss(x)) for iterate in iterates]
    index = next(i for i, gain in enumerate(gains) if gain >= 0.95 * max(gains))
    assert 0 < index < 9

    curriculum = build_default(PGD(model, EPS, **bare))
    torch.testing.assert_close(curriculum(x, y), iterates[-1])
    assert curriculum.last.scores.isfinite().all()
    curriculum.step()
    torch.testing.assert_close(curriculum(x, y), iterates[index])
    assert curriculum.last.summary()["gap"] == pytest.approx(1 - gains[index] / gains[-1], abs=1e-4)


def test_attack_that_gains_nothing_is_checked_again(xy):
    flat = nn.Sequential(nn.Flatten(), linear(192))
    curriculum, weight = build_default(PGD(flat, EPS)), flat[1].weight.detach().clone()
    nn.init.zeros_(flat[1].weight)
    with pytest.warns(RuntimeWarning, match="gradient was zero"):
        count_passes_per_step(curriculum, xy, 1)
    flat[1].weight.data = weight
    assert count_passes_per_step(curriculum, xy, 2) == [CHECK_PASSES, 1]


@pytest.mark.parametrize(
    ("score", "threshold", "single_step"),
    [(0.3, 0.4, True), (0.3, 0.2, False), (0.1, 0.12, True), (0.1, 0.01, False)],
)
def test_one_step_suffices_under_the_threshold(score, threshold, single_step):
    # From zero the step ends at +eps, where the gradient is reversed on `score / 2` of the inputs.
    reversed_mask = torch.arange(100) < round(50 * score)
    attack = PGD(
        nn.Identity(),
        0.1,
        random_start=False,
        bounds=None,
        loss=lambda z, y: (z - 10 * reversed_mask * z**2).sum(1),
    )
    curriculum = Curriculum(attack, schedule=schedules.constant(threshold))
    for _ in range(4):
        curriculum(torch.zeros(1, 100), [0])
        curriculum.step()
    assert (curriculum.last.levels.item() == 1) == single_step


def test_step_count_is_restored_and_unused_by_paper_rule(xy):
    attack = PGD(nn.Sequential(nn.Flatten(), linear(192)), EPS)
    first, resumed = build_default(attack), build_default(attack)
    count_passes_per_step(first, xy, 5)
    resumed.load_state_dict(first.state_dict())
    assert count_passes_per_step(resumed, xy, 2) == [1, 1]
    format_2 = {"calls": [5] * 3, "rule": {"level_count": 1, "scored_scale": 1.0}}
    for earlier_state in ({"calls": 5}, {"calls": 5, "trusting": 1}, format_2):
        resumed.load_state_dict({"step": 5} | earlier_state)
        assert count_passes_per_step(resumed, xy, 2) == [CHECK_PASSES, 1]
    assert count_passes_per_step(Curriculum(attack, 100, c_max=1), xy, 2) == [2, 2]


@pytest.mark.parametrize(("name", "norm"), [("PGD", "linf"), ("BIM", "linf"), ("PGDL2", "l2")])
def test_default_rule_gives_torchattacks_the_steps_of_dacs_pgd(model, xy, name, norm):
    attacks = getattr(torchattacks, name)(model, EPS, EPS / 4), PGD(model, EPS, norm=norm)
    wrapped, native = map(build_default, attacks)
    for _ in range(4):
        torch.testing.assert_close(wrapped(*xy), native(*xy))
        wrapped.step()
        native.step()


def test_paper_rule_keeps_the_steps_of_torchattacks(model, xy):
    attack = torchattacks.BIM(model, EPS, EPS / 4, steps=1)
    expected = attack(*xy)
    attack.steps = 10
    torch.testing.assert_close(Curriculum(attack, 10, c_max=1e9)(*xy), expected)


def test_closed_form_cross_entropy_gradient_matches_autograd(model, xy):
    def scores(loss):
        attack = PGD(model, EPS, steps=2, alpha=EPS / 4, random_start=False, loss=loss)
        curriculum = Curriculum(attack, 10, c_max=1e-9)
        curriculum(xy[0], 1 - xy[1] % 2)
        return curriculum.last.scores

    stock = scores(lambda z, y: nn.functional.cross_entropy(z, y, reduction="none"))
    torch.testing.assert_close(scores(PGD(model).loss), stock, rtol=1e-4, atol=0)


def run_scripted_attack(ratios, **options):
    """Return the curriculum after two calls whose relative FOSC is `ratios[row][level - 1]`."""
    model, table = linear(), torch.tensor(ratios)
    x = torch.full((len(table), 20), 0.5).to(model.weight)
    direction = (model.weight[1] - model.weight[0]).sign().detach()
    model.bias.data[0] = 5
    x[:, 0] += torch.arange(len(x)).to(x) / 100

    def attack(x, y, level):
        row = ((x[:, 0] - 0.5) * 100).round().long().cpu()
        return x + EPS * (1 - table[row, level - 1, None].to(x)) * direction

    attack = Rerun(attack, model, levels=table.shape[1], threat=Threat(EPS))
    curriculum = Curriculum(attack, increment=1, **options)
    for _ in range(2):
        curriculum(x, [0] * len(x))
        curriculum.step()
    return curriculum


def test_schedule_stops_each_sample_at_its_first_score_below_it():
    ratios = [[0.1, 0, 0, 0], [0.9, 0.25, 0, 0]]
    curriculum = run_scripted_attack(ratios, schedule=schedules.constant(0.2))
    assert curriculum.last.levels.tolist() == [1, 3]


@pytest.mark.parametrize(("scale", "level"), [(1, 3), (0.25, 2)])
def test_tolerated_gap_is_relative_to_the_full_eps(scale, level):
    # The scores are those of the full ball, so each result is scaled here as eps is.
    ratios = [0.5, 0.15, 0.03, 0]
    scaled = [1 - scale * (1 - ratio) for ratio in ratios]
    curriculum = run_scripted_attack([scaled], eps_ramp=lambda step: scale)
    assert curriculum.last.levels.item() == level
    assert curriculum.threshold == pytest.approx(ratios[level - 1], abs=1e-3)


@pytest.mark.parametrize(("failure_count", "last_level"), [(2, 4), (5, 16)])
def test_minimum_norm_attack_reaches_full_strength_only_if_it_mostly_fails(
    failure_count, last_level
):
    model = linear()
    model.bias.data[0] = 5
    direction = (model.weight[1] - model.weight[0]).detach()
    x = torch.full((6, 20), 0.5).to(model.weight)
    x[:failure_count] = 0.4

    def attack(x, y, level):
        return x + 0.01 * direction * (x[:, :1] > 0.45) * (level > 1)

    curriculum = Curriculum(Rerun(attack, model, levels=16, threat=Threat(None, "l2")))
    curriculum(x, [0] * 6)
    expected = [last_level] * failure_count + [4] * (6 - failure_count)
    assert curriculum.last.levels.tolist() == expected


@pytest.mark.parametrize("criterion", [criteria.misclassified, criteria.margin])
def test_margin_criteria_stop_at_first_misclassification(model, xy, criterion):
    x, y = xy[0], model(xy[0]).argmax(1)

    def attack(steps):
        return PGD(model, EPS, steps=steps, alpha=0.004, random_start=False)

    curriculum = Curriculum(attack(10), criterion=criterion, schedule=schedules.constant(0.5))
    with record_batch_sizes(model) as sizes:
        curriculum(x, y)
    wrong = torch.stack([model(attack(k)(x, y)).argmax(1) != y for k in range(1, 11)])
    wrong[-1] = True
    assert curriculum.last.levels.tolist() == (wrong.int().argmax(0) + 1).tolist()
    assert len(curriculum.last.levels.unique()) > 2
    assert len(sizes) <= 10


@pytest.mark.parametrize("make", [bim, rerun_bim])
@pytest.mark.parametrize("ramp", [4, schedules.linear(0.25, 3, end=1)])
def test_eps_ramp_composes_with_a_schedule(model, xy, make, ramp):
    curriculum = Curriculum(make(model), schedule=schedules.cosine(0.05, 3), eps_ramp=ramp)
    for share in (0.25, 0.5, 0.75, 1, 1):
        assert distance(curriculum(*xy), xy[0]).tolist() == pytest.approx([EPS * share] * 16, 1e-4)
        curriculum.step()


def test_calls_do_not_advance_the_schedule_and_state_resumes_exactly(model, xy):
    curriculum = advance_to_step(Curriculum(PGD(model, EPS), 10), 3)
    threshold, first = curriculum.threshold, curriculum(*xy)
    resumed = Curriculum(PGD(model, EPS), 10)
    resumed.load_state_dict(json.loads(json.dumps(curriculum.state_dict())))
    second = curriculum(*xy)
    assert curriculum.threshold == resumed.threshold == threshold
    assert torch.equal(resumed(*xy), second)
    assert not torch.equal(first, second)


def test_random_starts_follow_the_global_seed(model, xy):
    def third_call(seed):
        torch.manual_seed(seed)
        attack = PGD(model, EPS, steps=1)
        return [attack(*xy) for _ in range(3)][-1]

    assert torch.equal(third_call(1), third_call(1))
    assert not torch.equal(third_call(1), third_call(2))


def test_custom_potency_keeps_state_per_row(model, xy):
    class Counting:
        threat, levels, loss = Threat(EPS), 6, staticmethod(PGD(model).loss)

        def advance(self, batch, level):
            assert torch.equal(batch.state.get("mine", batch.x0), batch.x0)
            return batch.moved(batch.x + EPS / 4 * batch.gradient.sign(), mine=batch.x0)

    Counting.model = model
    actual_result = Curriculum(Counting(), 10, c_max=0.15)
    reference = Curriculum(bim(model), 10, c_max=0.15, maximum=6)
    torch.testing.assert_close(actual_result(*xy), reference(*xy))
    assert len(actual_result.last.levels.unique()) > 1
