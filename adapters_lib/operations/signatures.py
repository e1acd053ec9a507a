"""Showing a function's `**options` in `help` and `inspect.signature`."""

import inspect
import textwrap
from annotationlib import Format
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from adapters_lib.runner.options import Options

# Options that take more in Python than their parsed type.
_INPUT_TYPES = frozendict(
    data="Any",
    model="Any",
    eps="float | str | Sequence[float | str]",
    class_names="str | Path | Sequence[str]",
    weights="str | Path",
    mean="float | Sequence[float]",
    std="float | Sequence[float]",
)


class _Source(str):
    """An annotation that a signature shows without quotes."""

    __repr__ = str.__str__


def document_options[Function: Callable[..., Any]](
    options_class: type[Options],
) -> Callable[[Function], Function]:
    """Replace `**options` in a function's signature by the fields, and describe each one."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function, annotation_format=Format.STRING)
        own = [p for p in signature.parameters.values() if p.kind != Parameter.VAR_KEYWORD]
        parameters, lines = [p.replace(annotation=_Source(p.annotation)) for p in own], []
        for name, field in options_class.model_fields.items():
            if name in signature.parameters:
                continue
            # A config file can supply a required option.
            default = None if field.is_required() else field.default
            source = _INPUT_TYPES.get(name) or _format_type(field.annotation)
            if default is None and source != "Any":
                source = source.removesuffix(" | None") + " | None"
            parameters.append(
                Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=_Source(source))
            )
            text = f"{name}: {'Required. ' * field.is_required()}{field.description}"
            lines.append(textwrap.fill(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8))
        returned = _Source(signature.return_annotation)
        vars(function)["__signature__"] = inspect.Signature(parameters, return_annotation=returned)
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *lines])
        return function

    return decorate


def _format_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union:
        return " | ".join(map(_format_type, arguments))
    if origin is Annotated:
        return _format_type(arguments[0])
    if origin is tuple:
        return f"Sequence[{_format_type(arguments[0])}]"
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    return {"NoneType": "None", "Path": "str | Path"}.get(name := str(annotation.__name__), name)
