"""The finished batches of an evaluation on disk, so that an interrupted one resumes."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from adapters_lib.runner.storage.tensors import read_tensor_file, save_tensors


@dataclass
class Journal:
    """Named entries in `directory`. With no directory, nothing is stored.

    An evaluation runs the same stages in the same order each time, so stages are numbered.

    Attributes:
        warnings: Those raised in the batches. Each entry stores them, and restores them when read.
    """

    directory: Path | None = None
    prefix: str = ""
    warnings: set[str] = field(default_factory=set)
    _stage_numbers: Iterator[int] = field(default_factory=count)

    def start_stage(self) -> str:
        return f"{self.prefix}-{next(self._stage_numbers)}"

    def read(self, name: str) -> tuple[list[Tensor], Any] | None:
        """Return the (tensors, notes) that `write` was given, or None."""
        if self.directory:
            with suppress(ValueError):  # a missing or corrupt entry is computed again
                tensors, (notes, warnings), _ = read_tensor_file(self.directory / f"{name}.entry")
                self.warnings.update(warnings)
                return [tensors[str(index)] for index in range(len(tensors))], notes
        return None

    def write(self, name: str, tensors: Sequence[Tensor], notes: Any = None) -> None:
        if self.directory:
            named = {str(index): tensor for index, tensor in enumerate(tensors)}
            save_tensors(self.directory / f"{name}.entry", named, [notes, sorted(self.warnings)])


@contextmanager
def open_journal_directory(candidates: Iterable[Path]) -> Iterator[Path | None]:
    """Lock and yield the first usable directory. Remove it, unless the block is interrupted."""
    for directory in candidates:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            lock = FileLock(directory / ".lock").acquire(timeout=0)
        except OSError:  # read-only, or locked by the same evaluation in another process
            continue
        is_finished = False
        try:
            with lock:
                yield directory
            is_finished = True
        finally:
            if is_finished or not any(directory.glob("*.entry")):
                shutil.rmtree(directory, ignore_errors=True)
        return
    yield None
