"""A torch backend named "fake", which computes on the CPU and enforces an accelerator's rules.

Registering a backend is permanent and changes `--device auto`, so its tests are in
`tests/accelerator/`, which runs in a separate process. There, the `device` fixture is this device:

    def test_attack_does_not_sync(device):
        ...
        with record_activity() as activity:
            attack(x, y)
        assert activity.sync_count == 0, activity.syncs

Mixing devices raises, as on CUDA. A non-blocking copy to the host holds invalid values until a
sync or an event wait. Syncs are inferred from a list of operators, not measured. Autocast,
compilation, pinned memory and `torch.Generator(device)` are not supported.
"""

import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration

DEVICE_TYPE = "fake"

_COPY_OPERATORS = {"copy_", "_to_copy"}
_INDEX_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Their result, or its shape, depends on values that only the device has.
_VALUE_DEPENDENT_OPERATORS = {
    *("_local_scalar_dense", "allclose", "equal", "bincount", "masked_select", "nonzero"),
    *("_unique", "_unique2", "unique_consecutive", "unique_dim"),
}
_LIBRARY_PATHS = (os.path.dirname(torch.__file__) + os.sep, __file__)


@dataclass(eq=False)
class Activity:
    """What the device did inside one `record_activity` block.

    Attributes:
        syncs: Operations that wait for all queued work, keyed by "FILE:LINE (cause)".
        event_wait_count: Calls of `Event.synchronize`, which wait only for earlier work.
        convolution_batch_sizes: The number of forward convolutions at each batch size.
    """

    allow_float64: bool
    syncs: Counter[str] = field(default_factory=Counter)
    event_wait_count: int = 0
    convolution_batch_sizes: Counter[int] = field(default_factory=Counter)

    @property
    def sync_count(self) -> int:
        return self.syncs.total()


_activities: list[Activity] = []
_pending_copies: list[tuple[Tensor, Tensor]] = []  # (host destination, values)
_generator = torch.Generator()
_library = torch.library.Library("aten", "IMPL")


@contextmanager
def record_activity(*, allow_float64: bool = True) -> Iterator[Activity]:
    """Record the block's activity. With `allow_float64=False`, float64 raises, as on MPS."""
    activity = Activity(allow_float64)
    _activities.append(activity)
    try:
        yield activity
    finally:
        _activities.remove(activity)


@functools.cache
def install_accelerator() -> torch.device:
    """Make the fake device this process's accelerator, and return it."""
    backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, _DeviceModule())
    # These can be called without a FakeDeviceTensor argument, so `__torch_dispatch__` misses them.
    for name in ("empty.memory_format", "empty_strided.default", "copy_.default"):
        operator = functools.reduce(getattr, name.split("."), torch.ops.aten)
        _library.impl(operator, functools.partial(_run_operator, operator), "PrivateUse1")
    # A backend written in Python cannot implement events or streams.
    torch.Event = _Event
    torch.accelerator.current_stream = lambda device=None: _Stream()
    torch.accelerator.synchronize = lambda device=None: _Stream().synchronize()
    torch.autograd.set_multithreading_enabled(False)  # so that backward has the caller's stack
    return torch.device(DEVICE_TYPE, 0)


class FakeDeviceTensor(Tensor):
    """A tensor whose `device` is the fake one, and whose values are the CPU tensor `backing`."""

    backing: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, backing: Tensor) -> Any:
        if backing.dtype == torch.float64 and any(not a.allow_float64 for a in _activities):
            raise TypeError(f"The {DEVICE_TYPE} device does not support float64 in this block.")
        is_inference = backing.is_inference()
        has_same_mode = is_inference == torch.is_inference_mode_enabled()
        with nullcontext() if has_same_mode else torch.inference_mode(is_inference):
            tensor = Tensor._make_wrapper_subclass(
                cls,
                backing.shape,
                strides=backing.stride(),
                storage_offset=backing.storage_offset(),
                dtype=backing.dtype,
                device=torch.device(DEVICE_TYPE, 0),
            )
        tensor.backing = backing
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return _run_operator(operator, *args, **kwargs or {})

    # `Module.to` swaps a traceable subclass in place, which preserves parameter identity.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["backing"], None

    @classmethod
    def __tensor_unflatten__(cls, inner_tensors: dict[str, Tensor], *metadata: Any) -> Tensor:
        return cls(inner_tensors["backing"])

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, tensor: Any) -> None:
        Tensor.data.__set__(self, tensor)
        self.backing = tensor.backing

    def __setitem__(self, index: Any, value: Any) -> None:
        is_number = isinstance(value, int | float)  # CUDA wraps a number in a CPU tensor
        super().__setitem__(index, torch.tensor(value, dtype=self.dtype) if is_number else value)

    def __repr__(self) -> str:
        return f"FakeDeviceTensor({self.backing!r})"

    def __format__(self, specification: str) -> str:
        return self.detach().cpu().__format__(specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.to, (self.detach().cpu(), self.device)

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(f"A tensor on {self.device} has no NumPy view. Call .cpu() first.")


class _DeviceModule(backend_registration._DummyBackendModule):
    """The counterpart of `torch.cuda`."""

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]  # so that a disabled autocast can be constructed

    def get_rng_state(self, device: Any = None) -> Tensor:
        return _generator.get_state()

    def set_rng_state(self, state: Tensor, device: Any = None) -> None:
        _generator.set_state(state)

    def manual_seed(self, seed: int) -> None:
        _generator.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        self.manual_seed(seed)


