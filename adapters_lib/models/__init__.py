"""Models of timm, transformers, open_clip and the user. Each one's library loads and saves it."""

from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from adapters_lib.models.base import ModelSource
from adapters_lib.models.functions import FunctionSource, is_function_name
from adapters_lib.runner import files, storage
lazy from adapters_lib.models import hugging_face, timm_models

__all__ = ["FunctionSource", "ModelSource", "create_source", "find_source", "resolve_name"]


def resolve_name(model: str) -> str:
    path = Path(model).expanduser()
    return str(path.resolve()) if (path / "config.json").is_file() else model


def find_source(model: Any) -> ModelSource:
    """Return the source of `model`, which the user passed. Never pass a name read from a run."""
    if callable(model) or is_function_name(str(model)):
        return FunctionSource(model)
    name = resolve_name(str(model))
    if (config_path := Path(name, "config.json")).is_file():
        prefix = "local-dir:"
    elif timm_models.is_timm_name(name):
        return create_source("timm", name)
    elif Path(name).exists():
        raise ValueError(
            f"--model {name} is not a directory with a config.json. For a file of weights, pass "
            "its architecture as --model and the file as --weights."
        )
    elif "/" not in name:
        raise ValueError(
            f"timm has no model {name!r}. Did you mean {timm_models.find_nearest_name(name)}? "
            "--model also takes a Hugging Face id or directory, or module:function."
        )
    else:
        with storage.translate_load_errors(name, "a directory with a config.json"):
            prefix, config_path = "hf-hub:", Path(hf_hub_download(name, "config.json"))
    if "architecture" in files.read_json(config_path):  # transformers writes "architectures"
        return create_source("timm", prefix + name)
    return create_source("transformers", name)


def create_source(library: str, name: str) -> ModelSource:
    if library == "timm":
        return timm_models.TimmSource(name)
    return hugging_face.TransformersSource(name)
