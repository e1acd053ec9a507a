"""The native attacks of the suites, and the selection of their target classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dac._torch_utils.labels import IGNORED, align_labels, to_class_logits
from dac._torch_utils.norms import NORMS, broadcast_per_sample, clamp_divisor, create_square_mask
from dac.batch import Batch
from dac.evaluation.stages import compute_margins
from dac.losses import Loss, average_over_labels, cross_entropy, margin
from dac.potency import Potency
from dac.threats import Threat

_PRUNING_LEVEL = 4
MOST_PROBABLE_COUNT = 9  # as in AutoAttack
NEAREST_COUNT = 5
SCREENED_COUNT = 48
_PROBE_COUNT = 16
_PATCH_GRID_SIZE = 8
_PATCH_STEPS = (6,) * _PATCH_GRID_SIZE**2 + (20,) * 16 + (50,) * 2  # for each trial


def standardized_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy at a fixed temperature, so that it weights several wrong classes."""
    logits, y = align_labels(logits, y)
    spread = logits.detach().nan_to_num(neginf=0).std(1, keepdim=True)  # classes may be masked out
    return cross_entropy(2 * logits / clamp_divisor(spread), y)


def target_margin(logits: Tensor, pairs: Tensor) -> Tensor:
    """The target's logit minus the true one, for (true class, target) in dimension 1."""
    y = pairs[:, 0]
    margins = to_class_logits(logits).gather(1, pairs.clamp(min=0)).diff(dim=1).squeeze(1)
    # Among several labels, one that is already misclassified needs no more of the budget.
    return margins if y.ndim == 1 else average_over_labels(margins.clamp(max=0), y)


@dataclass
class _NativeAttack(Potency):
    is_native = True

    model: nn.Module
    threat: Threat


@dataclass
class StandardPGD(_NativeAttack):
    """Steps of eps / 4 on cross-entropy, from the random start in `batch.state`."""

    levels: int
    loss: Loss = cross_entropy
    sync_levels = (2, 4, 8)

    def advance(self, batch: Batch, level: int) -> Batch:
        if level == 1:
            batch = batch.moved(batch.x0 + batch.eps * batch.state[f"{self.threat.norm} noise"])
        return batch.ascend(batch.direction, batch.eps / 4)


@dataclass
class MomentumAttack(_NativeAttack):
    """A step to the optimum of the linearised loss, then decaying steps with momentum."""

    levels: int
    loss: Loss = margin
    random_start: bool = False
    opposite_start: bool = False  # mirror the worst example so far, as an error has two signs

    def __post_init__(self) -> None:
        self.sync_levels = () if self.random_start else (1, 4)

    def advance(self, batch: Batch, level: int) -> Batch:
        if level == 1 and self.opposite_start:
            batch = batch.moved(2 * batch.x0 - batch.state["worst_pixels"])
        return _take_momentum_step(batch, level - 1, self.levels, self.random_start)


@dataclass
class TargetedMarginAttack(_NativeAttack):
    """`MomentumAttack` towards wrong classes, with one run for each of `ranks`.

    Attributes:
        ranks: The columns of `batch.state["targets"]` to aim at.
        max_margin_ratio: Restart only where earlier iterates have brought the margin below this
            fraction of its clean value. With None, every run starts at the clean input.
        prune: Stop the runs that have not halved the margin after a few steps.
    """

    ranks: Sequence[int]
    levels: int
    max_margin_ratio: float | None = None
    prune: bool = False
    loss: Loss = target_margin

    def __post_init__(self) -> None:
        self.sync_levels = (_PRUNING_LEVEL,) if self.prune else ()

    def select_runs(self, batch: Batch) -> Tensor:
        if self.max_margin_ratio is None:
            return batch.x.new_ones(len(self.ranks), len(batch), dtype=torch.bool)
        is_near = batch.state["min_margins"] <= self.max_margin_ratio * batch.state["margins"]
        return is_near.gather(1, self._get_targets(batch)).T

    def advance(self, batch: Batch, level: int) -> Batch:
        state = {}
        if level == 1:
            rows = torch.arange(len(batch), device=batch.x.device)
            targets = self._get_targets(batch)[rows, batch.state["run"]]
            batch = batch.aimed(torch.stack([batch.target, targets], 1))
            batch = batch if self.max_margin_ratio is None else batch.with_random_start()
        if self.prune and level <= _PRUNING_LEVEL:
            column = batch.target[:, 1:]
            earlier = batch.state["min_margins"].gather(1, column)[:, 0]
            margins = -self.loss(batch.output, batch.target)
            state["min_margin"] = batch.state.get("min_margin", earlier).fmin(margins)
            if level == _PRUNING_LEVEL:
                clean_margins = batch.state["margins"].gather(1, column)[:, 0]
                state["pruned_mask"] = state["min_margin"] > clean_margins / 2
        return _take_momentum_step(batch, level - 1, self.levels, random_start=False, **state)

    def _get_targets(self, batch: Batch) -> Tensor:
        return torch.stack([batch.state["targets"][:, rank] for rank in self.ranks], 1)


