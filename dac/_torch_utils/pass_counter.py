"""Counting the samples that go through a model: the unit of an attack's cost."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from dac._torch_utils.model_wrappers import disable_compilation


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
