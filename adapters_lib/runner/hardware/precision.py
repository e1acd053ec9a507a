"""Choosing between bf16 and fp32, and making fp32 exact."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from adapters_lib.runner.options import Precision


def should_use_bf16(precision: Precision, device: torch.device) -> bool:
    """Resolve "auto" from `accelerate launch --mixed_precision`, or else from the hardware."""
    if precision != "auto":
        return precision == "bf16"
    if requested := os.environ.get("ACCELERATE_MIXED_PRECISION", "").lower():
        if requested not in ("bf16", "no"):
            raise ValueError(
                f"accelerate launch --mixed_precision {requested} is not supported: attack "
                "gradients underflow in it. Use --mixed_precision bf16 or --mixed_precision no."
            )
        return requested == "bf16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Run CUDA convolutions and matrix products in full fp32, and restore the settings on exit.

    torch has two interfaces to them. Writing `allow_tf32` also sets `fp32_precision`, but not the
    reverse, and reading `allow_tf32` raises if they disagree.
    """
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:
        for backend in (matmul, mkldnn.matmul, cudnn.conv, cudnn.rnn):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        try:
            matmul_precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # the caller uses fp32_precision, so this has its default
            matmul_precision = "highest"
        try:
            cudnn_allows_tf32 = cudnn.allow_tf32
        except RuntimeError:
            cudnn_allows_tf32 = True
        stack.callback(torch.set_float32_matmul_precision, matmul_precision)
        stack.callback(setattr, cudnn, "allow_tf32", cudnn_allows_tf32)
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"  # overrides a global "tf32"
        yield
