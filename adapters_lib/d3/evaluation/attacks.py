"""Attacks on the routed system. Each returns its final images and a success mask."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import dac
from adapters_lib.d3.config import is_robust
from adapters_lib.d3.detection.detector import Status, Verdict, compute_margin
from adapters_lib.d3.evaluation.margins import compute_target_margin, select_target_classes
from adapters_lib.d3.model.losses import build_adapter_loss
from adapters_lib.d3.model.system import D3
from adapters_lib.runner.options import Norm
from adapters_lib.runner.training import build_fixed_curriculum, build_named_attack

_SCORE_WEIGHT = 1.0
_MAX_CLEAN_MARGIN = 3.0  # log-odds above which a clean adapter contributes no gradient
_MULTIPLIER_GROWTH, _MULTIPLIER_DECAY, _MULTIPLIER_RANGE = 1.3, 0.8, (0.02, 3.0)  # per step


@dataclass(frozen=True)
class AttackResult:
    """`success_mask[i]` is True if any iterate of sample i was misclassified and not rejected."""

    images: Tensor
    success_mask: Tensor


@dataclass(frozen=True)
class SystemOutput:
    """The system's outputs at one iterate. `adapter_logits` keeps a graph per adapter."""

    x: Tensor
    y: Tensor
    adapter_logits: list[Tensor]
    logits: Tensor
    verdict: Verdict

    @property
    def misclassified(self) -> Tensor:
        return self.verdict.label != self.y

    def compute_gradient(self, objective: Tensor) -> Tensor:
        """Return each sample's gradient of `objective`, scaled to a mean magnitude of one."""
        if not objective.requires_grad:
            return torch.zeros_like(self.x)
        (gradient,) = torch.autograd.grad(objective.sum(), self.x, retain_graph=True)
        return (gradient / gradient.abs().mean((1, 2, 3), keepdim=True)).nan_to_num(0, 0, 0)


# (output, indices in the batch) -> (ascent direction, objective for choosing the best iterate)
type DirectionFunction = Callable[[SystemOutput, Tensor], tuple[Tensor, Tensor | None]]


def compute_success_mask(verdict: Verdict, y: Tensor) -> Tensor:
    return (verdict.label != y) & (verdict.status != Status.REJECTED)


def score_images(system: D3, images: Tensor, y: Tensor) -> AttackResult:
    return AttackResult(images, compute_success_mask(system.inspect(images), y))


def run_transfer_attack(
    system: D3, x: Tensor, y: Tensor, eps: float, norm: Norm = "linf"
) -> AttackResult:
    """PGD-20 on CA-CE, or on the nearest adapter to it."""
    surrogate = system.adapters[min(system.adapter_names)]
    return score_images(
        system, dac.PGD(surrogate, eps, steps=20, alpha=eps / 4, norm=norm)(x, y), y
    )


