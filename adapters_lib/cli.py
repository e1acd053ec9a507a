"""The `dac` command. Parsing and validating its flags does not import torch."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any
lazy from importlib.metadata import version

from adapters_lib.demo.config import DemoConfig
from adapters_lib.flags import parse_flags
from adapters_lib.registry import RECIPE_COMMANDS, RECIPES
from adapters_lib.reports import text
from adapters_lib.runner.files import to_json
from adapters_lib.runner.options import (
    EvaluateOptions,
    ExportOptions,
    PredictOptions,
    RecipeOptions,
    ReportOptions,
)
from adapters_lib.runner.options.sweeps import expand_sweep
from adapters_lib.runner.recipe import Command
from adapters_lib.runner.terminal import escape_lines
lazy from adapters_lib import api
lazy from adapters_lib.demo.comparison import run_demo
lazy from adapters_lib.operations.reporting import Runs
lazy from adapters_lib.runner.hardware import configure_allocator

# The lambdas defer the lazy imports until a command runs.
COMMANDS: frozendict[str, Command[Any]] = frozendict(
    {
        "demo": Command(DemoConfig, lambda config: run_demo(config)),
        **RECIPE_COMMANDS,
        "evaluate": Command(EvaluateOptions, lambda options: api.evaluate(**dict(options))),
        "predict": Command(PredictOptions, lambda options: api.predict(**dict(options))),
        "export": Command(ExportOptions, lambda options: api.export(**dict(options))),
        "report": Command(ReportOptions, lambda options: api.report(**dict(options))),
    }
)
_TRAINING_EXAMPLE = "--data photos --out runs/mine"
_EXAMPLES = frozendict(
    {
        "demo": "--steps 400",
        "train": f"--model resnet18.tv_in1k {_TRAINING_EXAMPLE}",
        "encoder train": f"--model facebook/dinov2-small {_TRAINING_EXAMPLE}",
        "d3 recalibrate": "runs/mine --data new-photos --out runs/new",
        "evaluate": "runs/mine --norm l2 --eps 0.5",
        "predict": "runs/mine photo.jpg",
        "export": "runs/mine --onnx",
        "report": "runs/mine runs/other --out table.md",
    }
)
_USAGE = "Adversarial training that is cheap, stable and honestly measured.\n\nusage:"


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    name = _find_command_name(arguments)
    flags, example = arguments[len(name.split()) :], _EXAMPLES.get(name, _TRAINING_EXAMPLE)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names that stdout cannot encode
    try:
        values = parse_flags(name, COMMANDS[name].options_class, flags, example)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run_command(COMMANDS[name], values, values.pop("json"))
    except (ValueError, OSError) as error:
        sys.exit(escape_lines(f"dac: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)


def _run_command(command: Command[Any], values: dict[str, Any], as_json: bool) -> None:
    options_class, sweep = command.options_class, None
    if issubclass(options_class, RecipeOptions):
        sweep = expand_sweep(options_class, values)
    # Invalid options fail here, before torch is imported.
    options = sweep[0] if sweep else options_class.from_arguments(values)
    for checked in [options, *(sweep or [])[1:]]:
        checked.check_before_loading()
    configure_allocator()
    if isinstance(options, DemoConfig):  # it prints its own table and progress
        return run_demo(options, as_json)
    result = Runs(map(command.function, sweep)) if sweep else command.function(options)
    if os.environ.get("RANK", "0") == "0":
        print(to_json(text.to_json_data(result)) if as_json else text.format_result(result))


def _find_command_name(arguments: list[str]) -> str:
    for name in COMMANDS:
        if arguments[: len(name.split())] == name.split():
            return name
    if arguments == ["--version"]:
        print(f"dac {version('dac-curriculum')}")
        sys.exit(0)
    lines = (f"  dac {name:<16}{cls.__doc__}" for name, (cls, _) in COMMANDS.items())
    usage = "\n".join([_USAGE, *lines, "\nEach command lists its options with --help."])
    if {"-h", "--help"} & set(arguments) or not arguments:
        print(usage)
        sys.exit(0)
    unknown = " ".join(arguments[: 2 if arguments[0] in RECIPES else 1])
    nearest = get_close_matches(unknown, COMMANDS, 1, cutoff=0)[0]
    sys.exit(f"dac: There is no command {unknown!r}. Did you mean {nearest!r}?\n\n{usage}")


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(escape_lines(f"Warning: {message}"), file=sys.stderr)
