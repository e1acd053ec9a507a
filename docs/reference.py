"""Writes api.md, options.md and the stub of adapters_lib from the source. Run `make docs`."""

import inspect
import re
import textwrap
from annotationlib import Format, get_annotations
from enum import Enum
from inspect import Parameter
from pathlib import Path
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

from adapters_lib import api as functions
from adapters_lib.cli import COMMANDS
from adapters_lib.d3.detection.detector import Verdict
from adapters_lib.d3.model.system import D3
from adapters_lib.flags import format_option_value, list_choices
from adapters_lib.runner.options import Requirement, format_flag
from adapters_lib.runner.options.sweeps import UNSWEPT_OPTIONS
from adapters_lib.runner.results import format_eps
from adapters_lib.runner.storage import Run
from dac.evaluation.examples import Examples

NOTE = "`make docs` writes this page from the source."
STUB_HEADER = """# Written by `make docs`, from api.py and the options. Edit those, not this file.
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from adapters_lib.api import Images, Model, StrPath
from adapters_lib.runner.recipe import Classifier as Classifier
from adapters_lib.runner.storage import Run as Run
"""

# The public API: each name, with the members that the page documents.
PUBLIC_API = {
    "dac.Curriculum": "__call__ perturb threshold step state_dict load_state_dict",
    "dac.PGD": "__call__ perturb",
    "dac.tasks.Task": "prepare_target compute_output compute_loss compute_score "
    "compute_chance_loss",
    "dac.tasks": "Classification MultiLabel Segmentation TokenClassification CausalLM Regression "
    "Embedding ModelLoss call_model",
    "dac.Rerun": "",
    "dac.Threat": "project steepest radius diameter unmoved to_pixels to_inputs representable",
    "dac.Potency": "advance plan_steps select_runs",
    "dac.Batch": "moved ascend with_random_start aimed task inputs eps fooled output logits "
    "gradient direction predict as_received",
    "dac.Outcome": "summary",
    "dac.Stop": "",
    "dac.rules.DefaultRule": "",
    "dac.rules.PaperRule": "",
    "dac.rules.Rule": "create_policy update_state state_dict load_state_dict",
    "dac.rules.StoppingPolicy": "select_stopped get_statistics",
    "dac.rules.AttackConfig": "",
    "dac.rules.StopDecision": "",
    "dac.rules.EpsScheduler": "get_scale measure update_state",
    "dac.rules.AdaptiveEps": "",
    "dac.rules.OvershootEps": "",
    "dac.rules.ScheduledEps": "",
    "dac.criteria": "FOSC margin misclassified",
    "dac.schedules": "constant linear cosine inverse_sqrt ramp",
    "dac.losses": "cross_entropy stock_cross_entropy margin",
    "dac.objectives": "adversarial_ce trades mart cosine_consistency",
    "dac.evaluate": "",
    "dac.robustness_curve": "",
    "dac.Evaluation": "clean_interval robust_interval to_dict save",
    "dac.Curve": "",
    "dac.Muon": "",
    "dac.WeightAverage": "apply applied",
    "dac.WeightPerturbation": "update_direction",
    "dac.run_attack": "",
    "dac.frozen": "",
    "dac.fork_rng": "",
    "dac.count_passes": "",
    "dac.extract_logits": "",
    "adapters_lib.train_classifier": "",
    "adapters_lib.train_clip": "",
    "adapters_lib.train_encoder": "",
    "adapters_lib.train_d3": "",
    "adapters_lib.recalibrate": "",
    "adapters_lib.load": "",
    "adapters_lib.Classifier": "",
    "adapters_lib.evaluate": "",
    "adapters_lib.predict": "",
    "adapters_lib.export": "",
    "adapters_lib.report": "",
}
RETURNED_TYPES = {
    Examples: "plot save",
    Run: "metrics evaluations history images",
    D3: "inspect logits",
    Verdict: "",
}


def format_api() -> str:
    lines = ["# API reference", f"{NOTE} The packages carry their type annotations."]
    objects = {name: (resolve_name(name), members) for name, members in PUBLIC_API.items()}
    objects |= {kind.__name__: (kind, members) for kind, members in RETURNED_TYPES.items()}
    for name, (item, members) in objects.items():
        signature = _format_signature(name.rpartition(".")[2], item)
        lines += [f"## {name}", signature and f"```py\n{signature}\n```", _format_docstring(item)]
        for member_name in members.split():
            member = inspect.getattr_static(item, member_name)
            signature = _format_signature(member_name, member) or member_name
            lines.append(f"**`{' '.join(signature.split())}`** {_format_docstring(member)}")
    return "\n\n".join(filter(None, lines)) + "\n"


