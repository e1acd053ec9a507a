"""Validated options, from which the CLI makes its flags. This package does not import torch."""

from adapters_lib.runner.options.base import (
    AttackSteps,
    Count,
    Eps,
    HardwareOptions,
    ModelInputOptions,
    Norm,
    Options,
    Precision,
    Prompt,
    Seed,
    Source,
    Suite,
    TableOptions,
    UnitInterval,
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
    "AttackSteps",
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
    "RecipeOptions",
    "ReportOptions",
    "Requirement",
    "RunOptions",
    "Seed",
    "Source",
    "Suite",
    "TableOptions",
    "UnitInterval",
    "format_flag",
    "require_choice",
    "require_positive",
]
