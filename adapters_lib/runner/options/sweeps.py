"""Several values of an option in one training command, which trains a run for each."""

import math
import re
from collections.abc import Mapping
from itertools import product
from typing import Any, get_args, get_origin

from adapters_lib.runner.options.recipe_options import RecipeOptions

UNSWEPT_OPTIONS = ("out", "config")
_MAX_RUN_COUNT = 1000
_MAX_LABEL_LENGTH = 40


def takes_sequence(annotation: Any) -> bool:
    """Whether several values can be one setting of an option with this annotation."""
    return get_origin(annotation) is tuple or any(map(takes_sequence, get_args(annotation)))


def expand_sweep[Config: RecipeOptions](
    config_class: type[Config], arguments: Mapping[str, Any]
) -> list[Config] | None:
    """Return each run's options, with its own subdirectory of `out`. None means a single run."""
    arguments, fields = config_class.merge_config_file(arguments), config_class.model_fields

    def is_swept(name: str) -> bool:
        if name in UNSWEPT_OPTIONS or not isinstance(arguments.get(name), list | tuple | range):
            return False
        is_sequence = takes_sequence(fields[name].annotation)
        if name == "eps":  # a union has one for each norm
            is_sequence = isinstance(norm := arguments.get("norm"), list | tuple) and len(norm) > 1
        return not is_sequence or any(isinstance(v, list | tuple) for v in arguments[name])

    names = sorted(filter(is_swept, fields), key=lambda name: name == "seed")
    if not (axes := {name: arguments[name] for name in names}):
        return None
    if not 0 < math.prod(map(len, axes.values())) <= _MAX_RUN_COUNT:
        raise ValueError(f"The values of {', '.join(axes)} must give 1 to {_MAX_RUN_COUNT} runs.")
    for name, values in axes.items():
        if len({_format_label(name, value) for value in values}) < len(values):
            raise ValueError(f"{name} must have distinct values with distinct names, got {values}.")
    arguments.pop("config", None)
    variants = [arguments | dict(zip(axes, row, strict=True)) for row in product(*axes.values())]
    active = [config_class.drop_inactive(variant) for variant in variants]
    unused = set(arguments).difference(*active)  # kept, so that training refuses them
    configs = {}
    for variant, kept in zip(variants, active, strict=True):
        config = config_class.parse(kept | {name: variant[name] for name in unused})
        if (config.out.expanduser() / "run.json").exists():
            raise ValueError(f"{config.out} holds a single run. Use a new --out for several.")
        out = config.out / "-".join(_format_label(n, kept[n]) for n in axes if n in kept)
        configs[out] = config.model_copy(update={"out": out})  # a method with no seed runs once
    return list(configs.values())


def _format_label(name: str, value: Any) -> str:
    """Return the part of a directory's name for one value. A long path keeps its end."""
    text = f"{value:g}" if isinstance(value, float) else str(value)
    text = re.sub(r"[^\w.-]+", "_", text).strip("_")[-_MAX_LABEL_LENGTH:]
    return text if name in ("method", "preset") else f"{name}-{text}"
