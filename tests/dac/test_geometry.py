"""FOSC and PGD against closed forms and SciPy's solvers."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize

from dac import PGD, Curriculum, Rerun, Threat, losses, schedules
from dac.criteria import FOSC
from tests.helpers import DEVICE, DUALS, ORDERS, distance, images, linear

NORMS = ["linf", "l2", "l1"]


def compute_score(model, x, y, point, threat, criterion):
    attack = Rerun(lambda *_: point, model, levels=2, threat=threat)
    curriculum = Curriculum(attack, criterion=criterion, schedule=schedules.constant(1e9))
    curriculum(x, y)
    return curriculum.last.scores


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("eps", [0.2, None])
def test_fosc_of_a_linear_model(norm, relative, eps):
    model, x = linear(), 0.25 + images(8, [20]) / 2
    y, delta = torch.zeros(8, dtype=torch.long), 0.002 * torch.randn_like(x)
    w = (model.weight[1] - model.weight[0]).detach()
    p_wrong = model(x + delta).softmax(1)[:, 1].detach()
    attainable = (eps or delta.norm(ORDERS[norm], dim=1)) * w.norm(DUALS[norm])
    expected = (attainable - delta @ w) * (1 / attainable if relative else p_wrong)

    scores = compute_score(model, x, y, x + delta, Threat(eps, norm), FOSC(relative=relative))
    torch.testing.assert_close(scores, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("random_start", [False, True])
def test_pgd_reaches_a_linear_models_optimum(norm, random_start):
    model, x, y = linear(), 0.25 + images(8, [20]) / 2, torch.zeros(8, dtype=torch.long)
    adversarial = PGD(model, 0.2, norm=norm, steps=50, random_start=random_start)(x, y)
    w = model.weight[1] - model.weight[0]
    best = 0.2 * w.norm(DUALS[norm])
    torch.testing.assert_close((adversarial - x) @ w, best.expand(8), rtol=1e-3, atol=0)
    assert distance(adversarial, x, norm).max() <= 0.2 + 1e-6


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.3), ("l2", 0.9), ("l2", 3.0), ("l1", 2.0)])
def test_steepest_point_of_ball_and_box_equals_a_solvers(norm, eps):
    x0, g = images(6, [12]).double(), torch.randn(6, 12, device=DEVICE).double()
    x0[:, :3], g[:, 5] = x0[:, :3].round(), 0
    actual = Threat(eps, norm).steepest(x0, g, eps)
    assert distance(actual, 0 * actual, norm).max() <= eps + 1e-9
    assert ((x0 + actual >= 0) & (x0 + actual <= 1)).all()
    for x, w, delta in zip(x0.cpu().numpy(), g.cpu().numpy(), actual.cpu().numpy(), strict=True):
        box = [(0, room) for room in np.where(w > 0, 1 - x, x)]
        if norm == "l2":
            ball = {"type": "ineq", "fun": lambda m: eps**2 - m @ m}
            best = minimize(lambda m, w: -m @ abs(w), 0 * x, w, bounds=box, constraints=ball)
        else:
            sums = np.eye(12) if norm == "linf" else np.ones((1, 12))
            best = linprog(-abs(w), sums, [eps] * len(sums), bounds=box)
        assert delta @ w == pytest.approx(-best.fun, rel=1e-4)


def test_l1_projection_is_the_nearest_point():
    delta = torch.tensor([[3.0, -1.0, 0.5], [0.2, -0.3, 0.1], [2.0, -2.0, 0.0]])
    expected = torch.tensor([[2.0, 0.0, 0.0], [0.2, -0.3, 0.1], [1.0, -1.0, 0.0]])
    torch.testing.assert_close(Threat(2, "l1", bounds=None).project(0 * delta, delta), expected)


def test_only_box_aware_fosc_converges_on_binary_images():
    model, x, y = linear(), images(8, [20]).round(), torch.zeros(8, dtype=torch.long)
    optimum = PGD(model, 0.1)(x, y)
    assert compute_score(model, x, y, optimum, Threat(0.1), FOSC(relative=True)).min() > 0.1
    assert (
        compute_score(model, x, y, optimum, Threat(0.1), FOSC(relative=True, box=True)).max() < 1e-5
    )


@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_equals_torchs(soft):
    logits = (3 * torch.randn(32, 6)).requires_grad_()
    y = torch.randn(32, 6).softmax(1) if soft else torch.randint(6, (32,))
    actual_result = losses.cross_entropy(logits, y)
    reference = torch.nn.functional.cross_entropy(logits, y, reduction="none")
    torch.testing.assert_close(actual_result, reference)
    torch.testing.assert_close(
        *(torch.autograd.grad(v.sum(), logits) for v in (actual_result, reference))
    )
