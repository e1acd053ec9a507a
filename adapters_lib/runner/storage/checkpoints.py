"""The training state between two steps, as named entries in one safetensors file."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
lazy from torch.distributed.checkpoint.stateful import Stateful

from adapters_lib.runner import files
from adapters_lib.runner.storage.formats import migrate_format_1_checkpoint
from adapters_lib.runner.storage.tensors import (
    get_trainable_state,
    read_tensor_file,
    restore_trainable_state,
    save_tensors,
)

type History = list[dict[str, float]]

_TENSOR_REFERENCE = "$tensor"


@dataclass
class Checkpoint:
    """One file with the entries "model", "history" and one per named component.

    A component is an optimiser, a scheduler or any other `Stateful`, whose state is nested dicts
    of tensors and JSON values. The sampler and RNG state are derived from the step.

    The history is appended to a second file, one JSON line per step, so that a save takes constant
    time. The "history" entry is the number of its bytes that belong to this checkpoint.
    """

    path: Path
    interval_seconds: float = 30
    _last_save_time: float = field(default_factory=time.monotonic)
    _saved_step_count: int = 0
    _history_byte_count: int = 0

    @property
    def history_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.history")

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last_save_time >= self.interval_seconds

    def save(self, model: nn.Module, components: Mapping[str, Stateful], history: History) -> None:
        lines = "".join(f"{json.dumps(record)}\n" for record in history[self._saved_step_count :])
        byte_count = files.write_from(self.history_path, self._history_byte_count, lines.encode())
        entries: dict[str, Any] = {"model": get_trainable_state(model), "history": byte_count}
        entries |= {name: component.state_dict() for name, component in components.items()}
        tensors: dict[str, Tensor] = {}
        notes = {name: _extract_tensors(entry, name, tensors) for name, entry in entries.items()}
        save_tensors(self.path, tensors, notes)
        self._saved_step_count, self._history_byte_count = len(history), byte_count
        self._last_save_time = time.monotonic()

    def restore(self, model: nn.Module, components: Mapping[str, Stateful]) -> History:
        """Load the saved state, if the file exists. Return the history of the completed steps."""
        if not self.path.exists():
            return []
        tensors, notes, version = read_tensor_file(self.path)
        if version == 1:
            entries = migrate_format_1_checkpoint(tensors, notes)
        else:
            entries = _insert_tensors(notes, tensors)
        if set(entries) != (expected := {"model", "history", *components}):
            raise ValueError(
                f"{self.path} has the entries {sorted(entries)}, expected {sorted(expected)}. "
                "Restore this run's own checkpoint, or use a new --out."
            )
        restore_trainable_state(model, entries["model"], self.path)
        for name, component in components.items():
            component.load_state_dict(entries[name])
        return list(entries["history"]) if version == 1 else self._read_history(entries["history"])

    def _read_history(self, byte_count: int) -> History:
        content = self.history_path.read_bytes() if self.history_path.exists() else b""
        if len(content) < byte_count:
            raise ValueError(
                f"{self.history_path} is missing or truncated. Copy it with {self.path.name}, or "
                "use a new --out."
            )
        history = [json.loads(line) for line in content[:byte_count].splitlines()]
        self._saved_step_count, self._history_byte_count = len(history), byte_count
        return history


def _extract_tensors(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """Return `value` with a reference in place of each tensor, which is added to `tensors`."""
    if isinstance(value, Tensor):
        tensors[key] = value
        return {_TENSOR_REFERENCE: key}
    if isinstance(value, Mapping):
        return {k: _extract_tensors(item, f"{key}/{k}", tensors) for k, item in value.items()}
    return value


def _insert_tensors(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    if _TENSOR_REFERENCE in value:
        return tensors[value[_TENSOR_REFERENCE]]
    # An optimiser keys its state by parameter index, which JSON converts to a string.
    return {int(k) if k.isdecimal() else k: _insert_tensors(v, tensors) for k, v in value.items()}
