import copy
import pickle
from collections import UserDict, namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn

from dac import Muon, WeightAverage, WeightPerturbation
from dac.weights.muon import orthogonalize
from tests.helpers import DEVICE, read_code_blocks


def build_mlp():
    layers = nn.Linear(6, 8), nn.Linear(8, 20), nn.Linear(20, 8), nn.Linear(8, 3)
    return nn.Sequential(*layers).to(DEVICE)


def run_step(model, *optimizers):
    model.zero_grad()
    inputs = torch.randn(32, 6, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    model(inputs).sin().sum().backward()
    for optimizer in optimizers:
        optimizer.step()


def apply_quintic(matrix):
    """Muon's five Newton-Schulz iterations, computed on the singular values."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


@pytest.mark.parametrize("shape", [(16, 144), (40, 8), (12, 12)])
@pytest.mark.parametrize("rank", [1, 8])
def test_orthogonalize_applies_the_quintic_to_each_singular_value(shape, rank):
    matrix = 1e-9 * torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    expected = apply_quintic(matrix)
    torch.testing.assert_close(orthogonalize(matrix[None])[0], expected, atol=2e-3, rtol=0)


def test_muon_matches_its_closed_form_and_adamw():
    """On the CPU, where the iteration is in fp32."""
    model = build_mlp().cpu()
    reference, lr, weight_decay = copy.deepcopy(model), 0.01, 0.5
    momenta = {layer.weight: torch.zeros_like(layer.weight) for layer in reference[1:3]}
    groups = [
        {"params": [reference[0].weight, reference[3].weight]},
        {"params": [layer.bias for layer in reference], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, lr, (0.9, 0.99), weight_decay=weight_decay)
    optimizer = Muon(model, lr, weight_decay)
    for _ in range(3):
        for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
            actual.grad = torch.randn_like(actual)
            expected.grad = actual.grad.clone()
        optimizer.step()
        adamw.step()
        for weight, momentum in momenta.items():
            momentum.copy_(0.9 * momentum + weight.grad)
            update = apply_quintic(weight.grad + 0.9 * momentum) * 0.2 * max(weight.shape) ** 0.5
            weight.data -= lr * (weight_decay * weight.data + update)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-6, rtol=0)


def test_muon_matches_torch_muon():
    """torch iterates in bf16, which is accurate only for well-conditioned gradients."""
    model = nn.Linear(64, 16, bias=False).to(DEVICE)
    reference, initial = copy.deepcopy(model), model.weight.detach().clone()
    optimizer = Muon(model, 0.01, 0.5, hidden=[model.weight])
    oracle = torch.optim.Muon([reference.weight], 0.01, 0.5, 0.9, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(3, 16, 64).to(DEVICE):
        model.weight.grad, reference.weight.grad = gradient, gradient.clone()
        optimizer.step()
        oracle.step()
    assert (model.weight - reference.weight).norm() < 0.03 * (reference.weight - initial).norm()


def test_muon_selects_hidden_convolutions_and_no_embeddings():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Embedding(5, 4), nn.Conv2d(4, 4, 3), nn.Linear(4, 4), nn.Linear(4, 2)
    )
    model.positional_embedding = nn.Parameter(torch.zeros(5, 4))
    assert Muon(model).param_groups[0]["params"] == [model[2].weight, model[3].weight]


@pytest.mark.parametrize("shape", [(), (1,)])
def test_muon_with_a_tensor_lr_matches_a_float_lr(shape):
    models = [model := build_mlp(), copy.deepcopy(model)]
    for model, lr in zip(models, (0.01, torch.full(shape, 0.01, device=DEVICE)), strict=True):
        optimizer = Muon(model, lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(2):
            run_step(model, optimizer, scheduler)
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-4, rtol=0)


def test_a_layer_that_is_unfrozen_later_is_updated_averaged_and_perturbed():
    model, iterates = build_mlp(), []
    model[:3].requires_grad_(False)
    optimizer = Muon(model)
    average, perturbation = WeightAverage(model, horizon=1), WeightPerturbation(model)
    for step in range(4):
        model[:3].requires_grad_(step > 0)
        run_step(model, optimizer)
        iterates.append(model[1].weight.detach().clone())
    assert not iterates[1].equal(iterates[0])
    with perturbation:
        assert not model[1].weight.equal(iterates[-1])
    average.apply()  # the first trained value also stands for the frozen step
    torch.testing.assert_close(model[1].weight, torch.stack([iterates[1], *iterates[1:]]).mean(0))


@pytest.mark.parametrize("replacement", ["new optimizer", "pickle", "deepcopy", "state_dict"])
def test_average_and_perturbation_follow_a_replaced_optimizer(replacement):
    def build_objects(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return (
            model,
            optimizer,
            WeightAverage(model, optimizer),
            WeightPerturbation(model, optimizer),
        )

    def run_steps(model, optimizer, average, perturbation):
        for _ in range(3):
            with perturbation:
                run_step(model)
            optimizer.step()

    objects = build_objects(build_mlp())
    expected = build_objects(copy.deepcopy(objects[0]))
    run_steps(*objects)
    if replacement == "new optimizer":
        objects = objects[0], torch.optim.SGD(objects[0].parameters(), 0.01), *objects[2:]
    elif replacement == "state_dict":
        states, objects = [item.state_dict() for item in objects], build_objects(build_mlp())
        for item, state in zip(objects, states, strict=True):
            item.load_state_dict(state)
    else:
        objects = (
            pickle.loads(pickle.dumps(objects))
            if replacement == "pickle"
            else copy.deepcopy(objects)
        )
    for items in objects, expected, expected:
        run_steps(*items)
    for items in objects, expected:
        items[2].apply()
    torch.testing.assert_close(objects[0].state_dict(), expected[0].state_dict(), atol=0, rtol=0)


def test_average_loads_a_state_that_is_keyed_by_index():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2))
    average = WeightAverage(model)
    averages = {index: torch.full((2,), index + 2.0) for index in range(4)}
    average.load_state_dict({"step_count": 5, "averages": averages})
    average.apply()
    assert [t[0].item() for t in list(model[1].state_dict().values())[:4]] == [2, 3, 4, 5]


class ScaledNorm(nn.BatchNorm1d):
    def forward(self, x, scale):
        return super().forward(x * scale)


@pytest.mark.parametrize(
    "build_batch",
    [
        lambda *values: values,
        lambda *values: list(values),
        namedtuple("Inputs", "x scale"),
        lambda x, scale: UserDict(scale=scale, x=x),
    ],
)
def test_average_takes_each_batch_structure(build_batch):
    model, x = ScaledNorm(3), torch.rand(8, 3)
    average, optimizer = WeightAverage(model), Muon(model)
    for _ in range(2):
        model(x, 1).sum().backward()
        optimizer.step()
    average.apply([build_batch(x, 2)])
    torch.testing.assert_close(model.running_mean, 2 * x.mean(0))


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


@pytest.mark.slow
def test_lightning_recipe_in_the_manual_matches_a_plain_loop_after_resuming(tmp_path):
    import lightning

    exec(read_code_blocks(Path(__file__).parents[2] / "docs/weights.md")[-1], namespace := {})
    plain = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    batches = [(torch.rand(5, 6), torch.randint(3, (5,))) for _ in range(4)]
    modules = [namespace["Robust"](copy.deepcopy(plain)) for _ in range(3)]
    for module in modules:
        module.curriculum.attack.random_start = False
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    settings |= {"accelerator": "cpu", "accumulate_grad_batches": 2}
    (trainer := lightning.Trainer(max_epochs=1, **settings)).fit(modules[0], loader)
    trainer.save_checkpoint(path := tmp_path / "half.ckpt")
    lightning.Trainer(max_epochs=2, **settings).fit(modules[1], loader, ckpt_path=path)

    reference, optimizer = modules[2], Muon(modules[2].model)
    for index, batch in enumerate(batches * 2):
        with reference.perturbation:
            (reference.training_step(batch) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
            reference.curriculum.step()
    for module in modules[1:]:
        module.average.apply()
    torch.testing.assert_close(modules[1].state_dict(), reference.state_dict())