@dataclass
class ShrinkingBallAttack(_NativeAttack):
    """Restarts in a larger ball, which shrinks to eps over the first two thirds of each run.

    A collapsed model is constant almost everywhere, and a larger ball reaches where it is not.
    """

    levels: int = 30
    run_count: int = 30
    initial_scale: float = 2.0
    step_size: float = 0.5  # of eps
    loss: Loss = margin
    sync_levels = ()

    def __post_init__(self) -> None:
        self.valid_levels = [
            level for level in range(1, self.levels + 1) if self._get_scale(level) == 1
        ]

    def select_runs(self, batch: Batch) -> Tensor:
        return batch.x.new_ones(self.run_count, len(batch), dtype=torch.bool)

    def advance(self, batch: Batch, level: int) -> Batch:
        resized = replace(batch, threat=self.threat.scale_eps(self._get_scale(level)))
        if level == 1:
            return resized.with_random_start()
        step_size = resized.eps * self.step_size * min(1, 3 * (1 - (level - 1) / self.levels))
        return resized.ascend(batch.direction, step_size)

    def _get_scale(self, level: int) -> float:
        remaining = 1 - 1.5 * (level - 1) / self.levels
        return 1 + (self.initial_scale - 1) * max(remaining, 0)


@dataclass
class ClassScreening(_NativeAttack):
    """One step to the linearised optimum for each class in `batch.state["targets"]`, in turn."""

    levels: int
    loss: Loss = target_margin

    def advance(self, batch: Batch, level: int) -> Batch:
        batch.target = torch.stack([batch.y, batch.state["targets"][:, level - 1]], 1)
        linear_optimum = batch.threat.steepest(batch.x0, batch.direction, batch.eps)
        return batch.moved(batch.x0 + linear_optimum)


@dataclass
class LabelGroupAttack(_NativeAttack):
    """`MomentumAttack` on one of `group_count` groups of a sample's labels, which may conflict."""

    group: int
    group_count: int
    levels: int = 10
    loss: Loss = target_margin

    def advance(self, batch: Batch, level: int) -> Batch:
        if level == 1:
            groups = torch.arange(batch.y[0].numel(), device=batch.x.device) % self.group_count
            y = batch.target.masked_fill(groups.view(batch.y.shape[1:]) != self.group, IGNORED)
            batch = batch.aimed(torch.stack([y, batch.state["targets"][:, 0]], 1))
        return _take_momentum_step(batch, level - 1, self.levels, random_start=False)


@dataclass
class PatchAttack(_NativeAttack):
    """Short runs with the patch on a grid of positions, then longer ones near the best so far."""

    levels: int = sum(_PATCH_STEPS)
    loss: Loss = margin

    def __post_init__(self) -> None:
        self._schedule = [(t, s) for t, steps in enumerate(_PATCH_STEPS) for s in range(steps)]

    def advance(self, batch: Batch, level: int) -> Batch:
        (trial, step), state, x0 = self._schedule[level - 1], dict(batch.state), batch.x0
        if level > 1:
            loss = batch.compute_attack_loss(batch.output)
            improved = loss >= state.get("best_loss", loss)
            state["best_loss"] = loss.fmax(state.get("best_loss", loss))
            corners = state["corners"]
            state["best_corners"] = corners.where(improved[:, None], state["best_corners"])
        if step == 0:
            state["corners"] = self._select_corners(batch, trial, state.get("best_corners"))
            state.setdefault("best_corners", state["corners"])
            state["momentum"] = torch.zeros_like(x0)
            x = x0 + batch.threat.width * batch.random.uniform(x0, -0.5, 0.5)
        else:
            state["momentum"] = NORMS["linf"].unit(batch.direction) + state["momentum"] / 2
            decay = (1 + math.cos(math.pi * (step - 1) / _PATCH_STEPS[trial])) / 2
            x = batch.x + batch.threat.width * decay / 2 * state["momentum"].sign()
        mask = create_square_mask(state["corners"], int(batch.eps), x0)
        return batch.moved_unchecked(batch.threat.clamp(x).where(mask, x0), **state)

    def _select_corners(self, batch: Batch, trial: int, best_corners: Any) -> Any:
        spacing = (batch.x0.new_tensor(batch.x0.shape[2:]) - batch.eps) / (_PATCH_GRID_SIZE - 1)
        if trial < _PATCH_GRID_SIZE**2:
            cell = spacing.new_tensor(divmod(trial, _PATCH_GRID_SIZE))
            return (spacing * cell).round().long().expand(len(batch), 2)
        offsets = batch.random.uniform(spacing.new_empty(len(batch), 2), -0.7, 0.7) * spacing
        return best_corners + offsets.round().long()