class _Stream:
    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        _record_sync("synchronize")


class _Event:
    """Replaces `torch.Event`. Waiting completes the copies that were queued before `record`."""

    def __init__(self, device: Any = None, **options: Any) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []

    def record(self, stream: Any = None) -> None:
        self._copies = list(_pending_copies)

    def query(self) -> bool:
        return not {*map(id, self._copies)} & {*map(id, _pending_copies)}

    def synchronize(self) -> None:
        for activity in _activities:
            activity.event_wait_count += 1
        _complete_copies(len({*map(id, self._copies)} & {*map(id, _pending_copies)}))


@functools.cache
def _is_composite(operator: Any) -> bool:
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _run_operator(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_composite(operator):  # inference mode skips its decomposition
        return operator.decompose(*args, **kwargs)
    name = operator.overloadpacket.__name__
    destination = args[0].device if name == "copy_" else kwargs.get("device")
    to_host = destination is not None and destination.type == "cpu"
    non_blocking = name in _COPY_OPERATORS and (kwargs.get("non_blocking") or any(args[2:]))
    _check_devices(name, args, kwargs)
    if name in _COPY_OPERATORS:
        source = args[1] if name == "copy_" else args[0]
        if source.is_cpu != to_host and source.numel() and not non_blocking:
            _record_sync("copy to host" if to_host else "copy to device")
    elif cause := _find_sync_cause(name, args, kwargs):
        _record_sync(cause)
    if name == "convolution":
        for activity in _activities:
            activity.convolution_batch_sizes[len(args[0])] += 1

    result = _compute_on_cpu(operator, args, kwargs)
    if to_host:
        if non_blocking:
            _pending_copies.append((result, result.clone()))
            result.fill_(torch.nan if result.is_floating_point() else 113)
        return result
    arguments = _list_tensors(args, kwargs) if operator._schema.is_mutable else []
    mutable = {id(tensor.backing): tensor for tensor in arguments if not tensor.is_cpu}
    return _map_tensors(lambda t: _wrap_output(t, mutable.get(id(t))), result)


def _compute_on_cpu(operator: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = _map_tensors(lambda t: getattr(t, "backing", t), (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator(*args, **kwargs)
    with torch.random.fork_rng(devices=[]):  # the CPU's generator must not advance
        torch.set_rng_state(_generator.get_state())
        result = operator(*args, **kwargs)
        _generator.set_state(torch.get_rng_state())
    return result


def _wrap_output(output: Tensor, mutated_argument: Tensor | None) -> Tensor:
    if mutated_argument is None:
        return FakeDeviceTensor(output)
    if mutated_argument.shape != output.shape or mutated_argument.stride() != output.stride():
        mutated_argument.data = FakeDeviceTensor(output)  # the operator changed its metadata
    return mutated_argument


def _check_devices(name: str, args: Any, kwargs: Any) -> None:
    """Raise unless each CPU argument is a copy's operand, an index or a read-only scalar."""
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{name} on the {DEVICE_TYPE} device got a CPU generator.")
    if name in _COPY_OPERATORS:
        return
    is_indexing = name in _INDEX_OPERATORS and not args[0].is_cpu
    tensors = _list_tensors((args[0], args[2:]) if is_indexing else args, kwargs)
    output = args[0] if name.endswith("_") else kwargs.get("out")
    if any(not tensor.is_cpu for tensor in tensors) and any(
        tensor.is_cpu and (tensor.ndim > 0 or tensor is output or name == "stack")
        for tensor in tensors
    ):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} got cpu and {DEVICE_TYPE}."
        )


def _find_sync_cause(name: str, args: Any, kwargs: Any) -> str | None:
    if name in _VALUE_DEPENDENT_OPERATORS:
        return name
    if name == "repeat_interleave" and kwargs.get("output_size") is None:
        return name
    if name.rstrip("_") in ("masked_fill", "index_fill") and isinstance(args[-1], FakeDeviceTensor):
        return "fill value on device"
    if name not in _INDEX_OPERATORS or not args[0].numel():
        return None
    indices = _list_tensors(args[1])
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    has_host_value = name != "index" and args[2].is_cpu
    if any(index.is_cpu and index.numel() for index in indices):
        return "index on host"
    if has_mask:  # assigning a number through one mask is a masked_fill_
        return None if has_host_value and len(indices) == 1 else "boolean index"
    return "value on host" if has_host_value else None


def _record_sync(cause: str) -> None:
    _complete_copies(len(_pending_copies))
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_PATHS):
        frame = frame.f_back
    for activity in _activities:
        activity.syncs[f"{frame.f_code.co_filename}:{frame.f_lineno} ({cause})"] += 1


def _complete_copies(count: int) -> None:
    with torch.inference_mode():  # which may write both normal and inference tensors
        for destination, values in _pending_copies[:count]:
            destination.copy_(values)
    del _pending_copies[:count]


def _map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Several times faster than torch's pytree, which would dominate each operator's time."""
    tree_type = type(tree)
    if tree_type is tuple or tree_type is list:
        return tree_type([_map_tensors(function, item) for item in tree])
    if tree_type is dict:
        return {key: _map_tensors(function, item) for key, item in tree.items()}
    return function(tree) if issubclass(tree_type, Tensor) else tree


def _list_tensors(*trees: Any) -> list[Any]:
    tensors: list[Any] = []
    _map_tensors(tensors.append, trees)
    return tensors
