"""The scope in which every attack and evaluation runs."""

import itertools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
lazy from torch.utils.checkpoint import checkpoint

from dac._torch_utils.model_wrappers import is_distributed, reshard_modules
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
    check_model(model)
    return FrozenScope(model)


class FrozenScope:
    """Records an idempotent undo action before each change, so `restore` can be repeated.

    A KeyboardInterrupt can land inside `__exit__`. To survive that too, call `restore` again
    from an enclosing `finally`.
    """

    def __init__(self, model: nn.Module, hooked_layer: nn.Module | None = None) -> None:
        self._hooked_layer = hooked_layer
        self.modules = list(model.modules())
        self._thread = threading.get_ident()
        self._undo_stack: list[tuple[int, Callable[..., object], tuple[Any, ...]]] = []

    def __enter__(self) -> None:
        try:
            with _LOCK:
                _ACTIVE_SCOPES.append(self)
                self._freeze()
                for module in self.modules:
                    if cache := getattr(type(module), "while_frozen", None):
                        (context := cache(module)).__enter__()
                        self._add_undo(context.__exit__, None, None, None)
        except BaseException:
            self.restore()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self.restore()
        finally:
            self.restore()

    def restore(self) -> None:
        """Undo the changes, or leave that to another thread's scope that shares a module."""
        with _LOCK:
            if self in _ACTIVE_SCOPES:
                _ACTIVE_SCOPES.remove(self)
            for scope in _ACTIVE_SCOPES:
                if scope._thread != self._thread and {*scope.modules} & {*self.modules}:
                    scope._undo_stack = sorted(scope._undo_stack + self._undo_stack)
                    scope.modules = [*dict.fromkeys(scope.modules + self.modules)]
                    self._undo_stack = []
            while self._undo_stack:
                _, action, arguments = self._undo_stack[-1]
                action(*arguments)
                self._undo_stack.pop()

    def _add_undo(self, action: Callable[..., object], *arguments: Any) -> None:
        self._undo_stack.append((next(_UNDO_ORDER), action, arguments))

    def _freeze(self) -> None:
        if is_distributed():
            # FSDP2 copies requires_grad to a gathered parameter only when it gathers it again.
            reshard_modules(self.modules)
            self._add_undo(reshard_modules, self.modules)
        training = [module for module in self.modules if module.training]
        for module in training:
            # An override may build or clear a cache for eval mode, as LeViT's does.
            has_override = type(module).train is not nn.Module.train
            if has_override and vars(module).get("merge_weights") is not True:
                self._add_undo(_call_train_alone, module, True)
                _call_train_alone(module, False)
        self._add_undo(_set_modes, training, True)
        _set_modes(training, False)
        parameters = [p for m in self.modules for p in m._parameters.values() if p is not None]
        # An inference tensor's flag could not be restored.
        trainable = [
            p for p in parameters if p.requires_grad and not (is_lazy(p) or p.is_inference())
        ]
        self._add_undo(_set_requires_grad, trainable, True)
        _set_requires_grad(trainable, False)
        for module in self.modules:
            self._adapt_module(module)

    def _adapt_module(self, module: nn.Module) -> None:
        if isinstance(module, nn.RNNBase) and next(module.parameters()).is_cuda:
            # cuDNN has no backward pass in eval mode. Without dropout, the modes are equivalent.
            self._set_attribute(module, "dropout", 0.0)
            self._set_attribute(module, "training", True)
        if isinstance(module, DistributedDataParallel):
            # Ranks run different numbers of passes, so DDP's collectives would hang.
            self._set_attribute(module, "forward", module.module.__call__)
        elif vars(module).get("gradient_checkpointing") is True and self._can_checkpoint(module):
            # transformers checkpoints only in training mode.
            self._set_attribute(module, "forward", partial(_run_checkpointed, module.forward))
        # Stock batch norm, which holds most buffers, writes none in eval mode.
        if module._buffers and type(module).forward is not _BatchNorm.forward:
            self._protect_buffers(module)

    def _can_checkpoint(self, module: nn.Module) -> bool:
        """Containers have the flag too, and a recomputation would miss the layer's hook."""
        _, *descendants = module.modules()
        return not any(
            child is self._hooked_layer or vars(child).get("gradient_checkpointing") is True
            for child in descendants
        )

    def _set_attribute(self, module: nn.Module, name: str, value: object) -> None:
        if name in (attributes := vars(module)):
            self._add_undo(attributes.__setitem__, name, attributes[name])
        else:
            self._add_undo(attributes.pop, name, None)
        attributes[name] = value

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

        self._add_undo(restore_buffers)
        for name, copy in copies.items():
            buffers[name] = copy


def _set_modes(modules: list[nn.Module], mode: bool) -> None:
    for module in modules:
        if "training" in (attributes := vars(module)):
            attributes["training"] = mode
        else:  # nn.Module.__setattr__ is slow, and only a scripted module needs it
            module.training = mode


def _set_requires_grad(parameters: list[nn.Parameter], requires_grad: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad = requires_grad


def _call_train_alone(module: nn.Module, mode: bool) -> None:
    """Call `module.train(mode)` without its recursion, and leave every `training` flag as it is."""
    members = [[m for m in module.modules() if m.training == flag] for flag in (False, True)]
    try:
        vars(module)["children"] = tuple
        module.train(mode)
    finally:
        vars(module).pop("children", None)
        _set_modes(members[0], False)
        _set_modes(members[1], True)


def _run_checkpointed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    # The recomputation would append to a key-value cache a second time.
    caches = {name: None for name in ("past_key_values", "layer_past") if name in options}
    run = partial(forward, **options | caches)
    return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
