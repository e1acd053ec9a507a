import pytest
import torch

import dac
from tests.adapters_lib.tiny import shorten_evaluations
from tests.helpers import Wrapped

pytestmark = pytest.mark.slow

EPS = 0.15


def reverse_gradient(x):
    """The identity, with a gradient that points the wrong way."""
    return 2 * x.detach() - x


@pytest.mark.parametrize("suite", ["default", "pgd20"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("linf", 0.01), ("l2", 0.7)])
def test_evaluate_does_not_warn_without_gradient_masking(digits, suite, norm, eps):
    result = dac.evaluate(*digits, eps=eps, norm=norm, suite=suite)
    assert result.robust > 0
    assert result.warnings == ()


def test_logit_scale_does_not_change_robust_accuracy(digits):
    model, x, y = digits
    scaled = dac.evaluate(Wrapped(model, after=lambda logits: 1e4 * logits), x, y, eps=EPS)
    assert scaled.robust == dac.evaluate(model, x, y, eps=EPS).robust
    assert scaled.warnings == ()


@pytest.mark.parametrize("suite", ["default", "pgd20"])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"before": lambda x: (x * 16).round() / 16}, "straight-through"),
        ({"after": lambda z: (1e4 * z).tanh()}, "gradient was zero"),
        ({"before": lambda x: x + 0.05 * torch.randn_like(x)}, "different outputs"),
        ({"before": torch.detach}, "no gradient"),
        ({"before": lambda x: x + (x - x).sqrt()}, "non-finite"),
        ({"before": reverse_gradient}, "does not fall to zero"),
    ],
)
def test_masked_model_gets_a_warning(digits, suite, mask, message):
    model, x, y = digits
    with shorten_evaluations(step_count=20):  # the length of PGD-20 and of the checks' attacks
        result = dac.evaluate(Wrapped(model, **mask), x[:40], y[:40], eps=EPS, suite=suite)
    assert any(message in warning for warning in result.warnings)
    assert message in str(result)


@pytest.mark.parametrize("before", [torch.detach, torch.round])
@pytest.mark.usefixtures("short_autoattack")
def test_autoattack_warns_too(digits, before):
    model, x, y = digits
    result = dac.evaluate(Wrapped(model, before), x[:4], y[:4], eps=0.6, suite="autoattack")
    assert any("gradient" in warning for warning in result.warnings)
    assert result.robust < result.correct


def test_black_box_success_is_reported(digits):
    model, x, y = digits
    with shorten_evaluations(step_count=100):  # the length of the first random search
        result = dac.evaluate(Wrapped(model, reverse_gradient), x, y, eps=0.2)
    assert any("black-box attack (random search)" in warning for warning in result.warnings)


def test_transfer_success_is_reported(digits):
    model, x, y = digits
    surrogate = dac.PGD(model, EPS)
    masked = Wrapped(model, reverse_gradient)
    result = dac.evaluate(masked, x, y, eps=EPS, suite="pgd20", attacks=[surrogate])
    assert any("transfer attack (PGD)" in warning for warning in result.warnings)
    assert result.robust == pytest.approx(
        dac.evaluate(*digits, eps=EPS, suite="pgd20").robust, abs=3
    )


def test_nan_logits_count_as_misclassified(digits):
    model, x, y = digits
    result = dac.evaluate(Wrapped(model, after=lambda z: z * torch.nan), x, 0 * y, eps=EPS)
    assert result.correct == 0
    assert any("NaN" in warning for warning in result.warnings)


def test_infinite_logit_causes_no_warning(digits):
    model, x, y = digits
    masked = Wrapped(model, after=lambda z: torch.cat([z, z[:, :1].detach() - torch.inf], 1))
    assert dac.evaluate(masked, x, y, eps=EPS).warnings == ()


def test_model_without_any_gradient_is_rejected_unless_a_surrogate_is_given(digits):
    model, x, y = digits
    detached = Wrapped(model, after=torch.detach)
    with pytest.raises(ValueError, match=r"no gradient.*surrogate"):
        dac.evaluate(detached, x, y, eps=EPS)
    result = dac.evaluate(detached, x, y, eps=EPS, suite="pgd20", attacks=[dac.PGD(model, EPS)])
    assert result.robust < result.correct - 10


def test_half_precision_model_is_rejected_only_if_too_coarse_for_eps(model, xy):
    data = model.bfloat16(), xy[0].bfloat16(), xy[1]
    assert dac.evaluate(*data, eps=8 / 255, suite="pgd20").samples == 16
    with pytest.raises(ValueError, match=r"torch\.bfloat16 are too coarse"):
        dac.robustness_curve(*data, eps=[0.5 / 255, 8 / 255])
