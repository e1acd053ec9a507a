"""Tensors on disk, as safetensors with a format version. Reading a file never executes code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from adapters_lib.runner import files
from adapters_lib.runner.storage.formats import FORMAT_VERSION, check_format_version


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None) -> None:
    """Write `tensors`, with `notes` as JSON in the file's metadata."""
    metadata = {"format_version": str(FORMAT_VERSION), "notes": json.dumps(notes)}
    files.write_atomic(path, safetensors.torch.save(copy_tensors(tensors), metadata))


def copy_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous copies on the CPU. safetensors refuses tied weights."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return (tensors, metadata). The tensors are copies, which outlive a change to the file."""
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}


def load_tensors(path: Path) -> dict[str, Tensor]:
    return read_tensor_file(path)[0]


def read_tensor_file(path: Path) -> tuple[dict[str, Tensor], Any, int]:
    """Return (tensors, notes, format_version)."""
    if not path.exists():
        raise ValueError(f"{path} is missing. If the run is unfinished, repeat its command.")
    try:
        tensors, metadata = read_safetensors(path)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or corrupt ({error}). Copy it again, or train into a new --out."
        ) from error
    version = metadata.get("format_version", "")
    check_format_version(int(version) if version.isdecimal() else None, path)
    return tensors, json.loads(metadata.get("notes", "null")), int(version)


def get_trainable_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the trainable parameters and the persistent buffers."""
    state = model.state_dict(keep_vars=True)
    return {n: t for n, t in state.items() if t.requires_grad or not isinstance(t, nn.Parameter)}


@torch.no_grad()
def restore_trainable_state(model: nn.Module, saved: Mapping[str, Tensor], path: Path) -> None:
    state = get_trainable_state(model)
    for name in sorted({*state, *saved}):
        actual, expected = (tuple(s[name].shape) if name in s else None for s in (saved, state))
        if actual != expected:
            raise ValueError(
                f"Tensor {name!r} in {path} has shape {actual}, expected {expected} from the "
                "config in run.json. Restore this run's own file."
            )
    for name, tensor in state.items():
        tensor.copy_(saved[name])