def run_adaptive_attack(
    system: D3, x: Tensor, y: Tensor, eps: float, norm: Norm = "linf"
) -> AttackResult:
    """PGD-20 on the sum of every adapter's own loss, ignoring the detector."""
    losses = [build_adapter_loss(name, system.config) for name in system.adapter_names]

    def compute_direction(output: SystemOutput, indices: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.stack(
            [f(z, output.y) for f, z in zip(losses, output.adapter_logits, strict=True)]
        ).sum(0)
        return output.compute_gradient(total), total

    return _SystemAttack(
        system, dac.Threat(eps, norm), [compute_direction], steps=20, constant_step_size=True
    ).run(x, y)


def run_detector_aware_attack(
    system: D3, x: Tensor, y: Tensor, eps: float, norm: Norm = "linf"
) -> AttackResult:
    """The paper's attack: calibrated cross-entropy minus the score, 5 restarts of 40 steps."""

    def compute_direction(output: SystemOutput, indices: Tensor) -> tuple[Tensor, Tensor]:
        scaled_logits = system.detector.scale_logits(output.logits).unbind(1)
        loss = torch.stack([dac.losses.cross_entropy(z, output.y) for z in scaled_logits]).mean(0)
        joint = loss - _SCORE_WEIGHT * output.verdict.score
        return output.compute_gradient(joint), joint

    return _SystemAttack(
        system, dac.Threat(eps, norm), [compute_direction] * 5, steps=40, constant_step_size=True
    ).run(x, y)


def run_selective_attack(
    system: D3, x: Tensor, y: Tensor, eps: float, norm: Norm = "linf", orthogonal: bool = False
) -> AttackResult:
    """Alternately attack the primary adapter and lower the score (Bryniarski et al. 2021)."""
    detector = system.detector

    def compute_direction(output: SystemOutput, indices: Tensor) -> tuple[Tensor, None]:
        margin = dac.losses.margin(output.adapter_logits[int(detector.roles[0])], output.y)
        detection_score = output.verdict.score
        if detector.options.rule in ("margin", "guarded"):
            # Alternate here too: a sum would depend on the units of the lead and the score.
            lead = detector.compute_fallback_lead(output.logits)
            is_overruled = (lead > detector.tolerance) & ~output.misclassified
            detection_score = torch.where(is_overruled, lead, detection_score)
        fooled = margin > 0
        if not orthogonal:
            return output.compute_gradient(torch.where(fooled, -detection_score, margin)), None
        gradients = output.compute_gradient(margin), output.compute_gradient(-detection_score)
        ascent = torch.where(fooled.view(-1, 1, 1, 1), *gradients[::-1])
        other = torch.where(fooled.view(-1, 1, 1, 1), *gradients)
        projection = (ascent * other).sum((1, 2, 3), True) / other.square().sum((1, 2, 3), True)
        return ascent - projection.nan_to_num(0) * other, None

    # A projected step gains little, so without momentum it stops short of the ball's corner.
    momentum = 0.6 if orthogonal else 0.0
    return _SystemAttack(
        system, dac.Threat(eps, norm), [compute_direction], steps=100, momentum=momentum
    ).run(x, y)


def run_consensus_attack(
    system: D3, x: Tensor, y: Tensor, eps: float, norm: Norm = "linf"
) -> AttackResult:
    """Target all adapters at one class: each of the fallback's top wrong classes in turn."""
    robust_flags = [is_robust(name) for name in system.adapter_names]

    def compute_direction(
        targets: Tensor, output: SystemOutput, indices: Tensor
    ) -> tuple[Tensor, None]:
        objectives = {robust: output.x.new_zeros(len(indices)) for robust in (True, False)}
        for robust, z, scale in zip(
            robust_flags, output.adapter_logits, system.detector.temperatures, strict=True
        ):
            margin = -dac.losses.margin(z / scale, targets[indices])
            log_probability = -dac.losses.cross_entropy(z / scale, targets[indices])
            objectives[robust] = objectives[robust] + (
                log_probability if robust else margin.clamp(max=_MAX_CLEAN_MARGIN)
            )
        # Normalised separately, because a clean adapter's gradient is much larger.
        gradients = {robust: output.compute_gradient(total) for robust, total in objectives.items()}
        return gradients[True] + 0.5 * gradients[False], None

    direction_functions = _bind_target_classes(compute_direction, system, x, y)
    return _SystemAttack(
        system, dac.Threat(eps, norm), direction_functions, steps=30, momentum=0.6
    ).run(x, y)


def run_routing_attack(
    system: D3, x: Tensor, y: Tensor, eps: float, norm: Norm = "linf"
) -> AttackResult:
    """Lower the fallback's margin, subject to a fooled primary adapter and a benign score.

    It is written for the margin rule, under which the fallback need not be fooled. Each sample's
    Lagrange multiplier grows while a constraint is violated and decays otherwise, so the
    constraints use as little of eps as they can. One run per target class lowers the logit margin
    over that class, and a last run lowers the rule's own margin.
    """
    detector, multipliers = system.detector, x.new_full((len(x),), 0.3)
    primary, fallback = detector.roles.tolist()
    clean_indices = [i for i, name in enumerate(system.adapter_names) if not is_robust(name)]

    def compute_direction(
        targets: Tensor, output: SystemOutput, indices: Tensor, uses_rule_margin: bool = False
    ) -> tuple[Tensor, None]:
        logits = [z / t for z, t in zip(output.adapter_logits, detector.temperatures, strict=True)]
        margins = {
            i: -dac.losses.margin(logits[i], targets[indices]) for i in (primary, *clean_indices)
        }
        fooled, score = margins[primary] > 0, output.verdict.score
        # Once the attack has succeeded, it lowers the score to the clean mean, where it stops.
        detected = score > torch.where(output.misclassified, 0, detector.thresholds[0])
        factor = torch.where(fooled & ~detected, _MULTIPLIER_DECAY, _MULTIPLIER_GROWTH)
        multipliers[indices] = (multipliers[indices] * factor).clamp(*_MULTIPLIER_RANGE)
        constraint = torch.stack([*margins.values()]).clamp(max=_MAX_CLEAN_MARGIN).sum(0)
        if (lowers_score := fooled & detected).any():
            constraint = torch.where(lowers_score, -score, constraint)
        pairs = torch.stack([output.y, targets[indices]], 1)
        ascent = output.compute_gradient(
            -compute_margin(logits[fallback], output.y)
            if uses_rule_margin
            else compute_target_margin(logits[fallback], pairs)
        )
        weights = multipliers[indices].view(-1, 1, 1, 1)
        return ascent + weights * output.compute_gradient(constraint), None

    direction_functions = _bind_target_classes(compute_direction, system, x, y)
    if detector.options.rule == "margin":
        first_run: Callable[..., tuple[Tensor, Tensor | None]] = direction_functions[0]
        direction_functions.append(partial(first_run, uses_rule_margin=True))
    return _SystemAttack(
        system, dac.Threat(eps, norm), direction_functions, steps=40, momentum=0.6
    ).run(x, y)


def _bind_target_classes(
    function: Callable[..., tuple[Tensor, None]], system: D3, x: Tensor, y: Tensor
) -> list[DirectionFunction]:
    """Return `function` with its first argument set to each of the fallback's top wrong classes."""
    fallback = system.adapters[system.adapter_names[int(system.detector.roles[1])]]
    return [partial(function, targets) for targets in select_target_classes(fallback(x), y)]


def run_minimum_norm_attack(
    name: str, system: D3, x: Tensor, y: Tensor, eps: float, norm: Norm = "linf"
) -> AttackResult:
    """C&W or EAD on the primary adapter. Success is measured after projection into eps."""
    primary = system.adapters[system.adapter_names[int(system.detector.roles[0])]]
    threat = dac.Threat(eps, norm)
    attack = build_named_attack(name, primary, threat, len(system.class_names), x.shape[2], 100)
    images = build_fixed_curriculum(attack)(x, y)
    return AttackResult(images, score_images(system, threat.project(x, images), y).success_mask)


def run_named_attack(
    name: str, system: D3, x: Tensor, y: Tensor, eps: float, norm: Norm = "linf"
) -> AttackResult:
    """A torchattacks class on the fallback adapter, and where that fails on the primary one."""
    threat, result = dac.Threat(eps, norm), score_images(system, x.clone(), y)
    for index in dict.fromkeys(reversed(system.detector.roles.tolist())):
        if (mask := ~result.success_mask).any():
            adapter = system.adapters[system.adapter_names[index]]
            attack = build_named_attack(name, adapter, threat, len(system.class_names), x.shape[2])
            images = threat.project(x[mask], build_fixed_curriculum(attack)(x[mask], y[mask]))
            result.images[mask] = images
            result.success_mask[mask] = score_images(system, images, y[mask]).success_mask
    return result


ATTACKS: frozendict[str, Callable[..., AttackResult]] = frozendict(
    {
        "transfer": run_transfer_attack,
        "adaptive": run_adaptive_attack,
        "detector-aware": run_detector_aware_attack,
        "selective": run_selective_attack,
        "orthogonal": partial(run_selective_attack, orthogonal=True),
        "consensus": run_consensus_attack,
        "routing": run_routing_attack,
        "cw": partial(run_minimum_norm_attack, "cw"),
        "ead": partial(run_minimum_norm_attack, "ead"),
    }
)


def run_attack_cascade(
    names: Iterable[str], system: D3, x: Tensor, y: Tensor, eps: float, norm: Norm = "linf"
) -> AttackResult:
    """Run each named attack on the images that are still safe."""
    result = score_images(system, x.clone(), y)
    for name in names:
        if (active_mask := ~result.success_mask).any():
            attacked = ATTACKS[name](system, x[active_mask], y[active_mask], eps, norm)
            result.images[active_mask] = attacked.images
            result.success_mask[active_mask] = attacked.success_mask
    return result


class _SystemAttack(dac.rules.StoppingPolicy):
    """PGD once per direction function, with a step of eps / 4 that decays by default.

    It is the attack and its stopping policy, because one forward pass serves both. If a function
    returns no objective, the misclassified iterate with the lowest score is kept, and a sample
    stops once it is misclassified with a score below the clean mean.
    """

    loss = staticmethod(dac.losses.margin)  # unused: the direction functions define the losses

    def __init__(
        self,
        system: D3,
        threat: dac.Threat,
        direction_functions: list[DirectionFunction],
        steps: int,
        constant_step_size: bool = False,
        momentum: float = 0.0,
    ) -> None:
        self.model, self.threat, self.direction_functions = system, threat, direction_functions
        self.steps, self.constant_step_size, self.momentum = steps, constant_step_size, momentum
        self.levels = len(direction_functions) * (steps + 1)  # a random start takes a level too
        self.config = dac.rules.AttackConfig(self.levels, range(1, self.levels + 1))

    def run(self, x: Tensor, y: Tensor) -> AttackResult:
        self.result = AttackResult(x.clone(), torch.zeros_like(y, dtype=torch.bool))
        self.best_objective, self.directions = x.new_full((len(x),), -math.inf), torch.zeros_like(x)
        dac.run_attack(self, x, y, self)
        return self.result

    def advance(self, batch: dac.Batch, level: int) -> dac.Batch:
        if (step := (level - 1) % (self.steps + 1)) == 0:
            return batch.moved(batch.x0, velocity=torch.zeros_like(batch.x0)).with_random_start()
        decay = 0.55 + 0.5 * math.cos(math.pi * (step - 1) / self.steps)
        step_size = batch.eps / 4 * (1 if self.constant_step_size else decay)
        velocity = self.momentum * batch.state["velocity"] + self.directions[batch.indices]
        unit = (
            velocity.sign() if self.threat.norm == "linf" else self.threat.geometry.unit(velocity)
        )
        return batch.moved(batch.x + step_size * unit, velocity=velocity)

    def select_stopped(self, batch: dac.Batch, level: int) -> dac.rules.StopDecision:
        x, indices, images = batch.x.detach().requires_grad_(), batch.indices, self.result.images
        logits = torch.stack(adapter_logits := self.model.logits(x), 1)
        output = SystemOutput(x, batch.y, adapter_logits, logits, self.model.detector(logits))
        compute_direction = self.direction_functions[(level - 1) // (self.steps + 1)]
        self.directions[indices], objective = compute_direction(output, indices)
        score, stop_mask = output.verdict.score, torch.zeros_like(output.misclassified)
        if objective is None:
            objective = torch.where(output.misclassified, -score, -1e9)
            stop_mask = output.misclassified & (score <= 0)
        self.result.success_mask[indices] |= compute_success_mask(output.verdict, output.y)
        improved = objective >= self.best_objective[indices]
        images[indices] = torch.where(improved.view(-1, 1, 1, 1), batch.x, images[indices])
        self.best_objective[indices] = self.best_objective[indices].fmax(objective.detach())
        return dac.rules.StopDecision(stop_mask)
