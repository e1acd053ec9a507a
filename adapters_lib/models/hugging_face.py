"""Models of transformers, from the hub or a directory. Code in a repository is never run."""

import inspect
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor, nn
lazy import transformers

from adapters_lib.models import checkpoints
from adapters_lib.models.base import Config, ModelSource
from adapters_lib.models.image_model import ImageModel
from adapters_lib.models.preprocessing import LibraryTransform
from adapters_lib.runner.options import ModelInputOptions
from adapters_lib.runner.terminal import summarize_error

_TYPE_KEY = "image_processor_type"


class TransformersSource(ModelSource):
    library: ClassVar[str] = "transformers"

    def __init__(self, name: str) -> None:
        if find_spec("transformers") is None:
            raise ValueError(f"{name} needs the transformers extra: `pip install transformers`.")
        super().__init__(name)

    def get_model_class(self, config: Any) -> Any:
        return transformers.AutoModelForImageClassification

    def create_network(
        self, class_count: int | None, image_size: int | None, pretrained: bool
    ) -> nn.Module:
        with translate_errors(self.name):
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        config.num_labels = class_count or config.num_labels
        if not pretrained:
            return self.restore_network(config.to_dict(), config.num_labels)
        return self._load_network(self.name, config, allows_new_head=class_count is not None)

    def load_state(
        self, network: Any, state: checkpoints.State, origin: str, heads: Collection[nn.Module]
    ) -> None:
        """A file's tensor names are not the module's, so transformers must convert them."""
        loaded = self._load_network(origin, network.config, bool(heads), type(network), state)
        network.load_state_dict(loaded.state_dict())

    def read_preprocessing(self, network: Any, options: ModelInputOptions) -> Config | None:
        if Path(self.name).is_dir() and not any(Path(self.name).glob("*processor_config.json")):
            if not (options.mean and options.std):
                raise ValueError(
                    f"{self.name} has no preprocessor_config.json, so its normalisation is "
                    "unknown. Save its image processor there, or pass --mean and --std, which are "
                    "0 and 1 for none."
                )
            size = options.image_size or _get_native_size(network)
            changes = {"image_size": size, "resize": "square"}
            return (
                _describe_processor(network, options.model_copy(update=changes)) if size else None
            )
        with translate_errors(self.name):
            processor = transformers.AutoImageProcessor.from_pretrained(
                self.name, trust_remote_code=False
            )
        if options.resize == "square":  # not every processor can crop, so prefer one that does
            config = _describe_processor(
                network, options.model_copy(update={"resize": None}), processor
            )
            measured = self.build_transform(network, config).input_format
            if measured.channel_order == "RGB":
                return _describe_processor(network, measured.to_options())
        return _describe_processor(network, options, processor)

    def build_transform(self, network: Any, config: Config) -> LibraryTransform:
        processor = _create_processor(config)
        interpolation = int(config.get("resample", Image.Resampling.BILINEAR))
        transform = partial(_apply_processor, processor)
        return LibraryTransform(transform, _get_channel_count(network), interpolation)

    def read_class_names(self, network: Any) -> list[str] | None:
        names = [name for _, name in sorted(network.config.id2label.items())]
        return None if names[0] == "LABEL_0" else names

    def get_call_arguments(self, network: Any, image_size: int) -> dict[str, Any]:
        name = "interpolate_pos_encoding"
        is_resized = image_size != (_get_native_size(network) or image_size)
        signatures = (inspect.signature(module.forward) for module in network.modules())
        return {name: True} if is_resized and any(name in s.parameters for s in signatures) else {}

    def describe_architecture(self, network: Any, from_scratch: bool) -> Config:
        return dict(network.config.to_dict())

    def restore_network(self, architecture: Config, class_count: int) -> nn.Module:
        with translate_errors(self.name):
            config = transformers.AutoConfig.for_model(**_drop_code_references(architecture))
            model_class = self.get_model_class(config)
            if hasattr(model_class, "from_config"):  # an auto class
                return model_class.from_config(config, dtype="float32", trust_remote_code=False)  # type: ignore[no-any-return]
            return model_class(config)  # type: ignore[no-any-return]

    def export(self, model: ImageModel, class_names: list[str] | None, directory: Path) -> None:
        network: Any = model.network
        if class_names:
            network.config.id2label = dict(enumerate(class_names))
            network.config.label2id = {name: index for index, name in enumerate(class_names)}
            network.config.problem_type = "single_label_classification"
        config = model.preprocessing or _describe_processor(
            network, model.input_format.to_options()
        )
        with translate_errors(self.name):
            network.save_pretrained(directory)
            _create_processor(config).save_pretrained(directory)

    def _load_network(
        self,
        origin: str,
        config: Any,
        allows_new_head: bool,
        model_class: Any = None,
        state: checkpoints.State | None = None,
    ) -> nn.Module:
        """Load the repository `origin`, or else `state`, and check transformers' report."""
        model_class = model_class or self.get_model_class(config)
        with translate_errors(self.name):
            network, report = model_class.from_pretrained(
                None if state else origin,
                config=config,
                state_dict=state,
                dtype="float32",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
            )
        # The head is all that lies around the model's backbone, which is a model itself.
        backbones = [n for n, m in network.named_modules() if n and hasattr(m, "base_model_prefix")]
        required = tuple(f"{name}." for name in backbones) if allows_new_head and backbones else ""
        missing = sorted(name for name in report["missing_keys"] if name.startswith(required))
        mismatched = sorted(
            f"{name} has shape {tuple(actual)}, expected {tuple(expected)}"
            for name, actual, expected in report["mismatched_keys"]
            if name.startswith(required)
        )
        # A file may hold another task's head, but not more layers than the config declares.
        kinds = {_remove_indices(name) for name in network.state_dict()}
        surplus = sorted(n for n in report["unexpected_keys"] if _remove_indices(n) in kinds)
        if missing or mismatched or surplus:
            remedy = "Check that config.json and the weights are of one model"
            if not allows_new_head:
                remedy += ". If it is not a finished classifier, train it with `dac train`"
            checkpoints.raise_load_error(origin, missing, surplus, mismatched, remedy)
        return network  # type: ignore[no-any-return]