def format_options() -> str:
    """Describe each option under the first command that has it, and list it under the others."""
    lines = ["# Options", f"{NOTE} The `cpu` preset's defaults are in parentheses."]
    described = set[tuple[str, str | None]]()
    for command, (model, _) in COMMANDS.items():
        new, repeated = [], []
        for name, field in model.model_fields.items():
            flag = name.upper() if name in model.positionals else format_flag(name)
            default = "required" if field.is_required() else format_option_value(model, name)
            choices = "|".join(values) if (values := list_choices(field.annotation))[1:] else ""
            text = f"`{f'{flag} {choices}'.strip()}`{default and f' ({default})'}"
            if (name, field.description) in described:
                repeated.append(text)
            else:
                requirements = [str(r) for r in field.metadata if isinstance(r, Requirement)]
                condition = f" Requires {' and '.join(requirements)}." * bool(requirements)
                new.append(f"- {text}: {field.description}{condition}")
            described.add((name, field.description))
        lines += [f"## dac {command}", str(model.__doc__), "\n".join(new)]
        lines += [f"It also takes these, as above: {', '.join(repeated)}."] * bool(repeated)
        for preset, changes in getattr(model, "presets", {}).items():
            settings = (f"{n}={format_option_value(model, n, v)}" for n, v in changes.items())
            lines.append(f"Preset `{preset}` sets {', '.join(settings)}.")
    return "\n\n".join(filter(None, lines)) + "\n"


def format_stub() -> str:
    """Return the stub from which editors and type checkers read each function's options."""
    lines = [STUB_HEADER]
    for name in (key.partition(".")[2] for key in PUBLIC_API if key.startswith("adapters_lib.")):
        if not inspect.isfunction(function := getattr(functions, name)):
            continue
        signature = inspect.signature(function, annotation_format=Format.STRING)
        variants, docstring = [signature], f'"""{inspect.getdoc(function)}\n"""'
        if signature.return_annotation == "Run | list[Run]":
            single = [
                p.replace(annotation="float | str | tuple[float | str, ...] | None")
                if n == "eps"
                else p
                for n, p in signature.parameters.items()
            ]
            swept = [
                p
                if n in UNSWEPT_OPTIONS
                else p.replace(annotation=f"{p.annotation} | Sequence[Any]")
                for n, p in signature.parameters.items()
            ]
            variants = [
                inspect.Signature(single, return_annotation="Run"),
                inspect.Signature(swept, return_annotation="list[Run]"),
            ]
        for variant in variants:
            parameters, kinds = [], [p.kind for p in variant.parameters.values()]
            for p in variant.parameters.values():
                default = "" if p.default is p.empty else " = ..."
                parameters.append(f"{p.name}: {p.annotation}{default}")
            parameters.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
            lines += ["@overload"] * (len(variants) > 1)
            lines += [f"def {name}(", *(f"    {text}," for text in parameters)]
            lines += [f") -> {variant.return_annotation}:", textwrap.indent(docstring, "    "), ""]
            docstring = '"""With a list of values for an option, return a run for each."""'
    return "\n".join(lines)


def _strip_options(item: Any) -> Any:
    """Return a function as its source has it, since options.md lists the options."""
    if "__signature__" not in getattr(item, "__dict__", ()):
        return item
    plain = FunctionType(item.__code__, item.__globals__, argdefs=item.__defaults__)
    plain.__kwdefaults__ = item.__kwdefaults__
    return plain


def _format_docstring(item: Any) -> str:
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(_strip_options(item).__doc__ or ""))
    text = re.sub(r"\n {4}(\w+):", r"\n- `\1`:", text)
    return re.sub(r"(>>> .*)", r"```pycon\n\1\n```", text, flags=re.DOTALL)


def _format_signature(name: str, item: Any) -> str:
    """Return how `item` is called or, for a class that takes no arguments, its attributes."""
    if not callable(item):
        return ""
    if inspect.isclass(item) and issubclass(item, Enum):
        return ", ".join(item.__members__)
    signature = inspect.signature(_strip_options(item), annotation_format=Format.STRING)
    parameters = [p for p in signature.parameters.values() if not p.name.startswith(("_", "self"))]
    if getattr(item, "_is_protocol", False) or (inspect.isclass(item) and not parameters):
        attributes = get_annotations(item, format=Format.STRING)
        return textwrap.fill(
            ", ".join(_format_parameter(n, vars(item).get(n, Parameter.empty)) for n in attributes),
            100,
        )
    words: list[str] = []
    for p in parameters:
        words += ["*"] * (p.kind == p.KEYWORD_ONLY and not any(w.startswith("*") for w in words))
        prefix = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(p.kind.name, "")
        words.append(_format_parameter(prefix + p.name, p.default))
    return textwrap.fill(f"{name}({', '.join(words)})", 100, subsequent_indent="    ")


def _format_parameter(name: str, default: Any) -> str:
    if default is Parameter.empty:
        return name
    if name == "eps" and isinstance(default, float):
        return f"{name}={format_eps(default)}"
    text = getattr(default, "__name__", repr(default))
    return f"{name}={'...' if text.startswith('<') else text}"


PAGES = {
    "docs/api.md": format_api,
    "docs/options.md": format_options,
    "adapters_lib/__init__.pyi": format_stub,
}

if __name__ == "__main__":
    root = Path(__file__).parents[1]
    for path, format_page in PAGES.items():
        (root / path).write_text(format_page(), encoding="utf-8")
