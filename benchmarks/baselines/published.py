"""Published methods that have no package, in plain torch without dac's overhead."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import torch
from torch import Tensor, nn
from torch.nn import functional

from adapters_lib.runner.training import Attack
from dac.schedules import Schedule

STEPS = 10


def build_n_fgsm(model: nn.Module, eps: float) -> Attack:
    """Noise of 2 eps and one step of eps, with no projection (de Jorge et al. 2022)."""

    def attack(x0: Tensor, y: Tensor) -> Tensor:
        with _use_eval_mode(model):
            x = _add_uniform_noise(x0, 2 * eps)
            return (x + eps * _compute_gradient(model, x, y).sign()).clamp(0, 1)

    return attack


def build_l2_n_fgsm(model: nn.Module, eps: float) -> Attack:
    """N-FGSM in L2: noise of a uniform length up to 2 eps, and one normalised step of eps."""

    def attack(x0: Tensor, y: Tensor) -> Tensor:
        lengths = 2 * eps * torch.rand(len(x0), 1, 1, 1, device=x0.device)
        with _use_eval_mode(model):
            x = (x0 + lengths * _normalize_l2(torch.randn_like(x0))).clamp(0, 1)
            return (x + eps * _normalize_l2(_compute_gradient(model, x, y))).clamp(0, 1)

    return attack


def build_masked_loop(model: nn.Module, eps: float, schedule: Schedule) -> Attack:
    """Samples below the threshold are masked, but stay in the batch (Wang et al. 2019)."""
    thresholds = map(schedule, count())

    def attack(x0: Tensor, y: Tensor) -> Tensor:
        threshold, x = next(thresholds), _add_uniform_noise(x0, eps)
        active_mask = x0.new_ones(len(x0), dtype=torch.bool)
        with _use_eval_mode(model):
            gradient = _compute_gradient(model, x, y)
            for _ in range(STEPS):
                x = _take_pgd_step(x0, x, gradient * active_mask.view(-1, 1, 1, 1), eps)
                gradient = _compute_gradient(model, x, y)
                active_mask &= _compute_fosc(x0, x, gradient, eps) >= threshold
        return x

    return attack


def build_algorithm_2(model: nn.Module, eps: float, schedule: Schedule) -> Attack:
    """DAC-LoRA's Algorithm 2, literally: restart PGD at each potency, on the active samples."""
    thresholds = map(schedule, count())

    def attack(clean: Tensor, labels: Tensor) -> Tensor:
        threshold, result = next(thresholds), clean.clone()
        active_indices = torch.arange(len(clean), device=clean.device)
        with _use_eval_mode(model):
            for potency in range(1, STEPS + 1):
                x0, y = clean[active_indices], labels[active_indices]
                x = _add_uniform_noise(x0, eps)
                for _ in range(potency):
                    x = _take_pgd_step(x0, x, _compute_gradient(model, x, y), eps)
                result[active_indices] = x
                scores = _compute_fosc(x0, x, _compute_gradient(model, x, y), eps)
                active_indices = active_indices[scores >= threshold]
                if not len(active_indices):
                    break
        return result

    return attack


@contextmanager
def _use_eval_mode(model: nn.Module) -> Iterator[None]:
    model.eval()
    yield
    model.train()


def _add_uniform_noise(x0: Tensor, radius: float) -> Tensor:
    return (x0 + torch.empty_like(x0).uniform_(-radius, radius)).clamp(0, 1)


def _normalize_l2(x: Tensor) -> Tensor:
    return functional.normalize(x.flatten(1)).view_as(x)


def _compute_gradient(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(functional.cross_entropy(model(x), y, reduction="sum"), x)[0]


def _take_pgd_step(x0: Tensor, x: Tensor, gradient: Tensor, eps: float) -> Tensor:
    return (x0 + (x + eps / 4 * gradient.sign() - x0).clamp(-eps, eps)).clamp(0, 1)


def _compute_fosc(x0: Tensor, x: Tensor, gradient: Tensor, eps: float) -> Tensor:
    return (eps * gradient.abs() - (x - x0) * gradient).flatten(1).sum(1).clamp(min=0)
