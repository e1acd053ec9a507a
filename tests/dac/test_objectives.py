import pytest
import torch
from torch.nn.functional import one_hot

from dac import objectives


@pytest.fixture
def case():
    return torch.randn(8, 5), torch.randn(8, 5), torch.randint(5, (8,))


@pytest.mark.parametrize("convert", [lambda y: y, lambda y: one_hot(y, 5)])
def test_objectives_equal_their_formulas(case, convert):
    clean, adversarial, y = case
    p, q, row = clean.softmax(1), adversarial.softmax(1), torch.arange(8)
    kl = (p * (p / q).log()).sum(1)
    rival = (q * (1 - one_hot(y, 5))).amax(1)
    cosine = (clean * adversarial).sum(1) / clean.norm(dim=1) / adversarial.norm(dim=1)
    ce = -q[row, y].log()
    expected = [
        ce,
        -p[row, y].log() + 3 * kl,
        ce - (1 - rival).log() + 3 * kl * (1 - p[row, y]),
        ce + 3 * (1 - cosine),
    ]
    labels = convert(y)
    actual = [
        objectives.adversarial_ce(adversarial, labels),
        objectives.trades(clean, adversarial, labels, beta=3),
        objectives.mart(clean, adversarial, labels, beta=3),
        objectives.cosine_consistency(adversarial, labels, clean, adversarial, beta=3),
    ]
    torch.testing.assert_close(actual, [values.mean() for values in expected])


@pytest.mark.parametrize("objective", [objectives.trades, objectives.mart])
def test_huge_logits_give_finite_gradients(objective):
    clean = torch.tensor([[200.0, 0, 0]], requires_grad=True)
    adversarial = torch.tensor([[0, 200.0, 0]], requires_grad=True)
    objective(clean, adversarial, torch.tensor([0])).backward()
    assert torch.cat([clean.grad, adversarial.grad]).isfinite().all()
    assert adversarial.grad[0, 0] < 0 < adversarial.grad[0, 1]
