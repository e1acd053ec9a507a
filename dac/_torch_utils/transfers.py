"""Transfers that do not stall the host: cached constants to a device, and checked values back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_TENSOR_COPIES = WeakIdKeyDictionary()
_TUPLE_COPIES: dict[tuple[float, ...], Any] = {}
type Check = Callable[[Sequence[Tensor], Callable[..., None]], None]
"""Takes scalar tensors, and a function to call with their values, now or later."""


def upload_constant(values: Tensor | tuple[float, ...], ndim: int, like: Tensor) -> Tensor:
    """Return `values` with `ndim` dimensions, and the dtype and device of `like`.

    A tensor is aligned with the last dimension, and a tuple with the channels in dimension 1.
    """
    if (
        isinstance(values, Tensor)
        and (values.device, values.dtype) == (like.device, like.dtype)
        and values.ndim in (0, ndim)
    ):
        return values
    if torch.compiler.is_compiling():
        return _upload(values, ndim, like)
    # A CUDA graph holds the address of a copy, so it must live as long as its source.
    copies = (
        _TENSOR_COPIES.setdefault(values, {})
        if isinstance(values, Tensor)
        else _TUPLE_COPIES.setdefault(values, {})
    )
    if (key := (ndim, like.dtype, like.device)) not in copies:
        with torch.inference_mode(False):
            copies[key] = _upload(values, ndim, like)
    uploaded: Tensor = copies[key]
    return uploaded


def _upload(values: Tensor | tuple[float, ...], ndim: int, like: Tensor) -> Tensor:
    if isinstance(values, tuple):
        values = torch.tensor(values, dtype=like.dtype, device="cpu").view(-1, *[1] * (ndim - 2))
    # A view of `values` would keep its weak key alive.
    shaped = values.reshape(*[1] * (ndim - values.ndim), *values.shape).to(like.dtype, copy=True)
    return shaped.to(like.device, non_blocking=values.is_cpu)


def check_now(scalars: Sequence[Tensor], callback: Callable[..., None]) -> None:
    on_host = scalars[0].is_cpu
    callback(
        *([value.item() for value in scalars] if on_host else _stack_scalars(scalars).tolist())
    )


@dataclass
class DeferredChecks:
    """A `Check` that collects the scalars, copies them asynchronously, and calls back later."""

    _scalars: list[Tensor] = field(default_factory=list)
    _callbacks: list[tuple[int, Callable[..., None]]] = field(default_factory=list)
    _values: Tensor = field(init=False)
    _copied: torch.Event | None = None

    def __call__(self, scalars: Sequence[Tensor], callback: Callable[..., None]) -> None:
        if scalars[0].is_cpu:
            return check_now(scalars, callback)
        self._scalars += scalars
        self._callbacks.append((len(scalars), callback))

    def start_copy(self) -> None:
        if self._scalars:
            device = self._scalars[0].device
            self._values = _stack_scalars(self._scalars).to("cpu", non_blocking=True)
            self._copied = torch.Event(device)
            self._copied.record(torch.accelerator.current_stream(device))

    def run_callbacks(self) -> None:
        if self._copied is None:
            return
        self._copied.synchronize()
        values = iter(self._values.tolist())
        try:
            for count, callback in self._callbacks:
                callback(*islice(values, count))
        except ValueError as error:
            error.add_note("This concerns the previous call, whose checks ran on the accelerator.")
            raise


def _stack_scalars(scalars: Sequence[Tensor]) -> Tensor:
    return torch.stack([value.float() for value in scalars])
