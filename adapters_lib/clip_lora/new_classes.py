"""Giving a run other classes than it was trained on, which a CLIP model knows by name alone."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from adapters_lib.runner import data
from adapters_lib.runner.storage import Run


def replace_classes(
    run: Run,
    class_names: Sequence[str] | None,
    prompt: str | None,
    data_classes: list[str] | None = None,
) -> Run:
    """Return `run` with these classes and prompt in its manifest. No file changes.

    Args:
        class_names: Names, or the path of one text file of them.
        data_classes: The classes of labelled data, which become the first labels. Without
            `class_names`, they replace the run's only if the run does not know them all.
    """
    manifest = run.manifest
    classes, names = manifest.classes, manifest.class_names
    if data_classes:
        outputs = data.find_outputs(data_classes, (classes, names))
        pairs = zip(data_classes, outputs, strict=True)
        aliases = [names[min(found)] if len(found) == 1 else name for name, found in pairs]
        if class_names or not all(outputs):
            classes = data_classes
            names = _pair_names(class_names, classes, aliases) if class_names else aliases
    elif class_names:
        classes = names = data.read_given_names(class_names)
    if names != manifest.class_names:
        if len(names) < 2:
            raise ValueError(f"The only class is {names[0]!r}. Pass two or more --class-names.")
        warn_on_numeric_names(names)
    config = manifest.config | ({"prompt": prompt} if prompt else {})
    changes = {"classes": classes, "class_names": names, "config": config}
    return replace(run, manifest=manifest.model_copy(update=changes))


def warn_on_numeric_names(names: Sequence[str]) -> None:
    if all(name.isdecimal() for name in names):
        warnings.warn(
            "The class names are numbers. Pass --class-names for CLIP's prompts.", stacklevel=1
        )


def _pair_names(values: Sequence[str], classes: list[str], aliases: list[str]) -> list[str]:
    """Return a name for each of `classes`, which the run calls `aliases`, then any others."""
    names = data.read_given_names(values)
    for keys in (classes, aliases):
        outputs = data.find_outputs(keys, [names])
        if all(len(found) == 1 for found in outputs):
            matched = [names[min(found)] for found in outputs]
            return matched + [name for name in names if name not in matched]
    if len(values) == 1:
        return data.read_class_names(Path(values[0]), classes)
    return data.pair_names("--class-names", names, classes)
