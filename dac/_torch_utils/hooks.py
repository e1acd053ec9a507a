"""Forward hooks, which read or edit the output of `layer=`, and count a model's passes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from dac._torch_utils.model_wrappers import disable_compilation


class _LayerReached(BaseException):
    """Ends a forward pass at the layer. A model's own `except Exception` does not catch it."""


@contextmanager
def edit_output(layer: nn.Module, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Apply `edit` to the output of `layer`, or to the first item of a tuple, inside the block."""
    call_count = 0

    def apply_edit(module: nn.Module, arguments: Any, output: Any) -> Any:
        nonlocal call_count
        call_count += 1
        if not isinstance(first := output[0] if isinstance(output, tuple) else output, Tensor):
            raise TypeError(f"layer= must return a tensor, got a {type(output).__name__}.")
        return (edit(first), *output[1:]) if isinstance(output, tuple) else edit(first)

    with layer.register_forward_hook(apply_edit):
        yield
    if not call_count:
        raise ValueError(
            f"layer=, a {type(layer).__name__}, was not called. Choose a module that an uncompiled "
            "model calls, such as model.encoder.embed_tokens in T5, and call the model inside "
            "any `with ...perturb(x, y)` block."
        )


def capture_output(layer: nn.Module, run_model: Callable[[], object], stops_early: bool) -> Tensor:
    """Return the output of `layer` in `run_model()`. `stops_early` skips the later layers."""
    captured: list[Tensor] = []

    def capture(output: Tensor) -> Tensor:
        captured.append(output.detach().clone())
        if stops_early:
            raise _LayerReached
        return output

    with torch.no_grad(), suppress(_LayerReached), edit_output(layer, capture):
        run_model()
    return captured[0]


def check_has_no_layer(layer: nn.Module | None) -> None:
    if layer is not None:
        raise TypeError(
            "With layer=, the perturbation is not part of the inputs, so a call cannot return it. "
            "Run the model inside `with curriculum.perturb(x, y) as inputs:`, or attack.perturb."
        )


@contextmanager
def perturb_output(layer: nn.Module | None, x: Any, result: Any) -> Iterator[Any]:
    """Yield the model's inputs. `result` is those, or with `layer`, its output's perturbation."""
    if layer is None:
        yield result
        return

    def add_perturbation(output: Tensor) -> Tensor:
        if output.shape != result.shape:
            raise ValueError(
                f"The perturbation has shape {tuple(result.shape)}, but the output of layer= has "
                f"{tuple(output.shape)}. In the block, pass the model only the yielded inputs."
            )
        return output.add(result.to(output.device)).to(output.dtype)

    with edit_output(layer, add_perturbation):
        yield x


@dataclass
class PassCounter:
    count: int = 0

    def add(self, sample_count: int) -> None:
        self.count += sample_count


@contextmanager
def count_passes(model: nn.Module) -> Iterator[PassCounter]:
    """Yield a counter whose `count` is the number of samples in `model`'s forward passes so far."""
    counter = PassCounter()
    with register_pass_hook(model, counter.add):
        yield counter


def register_pass_hook(model: nn.Module, callback: Callable[[int], None]) -> RemovableHandle:
    """Call `callback(sample_count)` after each forward pass in this thread."""
    thread = threading.get_ident()

    def report_pass(module: nn.Module, arguments: Any, options: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            tensors = (
                v for v in tree_leaves((arguments, options)) if torch.is_tensor(v) and v.ndim
            )
            callback(len(next(tensors, ())))

    return nn.Module.register_forward_hook(
        model, disable_compilation(report_pass), with_kwargs=True
    )
