from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy
from sklearn.neighbors import KernelDensity
from torch import nn

import dac
from adapters_lib.d3.calibration import calibrate, check_calibration_size, compute_margin_threshold
from adapters_lib.d3.config import D3Config, DetectionOptions
from adapters_lib.d3.detection.detector import Detector
from adapters_lib.d3.detection.kde import KdeDetector
from adapters_lib.d3.evaluation import attacks
from adapters_lib.runner.data import ImageArray, ImageTransform, Split
from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.training import EvaluationLoader


class LinearSystem(nn.Module):
    """A system of linear adapters, whose best attacks are known in closed form."""

    def __init__(self, noise=0.3, **options):
        super().__init__()
        self.config = D3Config(data="unused", out="unused", **options)
        self.adapter_names, self.detector = list(self.config.adapters), Detector(self.config)
        self.true_weight, self.adapters = torch.randn(2, 48), nn.ModuleDict()
        for name in self.adapter_names:
            layer = nn.Linear(48, 2).requires_grad_(False)
            layer.weight.copy_(self.true_weight + noise * torch.randn(2, 48))
            layer.bias.copy_(-layer.weight.sum(1) / 2)
            self.adapters[name] = nn.Sequential(nn.Flatten(), layer)

    def logits(self, x):
        return [adapter(x) for adapter in self.adapters.values()]

    def inspect(self, x):
        return self.detector(torch.stack(self.logits(x), 1))

    def sample_batch(self, count, temperature=0.5):
        x = 0.1 + 0.8 * torch.rand(count, 3, 4, 4)
        logits = (x.flatten(1) - 0.5) @ self.true_weight.T / temperature
        return x, torch.distributions.Categorical(logits=logits).sample()

    def calibrate_on_samples(self, count=1000):
        x, y = self.sample_batch(count)
        split = Split.from_images(ImageArray(x.numpy()), y)
        calibrate(
            self,
            EvaluationLoader(split, ImageTransform(4), ExecutionContext(torch.device("cpu")), 500),
        )
        return self


def test_features_match_scipy():
    logits, detector = torch.randn(1, 4, 5), Detector(DetectionOptions(divergences=("jsd", "skl")))
    detector.temperatures.copy_(torch.tensor([1, 2, 0.5, 3]))
    p = (logits[0] / detector.temperatures[:, None]).softmax(1).numpy()
    expected = []
    for divergence in (
        lambda a, b: jensenshannon(a, b) ** 2,
        lambda a, b: (entropy(a, b) + entropy(b, a)) / 2,
    ):
        pairs = {(i, j): divergence(p[i], p[j]) for i, j in combinations(range(4), 2)}
        across = np.mean([pairs[pair] for pair in ((0, 1), (0, 3), (1, 2), (2, 3))])
        expected += [*pairs.values(), across, pairs[0, 2], pairs[1, 3]]
    np.testing.assert_allclose(detector.compute_features(logits)[0], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "thresholds", "adapter", "status"),
    [
        ({"rule": "paper"}, (1e9, 1e9), 1, 0),
        ({"rule": "paper"}, (-1e9, 1e9), 3, 1),
        ({"rule": "paper"}, (-1e9, -1e9), 3, 2),
        ({"rule": "paper", "abstain_below": 0.5}, (-1e9, -1e9), 3, 1),
        ({"rule": "confident"}, (-1e9, 1e9), 2, 1),
        ({"rule": "guarded"}, (1e9, 1e9), 3, 0),
        ({"rule": "margin"}, (1e9, 1e9), 3, 0),
    ],
)
def test_routing(options, thresholds, adapter, status):
    logits = torch.tensor([[[9.0, 0, 0], [9, 0, 0], [0, 0, 5], [0, 2, 0]]])
    detector = Detector(DetectionOptions(**options))
    detector.roles.copy_(torch.tensor([1, 3]))
    detector.thresholds.copy_(torch.tensor(thresholds))
    detector.tolerance.fill_(0.5)
    verdict = detector(logits)
    assert (verdict.adapter.item(), verdict.status.item()) == (adapter, status)
    assert torch.equal(verdict.logits, logits[:, adapter])
    assert verdict.confidence == logits[0, adapter].softmax(0)[verdict.label]


@pytest.mark.parametrize(
    "options",
    [{"fusion": "equal"}, {"fusion": "logistic"}, {"adapters": ("ca-ce", "ca-rce", "ra-rce")}],
)
def test_false_positive_rates_match_quantiles(options):
    system = LinearSystem(**options).calibrate_on_samples(6000)
    status = system.inspect(system.sample_batch(30000)[0]).status
    assert (status > 0).float().mean() == pytest.approx(0.02, abs=0.006)
    assert (status == 2).float().mean() == pytest.approx(0.005, abs=0.003)


def test_calibration_recovers_the_true_temperature():
    system = LinearSystem(noise=0, adapters=("ca-ce",)).calibrate_on_samples(6000)
    assert system.detector.temperatures.item() == pytest.approx(0.5, rel=0.1)
    assert not system.inspect(system.sample_batch(100)[0]).status.any()


def test_calibration_size_check():
    with pytest.warns(UserWarning, match="needs 200"):
        check_calibration_size(50, 0.995)
    with pytest.raises(ValueError, match="too few"):
        check_calibration_size(3, 0.995)


