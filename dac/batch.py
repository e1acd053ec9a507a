"""The samples under attack, with their logits and gradient computed at most once."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from dac._attack_loop.call_state import CallState
from dac._attack_loop.gradients import LogitGradient, compute_logit_gradient, compute_vjp
from dac._attack_loop.memory_format import match_strides
from dac._attack_loop.norms import broadcast_per_sample, flatten_samples
from dac._torch_utils.inputs import InputStructure
from dac._torch_utils.labels import find_errors
from dac.losses import Loss
from dac.threats import Threat


@dataclass(eq=False)
class Batch:
    """The samples still under attack. Treat it as immutable: `moved` returns the next one.

    Attributes:
        x0: The clean pixels, in float32 or float64.
        x: The current iterate, always inside `threat`.
        y: The caller's labels. Under a built-in loss, ignored ones are -100.
        target: What the loss is computed against: `y`, unless the attack chose otherwise.
        indices: Each sample's row in the batch that the call started with.
        threat: The effective threat, after any `threat=` and eps scaling.
        ramp: The factor by which the rule has scaled `threat.eps`. Scale step sizes by it too.
        state: The attack's own tensors, one row per sample. They shrink with the batch.
    """

    model: nn.Module
    loss: Loss
    threat: Threat
    dtype: torch.dtype
    x0: Tensor
    x: Tensor
    y: Tensor
    target: Tensor
    indices: Tensor
    structure: InputStructure
    tally: CallState
    ramp: float = 1.0
    state: dict[str, Tensor] = field(default_factory=dict)
    # The batch and rows that this one was indexed from, if the model has already run on them.
    _parent: tuple[Batch, Tensor | slice] | None = field(default=None, init=False, repr=False)

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """Select rows by mask, index or slice, keeping their cached logits and gradient."""
        subset = replace(
            self,
            x0=self.x0[rows],
            x=self.x[rows],
            y=self.y[rows],
            target=self.target[rows],
            indices=self.indices[rows],
            structure=self.structure[rows],
            state={name: value[rows] for name, value in self.state.items()},
        )
        if self._parent or "_forward" in vars(self) or "direction" in vars(self):
            subset._parent = self, rows
        return subset

    def moved(self, x: Tensor, **state: Tensor) -> Self:
        """Return the batch at `x`, projected into the threat, with `state` updated."""
        x = x.detach().to(self.x0)
        if self.threat.norm == "linf" and self.threat.eps is not None:
            return self.moved_unchecked(x.clamp(*self._box), **state)
        return self.moved_unchecked(self.threat.project(self.x0, x), **state)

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
        noise = self.threat.geometry.noise(self.x0, self.eps, self.tally.random)
        return self.moved(noise.add_(self.x0))

    def aimed(self, target: Tensor) -> Self:
        """Return the batch with its loss computed against `target`."""
        return replace(self, target=target)

    def split(self, size: int | None = None) -> list[Self]:
        """Split into batches of at most `size` rows, and at most the micro-batch size."""
        size = min(size or len(self), self.tally.micro_batch_size or len(self))
        fresh = self.moved_unchecked(self.x)
        return [fresh[start : start + size] for start in range(0, len(self), size)]

    def as_received(self, pixels: Tensor) -> Tensor:
        """Return `pixels` after rounding to the caller's dtype."""
        if self.dtype == pixels.dtype:
            return self.threat.representable(self.x0, pixels)
        return self.threat.to_pixels(self.threat.to_inputs(self.x0, pixels, self.dtype))

    def predict(self, inputs: Tensor) -> Tensor:
        """Return the model's logits for any `inputs` of these rows, with no graph or caching."""
        size = self.tally.micro_batch_size or max(len(inputs), 1)
        chunks = (slice(start, start + size) for start in range(0, max(len(inputs), 1), size))
        with torch.no_grad():
            run_model = self.tally.run_model
            return torch.cat([run_model(self.structure[c], inputs[c].clone()) for c in chunks])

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
        """Whether any label is misclassified or, in a targeted attack, every target is reached."""
        targeted = self.threat.targeted
        errors = find_errors(self.logits, self.target if targeted else self.y)
        has_error = flatten_samples(errors).any(1)
        return ~has_error if targeted else has_error

    @cached_property
    def logits(self) -> Tensor:
        """The model's output at `x`."""
        if self._parent:
            return self._parent[0].logits[self._parent[1]]
        if self._exceeds_micro_batch or not self.tally.build_graphs:
            return self.predict(self.inputs)
        return self._forward[1].detach()

    @cached_property
    def gradient(self) -> Tensor:
        """Each sample's own direction of ascent at `x`, in pixels; zero where it is not finite."""
        if self._parent:
            return self._parent[0].gradient[self._parent[1]]
        direction = self.direction
        size = self._logit_gradient.size().nan_to_num(0.0, 0.0, 0.0)
        return direction * broadcast_per_sample(size, self.x)

    @cached_property
    def direction(self) -> Tensor:
        """`gradient`, with each row at a scale of its own. It is cheaper, and enough for a step."""
        if self._parent:
            return self._parent[0].direction[self._parent[1]]
        if self._exceeds_micro_batch:
            parts = self.split()
            direction = torch.cat([part.direction for part in parts])
            self.logits = torch.cat([part.logits for part in parts])
            return direction
        pixels, logits = self._forward
        self.logits = logits.detach()
        ascent = self._logit_gradient.direction
        direction = compute_vjp(logits, pixels, -ascent if self.threat.targeted else ascent)
        self.tally.gradient_extrema += direction.aminmax()
        return match_strides(direction, pixels).nan_to_num_(0.0, 0.0, 0.0)

    @property
    def _exceeds_micro_batch(self) -> bool:
        return len(self) > (self.tally.micro_batch_size or len(self))

    @cached_property
    def _box(self) -> tuple[Tensor, Tensor]:
        """The intersection of an L-infinity ball with the bounds, which makes projection one op."""
        return self.threat.clamp(self.x0 - self.eps), self.threat.clamp(self.x0 + self.eps)

    @cached_property
    def _forward(self) -> tuple[Tensor, Tensor]:
        pixels = self.threat.representable(self.x0, self.x).detach().requires_grad_()
        with torch.enable_grad():
            inputs = self.threat.normalize(pixels).to(self.dtype, copy=True)  # models may mutate it
            if inputs.dtype != pixels.dtype:  # round into the ball, keeping the graph
                with torch.no_grad():
                    inputs.copy_(self.inputs)
            return pixels, self.tally.run_model(self.structure, inputs)

    @cached_property
    def _logit_gradient(self) -> LogitGradient:
        return compute_logit_gradient(self.loss, self.logits.detach(), self.target)


_KEPT_BY_MOVE = (*Batch.__match_args__, "_box")

type Criterion = Callable[[Batch], Tensor]
