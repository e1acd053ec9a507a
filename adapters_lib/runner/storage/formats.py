"""The version of the stored format, and migrations from earlier versions.

Format 2 names the entries of a checkpoint, which format 1 stored by position, and keeps its history
in a separate file. Its image digests are of decoded pixels, where format 1's are of stored bytes.
Format 3 stores the preprocessing of the model's own library. Earlier runs resize to a square.
"""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

FORMAT_VERSION = 3

# Options that an earlier run.json may lack, with the values that such a run was trained with.
# Any other option that it lacks had its default value.
_EARLIER_OPTIONS = frozendict(
    classifier=frozendict(resize="square"),
    clip=frozendict(augment=False, optimizer="adamw", average=0.0, awp=0.0),
    d3=frozendict(
        optimizer="adamw", average=0.0, awp=0.0, distill=0.0, warm_start=0.0, on_reject="answer"
    ),
)


def check_format_version(version: object, path: Path) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} was not written by dac: it has no format version.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, expected at most {FORMAT_VERSION}. Upgrade dac."
        )


def migrate_config(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    return {**_EARLIER_OPTIONS.get(kind, {}), **config}


def infer_format_1_augmentation(class_names: list[str]) -> dict[str, bool]:
    """Return what a `flip` or `augment` of None meant in format 1, which read the class names."""
    words = {word for name in class_names for word in re.split(r"[\W_]+", name.lower())}
    numerals = {"zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"}
    are_numerals = words <= numerals or all(word.isdecimal() for word in words)
    return dict.fromkeys(("flip", "augment"), not are_numerals and not {"left", "right"} <= words)


def migrate_format_1_checkpoint(tensors: dict[str, Tensor], notes: Any) -> dict[str, Any]:
    param_groups, component_states, history = notes
    optimizer_state: dict[int, dict[str, Tensor]] = {}
    for index, key in (name.split("/") for name in tensors if "/" in name):
        optimizer_state.setdefault(int(index), {})[key] = tensors[f"{index}/{key}"]
    return {
        "model": {name: tensor for name, tensor in tensors.items() if "/" not in name},
        "optimizer": {"state": optimizer_state, "param_groups": param_groups},
        **dict(zip(("scheduler", "curriculum"), component_states, strict=False)),
        "history": history,
    }
