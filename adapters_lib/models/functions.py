"""The user's own model: `module:function`, or in Python the function or the module itself."""

import copy
import inspect
import re
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from adapters_lib.models.base import ModelSource
from adapters_lib.models.checkpoints import save_weights
from adapters_lib.models.image_model import ImageModel

_FUNCTION_NAME = re.compile(r"(.+\.py|[\w.]+):[\w.]+")


def is_function_name(name: str) -> bool:
    return bool(_FUNCTION_NAME.fullmatch(name)) and not name.startswith("hf_hub:")


class FunctionSource(ModelSource):
    library: ClassVar[str] = "function"

    def __init__(self, model: Any) -> None:
        self._function = model if callable(model) else _import_function(str(model))
        named = model if hasattr(model, "__qualname__") else type(model)
        super().__init__(f"{named.__module__}:{named.__qualname__}" if callable(model) else model)

    def create_network(
        self, class_count: int | None, image_size: int | None, pretrained: bool
    ) -> nn.Module:
        if isinstance(self._function, nn.Module):
            return copy.deepcopy(self._function).cpu()
        try:
            inspect.signature(self._function).bind(class_count)
        except TypeError as error:
            raise ValueError(
                f"{self.name} must take the number of classes as its one argument: {error}."
            ) from None
        network = self._function(class_count)
        if not isinstance(network, nn.Module):
            raise ValueError(
                f"{self.name} returned a {type(network).__name__}, expected a torch.nn.Module."
            )
        return network.cpu()

    def export(self, model: ImageModel, class_names: list[str] | None, directory: Path) -> None:
        notes = asdict(model.input_format) | {"class_names": class_names}
        save_weights(model.network, directory / "model.safetensors", notes)


def _import_function(name: str) -> Any:
    module_name, _, attributes = name.rpartition(":")
    directory = Path.cwd()  # which `python -m` searches, but an installed command does not
    if module_name.endswith(".py"):
        path = Path(module_name).expanduser().resolve()
        directory, module_name = path.parent, path.stem
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    try:
        module = import_module(module_name)
    except ImportError as error:
        raise ValueError(
            f"Cannot import {name}: {error}. Run the command in the module's directory, or pass "
            "--model path/to/file.py:function."
        ) from error
    function: Any = module
    for attribute in attributes.split("."):
        function = getattr(function, attribute, None)
    if not callable(function):
        raise ValueError(f"{module.__file__} has no function or class {attributes!r}.")
    return function
