"""Validated options, from which the CLI makes its flags. This package does not import torch."""

from adapters_lib.runner.options.base import (
    AttackSteps,
    Count,
    Eps,
    HardwareOptions,
    ModelInputOptions,
    Options,
    Precision,
    Prompt,
    Seed,
    Source,
    Suite,
    TableOptions,
    UnitInterval,
)
from adapters_lib.runner.options.budgets import (
    SMALL_IMAGE_SIZE,
    BudgetOptions,
    Norm,
    Radii,
    check_budget,
    get_default_eps,
)
from adapters_lib.runner.options.commands import (
    EvaluateOptions,
    ExportOptions,
    LoadOptions,
    PredictOptions,
    ReportOptions,
    RunOptions,
)
from adapters_lib.runner.options.recipe_options import Presets, RecipeOptions
from adapters_lib.runner.options.requirements import (
    Requirement,
    format_flag,
    require_choice,
    require_positive,
)

__all__ = [
    "SMALL_IMAGE_SIZE",
    "AttackSteps",
    "BudgetOptions",
    "Count",
    "Eps",
    "EvaluateOptions",
    "ExportOptions",
    "HardwareOptions",
    "LoadOptions",
    "ModelInputOptions",
    "Norm",
    "Options",
    "Precision",
    "PredictOptions",
    "Presets",
    "Prompt",
    "Radii",
    "RecipeOptions",
    "ReportOptions",
    "Requirement",
    "RunOptions",
    "Seed",
    "Source",
    "Suite",
    "TableOptions",
    "UnitInterval",
    "check_budget",
    "format_flag",
    "get_default_eps",
    "require_choice",
    "require_positive",
]
