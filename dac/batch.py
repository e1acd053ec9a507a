"""The samples under attack, with their output and gradient computed at most once."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from dac._functional import (
    Backward,
    ModelCall,
    OutputGradient,
    build_loss_gradient,
    build_projection,
    differentiate,
    take_step,
    to_pixel_direction,
)
from dac._torch_utils.inputs import InputStructure, select_rows
from dac._torch_utils.labels import find_errors
from dac._torch_utils.norms import broadcast_per_sample, flatten_samples
from dac._torch_utils.rng import RandomSource
from dac.losses import Loss
from dac.tasks import Classification, CustomLoss, Task
from dac.threats import PerFeature, Threat

_PADDED_SIZE_COUNT = 4


@dataclass(eq=False)
class CallState:
    """What the batches of one call record: their passes, and the values for the call's checks.

    Attributes:
        full_size: The batch size from which padded sizes are derived.
        check_output: Validates the call's first output, and its first one with a graph.
        checked_graph: Whether the output that was checked last had a graph.
    """

    full_size: int
    check_output: Callable[[Tensor], None] = lambda output: None
    checked_graph: bool | None = None
    passes: int = 0
    output_extrema: list[Tensor] = field(default_factory=list)
    gradient_extrema: list[Tensor] = field(default_factory=list)

    def add_passes(self, sample_count: int) -> None:
        self.passes += sample_count

    def record_output(self, output: Tensor) -> None:
        is_first_graph = output.requires_grad and not self.checked_graph
        if (self.checked_graph is None or is_first_graph) and output.shape[0]:
            self.checked_graph = output.requires_grad
            self.check_output(output)
            self.output_extrema.append(output.detach().amax())


@dataclass(eq=False)
class Batch:
    """The samples still under attack. Treat it as immutable: `moved` returns the next one.

    Attributes:
        loss: The per-sample loss that the attack maximises.
        x0: The clean pixels, in float32 or float64. With `layer=`, they are that module's output.
        x: The current iterate, always inside `threat`.
        y: The caller's targets, after `task.prepare_target`. Ignored class labels are -100.
        target: What the loss is computed against: `y`, unless the attack chose otherwise.
        indices: Each sample's row in the batch that the call started with.
        threat: The effective threat, after any `threat=` and eps scaling.
        mask: The entries of `x` that may change, or None for all.
        ramp: The factor by which the rule has scaled `threat.eps`. Scale step sizes by it too.
        large_steps: As in `AttackConfig`.
        state: The attack's own tensors, one row per sample. They shrink with the batch.
    """

    call: ModelCall
    loss: Loss
    threat: Threat
    dtype: torch.dtype
    x0: Tensor
    x: Tensor
    y: Any
    target: Any
    indices: Tensor
    structure: InputStructure
    tally: CallState
    random: RandomSource
    mask: Tensor | None = None
    ramp: float = 1.0
    large_steps: bool = False
    state: dict[str, Tensor] = field(default_factory=dict)
    # The batch and rows that this one was indexed from, if the model has already run on them.
    _parent: tuple[Batch, Tensor | slice] | None = field(default=None, init=False, repr=False)

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """Select rows by mask, index or slice, keeping their cached output and gradient."""
        names = "x0", "x", "y", "target", "indices", "mask", "state"
        selected = {name: select_rows(getattr(self, name), rows) for name in names}
        subset = replace(self, structure=self.structure[rows], **selected)
        if self._parent or "_forward" in vars(self) or "direction" in vars(self):
            subset._parent = self, rows
        return subset

    def moved(self, x: Tensor, **state: Tensor) -> Self:
        """Return the batch at `x`, projected into the threat, with `state` updated."""
        return self.moved_unchecked(self._project(x.detach().to(self.x0)), **state)

    def ascend(self, direction: Tensor, step_size: PerFeature, **state: Tensor) -> Self:
        """`moved`, by one step along `direction` that is the steepest in the threat's norm."""
        return self.moved(take_step(self.threat, self.x0, self.x, direction, step_size), **state)

    def moved_unchecked(self, x: Tensor, **state: Tensor) -> Self:
        """`moved`, for an `x` that is already inside the threat."""
        # This runs at every step, and dataclasses.replace would cost as much as the projection.
        batch = object.__new__(type(self))
        attributes = vars(self)
        vars(batch).update({name: attributes[name] for name in _KEPT_BY_MOVE if name in attributes})
        batch.x, batch.state = x, self.state | state
        return batch

    def with_random_start(self) -> Self:
        """Return the batch at a random point of its ball."""
        return self.moved(self.draw_noise().add_(self.x0))

    def draw_noise(self) -> Tensor:
        return self.threat.geometry.noise(self.x0, self.eps, self.random)

    def configure(self, **settings: Any) -> Self:
        """Return the batch with other `ModelCall` settings, and no cached output."""
        return replace(self, call=replace(self.call, **settings))

    def aimed(self, target: Tensor) -> Self:
        """Return the batch with its loss computed against `target`."""
        return replace(self, target=target)

    def split(self, size: int | None = None) -> list[Self]:
        """Split into batches of at most `size` rows, and at most the micro-batch size."""
        size = min(size or len(self), self.call.micro_batch_size or len(self))
        fresh = self.moved_unchecked(self.x)
        return [fresh[start : start + size] for start in range(0, len(self), size)]

    def as_received(self, pixels: Tensor) -> Tensor:
        """Return `pixels` after rounding to the caller's dtype."""
        if self.dtype == pixels.dtype:
            return self.threat.representable(self.x0, pixels)
        return self.threat.to_pixels(self.threat.to_inputs(self.x0, pixels, self.dtype))

    def predict(self, inputs: Tensor) -> Tensor:
        """Return the task's output for any `inputs` of these rows, with no graph or caching."""
        parts = self.split() if self._exceeds_micro_batch else [self]
        chunks = inputs.split(len(parts[0]))
        with torch.no_grad():
            return torch.cat([p.run_model(x.clone()) for p, x in zip(parts, chunks, strict=True)])

    def compute_attack_loss(self, output: Tensor) -> Tensor:
        """Return each sample's mean loss at `output`, signed so that the attack maximises it."""
        loss = flatten_samples(self.loss(output, self.target)).mean(1)
        return -loss if self.threat.targeted else loss

    def run_model(self, inputs: Tensor) -> Tensor:
        """Return the task's output for `inputs` in one pass, and record the pass in `tally`."""
        tally, structure, y, count = self.tally, self.structure, self.y, inputs.shape[0]
        passes = tally.passes + count  # read first, so that a hook's count of this pass is dropped
        if inputs.is_cpu or (size := _compute_padded_size(count, tally.full_size)) == count:
            output = self.call(structure, y, inputs)
        else:
            rows = torch.arange(size, device=inputs.device) % count
            padded = torch.cat([inputs, inputs.detach()[rows[count:]]])
            output = self.call(structure[rows], select_rows(y, rows), padded)[:count]
        tally.passes = passes
        tally.record_output(output)
        return output

    @property
    def model(self) -> nn.Module:
        return self.call.model

    @property
    def task(self) -> Task:
        """The call's task, which gives `output` and `y` their meaning."""
        return self.call.task

    @property
    def inputs(self) -> Tensor:
        """`x` as the model and the caller take it."""
        return self.threat.to_inputs(self.x0, self.x, self.dtype)

    @property
    def eps(self) -> Any:
        """The effective radius of the ball: a float, or a tensor if it is per feature."""
        if self.threat.eps is None:
            raise ValueError(
                "This attack requires threat.eps, which is None. Give its Threat an eps."
            )
        return self.threat.broadcast(self.threat.eps, self.x0)

    @property
    def fooled(self) -> Tensor:
        """Whether any label is misclassified or, in a targeted attack, every target is reached.

        It needs an `output` of class logits.
        """
        if not isinstance(self.task, Classification | CustomLoss):
            raise ValueError(
                f"batch.fooled needs class logits, which {type(self.task).__name__} does not give. "
                "Use a criterion and an eps scheduler that read only the loss, as the defaults do."
            )
        targeted = self.threat.targeted
        errors = find_errors(self.output, self.target if targeted else self.y)
        has_error = flatten_samples(errors).any(1)
        return ~has_error if targeted else has_error

    @property
    def logits(self) -> Tensor:
        """`output`, under its name for a classifier."""
        return self.output

    @cached_property
    def clean(self) -> Self:
        """The batch at `x0`."""
        return self.moved_unchecked(self.x0)

    @cached_property
    def output(self) -> Tensor:
        """The task's output at `x`."""
        if self._parent:
            return self._parent[0].output[self._parent[1]]
        if self._exceeds_micro_batch and self.call.build_graphs and not self.task.is_per_sample:
            _ = self.direction  # its passes give the output too
            return self.output
        if self._exceeds_micro_batch or not self.call.build_graphs:
            return self.predict(self.inputs)
        return self._forward[0]

    @cached_property
    def gradient(self) -> Tensor:
        """Each sample's own direction of ascent at `x`, in pixels; zero where it is not finite."""
        if self._parent:
            return self._parent[0].gradient[self._parent[1]]
        direction = self.direction
        size = self._output_gradient.compute_size().nan_to_num(0.0, 0.0, 0.0)
        return direction * broadcast_per_sample(size, self.x)

    @cached_property
    def direction(self) -> Tensor:
        """`gradient`, with each row at a scale of its own. It is cheaper, and enough for a step."""
        if self._parent:
            return self._parent[0].direction[self._parent[1]]
        if self._exceeds_micro_batch:
            parts = self.split()
            direction = torch.cat([part.direction for part in parts])
            self.output = torch.cat([part.output for part in parts])
            return direction
        self.output, backward = self._forward
        (gradient,) = backward(self._output_gradient.direction)
        direction = to_pixel_direction(gradient, self.threat, self.x, self.mask)
        self.tally.gradient_extrema += direction.aminmax()
        return direction.nan_to_num(0.0, 0.0, 0.0)

    @property
    def _exceeds_micro_batch(self) -> bool:
        return len(self) > (self.call.micro_batch_size or len(self))

    @cached_property
    def _project(self) -> Callable[[Tensor], Tensor]:
        return build_projection(self.threat, self.x0, self.mask)

    @cached_property
    @torch.enable_grad()
    def _forward(self) -> tuple[Tensor, Backward]:
        return differentiate(self.run_model, self.inputs)

    @cached_property
    @torch.enable_grad()
    def _output_gradient(self) -> OutputGradient:
        return build_loss_gradient(self.loss, self.target)(self.output)


def _compute_padded_size(row_count: int, full_size: int) -> int:
    """An accelerator tunes its kernels for each new batch size, so use only a few."""
    sizes = (-(-full_size // 2**k) for k in range(_PADDED_SIZE_COUNT))
    return min((size for size in sizes if size >= row_count), default=row_count)


_KEPT_BY_MOVE = (*Batch.__match_args__, "_project")

type Criterion = Callable[[Batch], Tensor]
