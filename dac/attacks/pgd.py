"""Projected gradient descent, one gradient per level."""

import math
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dac._attack_loop.runner import AttackRunner, BatchOptions
from dac._torch_utils.hooks import check_has_no_layer, perturb_output
from dac._torch_utils.inputs import InputKey
from dac._torch_utils.labels import IGNORED
from dac._torch_utils.model_wrappers import disable_compilation
from dac._torch_utils.norms import NormName, broadcast_per_sample
from dac._torch_utils.rng import derive_seed, draw_seed
from dac._torch_utils.validation import check_count, check_model
from dac.batch import Batch
from dac.losses import Loss, cross_entropy
from dac.potency import Potency, ReplayMode, StepPlan
from dac.tasks import Classification, Task
from dac.threats import (
    PIXEL_BOUNDS,
    Bounds,
    Normalization,
    PerFeature,
    Threat,
    parse_per_feature,
    resolve_bounds,
)


@dataclass(eq=False)
class PGD(Potency):
    """PGD (Madry et al. 2018). Give it to a `Curriculum`, or call it as `attack(x, y)`.

    Args:
        model: The model to attack.
        eps: The ball's radius, in pixels: a number or, in L-infinity, a tensor per feature.
        steps: The number of steps at full strength.
        alpha: A fixed step size. By default step `k` is `2 * eps / k`, so that the first few
            steps are already a good attack.
        norm: "linf", "l2", "l1" or "patch", as in `Threat`.
        random_start: Start from a random point of the ball.
        restarts: The number of runs of `steps` steps. Each sample keeps its strongest result.
        task: A `dac.tasks.Task`, for a model that is not a plain classifier.
        layer: A submodule whose output is perturbed in place of the input. It needs `perturb`, and
            has no bounds unless you pass them.
        loss: The per-sample loss to maximise, as `loss(output, y)`, in place of the task's. Without
            `task`, `output` is the logits, or the model's whole output if it has none.
        bounds: The lowest and highest valid pixel, as numbers or tensors per feature, or None.
        targeted: Minimise the loss instead, taking `y` as the classes to reach.
        normalization: `(mean, std)` per channel, if the batch is already normalised.
        input_key: The key or index of the tensor to attack, if `x` is a mapping or a tuple.
            By default it is the first floating-point tensor.
        ignore_index: The label that marks unlabelled samples, pixels or tokens.
        micro_batch_size: The most samples that go through the model at once.
        replay: True replays unscored calls as CUDA graphs, and has no effect on other devices.
            "compile" runs them through `torch.compile`. Each step count gets one graph.
    """

    is_native = True

    model: nn.Module = field(repr=False)
    eps: PerFeature = 8 / 255
    _: KW_ONLY
    steps: int = 10
    alpha: PerFeature | None = None
    norm: NormName = "linf"
    random_start: bool = True
    restarts: int = 1
    task: Task | None = field(default=None, repr=False)
    layer: nn.Module | None = field(default=None, repr=False)
    loss: Loss = field(default=cross_entropy, repr=False)
    bounds: Bounds = PIXEL_BOUNDS
    targeted: bool = False
    normalization: Normalization = field(default=None, repr=False)
    input_key: InputKey = field(default=None, repr=False)
    ignore_index: int = field(default=IGNORED, repr=False)
    micro_batch_size: int | None = field(default=None, repr=False)
    replay: ReplayMode = field(default=False, repr=False)

    def __post_init__(self) -> None:
        check_model(self.model)
        check_count("steps", self.steps)
        check_count("restarts", self.restarts)
        BatchOptions.read(self).validate(self.model)
        if self.restarts > 1 and not self.random_start:
            raise ValueError("restarts > 1 would repeat one run. Pass random_start=True.")
        self.bounds = resolve_bounds(self.bounds, self.layer)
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

    def __call__(self, x: Any, y: Any, *, mask: Any = None) -> Any:
        """Return adversarial examples at full strength, with the structure of `x`.

        `mask` broadcasts to the attacked tensor, and only its true entries change.
        """
        check_has_no_layer(self.layer)
        return self._attack(x, y, mask)

    def perturb(self, x: Any, y: Any, *, mask: Any = None) -> AbstractContextManager[Any]:
        """As `Curriculum.perturb`, at full strength."""
        return perturb_output(self.layer, x, self._attack(x, y, mask))

    @disable_compilation
    def _attack(self, x: Any, y: Any, mask: Any) -> Any:
        self._has_trained |= self.model.training
        if torch.is_grad_enabled() and self.model.training == self._has_trained:
            seed = draw_seed()
        else:  # a validation call must not advance the generator that training draws from
            self._validation_seed += 1
            seed = derive_seed(self._validation_seed)
        return self._runner.run(self, x, y, seed=seed, mask=mask, builds_outcome=False)[0]

    @cached_property
    def threat(self) -> Threat:  # type: ignore[override]
        return Threat(
            self.eps,
            self.norm,
            bounds=self.bounds,
            targeted=self.targeted,
            normalization=self.normalization,
        )

    @property
    def levels(self) -> int:  # type: ignore[override]
        return self.steps * self.restarts

    def advance(self, batch: Batch, level: int) -> Batch:
        step = (level - 1) % self.steps + 1
        if step == 1 and self.random_start:
            batch = batch.moved(self.draw_start(batch).add_(batch.x0))
        batch = batch.ascend(batch.direction, self._get_step_size(batch, step))
        return _keep_strongest(batch) if self.restarts > 1 and step == self.steps else batch

    def plan_steps(self, batch: Batch, level_count: int) -> StepPlan | None:
        if self.restarts > 1 or type(self).advance is not PGD.advance:
            return None
        step_sizes = [self._get_step_size(batch, step) for step in range(1, level_count + 1)]
        return self.draw_start(batch) if self.random_start else None, step_sizes

    def draw_start(self, batch: Batch) -> Tensor:
        """Return the perturbation of a random start."""
        return batch.draw_noise()

    def _get_step_size(self, batch: Batch, step: int) -> Any:
        if self.alpha is None:
            return compute_step_size(batch, step)
        return batch.threat.broadcast(self.alpha, batch.x0) * batch.ramp


def compute_step_size(batch: Batch, step: int) -> Any:
    """The default size of step number `step`, counted from 1."""
    return 2 * batch.eps / step


def _keep_strongest(batch: Batch) -> Batch:
    """Compare a finished run with the earlier ones: by success first, then by loss."""
    batch.output = batch.predict(batch.inputs)
    loss = batch.compute_attack_loss(batch.output).nan_to_num(-math.inf)
    fooled = (
        batch.fooled if isinstance(batch.task, Classification) else torch.zeros_like(loss).bool()
    )
    best = {"best_x": batch.x, "best_loss": loss, "best_fooled": fooled}
    if "best_x" in batch.state:
        tied = fooled == batch.state["best_fooled"]
        improved = torch.where(tied, loss > batch.state["best_loss"], fooled)
        for name, value in best.items():
            best[name] = torch.where(
                broadcast_per_sample(improved, value), value, batch.state[name]
            )
    return batch.moved_unchecked(best["best_x"], **best)
