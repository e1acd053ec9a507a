"""Devices, precision, distributed processes and memory."""

from adapters_lib.runner.hardware.accelerate_adapter import (
    LogFunction,
    check_trackers,
    open_trackers,
)
from adapters_lib.runner.hardware.allocator import configure_allocator
from adapters_lib.runner.hardware.context import ExecutionContext, select_device
from adapters_lib.runner.hardware.weight_cache import WeightCache

__all__ = [
    "ExecutionContext",
    "LogFunction",
    "WeightCache",
    "check_trackers",
    "configure_allocator",
    "open_trackers",
    "select_device",
]
