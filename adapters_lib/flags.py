"""The flags of a command, made from its options and grouped for `--help`."""

import re
from argparse import ArgumentParser, BooleanOptionalAction
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin

from adapters_lib.runner.options import Options, RecipeOptions, format_flag
from adapters_lib.runner.options.sweeps import UNSWEPT_OPTIONS, takes_sequence
from adapters_lib.runner.results import format_eps

# In the order of --help. An option that no group lists is in "method".
_GROUPS = frozendict(
    common="data out model weights eps preset steps epochs seed",
    method="",
    attack="norm method attack attack_steps objective overshoot eps_ramp c_max",
    optimizer="batch_size optimizer lr schedule milestones warm_up weight_decay clip_norm average "
    "awp awp_gradient",
    images="class_names extra_data extra_ratio image_size resize mean std crop shift flip augment "
    "image_column label_column split_column",
    evaluation="validation_share suite attacks samples test_samples save save_examples",
    system="config device precision micro_batch replay save_every log_with",
)
_SWEEP_NOTE = " Several values of an option train one run each."


def parse_flags(
    command: str, options_class: type[Options], arguments: list[str], example: str
) -> dict[str, Any]:
    """Return the options that `arguments` set, as text for pydantic to validate, and "json"."""
    fields, is_recipe = options_class.model_fields, issubclass(options_class, RecipeOptions)
    positionals = options_class.positionals
    parser = ArgumentParser(
        f"dac {command}",
        " ".join(["%(prog)s", *map(str.upper, positionals), "[OPTIONS]"]),
        f"{options_class.__doc__}{_SWEEP_NOTE * is_recipe} For example: dac {command} {example}",
        allow_abbrev=False,
    )
    groups = {title: parser.add_argument_group(f"{title} options") for title in _GROUPS}
    titles = {name: title for title, names in _GROUPS.items() for name in names.split()}
    for name in positionals:
        parser.add_argument(
            name,
            nargs="*" if takes_sequence(fields[name].annotation) else "?",
            help=fields[name].description,
        )
    for name in [
        n for n in dict.fromkeys([*titles, *fields]) if n in fields and n not in positionals
    ]:
        flags = [format_flag(name), *["--test-samples"] * (name == "samples")]
        settings = _describe_flag(options_class, name, is_recipe and name not in UNSWEPT_OPTIONS)
        groups[titles.get(name, "method")].add_argument(*flags, dest=name, **settings)
    groups["system"].add_argument(
        "--json", action="store_true", help="Print only the result, as JSON."
    )

    words = [re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), word) for word in arguments]
    parsed, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        nearest = get_close_matches(unknown[0], [*map(format_flag, fields)], 1, cutoff=0)[0]
        raise ValueError(f"dac {command} has no option {unknown[0]!r}. Did you mean {nearest}?")
    values = {name: value for name, value in vars(parsed).items() if value is not None}
    for name in fields.keys() & values.keys() - {*positionals}:
        is_scalar = name == "eps" or not takes_sequence(fields[name].annotation)
        if is_scalar and isinstance(values[name], list) and len(values[name]) <= 1:
            values[name] = values[name][0] if values[name] else True
    return values


def _describe_flag(options_class: type[Options], name: str, is_swept: bool) -> dict[str, Any]:
    field = options_class.model_fields[name]
    default = "" if field.is_required() else format_option_value(options_class, name)
    hint = " Required." if field.is_required() else default and f" Default: {default}."
    settings: dict[str, Any] = {"help": f"{field.description}{hint}".replace("%", "%%")}
    if bool in (field.annotation, *get_args(field.annotation)):
        return settings | {"action": _BooleanAction if is_swept else BooleanOptionalAction}
    if len(choices := list_choices(field.annotation)) > 1:
        settings["help"] += f" Takes {', '.join(choices)}."
    is_sequence = name != "eps" and takes_sequence(field.annotation)
    nargs = "*" if is_sequence else "+" if is_swept or takes_sequence(field.annotation) else None
    return {"metavar": "X", "nargs": nargs} | settings


class _BooleanAction(BooleanOptionalAction):
    """`--flip` and `--no-flip`, and `--flip true false` for a sweep."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.nargs, self.metavar = "*", "X"

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        setattr(namespace, self.dest, ["false", *values] if flag.startswith("--no-") else values)


def format_option_value(options_class: type[Options], name: str, value: Any = None) -> str:
    """Format `value`, or the default of option `name`, in command-line syntax."""
    value = options_class.model_fields[name].default if value is None else value
    if name in options_class.inherited_from_run:
        return "the run's"
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return "" if value is None else format_eps(value) if name == "eps" else str(value)


def list_choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return list(dict.fromkeys(*list_choices(part) for part in get_args(annotation)))
