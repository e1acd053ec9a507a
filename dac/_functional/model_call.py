"""One forward pass: from the attacked tensor to the task's output."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from dac._torch_utils.inputs import InputStructure
from dac._torch_utils.layer_hooks import edit_output
from dac.memory_format import call_channels_last
from dac.tasks import Task


@dataclass(frozen=True, eq=False)
class ModelCall:
    """How the model runs in one attack call.

    Attributes:
        layer: The module whose output is attacked. None attacks an input.
        micro_batch_size: The most rows of one pass.
        channels_last: Convert the attacked tensor to that memory format.
        build_graphs: False while an attack reads only outputs, to save the activations' memory.
        context: Takes the attacked tensor, and is entered around each pass.
        lockstep: The `Lockstep` through which a sharded model's passes go.
    """

    model: nn.Module
    task: Task
    layer: nn.Module | None = None
    micro_batch_size: int | None = None
    channels_last: bool = False
    build_graphs: bool = True
    context: Callable[[Tensor], AbstractContextManager[Any]] = nullcontext
    lockstep: Any = None

    def __call__(self, structure: InputStructure, y: Any, attacked: Tensor) -> Tensor:
        """Return the task's output, with one row per sample, in float32 or float64."""
        if self.lockstep and not self.lockstep.is_in_pass:
            return cast(Tensor, self.lockstep(partial(self, structure, y), attacked))
        if self.channels_last:
            call = partial(replace(self, channels_last=False), structure, y)
            return call_channels_last(self.model, call, attacked).contiguous()
        inputs = structure.assemble(attacked)
        structure.mark_batch_dynamic(attacked)
        if self.layer is None and self.context is nullcontext:
            output = self.task.compute_output(self.model, inputs, y)
        else:
            with self.context(attacked), _replace_output(self.layer, attacked):
                output = self.task.compute_output(self.model, inputs, y)
        output = output if self.task.is_per_sample else output.expand(len(attacked))
        if not isinstance(output, Tensor) or output.shape[:1] != attacked.shape[:1]:
            raise ValueError(
                f"{type(self.task).__name__}.compute_output must return a tensor with one row for "
                f"each of {len(attacked)} samples, got {getattr(output, 'shape', type(output))}."
            )
        return output if output.dtype in (torch.float32, torch.float64) else output.float()


def _replace_output(layer: nn.Module | None, value: Tensor) -> AbstractContextManager[None]:
    if layer is None:
        return nullcontext()
    values = [value]

    def pop_value(output: Tensor) -> Tensor:
        if not values:
            raise ValueError("layer= is called twice in one pass. Choose a module that runs once.")
        return values.pop()

    return edit_output(layer, pop_value)
