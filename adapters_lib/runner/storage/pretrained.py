"""Locating, loading and identifying pretrained weights."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError

from huggingface_hub import constants as hub_constants
from torch import Tensor, nn

from adapters_lib.runner.terminal import summarize_error

# The hub reads these timeouts from the environment. Its HTTP client passes them to epoll, which
# raises OverflowError above 2**31 milliseconds (25 days).
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    setattr(hub_constants, _name, min(getattr(hub_constants, _name), _MAX_TIMEOUT_SECONDS))


def resolve_weights_path(weights: str, is_registered_name: bool) -> str:
    path, entry = split_weights_entry(weights)
    if is_registered_name or not path.exists():
        return weights
    return str(path.resolve()) + ("" if entry is None else f"#{entry}")


def split_weights_entry(weights: str) -> tuple[Path, str | None]:
    """Split FILE#ENTRY, unless a file has that whole name."""
    file_name, separator, entry = weights.rpartition("#")
    if separator and not Path(weights).expanduser().exists():
        return Path(file_name).expanduser(), entry
    return Path(weights).expanduser(), None


@contextmanager
def translate_load_errors(weights: str, expected_content: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch, safetensors and the hub each raise their own types
        reason = summarize_error(error)
        if isinstance(error, UnpicklingError):  # whose message suggests an unsafe load
            reason = "it is not a file of tensors and plain data, and dac never executes code"
        remedy = (
            f"Pass {expected_content}"
            if Path(weights).exists()
            else "Check the name and the connection, or download the file and pass it as --weights"
        )
        raise ValueError(f"Cannot load the weights {weights}: {reason}. {remedy}.") from error


def compute_weights_fingerprint(model: nn.Module, excluded: Iterable[Tensor] = ()) -> str:
    """Hash a strided sample of every tensor, to identify a set of pretrained weights."""
    digest, skipped = hashlib.sha256(), set(excluded)
    for _, tensor in sorted(model.state_dict(keep_vars=True).items()):
        if tensor in skipped:
            continue
        sample = tensor.detach().flatten()[:: max(1, tensor.numel() // 256)]
        digest.update(sample.cpu().half().numpy().tobytes())
    return digest.hexdigest()
