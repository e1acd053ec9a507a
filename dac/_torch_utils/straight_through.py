"""Straight-through gradients for a model that quantises (BPDA; Athalye et al. 2018)."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}
_FLOOR_DIVISIONS = {"floor_divide", "__floordiv__"}
_REMAINDERS = {"remainder", "fmod", "__mod__"}
_INTEGER_CASTS = {"to", "type", "byte", "char", "short", "int", "long", "bucketize", "gt", "ge"}
_REARRANGEMENTS = {"permute", "transpose", "movedim", "flatten", "reshape", "view", "__getitem__"}
_FIRST_LAYERS = {"conv1d", "conv2d", "conv3d", "linear", "matmul", "interpolate", "pad", "permute"}


class StraightThrough(TorchFunctionMode):
    """For one forward pass on `inputs`, treats each quantisation as the identity in backward.

    Step functions keep their argument's gradient, and so does a round trip through integers.
    Where the graph is cut in another way, as by NumPy, the first layer that gets a tensor of the
    inputs' shape is linked back to them. The forward values are unchanged.

    Attributes:
        applied: Whether the pass had anything to replace.
    """

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.applied, self._is_connected = False, False
        self._zero = inputs - inputs.detach()
        self._float_sources = WeakIdKeyDictionary()  # of integer tensors

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        first = args[0] if args else None
        if not (isinstance(first, Tensor) and self._zero.requires_grad):
            return function(*args, **kwargs)
        if first in self._float_sources:
            return self._follow_integers(function, args, kwargs)
        if name in _FIRST_LAYERS and first.is_floating_point() and not self._is_connected:
            shapes = self._zero.shape, self._zero.reshape(len(self._zero), -1).shape
            if not first.requires_grad and first.shape in shapes:
                args = (
                    first := self._attach_gradient(first, self._zero.reshape(first.shape)),
                    *args[1:],
                )
            self._is_connected = first.requires_grad
        if not (first.requires_grad and torch.is_grad_enabled()):
            return function(*args, **kwargs)
        base_name = name if name.endswith("__") else name.removesuffix("_")
        if base_name in _STEP_FUNCTIONS:
            surrogate = first
        elif base_name in _FLOOR_DIVISIONS or kwargs.get("rounding_mode"):
            surrogate = first / args[1]
        elif base_name in _REMAINDERS:  # as in x - x % step
            surrogate = 0 * first
        else:
            result = function(*args, **kwargs)
            if name.strip("_") in _INTEGER_CASTS and _is_integer_like(result, first):
                self._float_sources[result] = first
            return result
        with torch.no_grad():
            exact = function(first.clone(), *args[1:], **kwargs)
        result = self._attach_gradient(exact, surrogate)
        return result if base_name == name else first.copy_(result)

    def _follow_integers(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Keep the float source of `args[0]` aligned with the result, until that is float again."""
        result, source = function(*args, **kwargs), self._float_sources[args[0]]
        if not isinstance(result, Tensor):
            return result
        if function.__name__ in _REARRANGEMENTS:
            source = function(source, *args[1:], **kwargs)
        if _is_integer_like(result, source):
            self._float_sources[result] = source
        elif result.shape == source.shape and not result.requires_grad:
            return self._attach_gradient(result, source)
        return result

    def _attach_gradient(self, exact: Tensor, surrogate: Tensor) -> Tensor:
        """Return the values of `exact`, with the gradient of `surrogate`."""
        self.applied = True
        return exact + (surrogate - surrogate.detach()).to(exact.dtype)


def _is_integer_like(result: Any, source: Tensor) -> bool:
    is_tensor = isinstance(result, Tensor)
    return is_tensor and not result.is_floating_point() and result.shape == source.shape
