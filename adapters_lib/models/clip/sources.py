"""Resolving `--model` and `--weights` to the arguments of `open_clip.create_model`."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import open_clip
from huggingface_hub import hf_hub_download

from adapters_lib.runner.storage import resolve_weights_path

DEFAULT_MODEL, DEFAULT_WEIGHTS = "ViT-B-32", "openai"
HUB_PREFIX, DIRECTORY_PREFIX = "hf-hub:", "local-dir:"
_QUICK_GELU_SUFFIX, _GELU_SUFFIX = "-quickgelu", "-gelu"
_CONFIG_FILE = "open_clip_config.json"
_PREPROCESS_KEYS = "mean", "std", "interpolation", "resize_mode"


@dataclass(frozen=True)
class ModelSource:
    """An open_clip model name, and where its weights are.

    Attributes:
        weights: A tag, a hub name or, if `is_local`, the path of a file or directory.
        quick_gelu: Whether to override the architecture's activation with OpenAI's.
        preprocess: Preprocessing settings that override open_clip's defaults.
    """

    name: str
    weights: str
    is_local: bool = False
    quick_gelu: bool = False
    preprocess: dict[str, Any] = field(default_factory=dict)


def is_open_clip_name(model: str) -> bool:
    """Whether `model` names an architecture of open_clip, or a repository in its format alone."""
    if model.startswith(HUB_PREFIX):
        with suppress(OSError):
            return bool(hf_hub_download(model.removeprefix(HUB_PREFIX), _CONFIG_FILE))
    path = Path(model.removeprefix(DIRECTORY_PREFIX), _CONFIG_FILE).expanduser()
    return path.is_file() or _normalize_model_name(model) in open_clip.list_models()


def is_transformers_name(model: str) -> bool:
    if (path := Path(model).expanduser()).is_dir():
        return (path / "config.json").is_file() and not (path / _CONFIG_FILE).is_file()
    is_id = re.fullmatch(r"[\w.-]+/[\w.-]+", model) and not path.exists()
    return bool(is_id) and _normalize_model_name(model) not in open_clip.list_models()


def resolve_options(options: Any) -> dict[str, str]:
    """Return the values of `model` and `weights` for run.json, from a recipe's `options`."""
    names = (
        getattr(options, n) if n in options.model_fields_set else None for n in ("model", "weights")
    )
    return dict(zip(("model", "weights"), resolve_names(*names), strict=True))


def resolve_names(given_model: str | None, given_weights: str | None) -> tuple[str, str]:
    """Return (model, weights), with the defaults for those that are None."""
    model, weights = given_model or DEFAULT_MODEL, given_weights or DEFAULT_WEIGHTS
    given = {*filter(None, (given_model, given_weights))}
    complete = [value for value in given if value.startswith((HUB_PREFIX, DIRECTORY_PREFIX))]
    complete += filter(is_transformers_name, [model])
    if Path(model, _CONFIG_FILE).expanduser().is_file():
        complete = [DIRECTORY_PREFIX + model]
    if complete:
        if len(given) > 1:
            raise ValueError(
                f"{complete[0]} names both an architecture and its weights. "
                "Pass only one of --model and --weights."
            )
        model, weights = complete[0], complete[0].removeprefix(DIRECTORY_PREFIX)
    elif not given_weights:
        tags = open_clip.list_pretrained_tags_by_model(_normalize_model_name(model))
        weights = tags[0] if len(tags) == 1 else weights
    is_tag = bool(_get_tag_config(model, weights))
    return model, resolve_weights_path(weights, is_registered_name=is_tag)


def find_source(model: str, weights: str, moved_weights: str | None = None) -> ModelSource:
    """`moved_weights` is a copy of `weights`. A tag's settings apply to a file of its weights."""
    name, tag = _normalize_model_name(model), _get_tag_config(model, weights)
    if tag and moved_weights and Path(moved_weights).is_file():
        return ModelSource(name, moved_weights, True, _uses_quick_gelu(tag), _get_preprocess(tag))
    if moved_weights:
        return find_source(model, moved_weights.removeprefix(DIRECTORY_PREFIX))
    if tag:
        return ModelSource(name, weights, quick_gelu=_uses_quick_gelu(tag))
    if weights.startswith(HUB_PREFIX):
        return ModelSource(weights, weights)
    if (path := Path(weights)).is_dir():
        if not (path / _CONFIG_FILE).is_file():
            raise ValueError(f"{path} has no open_clip_config.json. Pass the weights file itself.")
        return ModelSource(f"{DIRECTORY_PREFIX}{path}", weights, is_local=True)
    if model.startswith((HUB_PREFIX, DIRECTORY_PREFIX)):
        raise ValueError(f"{weights} is not a directory with open_clip_config.json, as {model} is.")
    return _find_file_source(model, path)


def _find_file_source(model: str, path: Path) -> ModelSource:
    name, names = _normalize_model_name(model), open_clip.list_models()
    if name not in names:
        nearest = get_close_matches(name, names, 1, cutoff=0)[0]
        raise ValueError(f"open_clip has no model {model!r}. Did you mean {nearest!r}?")
    tags = open_clip.list_pretrained_tags_by_model(name)
    if not path.is_file():
        raise ValueError(
            f"--weights {str(path)!r} is not a file, or a tag of {name}. "
            f"Its tags: {', '.join(tags) or 'none'}."
        )
    # The file does not record its activation, and loading with the wrong one raises no error.
    if name + _QUICK_GELU_SUFFIX in names and not model.endswith(_GELU_SUFFIX):
        raise ValueError(
            f"{path.name} does not say which activation it needs. Pass "
            f"--model {name}{_QUICK_GELU_SUFFIX} for OpenAI's weights or ones tuned from them, "
            f"and --model {name}{_GELU_SUFFIX} for LAION's."
        )
    # Nor its preprocessing. Use the settings that all published weights of the architecture share.
    first, *others = [_get_preprocess(_get_tag_config(name, tag)) for tag in tags] or [{}]
    shared = {key: value for key, value in first.items() if all(o[key] == value for o in others)}
    return ModelSource(name, str(path), is_local=True, preprocess=shared)


def _normalize_model_name(model: str) -> str:
    return model.replace("/", "-").removesuffix(_GELU_SUFFIX)


def _get_tag_config(model: str, tag: str) -> dict[str, Any]:
    return dict(open_clip.get_pretrained_cfg(_normalize_model_name(model), tag))


def _uses_quick_gelu(tag_config: dict[str, Any]) -> bool:
    return bool(tag_config.get("quick_gelu"))


def _get_preprocess(tag_config: dict[str, Any]) -> dict[str, Any]:
    return {key: tag_config.get(key) for key in _PREPROCESS_KEYS}
