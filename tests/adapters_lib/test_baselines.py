"""Each preset's steps, against a literal transcription of its paper in plain torch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import adapters_lib
import dac
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.classifier.methods import TradesPGD, build_method
from adapters_lib.clip_lora import training as clip_training
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.training import Batch, Trainer, TrainingConfig

EPS, STEP_COUNT = 0.05, 4
REQUIRED = {"data": "", "out": "", "model": ""}
CONTEXT = ExecutionContext(torch.device("cpu"))
PRESETS = "madry", "trades", "mart", "awp", "n-fgsm"


def configure(**options):
    config = ClassifierConfig.parse(REQUIRED | {"eps": EPS, "steps": STEP_COUNT} | options)
    config = config.apply_preset("cpu", False).resolve_defaults(8, 4, False, True, ())
    return config.model_copy(update={"batch_size": 8})


def build_problem():
    features = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten()
    model = nn.Sequential(*features, nn.Linear(16, 3)).double()
    return model, torch.rand(8, 1, 4, 4).double(), torch.arange(8) % 3


def maximize(model, x, start, steps, compute_loss):
    """x' <- Proj(x' + eps / 4 * sign(gradient)), with the model in eval mode."""
    attacked = (x + start).clamp(0, 1)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(compute_loss(model(attacked.requires_grad_())), attacked)
        attacked = attacked.detach() + EPS / 4 * gradient.sign()
        attacked = attacked.clamp(x - EPS, x + EPS).clamp(0, 1)
    return attacked


def compute_kl(p, logits):
    return (p * (p.log() - logits.log_softmax(1))).sum(1)


def attack_as_published(preset, model, x, y, start):
    if preset == "n-fgsm":
        noisy = (x + start).clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(noisy), y), noisy)
        return (noisy.detach() + EPS * gradient.sign()).clamp(0, 1)
    if preset == "trades":
        p = model(x).softmax(1).detach()
        return maximize(model, x, start, 10, lambda logits: compute_kl(p, logits).sum())
    return maximize(
        model, x, start, 7 if preset == "madry" else 10, lambda z: F.cross_entropy(z, y)
    )


def compute_published_loss(preset, model, x, attacked, y):
    logits = model(attacked)
    if preset not in ("trades", "mart"):
        return F.cross_entropy(logits, y)
    clean_logits, rows = model(x), range(len(y))
    p = clean_logits.softmax(1)
    if preset == "trades":
        return F.cross_entropy(clean_logits, y) + 6 * compute_kl(p, logits).mean()
    q = logits.softmax(1)
    boosted = -q[rows, y].log() - (1 - (q * (1 - F.one_hot(y, 3))).amax(1)).log()
    return (boosted + 6 * compute_kl(p, logits) * (1 - p[rows, y])).mean()


def compute_awp_offsets(model, attacked, y):
    """v = gamma * |w| * g / |g| for each layer, from a proxy of the model."""
    proxy = copy.deepcopy(model)
    gradients = torch.autograd.grad(F.cross_entropy(proxy(attacked), y), [*proxy.parameters()])
    pairs = zip(proxy.parameters(), gradients, strict=True)
    return [0.005 * w.detach().norm() * g / g.norm() if w.ndim > 1 else 0 for w, g in pairs]


@pytest.mark.parametrize(
    ("preset", "rates", "weight_decay"),
    [
        ("madry", [0.1, 0.1, 0.01, 0.001], 2e-4),
        ("trades", [0.1, 0.1, 0.1, 0.01], 2e-4),
        ("mart", [0.1, 0.1, 0.1, 0.01], 2e-4),
        ("awp", [0.1, 0.1, 0.01, 0.001], 5e-4),
        ("n-fgsm", [0.05, 0.15, 0.15, 0.05], 5e-4),
    ],
)
def test_preset_trains_as_its_paper_does(preset, rates, weight_decay):
    (model, x, y), config = build_problem(), configure(preset=preset)
    reference, inputs = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(reference.parameters(), 0, 0.9, weight_decay=weight_decay)
    trainer = Trainer(model, TrainingConfig.from_options(config), CONTEXT)
    method = build_method(model, config)
    model.register_forward_pre_hook(lambda _, args: inputs.extend(args[: args[0].requires_grad]))
    for rate in rates:
        inputs.clear()
        trainer.run_step(method, [Batch(x, y)])
        start = inputs[0].detach() - x  # the random start is the only value that is shared
        radius = {"trades": 0.003, "n-fgsm": 2 * EPS}.get(preset, EPS)
        assert start.abs().max().item() == pytest.approx(radius, rel=0.35)

        attacked = attack_as_published(preset, reference.eval(), x, y, start)
        offsets = compute_awp_offsets(reference.train(), attacked, y)
        offsets = offsets if preset == "awp" else [0] * len(offsets)
        for weight, offset in zip(reference.parameters(), offsets, strict=True):
            weight.data += offset
        optimizer.zero_grad()
        compute_published_loss(preset, reference, x, attacked, y).backward()
        for weight, offset in zip(reference.parameters(), offsets, strict=True):
            weight.data -= offset
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        actual, expected = (dict(m.state_dict()) for m in (model, reference))
        for state in actual, expected:
            del state["1.num_batches_tracked"]
        torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("preset", PRESETS)
def test_one_flag_replaces_only_the_attack_by_the_curriculum(preset):
    fixed, adaptive = configure(preset=preset), configure(preset=preset, method="dac")
    assert {name for name, value in fixed if value != getattr(adaptive, name)} == {"method"}
    curriculum = build_method(build_problem()[0], adaptive).attack
    assert isinstance(curriculum.rule.eps_scheduler, dac.rules.AdaptiveEps)
    assert not isinstance(curriculum.attack, TradesPGD)


def test_optimizer_brings_its_own_rate_and_decay():
    sgd, muon = configure(optimizer="sgd"), configure(preset="madry", optimizer="muon")
    assert (sgd.lr, sgd.weight_decay, muon.lr) == (0.1, 5e-4, configure().lr)


def test_tecoa_preset_is_the_contrastive_loss_under_its_own_attack(clip_run):

    model = adapters_lib.load(clip_run).requires_grad_(False)
    options = {"data": "", "out": "", "preset": "tecoa", "eps": EPS}
    config = ClipConfig.parse(options).apply_preset("cpu", False)
    method, inputs = clip_training.build_method(model, config, 6), []
    x, y = torch.rand(6, 3, 16, 16), torch.arange(6) % 3
    with model.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach().clone())):
        attacked = method.attack(x, y)

    def compute_contrastive_loss(similarities):
        """-sum_ij m_ij log(exp(s_ij) / sum_k exp(s_ik)), for s the scaled image-text cosines."""
        probabilities = similarities.double().exp()
        probabilities = probabilities / probabilities.sum(1, keepdim=True)
        return -(F.one_hot(y, 3) * probabilities.log()).sum() / len(y)

    expected = maximize(model, x, inputs[0] - x, config.attack_steps, compute_contrastive_loss)
    assert ((attacked - expected).abs() < 1e-6).float().mean() > 0.99
    loss = method.compute_loss(Batch(x, y), attacked)[0]
    assert loss.item() == pytest.approx(compute_contrastive_loss(model(attacked)).item(), rel=1e-4)
