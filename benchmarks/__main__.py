"""`python -m benchmarks NAME --options` runs one benchmark. Without NAME it runs the suite."""

import sys
from typing import Any

import tyro

from adapters_lib.runner.hardware import configure_allocator
from benchmarks.comparisons import (
    accelerator,
    clip_accuracy,
    clip_training,
    commands,
    d3_rules,
    encoder,
    evaluation,
    paper_tables,
    recipe,
    scaling,
    speed,
    steps,
    training,
)
from benchmarks.defaults.command import DefaultsComparison
from benchmarks.gpu import GpuSuite
from benchmarks.suite import Suite

COMMANDS: dict[str, Any] = {
    "suite": Suite,
    "gpu": GpuSuite,
    "steps": steps.StepSpeed,
    "defaults": DefaultsComparison,
    "recipe": recipe.RecipeComparison,
    "training": training.AttackComparison,
    "selection": training.SelectionComparison,
    "paper-mode": training.PaperModeComparison,
    "evaluation": evaluation.EvaluationComparison,
    "attack": speed.AttackSpeed,
    "accelerator": accelerator.AcceleratorSpeed,
    "clip-step": speed.ClipStepSpeed,
    "d3": speed.D3InferenceSpeed,
    "clip": clip_training.ClipTrainingComparison,
    "encoder": encoder.EncoderComparison,
    "scaling": scaling.ScalingBenchmark,
    "commands": commands.CommandBenchmark,
    "d3-rules": d3_rules.D3RuleComparison,
    "clip-accuracy": clip_accuracy.ClipAccuracy,
    "clip-transfer": clip_accuracy.ClipTransfer,
    "clip-matched-eps": clip_accuracy.ClipMatchedEps,
    "clip-tables": paper_tables.ClipTables,
    "d3-tables": paper_tables.D3Tables,
}


def main(arguments: list[str]) -> None:
    if not arguments or (arguments[0].startswith("--") and arguments[0] != "--help"):
        arguments = ["suite", *arguments]
    try:
        print(tyro.extras.subcommand_cli_from_dict(COMMANDS, args=arguments).run())
    except ValueError as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    configure_allocator()
    main(sys.argv[1:])
