"""Following the optimiser steps on a model, whichever optimiser object takes them."""

from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from dac._torch_utils.model_wrappers import unwrap_ddp
from dac._torch_utils.validation import check_model


class StepObserver:
    """Calls `_update` after each step of any optimiser that holds a parameter of `model`.

    A hook on one optimiser would be lost when that is rebuilt, copied or unpickled.
    """

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        check_model(model)
        self._model = unwrap_ddp(model)
        self._parameters: dict[str, Tensor] = dict(self._model.named_parameters())
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer)}.")
        if optimizer is not None and not self._is_updated_by(optimizer):
            raise ValueError(
                "optimizer holds no parameter of model. Pass the model that it trains."
            )
        _get_observers().add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _get_observers().add(self)

    def _is_updated_by(self, optimizer: Any) -> bool:
        held = (id(p) for group in optimizer.param_groups for p in group["params"])
        return not set(map(id, self._parameters.values())).isdisjoint(held)

    def _update(self) -> None:
        raise NotImplementedError


def restore_names(saved: dict[Any, Tensor], names: list[str]) -> dict[str, Tensor]:
    """Copy `saved`. Version 0.4 keyed its tensors by their index in `names`."""
    return {names[k] if isinstance(k, int) else k: t.clone() for k, t in saved.items()}


@cache
def _get_observers() -> WeakSet[StepObserver]:
    register_optimizer_step_post_hook(_notify_observers)
    return WeakSet()


def _notify_observers(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    for observer in list(_get_observers()):
        if observer._is_updated_by(optimizer):
            observer._update()
