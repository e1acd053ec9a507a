"""The state dicts in a file that the user passes as `--weights`. Reading never executes code."""

import json
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import safetensors.torch
import torch
from torch import Tensor, nn
lazy import timm

from adapters_lib.runner import files, storage

type State = dict[str, Tensor]

_NOTES_KEY = "dac"
_MAX_DEPTH = 4


class Checkpoint:
    """The file `weights`, which may be written FILE#ENTRY to select one of its state dicts.

    Attributes:
        notes: What `save_weights` stored with the tensors.
    """

    def __init__(self, weights: str) -> None:
        self.path, self._selected = storage.split_weights_entry(weights)
        if not self.path.is_file():
            raise ValueError(f"--weights {weights} is not a file.")
        expected_content = "a state dict, as safetensors or from torch.save"
        with storage.translate_load_errors(str(self.path), expected_content):
            if self.path.suffix.lower() == ".safetensors":
                content, metadata = storage.read_safetensors(self.path)
            else:
                with ignore_objects(self.path):
                    content, metadata = torch.load(self.path, "cpu", weights_only=True), {}
            self.notes: dict[str, Any] = json.loads(metadata.get(_NOTES_KEY, "{}"))
            self._entries = dict(_iter_entries(content))
            if not self._entries:
                raise ValueError("it holds no state dict. Save `model.state_dict()`, not the model")

    def find_candidates(self, network: nn.Module, heads: Collection[nn.Module]) -> dict[str, State]:
        """Return each copy of `network` in the file, by its entry and the prefix of its names."""
        replaceable = {p for head in heads for p in head.parameters()}
        parameters = dict(network.named_parameters())
        required = [name for name, p in parameters.items() if p not in replaceable] or [*parameters]
        candidates = {}
        for entry, state in self._entries.items():
            prefixes = [key.removesuffix(required[0]) for key in state if key.endswith(required[0])]
            prefixes = [p for p in prefixes if all(p + name in state for name in required)]
            for prefix in prefixes:
                nested = tuple(p for p in prefixes if p.startswith(prefix) and p != prefix)
                candidates[(entry + prefix).rstrip(".")] = _remove_prefix(state, prefix, nested)
        if candidates:
            return candidates
        # The model's library converts older names, or the error names a tensor that is missing.
        size = max(map(len, self._entries.values()))
        for entry, state in self._entries.items():
            if len(state) == size:
                levels = zip(*(name.split(".")[:-1] for name in state), strict=False)
                prefix = "".join(f"{n[0]}." for n in takewhile(lambda n: len({*n}) == 1, levels))
                candidates[(entry + prefix).rstrip(".")] = _remove_prefix(state, prefix)
        return candidates

    def select_entry(self, candidates: Mapping[str, State], is_timm_model: bool) -> str:
        """Return the one of `candidates` that the user, the file's library or necessity selects."""
        names = [*candidates]
        if self._selected is not None:
            prefix = self._selected + "."
            names = [n for n in names if (n + ".").startswith(prefix)] if prefix != "." else [""]
        elif len(names) > 1 and (is_timm_model or "state_dict_ema." in self._entries):
            with ignore_objects(self.path):
                state = timm.models.load_state_dict(str(self.path))
            names = [name for name in names if _is_subset(candidates[name], state)] or names
        if names and all(
            _is_subset(candidates[name], candidates.get(names[0], {})) for name in names
        ):
            return names[0]
        raise ValueError(
            f"{self.path} holds weights for the model under {', '.join(map(repr, candidates))}. "
            f"Select one, as in --weights '{self.path}#{[*candidates][-1]}'."
        )

    def find_unused(self, state: State) -> State:
        """Return the tensors that are stored beside `state`, such as those of a wrapper."""
        used = set(state.values())
        return {
            entry + name: tensor
            for entry, tensors in self._entries.items()
            if not used.isdisjoint(tensors.values())
            for name, tensor in tensors.items()
            if tensor not in used
        }


def load_state(
    network: nn.Module, state: State, origin: str, heads: Collection[nn.Module] = ()
) -> None:
    """Load `state` exactly, except that `heads` stay as they are unless all of them fit."""
    expected = network.state_dict()
    modules = network.named_modules(remove_duplicate=False)
    prefixes = tuple(f"{name}." if name else "" for name, module in modules if module in heads)
    new_head = {name: tensor for name, tensor in expected.items() if name.startswith(prefixes)}
    if any(name not in state or state[name].shape != t.shape for name, t in new_head.items()):
        state = _remove_prefix(state, "", prefixes) | new_head
    if mismatches := describe_mismatches(state, expected):
        raise_load_error(origin, mismatched=mismatches)
    missing, unexpected = network.load_state_dict(state, strict=False)
    if missing or unexpected:
        raise_load_error(origin, missing, unexpected)


def describe_mismatches(state: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    return [
        f"{name} has shape {tuple(state[name].shape)}, expected {tuple(tensor.shape)}"
        for name, tensor in expected.items()
        if name in state
        and state[name].shape != tensor.shape
        and state[name].numel() * tensor.numel() != 1
    ]


def raise_load_error(
    origin: str,
    missing: Sequence[str] = (),
    unexpected: Sequence[str] = (),
    mismatched: Sequence[str] = (),
    remedy: str = "Pass the --model that it was saved from, and data with the same classes",
) -> NoReturn:
    problems = [
        label + items[0] + (f" (and {len(items) - 1} more tensors)" if items[1:] else "")
        for label, items in [
            ("", mismatched),
            ("it lacks ", missing),
            ("the architecture has no ", unexpected),
        ]
        if items
    ]
    raise ValueError(f"{origin} does not fit the model: {', and '.join(problems)}. {remedy}.")


def save_weights(network: nn.Module, path: Path, notes: dict[str, Any]) -> None:
    metadata = {"format": "pt", _NOTES_KEY: json.dumps(notes)}
    files.write_atomic(
        path, safetensors.torch.save(storage.copy_tensors(network.state_dict()), metadata)
    )


def ignore_objects(path: Path | str) -> AbstractContextManager[None]:
    """Let torch's safe loader read the file's other objects, such as arguments, as placeholders."""
    is_archive = zipfile.is_zipfile(path)  # torch cannot list the objects of its format before 1.6
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
    placeholders: list[Any] = [
        (_Placeholder if name.startswith("numpy") else _MappingPlaceholder, name)
        for name in names or ["argparse.Namespace"]
    ]
    return torch.serialization.safe_globals(placeholders)


class _Placeholder:
    """Takes any constructor arguments and any state, and keeps neither."""

    def __init__(self, *state: Any) -> None: ...

    __setstate__ = __init__


class _MappingPlaceholder:
    """Takes the attributes or the items of an object. The safe loader sets items only on a dict."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _iter_entries(content: Any, entry: str = "", depth: int = 0) -> Iterator[tuple[str, State]]:
    """Yield each nested dict of tensors, with the keys that lead to it."""
    if isinstance(content, dict) and depth < _MAX_DEPTH:
        named = {key: value for key, value in content.items() if isinstance(key, str)}
        if state := {key: value for key, value in named.items() if isinstance(value, Tensor)}:
            yield entry, state
        for key, value in named.items():
            yield from _iter_entries(value, f"{entry}{key}.", depth + 1)


def _remove_prefix(state: State, prefix: str, excluded: tuple[str, ...] = ()) -> State:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in state.items()
        if name.startswith(prefix) and not name.startswith(excluded)
    }


def _is_subset(state: State, other: Mapping[str, Tensor]) -> bool:
    return all(name in other and tensor.equal(other[name]) for name, tensor in state.items())
