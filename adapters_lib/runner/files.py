"""Reading text files, and atomic writes: a kill or a full disk leaves the old content intact."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import rmtree
from typing import Any

_RENAME_DELAYS = (0.01, 0.1, 0.5, 1.5)  # seconds


def get_cache_directory() -> Path:
    return Path(os.environ.get("DAC_DATA", Path.home() / ".cache" / "dac"))


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32. A file does not record its code page, so those are refused."""
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: the text is not Unicode. Save it again as UTF-8, which a "
            "spreadsheet calls CSV UTF-8."
        ) from None
    return re.sub(r"\r\n?", "\n", text)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or is not JSON ({error}). Copy it again.") from None


def write_atomic(path: Path, content: bytes) -> None:
    temporary_path = _get_temporary_path(path)
    try:
        with _translate_write_errors(path):
            _write_and_sync(temporary_path, 0, content)
            _rename_with_retries(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_from(path: Path, offset: int, content: bytes) -> int:
    """Keep the first `offset` bytes of `path`, append `content`, and return the new size."""
    with _translate_write_errors(path):
        _write_and_sync(path, offset, content)
    return offset + len(content)


@contextmanager
def create_directory_atomic(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose files are in `directory` if the block succeeds."""
    directory = directory.resolve()
    # An existing directory is filled, not replaced: Windows refuses to rename onto it, and it may
    # be a mount point or the working directory.
    exists = directory.is_dir()
    temporary_directory = _get_temporary_path(directory / "files" if exists else directory)
    rmtree(temporary_directory, ignore_errors=True)  # a killed process leaves one
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        if exists:
            for path in list(temporary_directory.iterdir()):
                _rename_with_retries(path, directory / path.name)
        else:
            _rename_with_retries(temporary_directory, directory)
    finally:
        rmtree(temporary_directory, ignore_errors=True)


def is_occupied(path: Path) -> bool:
    """Whether `path` is a file, or a directory with more than hidden and system files."""
    names = {entry.name.lower() for entry in path.glob("[!.]*")}
    return path.is_file() or bool(names - {"desktop.ini", "thumbs.db"})


def check_replaceable(path: Path, marker: bytes, description: str) -> None:
    """Refuse to overwrite a file with content, unless `marker` shows that dac wrote it."""
    if path.exists() and (content := path.read_bytes()) and marker not in content:
        raise ValueError(f"{path} exists and is not {description}. Choose another --out.")


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, (to_json(value) + "\n").encode())


def to_json(value: Any) -> str:
    """Serialise `value` as strict JSON, with null for NaN and infinity."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None), indent=2)


def _write_and_sync(path: Path, offset: int, content: bytes) -> None:
    with path.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(content)
        file.truncate()
        file.flush()
        os.fsync(file.fileno())


def _rename_with_retries(source: Path, target: Path) -> None:
    """Retry, because Windows refuses while a reader or a virus scanner has either path open."""
    for delay in _RENAME_DELAYS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    source.replace(target)


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write {path}: {error.strerror}. Previously saved files are intact: "
            "fix the cause and repeat the command."
        ) from error


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
