"""Projected gradient descent, one gradient per level."""

import math
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dac._attack_loop.norms import NormName, broadcast_per_sample, flatten_samples
from dac._attack_loop.runner import AttackRunner
from dac._torch_utils.inputs import InputKey
from dac._torch_utils.labels import IGNORED
from dac._torch_utils.model_wrappers import disable_compilation
from dac._torch_utils.rng import derive_seed, draw_seed
from dac._torch_utils.validation import check_count, check_model
from dac.batch import Batch
from dac.losses import Loss, cross_entropy, takes_class_labels
from dac.threats import Bounds, Normalization, PerFeature, Threat, parse_per_feature


@dataclass(eq=False)
class PGD:
    """PGD (Madry et al. 2018). Give it to a `Curriculum`, or call it as `attack(x, y)`.

    Args:
        model: Maps inputs to logits.
        eps: The ball's radius, in pixels: a number or, in L-infinity, a tensor per feature.
        steps: The number of steps at full strength.
        alpha: A fixed step size. By default step `k` is `2 * eps / k`, so that the first few
            steps are already a good attack.
        norm: "linf", "l2" or "l1".
        random_start: Start from a random point of the ball.
        restarts: The number of runs of `steps` steps. Each sample keeps its strongest result.
        loss: The per-sample loss to maximise, as `loss(logits, y)`.
        bounds: The lowest and highest valid pixel, as numbers or tensors per feature, or None.
        targeted: Minimise the loss instead, taking `y` as the classes to reach.
        normalization: `(mean, std)` per channel, if the batch is already normalised.
        input_key: The key or index of the tensor to attack, if `x` is a mapping or a tuple.
            By default it is the first floating-point tensor.
        ignore_index: The label that marks unlabelled samples, pixels or tokens.
        micro_batch_size: The most samples that go through the model at once.
    """

    is_native: ClassVar[bool] = True

    model: nn.Module = field(repr=False)
    eps: PerFeature = 8 / 255
    _: KW_ONLY
    steps: int = 10
    alpha: PerFeature | None = None
    norm: NormName = "linf"
    random_start: bool = True
    restarts: int = 1
    loss: Loss = field(default=cross_entropy, repr=False)
    bounds: Bounds = (0.0, 1.0)
    targeted: bool = False
    normalization: Normalization = field(default=None, repr=False)
    input_key: InputKey = field(default=None, repr=False)
    ignore_index: int = field(default=IGNORED, repr=False)
    micro_batch_size: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_model(self.model)
        check_count("steps", self.steps)
        check_count("restarts", self.restarts)
        if self.micro_batch_size is not None:
            check_count("micro_batch_size", self.micro_batch_size)
        if self.restarts > 1 and not self.random_start:
            raise ValueError("restarts > 1 would repeat one run. Pass random_start=True.")
        self.threat.check_length("eps", self.eps)
        if self.alpha is not None:
            self.threat.check_length("alpha", self.alpha)
            self.alpha = parse_per_feature("alpha", self.alpha)
        self._runner, self._validation_seed = AttackRunner(), draw_seed()
        self._has_trained = False  # once it has, a call in eval mode is a validation call

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Threat.__annotations__:
            vars(self).pop("threat", None)  # rebuilt from the new setting
        super().__setattr__(name, value)

    @disable_compilation
    def __call__(self, x: Any, y: Any) -> Any:
        """Return adversarial examples at full strength, with the structure of `x`."""
        self._has_trained |= self.model.training
        if torch.is_grad_enabled() and self.model.training == self._has_trained:
            seed = draw_seed()
        else:  # a validation call must not advance the generator that training draws from
            self._validation_seed += 1
            seed = derive_seed(self._validation_seed)
        return self._runner.run(self, x, y, seed=seed, measure=None)[0]

    @cached_property
    def threat(self) -> Threat:
        return Threat(
            self.eps,
            self.norm,
            bounds=self.bounds,
            targeted=self.targeted,
            normalization=self.normalization,
        )

    @property
    def levels(self) -> int:
        return self.steps * self.restarts

    def advance(self, batch: Batch, level: int) -> Batch:
        step = (level - 1) % self.steps + 1
        if step == 1 and self.random_start:
            batch = batch.with_random_start()
        if self.alpha is None:
            step_size = compute_step_size(batch, step)
        else:
            step_size = batch.threat.broadcast(self.alpha, batch.x0) * batch.ramp
        batch = take_ascent_step(batch, batch.direction, step_size)
        return _keep_strongest(batch) if self.restarts > 1 and step == self.steps else batch


def compute_step_size(batch: Batch, step: int) -> Any:
    """The default size of step number `step`, counted from 1."""
    return 2 * batch.eps / step


def take_ascent_step(
    batch: Batch, direction: Tensor, step_size: PerFeature, **state: Tensor
) -> Batch:
    """Return the batch after one step of steepest ascent in its norm."""
    threat = batch.threat
    if isinstance(step_size, Tensor):
        return batch.moved(torch.addcmul(batch.x, direction.sign(), step_size), **state)
    if threat.norm == "l1":
        # The steepest L1 step is one coordinate, which the box clips. A Frank-Wolfe step
        # spreads over as many as it needs.
        vertex = batch.x0 + threat.steepest(batch.x0, direction, batch.eps)
        weight = step_size / max(batch.eps, step_size, 1e-30)
        return batch.moved(batch.x.lerp(vertex, weight), **state)
    unit = direction.sign() if threat.norm == "linf" else threat.geometry.unit(direction)
    return batch.moved(torch.add(batch.x, unit, alpha=step_size), **state)


def _keep_strongest(batch: Batch) -> Batch:
    """Compare a finished run with the earlier ones: by success first, then by loss."""
    batch.logits = batch.predict(batch.inputs)
    loss = flatten_samples(batch.loss(batch.logits, batch.target)).mean(1).nan_to_num(-math.inf)
    loss = -loss if batch.threat.targeted else loss
    fooled = batch.fooled if takes_class_labels(batch.loss) else torch.zeros_like(loss).bool()
    best = {"best_x": batch.x, "best_loss": loss, "best_fooled": fooled}
    if "best_x" in batch.state:
        tied = fooled == batch.state["best_fooled"]
        improved = torch.where(tied, loss > batch.state["best_loss"], fooled)
        for name, value in best.items():
            best[name] = torch.where(
                broadcast_per_sample(improved, value), value, batch.state[name]
            )
    return batch.moved_unchecked(best["best_x"], **best)
