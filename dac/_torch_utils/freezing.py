"""The scope in which every attack and evaluation runs."""

import bisect
import itertools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
lazy from torch.utils.checkpoint import checkpoint

from dac._torch_utils.validation import check_model

_LOCK = threading.RLock()
_UNDO_ORDER = itertools.count()  # across threads, changes are undone from the latest back
_ACTIVE_SCOPES: list[FrozenScope] = []


def frozen(model: nn.Module) -> AbstractContextManager[None]:
    """Hold `model` in eval mode without parameter gradients, then restore it exactly.

    Each submodule gets its own mode and buffers back, so a BatchNorm that was frozen stays frozen.
    A module's own `train()` is called, unless it would merge weights, as loralib's does.
    Scopes in several threads may overlap: the last to exit restores the model.

    A submodule may define `while_frozen()`, a context manager that is held for the length of
    the scope, to cache what cannot change meanwhile. Nested scopes enter it again.
    """
    return FrozenScope(model)


class FrozenScope:
    """Records an idempotent undo action before each change, so `restore` can be repeated.

    A KeyboardInterrupt can land inside `__exit__`. To survive that too, call `restore` again
    from an enclosing `finally`.
    """

    def __init__(self, model: nn.Module, hooked_layer: nn.Module | None = None) -> None:
        check_model(model)
        self._hooked_layer = hooked_layer
        self.modules = list(model.modules())
        self.has_lazy_parameters = False
        self._thread = threading.get_ident()
        self._undo_stack: list[tuple[int, Any, Callable[[], object]]] = []

    def __enter__(self) -> None:
        try:
            with _LOCK:
                _ACTIVE_SCOPES.append(self)
                for module in self.modules:
                    if module.training and type(module).train is not nn.Module.train:
                        self._call_train_method(module)
                for module in self.modules:
                    self._freeze_module(module)
                self.freeze_parameters()
                for module in self.modules:
                    if cache := getattr(type(module), "while_frozen", None):
                        self._enter_cache(module, cache(module))
        except BaseException:
            self.restore()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self.restore()
        finally:
            self.restore()

    def add_undo(self, owner: Any, action: Callable[[], object]) -> None:
        """Run `action` on exit, or later if another thread still holds `owner` frozen."""
        self._undo_stack.append((next(_UNDO_ORDER), owner, action))

    def restore(self) -> None:
        with _LOCK:
            if self in _ACTIVE_SCOPES:
                _ACTIVE_SCOPES.remove(self)
            if not self._undo_stack:
                return
            holders = {
                id(member): scope
                for scope in _ACTIVE_SCOPES
                if scope._thread != self._thread
                for module in scope.modules
                for member in (module, *module._parameters.values())
            }
            while self._undo_stack:
                entry = _, owner, action = self._undo_stack[-1]
                if holders and (holder := holders.get(id(owner))):
                    bisect.insort(holder._undo_stack, entry, key=itemgetter(0))
                else:
                    action()
                self._undo_stack.pop()

    def freeze_parameters(self) -> None:
        for module in self.modules:
            for parameter in module._parameters.values():
                if parameter is None or not parameter.requires_grad:
                    continue
                if is_lazy(parameter):
                    self.has_lazy_parameters = True
                elif not parameter.is_inference():  # whose flag could not be restored
                    self.add_undo(parameter, parameter.requires_grad_)
                    parameter.requires_grad_(False)

    def _freeze_module(self, module: nn.Module) -> None:
        if isinstance(module, nn.RNNBase) and next(module.parameters()).is_cuda:
            # cuDNN has no backward pass in eval mode. Without dropout, the modes are equivalent.
            self._set_attribute(module, "dropout", 0.0)
            self._set_attribute(module, "training", True)
        elif module.training:
            self._set_attribute(module, "training", False)
        if isinstance(module, DistributedDataParallel):
            # Ranks run different numbers of passes, so DDP's collectives would hang.
            self._replace_forward(module, module.module.__call__)
        elif vars(module).get("gradient_checkpointing") is True and self._can_checkpoint(module):
            # transformers checkpoints only in training mode.
            self._replace_forward(module, partial(_run_checkpointed, module.forward))
        # Stock batch norm, which holds most buffers, writes none in eval mode.
        if module._buffers and type(module).forward is not _BatchNorm.forward:
            self._protect_buffers(module)

    def _call_train_method(self, module: nn.Module) -> None:
        """An override may build or clear a cache for eval mode, as LeViT's does."""
        if vars(module).get("merge_weights") is not True:
            self.add_undo(module, partial(_call_train_alone, module, True))
            _call_train_alone(module, False)

    def _can_checkpoint(self, module: nn.Module) -> bool:
        """Containers have the flag too, and a recomputation would miss the layer's hook."""
        _, *descendants = module.modules()
        return not any(
            child is self._hooked_layer or vars(child).get("gradient_checkpointing") is True
            for child in descendants
        )

    def _set_attribute(self, module: nn.Module, name: str, value: object) -> None:
        # nn.Module.__setattr__ is slow, and only a scripted module needs it.
        attributes = vars(module)
        assign = attributes.__setitem__ if name in attributes else partial(setattr, module)
        self.add_undo(module, partial(assign, name, getattr(module, name)))
        assign(name, value)

    def _replace_forward(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        attributes = vars(module)
        if "forward" in attributes:
            self.add_undo(module, partial(attributes.update, forward=attributes["forward"]))
        else:
            self.add_undo(module, partial(attributes.pop, "forward", None))
        attributes["forward"] = forward

    def _protect_buffers(self, module: nn.Module) -> None:
        """Give the module copies of its buffers, as observers and counters write in eval mode."""
        if hasattr(type(module), "while_frozen"):
            return  # its buffers are the cache that it manages
        buffers = module._buffers
        originals = {name: b for name, b in buffers.items() if b is not None and not is_lazy(b)}
        with torch.inference_mode(False):
            copies = {name: buffer.detach().clone() for name, buffer in originals.items()}
        counters = {name: value for name, value in vars(module).items() if type(value) is int}

        def restore_buffers() -> None:
            # A module that regrew a cached table also recorded its new length.
            if any(buffers[name] is not copy for name, copy in copies.items()):
                vars(module).update(counters)
            for name, buffer in originals.items():
                buffers[name] = buffer

        self.add_undo(module, restore_buffers)
        for name, copy in copies.items():
            buffers[name] = copy

    def _enter_cache(self, module: nn.Module, cache: AbstractContextManager[None]) -> None:
        cache.__enter__()
        self.add_undo(module, partial(cache.__exit__, None, None, None))


def _call_train_alone(module: nn.Module, mode: bool) -> None:
    """Call `module.train(mode)` without its recursion, and leave every `training` flag as it is."""
    modes = {member: member.training for member in module.modules()}
    try:
        vars(module)["children"] = tuple
        module.train(mode)
    finally:
        vars(module).pop("children", None)
        for member, previous_mode in modes.items():
            if member.training != previous_mode:
                member.training = previous_mode


def _run_checkpointed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    # The recomputation would append to a key-value cache a second time.
    caches = {name: None for name in ("past_key_values", "layer_past") if name in options}
    run = partial(forward, **options | caches)
    return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
