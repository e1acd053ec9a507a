"""The registered recipes. The CLI and the API dispatch through `RECIPES`: add a new one there."""

from dataclasses import replace
from typing import Any

from adapters_lib.classifier.recipe import CLASSIFIER_RECIPE
from adapters_lib.clip_lora.recipe import CLIP_RECIPE
from adapters_lib.d3.recipe import D3_RECIPE
from adapters_lib.encoder.recipe import ENCODER_RECIPE
from adapters_lib.runner.recipe import Command, Recipe
lazy from adapters_lib.runner.storage import Run

RECIPES = frozendict(
    (recipe.config_class.kind, recipe)
    for recipe in (CLASSIFIER_RECIPE, CLIP_RECIPE, ENCODER_RECIPE, D3_RECIPE)
)

RECIPE_COMMANDS: frozendict[str, Command[Run]] = frozendict(
    (f"{kind} {name}" if recipe.has_command_prefix else name, command)
    for kind, recipe in RECIPES.items()
    for name, command in {
        "train": Command(recipe.config_class, recipe.train),
        **recipe.extra_commands,
    }.items()
)


def get_recipe(run: Run, model: Any = None) -> Recipe:
    """Validate the run's options, and return its recipe, whose `load` uses any `model` passed."""
    if (kind := run.manifest.kind) not in RECIPES:
        raise ValueError(f"{run.folder} has kind {kind!r}, not one of {[*RECIPES]}. Upgrade dac.")
    recipe = RECIPES[kind]
    run.check_config(recipe.config_class)
    if model is None:
        return recipe
    if recipe.bind_model is None:
        raise ValueError(f"--model has no effect on {run.folder}, which is a {kind} run.")
    return replace(recipe, load=recipe.bind_model(model))
