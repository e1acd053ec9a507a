import copy

import pytest
import torch
from torch import nn

from dac import Muon, WeightAverage, WeightPerturbation
from dac.weights.muon import orthogonalize
from tests.helpers import DEVICE


def build_mlp():
    layers = nn.Linear(6, 8), nn.Linear(8, 20), nn.Linear(20, 8), nn.Linear(8, 3)
    return nn.Sequential(*layers).to(DEVICE)


def run_step(model, *optimizers):
    model.zero_grad()
    inputs = torch.randn(32, 6, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    model(inputs).sin().sum().backward()
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("shape", [(16, 144), (40, 8), (12, 12)])
@pytest.mark.parametrize("rank", [1, 8])
def test_orthogonalize_applies_the_quintic_to_each_singular_value(shape, rank):
    matrix = 1e-9 * torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = (left * values @ right).float()
    torch.testing.assert_close(orthogonalize(matrix[None])[0], expected, atol=2e-3, rtol=0)


def test_muon_matches_torch_muon_and_adamw():
    initial = build_mlp()
    model, reference = copy.deepcopy(initial), copy.deepcopy(initial)
    hidden = [reference[1].weight, reference[2].weight]
    groups = [
        {"params": [reference[0].weight, reference[3].weight]},
        {"params": [layer.bias for layer in reference], "weight_decay": 0},
    ]
    oracles = (
        torch.optim.Muon(hidden, 0.01, 0.5, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 0.01, (0.9, 0.99), weight_decay=0.5),
    )
    optimizer = Muon(model, 0.01, 0.5)
    for _ in range(3):
        run_step(model, optimizer)
        run_step(reference, *oracles)
    for actual, expected, start in zip(
        *(m.parameters() for m in (model, reference, initial)), strict=True
    ):
        tolerance = 0.25 if actual.is_cpu else 0.4  # torch's is in bf16, as is ours off the CPU
        assert (actual - expected).norm() < tolerance * (expected - start).norm()


def test_muon_selects_hidden_convolutions_and_no_embeddings():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Embedding(5, 4), nn.Conv2d(4, 4, 3), nn.Linear(4, 4), nn.Linear(4, 2)
    )
    model.positional_embedding = nn.Parameter(torch.zeros(5, 4))
    model[3].requires_grad_(False)
    assert Muon(model).param_groups[0]["params"] == [model[2].weight]


def test_average_is_the_mean_at_horizon_one_and_applied_restores_the_model():
    model = build_mlp()
    optimizer, iterates = torch.optim.SGD(model.parameters(), 0.01), []
    average = WeightAverage(model, optimizer, horizon=1)
    for _ in range(4):
        run_step(model, optimizer)
        iterates.append(model[1].weight.detach().clone())
    with average.applied():
        torch.testing.assert_close(model[1].weight, torch.stack(iterates).mean(0))
    assert model[1].weight.equal(iterates[-1])


def test_average_estimates_statistics_of_trained_norms_only():
    layers = nn.Linear(6, 4), nn.Dropout(), nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval()
    model = nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    average = WeightAverage(model, optimizer, horizon=1)
    for _ in range(4):
        run_step(model, optimizer)
    batches = torch.randn(3, 16, 6, device=DEVICE)
    model.eval()
    average.apply(batches)
    features = model[0](batches)
    torch.testing.assert_close(model[2].running_mean, features.mean((0, 1)))
    torch.testing.assert_close(model[2].running_var, features.var(1).mean(0))
    assert not model[3].running_mean.any()
    assert (model[2].training, model[2].momentum) == (False, 0.1)


@pytest.mark.parametrize("sensitivity", [1, 1e4])
def test_perturbation_raises_a_linear_loss_by_at_most_max_loss_increase(sensitivity):
    layers = nn.ModuleList(nn.Linear(5, size, bias=False) for size in (3, 7)).to(DEVICE).double()
    slopes = [sensitivity * torch.randn_like(layer.weight) for layer in layers]
    optimizer = torch.optim.SGD(layers.parameters(), 0)
    perturbation = WeightPerturbation(layers, optimizer)

    def compute_loss():
        return sum((w * slope).sum() for w, slope in zip(layers.parameters(), slopes, strict=True))

    (loss := compute_loss()).backward()
    optimizer.step()
    unlimited = sum(0.01 * w.norm().item() * w.grad.norm().item() for w in layers.parameters())
    assert (unlimited > 0.5) == (sensitivity > 1)
    with perturbation:
        assert (compute_loss() - loss).item() == pytest.approx(min(unlimited, 0.5), rel=1e-4)


def test_perturbation_follows_the_previous_gradient_and_is_undone():
    model = build_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    perturbation = WeightPerturbation(model, optimizer, 0.1, max_loss_increase=torch.inf)
    run_step(model, optimizer)
    before, gradient = copy.deepcopy(model), model[1].weight.grad.clone()
    optimizer.zero_grad()
    with perturbation:
        expected = 0.1 * before[1].weight.norm() * gradient / gradient.norm()
        torch.testing.assert_close(model[1].weight - before[1].weight, expected)
        assert model[1].bias.equal(before[1].bias)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="after the block"), perturbation:
        run_step(model, optimizer)
