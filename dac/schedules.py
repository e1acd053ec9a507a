"""Functions of the optimiser step, for thresholds and eps ramps. All can be pickled."""

import math
from collections.abc import Callable
from functools import partial

from dac._torch_utils.validation import check_count

type Schedule = Callable[[int], float]
type _Decay = Callable[[float], float]  # from progress to the remaining fraction


def constant(value: float) -> Schedule:
    """`value` at every step."""
    return linear(value, 1, end=value)


def linear(start: float, duration: int, end: float = 0.0) -> Schedule:
    """A straight line from `start` to `end`, reached at `duration`: the paper's Eq. 5.

    >>> [linear(0.5, 2)(step) for step in range(4)]
    [0.5, 0.25, 0.0, 0.0]
    """
    return _build_schedule(start, end, duration, _linear_decay)


def cosine(start: float, duration: int, end: float = 0.0) -> Schedule:
    """Half a cosine wave from `start` to `end`, reached at `duration`.

    >>> [cosine(1.0, 2)(step) for step in range(4)]
    [1.0, 0.5, 0.0, 0.0]
    """
    return _build_schedule(start, end, duration, _cosine_decay)


def inverse_sqrt(duration: int) -> Schedule:
    """`1 / sqrt(1 + 300 * step / duration)`, and zero from `duration` on.

    >>> [inverse_sqrt(100)(step) for step in (0, 1, 8, 33, 100)]
    [1.0, 0.5, 0.2, 0.1, 0.0]
    """
    return _build_schedule(1.0, 0.0, duration, _inverse_sqrt_decay)


def ramp(duration: int) -> Schedule:
    """A fraction of eps that rises linearly to 1 over `duration` steps.

    >>> [ramp(4)(step) for step in range(5)]
    [0.25, 0.5, 0.75, 1.0, 1.0]
    """
    check_count("eps_ramp", duration)
    return linear(1 / duration, max(duration - 1, 1), end=1.0)


def _build_schedule(start: float, end: float, duration: int, decay: _Decay) -> Schedule:
    check_count("duration", duration)
    return partial(_interpolate, start, end, duration, decay)


def _interpolate(start: float, end: float, duration: int, decay: _Decay, step: int) -> float:
    return end if step >= duration or start == end else end + (start - end) * decay(step / duration)


def _linear_decay(progress: float) -> float:
    return 1 - progress


def _cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _inverse_sqrt_decay(progress: float) -> float:
    return 1 / math.sqrt(1 + 300 * progress)
