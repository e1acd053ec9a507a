"""A pretrained open_clip model, with the tokenizer and the preprocessing of its weights."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.model_traits import traits_from_config
from open_clip.push_to_hf_hub import save_for_hf
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adapters_lib.models.clip.checkpoint_files import load_checkpoint
from adapters_lib.models.clip.sources import ModelSource, find_source
from adapters_lib.models.preprocessing import LibraryTransform
from adapters_lib.runner import files, storage
from adapters_lib.runner.data import ImageTransform
from adapters_lib.runner.terminal import summarize_error

type Tokenizer = Callable[[list[str]], Tensor]


@dataclass(frozen=True)
class Backbone:
    """A frozen open_clip model, and the `model_cfg` from which open_clip can build it again."""

    clip: Any
    architecture: dict[str, Any]
    tokenizer: Tokenizer

    @cached_property
    def transform(self) -> Any:
        """An `ImageTransform`, whose `library` has the `input_format`."""
        config = PreprocessCfg(**self.clip.visual.preprocess_cfg)
        is_bilinear = config.interpolation == "bilinear"
        interpolation = Image.Resampling.BILINEAR if is_bilinear else Image.Resampling.BICUBIC
        library = LibraryTransform(image_transform_v2(config, is_train=False), 3, interpolation)
        return ImageTransform(library.input_format.image_size, library=library)

    def save(self, directory: Path, state: dict[str, Tensor]) -> None:
        """Write the files that open_clip reads as the model `local-dir:{directory}`."""
        save_for_hf(self.clip, self.tokenizer, self.architecture, directory, skip_weights=True)
        config_path = directory / "open_clip_config.json"
        preprocess = {"preprocess_cfg": self.clip.visual.preprocess_cfg}  # it omits fill_color
        files.write_json(config_path, files.read_json(config_path) | preprocess)
        save_file(storage.copy_tensors(state), directory / "open_clip_model.safetensors")


def load_backbone(
    model: str, weights: str, moved_weights: str | None = None, is_stored: bool = False
) -> Backbone:
    """Only the weights of a stored run, which its fingerprint checks, may need resizing."""
    source = find_source(model, weights, moved_weights)
    with _translate_errors("configuration", source):
        architecture = open_clip.get_model_config(source.name)
    _check_classifies_images(architecture, source.name)
    architecture["quick_gelu"] = source.quick_gelu or architecture.get("quick_gelu", False)
    with _translate_errors("tokenizer", source):
        tokenizer = _load_tokenizer(source.name, architecture)
    with _translate_errors("model", source), _SkipRandomInit():
        clip = _create_model(source)
    if source.is_local:
        load_checkpoint(clip, source.name, source.weights, is_stored)
    return Backbone(clip.requires_grad_(False).eval(), architecture, tokenizer)


def _check_classifies_images(architecture: dict[str, Any], name: str) -> None:
    if "vision_cfg" not in architecture or not traits_from_config(architecture).contrastive:
        raise ValueError(
            f"{name} does not embed images and text in one space: it is an audio or a captioning "
            "model. Pass a contrastive image-text model."
        )
    height, width = open_clip.utils.to_2tuple(architecture["vision_cfg"].get("image_size", 224))
    if height != width:
        raise ValueError(f"{name} takes {height} x {width} images. dac requires a square size.")


def _load_tokenizer(name: str, architecture: dict[str, Any]) -> Tokenizer:
    config = architecture.get("text_cfg") or architecture["multimodal_cfg"]
    if any(value for key, value in config.items() if "tokenizer" in key):
        return open_clip.get_tokenizer(name)  # type: ignore[no-any-return]
    # open_clip.tokenize shares one default tokenizer, whose construction is slow.
    return partial(open_clip.tokenize, context_length=config.get("context_length", 77))


def _create_model(source: ModelSource) -> Any:
    """Return the model. A local source's weights are not loaded yet."""
    create_model = partial(
        open_clip.create_model,
        source.name,
        force_quick_gelu=source.quick_gelu,
        force_preprocess_cfg=source.preprocess,
        pretrained_text=False,
    )
    if not source.is_local:
        tag = None if source.weights == source.name else source.weights
        return create_model(tag, require_pretrained=True)

    def is_relevant(record: logging.LogRecord) -> bool:
        return "initialized randomly" not in record.getMessage()

    logger = logging.getLogger(open_clip.factory.__name__)
    logger.addFilter(is_relevant)
    try:
        return create_model(load_weights=False)
    finally:
        logger.removeFilter(is_relevant)


@contextmanager
def _translate_errors(part: str, source: ModelSource) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # open_clip, timm, transformers and the hub have their own types
        reason = summarize_error(error)
        remedy = "Check the name and the connection, or download it and pass it as --weights"
        if isinstance(error, ImportError) or "pip install" in reason:
            remedy = "Install the package that it requires"
        elif source.is_local:
            remedy = "Check that the files are complete, and that open_clip can load them"
        raise ValueError(f"Cannot load the {part} of {source.name}: {reason}. {remedy}.") from error


class _SkipRandomInit(TorchFunctionMode):
    """Skips the random initialisation of weights to be loaded, which dominates loading time."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.nn.init.normal_, torch.nn.init.kaiming_uniform_):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})
