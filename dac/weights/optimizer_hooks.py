"""Running a function after each optimiser step."""

from collections.abc import Callable
from typing import Any

import torch


def call_after_step(optimizer: Any, function: Callable[[], None]) -> None:
    # Accelerate and Lightning wrap the optimiser, and step the inner one only on real updates.
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer)}.")
    optimizer.register_step_post_hook(lambda *arguments: function())
