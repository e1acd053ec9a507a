"""Copies of constant settings on the device that uses them, made once."""

from functools import lru_cache

import torch
from torch import Tensor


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
    upload = _upload if torch.compiler.is_compiling() else _upload_once
    return upload(values, ndim, like.dtype, like.device)


def _upload(
    values: Tensor | tuple[float, ...], ndim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    with torch.inference_mode(False):
        if isinstance(values, tuple):
            values = torch.tensor(values, dtype=dtype, device="cpu").reshape(-1, *[1] * (ndim - 2))
        shaped = values.reshape(*[1] * (ndim - values.ndim), *values.shape)
        return shaped.to(dtype).to(device, non_blocking=values.is_cpu)


_upload_once = lru_cache(maxsize=64)(_upload)
