"""L1, patches and unions, against the closed forms for a linear model."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import dac

BUDGETS = frozendict(linf=0.03, l2=0.25, l1=1.0, patch=2)


@pytest.fixture
def problem():
    model = nn.Sequential(nn.Flatten(), nn.Linear(2 * 9 * 12, 2))
    model[1].weight.data = torch.randn(2, 216) ** 3
    model[1].bias.data = -model[1].weight.sum(1).detach() / 2
    x = 0.2 + 0.6 * torch.rand(48, 2, 9, 12)
    return model, x, model(x).argmax(1)


def find_robust(model, x, y, norm):
    """Return a mask of the samples whose margin exceeds the largest possible loss of margin."""
    weight, eps = model[1].weight.detach(), BUDGETS[norm]
    slopes, margins = (weight[1 - y] - weight[y]).view_as(x), model(x).diff().abs()[:, 0]
    room = torch.where(slopes > 0, 1 - x, x)
    if norm == "patch":
        squares = functional.conv2d(slopes.abs() * room, torch.ones(1, 2, eps, eps))
        return margins > squares.flatten(1).amax(1)
    if norm == "l1":
        sizes, order = slopes.flatten(1).abs().sort(descending=True)
        spent = room.flatten(1).gather(1, order).cumsum(1).clamp(max=eps)
        return margins > (sizes * spent.diff(prepend=torch.zeros(len(x), 1))).sum(1)
    return margins > eps * slopes.flatten(1).norm(1 if norm == "linf" else 2, dim=1)


@pytest.mark.parametrize("norms", [["l1"], ["patch"], ["linf", "l2", "patch"]])
def test_robust_count_equals_the_closed_form(problem, norms):
    masks = torch.stack([find_robust(*problem, norm) for norm in norms])
    result = dac.evaluate(*problem, eps=[BUDGETS[norm] for norm in norms], norm=norms)
    assert 0 < result.robust == masks.all(0).sum() < result.correct
    assert [threat.norm for threat in result.threats] == norms
    assert all(norm in str(result).splitlines()[0] for norm in norms)


def test_patch_examples_change_one_square(problem, tmp_path):
    model, x, y = problem
    kept = dac.evaluate(*problem, eps=2, norm="patch", keep_examples=True).examples
    for attacked in kept.adversarial, dac.PGD(model, 2, norm="patch")(x, y):
        for delta in attacked - x:
            changed = delta.ne(0).any(0).nonzero()
            assert not len(changed) or (changed.amax(0) - changed.amin(0)).max() < 2
        assert torch.equal(model(attacked).argmax(1) == y, find_robust(*problem, "patch"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": ["linf", "l2"], "eps": 0.1}, "one value for each norm"),
        ({"norm": ["linf", "l2"], "eps": [0.1, 1], "keep_examples": True}, "need one norm"),
        ({"norm": "patch", "eps": 0.1}, "side in pixels"),
        ({"norm": "patch", "eps": 9}, "needs larger"),
        ({"norm": "patch", "eps": 2, "suite": "autoattack"}, "no patch attack"),
    ],
)
def test_invalid_threat_is_refused(problem, options, message):
    with pytest.raises(ValueError, match=message):
        dac.evaluate(*problem, **options)
