"""Copies of constant settings on the device that uses them, made once."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_TENSOR_COPIES = WeakIdKeyDictionary()
_TUPLE_COPIES: dict[tuple[float, ...], Any] = {}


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