class TransformersEncoderSource(TransformersSource):
    """The model in the class that its config names, with any head or text encoder."""

    def get_model_class(self, config: Any) -> Any:
        return getattr(
            transformers, [*(config.architectures or ()), "AutoModel"][0], transformers.AutoModel
        )


@contextmanager
def translate_errors(name: str) -> Iterator[None]:
    """Also silence the report on the new head, which is expected."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # transformers, the hub and safetensors have their own types
        reason = summarize_error(error)
        raise ValueError(
            f"Cannot use {name} as an image model: {reason}. Check the name and the "
            "connection, or pass a function that builds the model as --model module:function."
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def _describe_processor(network: Any, options: ModelInputOptions, processor: Any = None) -> Config:
    """Return the settings of `processor`, or of one that resizes and crops, with `options`."""
    channels = _get_channel_count(network)
    processor = processor or transformers.BitImageProcessor(do_convert_rgb=channels == 3)
    config = json.loads(processor.to_json_string()) | {_TYPE_KEY: type(processor).__name__}
    sides = config.get("crop_size" if config.get("do_center_crop") else "size") or {}
    own_size = sides.get("height") or sides.get("shortest_edge")
    size = options.image_size or own_size
    if options.resize == "square":
        config |= {"do_resize": True, "size": {"shortest_edge": size}}
        config |= {"resample": int(Image.Resampling.BICUBIC)}
        config |= {"crop_pct": 1.0} if "crop_pct" in config else {}
    elif own_size and size != own_size:
        config["size"] = {
            key: round(side * size / own_size) for key, side in config["size"].items()
        }
    if options.resize == "square" or size != own_size:
        config |= {"do_center_crop": True, "crop_size": {"height": size, "width": size}}
    for key, values in options.model_dump(include={"mean", "std"}, exclude_none=True).items():
        values = values * channels if len(values) == 1 else values
        config |= {f"image_{key}": list(values), "do_normalize": True}
    return dict(config)


def _create_processor(config: Config) -> Any:
    processor_class: Any = getattr(transformers, config[_TYPE_KEY], None)
    if transformers.BaseImageProcessor not in getattr(processor_class, "__mro__", ()):
        raise ValueError(f"transformers has no image processor {config[_TYPE_KEY]!r}. Upgrade it.")
    return processor_class.from_dict({k: v for k, v in config.items() if k != _TYPE_KEY})


def _apply_processor(processor: Any, image: Image.Image) -> Tensor:
    pixels: Tensor = processor(image, return_tensors="pt")["pixel_values"][0]
    return pixels


def _get_vision_config(network: Any) -> Any:
    return getattr(network.config, "vision_config", network.config)


def _get_channel_count(network: Any) -> int:
    return int(getattr(_get_vision_config(network), "num_channels", 3))


def _get_native_size(network: Any) -> int | None:
    size = getattr(_get_vision_config(network), "image_size", None)
    return size if isinstance(size, int) else None


def _remove_indices(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _drop_code_references(config: dict[str, Any]) -> dict[str, Any]:
    """Remove the keys that can name code on the hub, such as an attention kernel."""
    return {
        key: _drop_code_references(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "implementation" not in str(key) and key != "auto_map"
    }
