"""Run directories, checkpoints and weights on disk."""

from adapters_lib.runner.storage.checkpoints import Checkpoint, History
from adapters_lib.runner.storage.formats import FORMAT_VERSION
from adapters_lib.runner.storage.onnx_export import export_onnx, require_onnx
from adapters_lib.runner.storage.pretrained import (
    compute_weights_fingerprint,
    resolve_weights_path,
    split_weights_entry,
    translate_load_errors,
)
from adapters_lib.runner.storage.runs import Manifest, Run, acquire_run, lock_directory
from adapters_lib.runner.storage.tensors import (
    copy_tensors,
    get_trainable_state,
    load_tensors,
    read_safetensors,
    restore_trainable_state,
    save_tensors,
)

__all__ = [
    "FORMAT_VERSION",
    "Checkpoint",
    "History",
    "Manifest",
    "Run",
    "acquire_run",
    "compute_weights_fingerprint",
    "copy_tensors",
    "export_onnx",
    "get_trainable_state",
    "load_tensors",
    "lock_directory",
    "read_safetensors",
    "require_onnx",
    "resolve_weights_path",
    "restore_trainable_state",
    "save_tensors",
    "split_weights_entry",
    "translate_load_errors",
]