def _take_momentum_step(
    batch: Batch, step: int, steps: int, random_start: bool, **state: Tensor
) -> Batch:
    if step == 0:
        batch = batch.with_random_start() if random_start else batch
        linear_optimum = batch.threat.steepest(batch.x0, batch.direction, batch.eps)
        momentum = torch.zeros_like(linear_optimum)
        return batch.moved(batch.x0 + linear_optimum, momentum=momentum, **state)
    momentum = batch.threat.geometry.unit(batch.direction) + 0.5 * batch.state["momentum"]
    step_size = batch.eps * (1 + math.cos(math.pi * step / steps)) / 2
    return batch.ascend(momentum, step_size, momentum=momentum, **state)


@dataclass
class RandomSearch(_NativeAttack):
    """A black-box attack after Square (Andriushchenko et al. 2020), for inputs of any shape.

    It redraws the perturbation's signs in a shrinking window, and keeps what raises the loss.
    """

    levels: int
    loss: Loss = margin

    def advance(self, batch: Batch, level: int) -> Batch:
        x0, random = batch.x0, batch.random
        if level == 1:
            best, best_loss = _sample_signs(batch, x0.shape), x0.new_full((len(x0),), -math.inf)
        else:
            loss = batch.loss(batch.output, batch.target)
            improved = loss > batch.state["best_loss"]
            best = torch.where(
                broadcast_per_sample(improved, x0), batch.state["candidate"], batch.state["best"]
            )
            best_loss = torch.where(improved, loss, batch.state["best_loss"])

        # Images get one sign per channel across a patch; vectors get one per feature.
        sides = x0.shape[2:] or x0.shape[1:]
        side_fraction = (0.5 / math.sqrt(level)) ** (1 / max(len(sides), 1))
        window = candidate = best.clone()
        for dim, side in enumerate(sides, start=-len(sides)):
            length = math.ceil(side * side_fraction)
            window = window.narrow(dim, random.integer(side - length + 1), length)
        window.copy_(_sample_signs(batch, (*window.shape[:2], *[1] * (x0.ndim - 2))))
        delta = batch.eps * batch.threat.geometry.unit(candidate)
        return batch.moved(x0 + delta, candidate=candidate, best=best, best_loss=best_loss)


def _sample_signs(batch: Batch, shape: tuple[int, ...]) -> Tensor:
    return batch.random.uniform(batch.x0.new_empty(shape)).round_().mul_(2).sub_(1)


def select_probable_classes(batch: Batch) -> dict[str, Tensor]:
    """The most probable wrong classes of each label, in dimension 1 of `targets`."""
    margins = batch.state.get("margins")
    if margins is None:
        margins = compute_margins(batch.predict(batch.inputs), batch.y)
    return {"targets": _select_lowest(margins, MOST_PROBABLE_COUNT)}


def select_screened_classes(batch: Batch) -> dict[str, Tensor]:
    """The classes nearest by margin over sensitivity: an improbable class may be sensitive."""
    margins, logits = batch.state["margins"], to_class_logits(batch.predict(batch.inputs))
    column, changes = batch.y[:, None], []
    for _ in range(_PROBE_COUNT):
        direction = batch.threat.geometry.unit(batch.random.normal(batch.x0))
        noisy = batch.moved(batch.x0 + batch.eps * direction)
        changes.append((to_class_logits(batch.predict(noisy.inputs)) - logits).nan_to_num(0, 0, 0))
    change = torch.stack(changes)
    own_variance = (change - change.gather(2, column.expand(_PROBE_COUNT, -1, -1))).square().mean(0)
    # A sample's own probes are few, so also rank by the variance over the whole batch.
    pooled = change.flatten(0, 1)
    with torch.autocast(pooled.device.type, enabled=False):
        covariance = pooled[:, batch.y].T @ pooled / len(pooled)
    variance = pooled.square().mean(0)
    pooled_variance = variance + variance[column] - 2 * covariance
    distances = (margins / clamp_divisor(v).sqrt() for v in (own_variance, pooled_variance))
    own_rank, pooled_rank = (d.nan_to_num(math.inf).argsort(1).argsort(1) for d in distances)
    rank = torch.minimum(own_rank, pooled_rank).float().scatter(1, column, math.inf)
    return {"targets": _select_lowest(rank, SCREENED_COUNT)}


def select_probable_and_nearest_classes(batch: Batch) -> dict[str, Tensor]:
    """The most probable classes, then those whose margin the earlier iterates reduced most."""
    probable = select_probable_classes(batch)["targets"]
    ratio = _compute_margin_ratios(batch)
    return {
        "targets": _select_lowest(
            ratio.scatter(1, probable, -math.inf), MOST_PROBABLE_COUNT + NEAREST_COUNT
        )
    }


def select_nearest_classes(batch: Batch) -> dict[str, Tensor]:
    """The classes whose margin the earlier iterates reduced most."""
    return {"targets": _select_lowest(_compute_margin_ratios(batch), NEAREST_COUNT)}


def _compute_margin_ratios(batch: Batch) -> Tensor:
    return batch.state["min_margins"] / clamp_divisor(batch.state["margins"])


def _select_lowest(values: Tensor, count: int) -> Tensor:
    count = min(count, values.shape[1] - 1)
    return values.nan_to_num(math.inf, math.inf).topk(count, dim=1, largest=False).indices
