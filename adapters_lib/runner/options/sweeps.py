"""Several values of `seed` or `method` in one training command."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from adapters_lib.runner.options.recipe_options import RecipeOptions

SWEEP_OPTIONS = ("method", "seed")
_MAX_RUN_COUNT = 100


def expand_sweep[Config: RecipeOptions](
    config_class: type[Config], arguments: Mapping[str, Any]
) -> list[Config] | None:
    """Return each run's options, with its own subdirectory of `out`. None means a single run."""
    arguments = config_class.merge_config_file(arguments)
    axes = {n: v for n in SWEEP_OPTIONS if isinstance(v := arguments.get(n), list | tuple | range)}
    if not axes:
        return None
    for name, values in axes.items():
        if not 0 < len(values) <= _MAX_RUN_COUNT or len({*map(str, values)}) < len(values):
            raise ValueError(
                f"{name} must have 1 to {_MAX_RUN_COUNT} distinct values, got {values}."
            )
    arguments.pop("config", None)
    variants = [arguments | dict(zip(axes, row, strict=True)) for row in product(*axes.values())]
    active = [config_class.drop_inactive(variant) for variant in variants]
    unused = set(arguments).difference(*active)  # kept, so that training refuses them
    configs = {}
    for variant, kept in zip(variants, active, strict=True):
        config = config_class.parse(kept | {name: variant[name] for name in unused})
        if (config.out.expanduser() / "run.json").exists():
            raise ValueError(f"{config.out} holds a single run. Use a new --out for several.")
        parts = (f"seed-{config.seed}" if n == "seed" else kept[n] for n in axes if n in kept)
        out = config.out / "-".join(parts)
        configs[out] = config.model_copy(update={"out": out})  # a method with no seed runs once
    return list(configs.values())