@pytest.mark.parametrize(
    "name", ["adaptive", "detector-aware", "selective", "orthogonal", "consensus", "routing"]
)
def test_attacks_reach_closed_form_without_detection(name):
    system, eps = LinearSystem(noise=0).calibrate_on_samples(), 0.02
    system.detector.thresholds.fill_(1e9)
    system.detector.tolerance.fill_(1e9)
    system.detector.spread.fill_(1)
    x, y = system.sample_batch(200)
    logits = system.logits(x)[0]
    margin = logits[range(200), y] - logits[range(200), 1 - y]
    reachable = margin < eps * system.true_weight.diff(dim=0).abs().sum()
    result = attacks.ATTACKS[name](system, x, y, eps)
    assert 0.2 < reachable.float().mean() < 0.8
    assert not (result.success_mask & ~reachable).any()
    assert result.success_mask.sum() >= reachable.sum() - 2
    assert (result.images - x).abs().max() <= eps + 1e-6


@pytest.mark.parametrize("name", ["detector-aware", "selective", "orthogonal"])
@pytest.mark.slow
def test_detector_aware_attacks_evade_better_than_transfer(name):
    system = LinearSystem(noise=1.0, rule="paper", fusion="equal").calibrate_on_samples()
    x, y = system.sample_batch(2000)  # only a few percent are flagged
    transfer, aware = (attacks.ATTACKS[n](system, x, y, 0.08) for n in ("transfer", name))
    flagged = [system.inspect(result.images).status.bool().sum() for result in (transfer, aware)]
    assert flagged[1] < flagged[0] / 2
    assert aware.success_mask.sum() > transfer.success_mask.sum()


@pytest.mark.parametrize(("score_threshold", "adapters"), [(1e9, [0, 1, 1]), (-1e9, [1, 1, 1])])
def test_margin_rule_selects_primary_only_below_threshold(score_threshold, adapters):
    # The margins of these calibrated probabilities are 0.43, 0.60 and 0.50.
    fallback = 2 * torch.tensor([[0.49, 0.51, 1e-9], [0.4, 0.6, 1e-9], [0.5, 0.25, 0.25]]).log()
    detector = Detector(DetectionOptions(adapters=("ca-ce", "ra-ce")))
    detector.temperatures.fill_(2)
    detector.tolerance.fill_(0.48)
    detector.roles.copy_(torch.tensor([0, 1]))
    detector.thresholds.fill_(score_threshold)
    logits = torch.stack([torch.tensor([0.0, 0, 9]).expand(3, 3), fallback], 1)
    assert detector(logits).adapter.tolist() == adapters


def compute_exact_min_margins(adapter, x, y, eps, temperature=1):
    """For a linear adapter of two classes."""
    lead = -dac.losses.margin(adapter(x), y) - eps * adapter[1].weight.diff(dim=0).abs().sum()
    p = (lead / temperature).sigmoid()
    return lead.sign() * (p**8 - (1 - p) ** 8).abs() ** (1 / 8)


@pytest.mark.parametrize("safety_cost", [0, 2, 10])
def test_calibration_gives_up_safety_cost_on_new_images(safety_cost):
    system = LinearSystem(safety_cost=safety_cost, fusion="equal").calibrate_on_samples(2000)
    detector, (x, y) = system.detector, system.sample_batch(20000)
    fallback = int(detector.roles[1])
    adapter = system.adapters[system.adapter_names[fallback]]
    margins = compute_exact_min_margins(
        adapter, x, y, system.config.eps, detector.temperatures[fallback]
    )
    lost_mask = (margins > 0) & (margins <= detector.tolerance)
    assert 100 * lost_mask.float().mean() == pytest.approx(safety_cost, rel=0.4)


def test_margin_threshold_is_unbounded_if_cost_covers_all_robust_images():
    margins = torch.tensor([-1.0] * 97 + [0.5, 0.7])
    assert [compute_margin_threshold(margins, cost) for cost in (0, 1)] == pytest.approx([0, 0.5])
    assert compute_margin_threshold(margins, 3) > 1e30


def test_saturated_margins_stay_above_the_threshold():
    assert 0.99 < compute_margin_threshold(torch.ones(200), 2) < 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["routing", "selective", "orthogonal"])
def test_attack_reaches_closed_form_bound_of_margin_rule(name):
    """The primary adapter is fooled through pixels that the fallback ignores, at no cost."""
    system, eps = LinearSystem(noise=0, adapters=("ca-ce", "ra-ce")), 0.02
    primary, fallback = (adapter[1] for adapter in system.adapters.values())
    fallback.weight[:, 24:] = 0
    fallback.bias.copy_(-fallback.weight.sum(1) / 2)
    primary.weight[:, 24:] *= 30
    system.detector.roles.copy_(torch.tensor([0, 1]))
    system.detector.thresholds.fill_(1e9)
    system.detector.tolerance.fill_(0.73)
    system.detector.spread.fill_(1e-3)  # the units of the score must not affect an attack
    primary.bias.copy_(-primary.weight.sum(1) / 2)
    x = (
        torch.rand(300, 48)
        .index_fill(1, torch.arange(24, 48), 0.5)
        .clamp(0.1, 0.9)
        .view(-1, 3, 4, 4)
    )
    y = system.adapters["ra-ce"](x).argmax(1)
    margins = compute_exact_min_margins(system.adapters["ra-ce"], x, y, eps)
    reachable = margins <= system.detector.tolerance
    success_mask = attacks.ATTACKS[name](system, x, y, eps).success_mask
    assert (reachable & (margins > 0)).sum() > 50 < (~reachable).sum()
    assert not (success_mask & ~reachable).any()
    assert success_mask.sum() >= reachable.sum() - 2


def test_kde_matches_scikit_learn():
    references, points = torch.randn(300, 3) * 5, torch.randn(2000, 3) * 5
    density, spread = KdeDetector(references), references.var(0).mean().sqrt()
    oracle = KernelDensity(bandwidth="silverman").fit(references / spread)
    offsets = density.compute_score(points).numpy() + oracle.score_samples(points / spread)
    assert offsets.std() < 1e-3
    assert (density.compute_score(points) > density.threshold).double().mean() == pytest.approx(
        0.05, abs=0.03
    )
