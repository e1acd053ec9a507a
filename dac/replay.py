"""Replaying a function's kernels as a CUDA graph, which removes the cost of launching them."""

import pickle
import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_MAX_GRAPH_COUNT = 32
# A graph holds its activations beside those of eager calls. A large model gains nothing anyway.
_MAX_MEMORY_FRACTION = 1 / 3
_SYNC_WARNING = "called a synchronizing CUDA operation"

_live_graphs: WeakSet[_Graph] = WeakSet()


class Replay[Result]:
    """Calls `function` twice for each signature of its arguments, and then replays a CUDA graph.

    The arguments are tensors and hashable values, in any containers. A signature is their shapes
    and values, with the autocast and autograd modes. Python code does not run in a replay, so every
    value that changes must be an argument, or a tensor that is updated in place.

    It only calls `function` if a tensor is not on a GPU, or if `function` waits for the GPU, draws
    random numbers on the host or needs over a third of the GPU's memory.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        self._call_counts = Counter[Any]()
        self._graphs: dict[Any, _Graph] = {}
        self._is_capturable = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, (self._function,)

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def __call__(self, *arguments: Any) -> Result:
        leaves, structure = pytree.tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_on_gpu = tensors and all(tensor.is_cuda for tensor in tensors)
        if not is_on_gpu or torch.cuda.is_current_stream_capturing():
            return self._function(*arguments)
        autocast_dtype = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        signature = structure, autocast_dtype, torch.is_grad_enabled(), *map(_describe_leaf, leaves)
        if signature not in self._graphs:
            if not self._is_capturable or self.graph_count == _MAX_GRAPH_COUNT:
                return self._function(*arguments)
            self._call_counts[signature] += 1
            with _use_side_stream(tensors[0].device):
                if self._call_counts[signature] == 1:  # it may initialise state, which can sync
                    return self._function(*arguments)
                if self._call_counts[signature] == 2:
                    return self._call_and_check(arguments)
            self._graphs[signature] = _Graph(self._function, arguments, tensors[0].device)
        result: Result = self._graphs[signature].replay(tensors)
        return result

    def _call_and_check(self, arguments: tuple[Any, ...]) -> Result:
        """Call the function, and record whether a graph would compute the same."""
        rng_state, sync_mode = _get_host_rng_state(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="ignore") as sync_warnings:
            warnings.filterwarnings("always", _SYNC_WARNING)
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode(sync_mode)
        max_bytes = _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info()[1]
        self._is_capturable = (
            not sync_warnings
            and rng_state == _get_host_rng_state()
            and torch.cuda.max_memory_allocated() < max_bytes
        )
        return result


class _Graph:
    def __init__(self, function: Callable[..., Any], arguments: Any, device: torch.device) -> None:
        with torch.inference_mode(False):
            arguments = _clone_tensors(arguments)
        self._inputs = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
        self._graph, self._device = torch.cuda.CUDAGraph(), device
        # The graphs can share their memory, because each one's outputs are copied at once.
        others = list(_live_graphs)  # referenced, since collecting one would break the capture
        pool = next((g._graph.pool() for g in others if g._device == device), None)
        torch.clear_autocast_cache()  # a graph must neither read nor own the cached weights
        stream = _get_side_stream(device)
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            self._outputs = function(*arguments)
        torch.clear_autocast_cache()
        _live_graphs.add(self)

    def replay(self, tensors: list[Tensor]) -> Any:
        with torch.no_grad():
            torch._foreach_copy_(self._inputs, tensors)
        self._graph.replay()
        return _clone_tensors(self._outputs)


def _describe_leaf(leaf: Any) -> Any:
    return (leaf.shape, leaf.stride(), leaf.dtype, leaf.device) if torch.is_tensor(leaf) else leaf


def _clone_tensors(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)


def _get_host_rng_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _use_side_stream(device: torch.device) -> Iterator[None]:
    """Libraries allocate a workspace for each stream, which must exist before a capture on it."""
    current_stream, side_stream = torch.cuda.current_stream(device), _get_side_stream(device)
    side_stream.wait_stream(current_stream)
    try:
        with torch.cuda.stream(side_stream):
            yield
    finally:
        current_stream.wait_stream(side_stream)
