"""Counting the samples that go through a model: the unit of an attack's cost."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dac._torch_utils.model_wrappers import disable_compilation
from dac._torch_utils.outputs import extract_logits


@dataclass
class PassCounter:
    count: int = 0

    def add(self, output: Any, sample_count: int) -> None:
        self.count += sample_count


@contextmanager
def count_passes(model: nn.Module) -> Iterator[PassCounter]:
    """Yield a counter whose `count` is the number of samples in `model`'s forward passes so far."""
    counter = PassCounter()
    with register_pass_hook(model, counter.add):
        yield counter


def register_pass_hook(model: nn.Module, callback: Callable[[Any, int], None]) -> RemovableHandle:
    """Call `callback(output, sample_count)` after each forward pass in this thread."""
    thread = threading.get_ident()

    def report_pass(module: nn.Module, arguments: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            is_single_tensor = len(arguments) == 1 and isinstance(arguments[0], Tensor)
            callback(output, len(arguments[0] if is_single_tensor else extract_logits(output)))

    return nn.Module.register_forward_hook(model, disable_compilation(report_pass))
