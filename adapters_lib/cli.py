"""The `dac` command. Parsing and validating its flags does not import torch."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from types import GenericAlias
from typing import Annotated, Any, get_args

import tyro
from pydantic import SkipValidation, create_model

from adapters_lib.demo.config import DemoConfig
from adapters_lib.registry import RECIPE_COMMANDS, RECIPES
from adapters_lib.reports import text
from adapters_lib.runner.files import to_json
from adapters_lib.runner.options import (
    EvaluateOptions,
    ExportOptions,
    Options,
    PredictOptions,
    RecipeOptions,
    ReportOptions,
)
from adapters_lib.runner.options.sweeps import SWEEP_OPTIONS, expand_sweep
from adapters_lib.runner.recipe import Command
from adapters_lib.runner.results import format_eps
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
_FLAG_ALIASES = frozendict(samples=("--test-samples",))  # its name in the training commands
_USAGE = "Adversarial training that is cheap, stable and honestly measured.\n\nusage:"


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    name = _find_command_name(arguments)
    flags = tyro.cli(
        _build_flag_model(COMMANDS[name].options_class),
        prog=f"dac {name}",
        args=arguments[len(name.split()) :],
        config=(tyro.conf.DisallowNone,),
    )
    fields = type(flags).model_fields
    values = {key: value for key, value in flags if value is not fields[key].default}
    as_json = values.pop("as_json", False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names that stdout cannot encode
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run_command(COMMANDS[name], values, as_json)
    except (ValueError, OSError) as error:
        sys.exit(escape_lines(f"dac: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)


def _run_command(command: Command[Any], values: dict[str, Any], as_json: bool) -> None:
    options_class, sweep = command.options_class, None
    if issubclass(options_class, RecipeOptions):
        values |= {n: values[n][0] for n in SWEEP_OPTIONS if len(values.get(n, ())) == 1}
        sweep = expand_sweep(options_class, values)
    # Invalid options fail here, before torch is imported.
    options = sweep[0] if sweep else options_class.from_arguments(values)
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
    lines = (f"  dac {name:<16}{cls.__doc__}" for name, (cls, _) in COMMANDS.items())
    usage = "\n".join([_USAGE, *lines, "\nEach command lists its options with --help."])
    if {"-h", "--help"} & set(arguments) or not arguments:
        print(usage)
        sys.exit(0)
    unknown = " ".join(arguments[: 2 if arguments[0] in RECIPES else 1])
    nearest = get_close_matches(unknown, COMMANDS, 1, cutoff=0)[0]
    sys.exit(f"dac: There is no command {unknown!r}. Did you mean {nearest!r}?\n\n{usage}")


def _build_flag_model(options_class: type[Options]) -> Any:
    """Copy `options_class` with None for each default, so that only explicit flags are set."""
    fields: dict[str, Any] = {}
    for name, field in options_class.model_fields.items():
        annotation: Any = field.annotation
        markers = [m for m in field.metadata if type(m).__module__.startswith("tyro")]
        default = None if field.is_required() else format_option_value(options_class, name)
        hint = "(required)" if default is None else default and f"(default: {default})"
        description = field.description
        if issubclass(options_class, RecipeOptions) and name in SWEEP_OPTIONS:
            annotation = GenericAlias(tuple, (annotation, ...))
            description = f"{description} Several values train one run each."
        aliases = _FLAG_ALIASES.get(name)
        argument = tyro.conf.arg(help=description, help_behavior_hint=hint, aliases=aliases)
        if tyro.conf.Positional in markers:
            fields[name] = (
                Annotated[annotation, argument, *markers],
                ... if field.is_required() else None,
            )
        elif annotation is bool and field.default is False:
            fields[name] = Annotated[bool, argument, tyro.conf.FlagCreatePairsOff], False
        else:
            annotation = Annotated[annotation, *markers] if markers else annotation
            optional = annotation if type(None) in get_args(annotation) else annotation | None
            # `options_class` validates the value, with a clearer message than tyro's.
            fields[name] = Annotated[optional, argument, SkipValidation], None
    argument = tyro.conf.arg(name="json", help="Print the result as JSON, and nothing else.")
    fields["as_json"] = Annotated[bool, argument, tyro.conf.FlagCreatePairsOff], False
    return create_model(options_class.__name__, __doc__=options_class.__doc__, **fields)


def format_option_value(options_class: type[Options], name: str, value: Any = None) -> str:
    """Format `value`, or the default of option `name`, in command-line syntax."""
    value = options_class.model_fields[name].default if value is None else value
    if name in options_class.inherited_from_run:
        return "the run's"
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return "" if value is None else format_eps(value) if name == "eps" else str(value)


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(escape_lines(f"Warning: {message}"), file=sys.stderr)
