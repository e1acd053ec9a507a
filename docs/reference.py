"""Writes api.md, options.md and the stub of adapters_lib from the source. Run `make docs`."""

import ast
import inspect
import re
import textwrap
from annotationlib import Format
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from adapters_lib import api as functions
from adapters_lib.cli import COMMANDS
from adapters_lib.d3.detection.detector import Verdict
from adapters_lib.d3.model.system import D3
from adapters_lib.flags import format_option_value, list_choices
from adapters_lib.runner.options.sweeps import UNSWEPT_OPTIONS
from adapters_lib.runner.storage import Run
from dac.evaluation.examples import Examples

NOTE = "Written by `make docs`, from the source. Edit that, not this page."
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
    "dac.WeightPerturbation": "",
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


def api() -> str:
    lines = ["# API reference", NOTE]
    for name, members in PUBLIC_API.items():
        lines += _entry(name, resolve_name(name), members.split())
    returned = {
        Examples: "plot save",
        Run: "metrics evaluations history images",
        D3: "inspect logits",
    }
    for kind, members in (returned | {Verdict: ""}).items():
        lines += _entry(kind.__name__, kind, members.split())
    return "\n\n".join(lines) + "\n"


def options() -> str:
    lines = ["# Options", f"{NOTE} Defaults are the `cpu` preset's. Every command takes `--json`."]
    for command, (model, _) in COMMANDS.items():
        presets = getattr(model, "presets", {})
        rows = ["| Option | Default | Meaning |", "| --- | --- | --- |"]
        for name, field in model.model_fields.items():
            flag = name.upper() if name in model.positionals else "--" + name.replace("_", "-")
            default = "required" if field.is_required() else format_option_value(model, name)
            others = (
                f"{p}: {format_option_value(model, name, v[name])}"
                for p, v in presets.items()
                if name in v
            )
            choices = ", ".join(f"`{choice}`" for choice in list_choices(field.annotation))
            meaning = f"{field.description}{f' Takes {choices}.' * bool(choices)}"
            if requirements := model.get_requirements(name):
                meaning += f" Requires {' and '.join(map(str, requirements))}."
            rows.append(f"| `{flag}` | {'<br>'.join([default, *others])} | {meaning} |")
        lines += [f"## dac {command}", str(model.__doc__), "\n".join(rows)]
    return "\n\n".join(lines) + "\n"


def write_stub() -> str:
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


def _entry(name: str, member: Any, member_names: list[str]) -> list[str]:
    tree = ast.parse(textwrap.dedent(inspect.getsource(member)))
    node: Any = tree if inspect.ismodule(member) else tree.body[0]
    children = {getattr(child, "name", None): child for child in node.body}
    lines = [f"## {name}", *_described(node)]
    for member_name in member_names:
        lines += [
            f"### {name}.{member_name}".replace("_", r"\_"),
            *_described(children[member_name]),
        ]
    return lines


def _described(node: Any) -> list[str]:
    text = re.sub(r"\n {8}", " ", ast.get_docstring(node) or "")
    text = re.sub(r"\n {4}(\w+):", r"\n- `\1`:", text)
    text = re.sub(r"(>>> .*)", r"```pycon\n\1\n```", text, flags=re.DOTALL)
    signature = _signature(node)
    return [f"```py\n{signature}\n```"] * bool(signature) + [text] * bool(text)


def _signature(node: Any) -> str:
    if isinstance(node, ast.ClassDef):
        built = [c for c in node.body if getattr(c, "name", "") == "__init__"]
        fields = (ast.unparse(c) for c in node.body if isinstance(c, ast.AnnAssign | ast.Assign))
        public = (
            re.sub(r" = field\(repr=False\)|field\(default=(\w+).*", r"\1", f) for f in fields
        )
        listed = "\n".join(field for field in public if not field.startswith("_"))
        return _signature(built[0]).replace("__init__", node.name) if built else listed
    if not isinstance(node, ast.FunctionDef):
        return ""
    if any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
        return f"{node.name}: {ast.unparse(node.returns or node)}"
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args))
    result = ast.unparse(node.returns) if node.returns else "None"
    line = f"{node.name}({arguments})" + f" -> {result}" * (result != "None")
    return textwrap.fill(line, 100, subsequent_indent="    ")


if __name__ == "__main__":
    for page in (api, options):
        Path(__file__).with_name(f"{page.__name__}.md").write_text(page(), encoding="utf-8")
    Path(__file__).parents[1].joinpath("adapters_lib/__init__.pyi").write_text(
        write_stub(), "utf-8"
    )
