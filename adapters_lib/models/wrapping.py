"""From a network, its source and the options to an `ImageModel` with its weights."""

from collections.abc import Callable, Collection
from statistics import median_low
from typing import Any

import torch
from pydantic import BaseModel
from torch import nn

import dac
from adapters_lib.models.base import ModelSource
from adapters_lib.models.checkpoints import Checkpoint
from adapters_lib.models.image_model import ImageModel
from adapters_lib.models.preprocessing import InputFormat
from adapters_lib.runner import data
from adapters_lib.runner.options import ModelInputOptions
from adapters_lib.runner.terminal import summarize_error
from dac.memory_format import call_channels_last, is_convolutional

_MAX_INFERRED_SIZE = 224
_SIZE_SAMPLE_COUNT = 32


class ModelInput(BaseModel):
    """How images reach a network. `preprocessing` is None if dac resizes them."""

    input_format: InputFormat
    preprocessing: dict[str, Any] | None = None

    def wrap_network[Model: ImageModel](
        self, source: ModelSource, network: nn.Module, build: Callable[..., Model]
    ) -> Model:
        """Return `build(network, input_format)`, with the library's resizing and arguments."""
        model = build(network, self.input_format)
        model.arguments = source.get_call_arguments(network, model.image_size)
        if self.preprocessing:
            library = source.build_transform(network, self.preprocessing)
            model.preprocessing = self.preprocessing
            model.transform = data.ImageTransform(model.image_size, library=library)
        return model


def resolve_input(
    source: ModelSource, network: nn.Module, options: ModelInputOptions, split: data.Split | None
) -> ModelInput:
    """Apply `options` to the library's preprocessing. Without one, the size is that of `split`."""
    size = options.image_size
    if size and source.library != "function":
        _check_patch_size(network, size)
        if split and not options.resize and {*_list_image_sizes(split, size)} == {(size, size)}:
            options = options.model_copy(update={"resize": "square"})  # no margin to crop away
    mean, std = options.mean or (0.0,), options.std or (1.0,)
    if (config := source.read_preprocessing(network, options)) is None:
        if not (size := size or (_infer_image_size(split) if split else None)):
            raise ValueError(f"{source.name} does not declare its image size. Pass --image-size.")
        channels = _count_input_channels(network, size)
        return ModelInput(input_format=InputFormat(size, channels, mean, std))
    measured = source.build_transform(network, config).input_format
    for name in "image_size", "mean", "std":
        expected, actual = (getattr(owner, name) for owner in (options, measured))
        if expected and not torch.tensor(actual).allclose(torch.tensor(expected), atol=1e-4):
            raise ValueError(
                f"The image processor of {source.name} gives {name} {actual} when it is set to "
                f"{expected}. Remove --{name.replace('_', '-')}."
            )
    return ModelInput(input_format=measured, preprocessing=config)


def apply_notes[Options: ModelInputOptions](
    options: Options, checkpoint: Checkpoint | None
) -> Options:
    """Fill in the input format that `dac export` stored with the weights of a function."""
    notes = checkpoint.notes if checkpoint else {}
    names = [n for n in ModelInputOptions.model_fields if n in notes and not getattr(options, n)]
    return options.model_copy(update={name: notes[name] for name in names})


def load_checkpoint(
    source: ModelSource,
    model: ImageModel,
    checkpoint: Checkpoint,
    options: ModelInputOptions,
    heads: Collection[nn.Module] = (),
) -> str:
    """Load `checkpoint`, which need not fit `heads`. Return a sentence on what was read."""
    candidates = checkpoint.find_candidates(model.network, heads)
    entry = checkpoint.select_entry(candidates, source.library == "timm")
    source.load_state(model.network, candidates[entry], str(checkpoint.path), heads)
    unused = checkpoint.find_unused(candidates[entry])
    for name, tensor in unused.items():
        is_mean = name.endswith("mean") and tensor.numel() == model.input_format.channels
        if is_mean and not options.mean and (tensor.flatten() - model.mean.flatten()).norm() > 1e-3:
            raise ValueError(
                f"{checkpoint.path} holds {name} = {tensor.flatten().tolist()} beside the model, "
                "which may be its normalisation. Pass --mean and --std."
            )
    rest = f", without {data.format_names([*unused])}" if unused else ""
    return f"Loaded {f'the entry {entry!r} of ' if entry else ''}{checkpoint.path}{rest}."


def run_example(model: ImageModel) -> torch.Tensor:
    """Run `model` once, which also initialises any lazy layers."""
    example = model.create_example()
    try:
        with torch.no_grad(), dac.frozen(model):
            output: torch.Tensor = model(example)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise ValueError(
            f"The model fails on a batch of shape {tuple(example.shape)}: "
            f"{summarize_error(error)}. If it takes another size, pass --image-size."
        ) from error
    return output


def select_memory_format(model: ImageModel) -> None:
    """Feed `model` channels-last batches, on which convolutions are faster, if it takes them."""

    def run_pass(images: torch.Tensor) -> None:
        model.channels_last = not images.is_contiguous()
        model(images.requires_grad_()).sum().backward()

    if is_convolutional(model.modules()):
        with torch.enable_grad(), dac.frozen(model):
            call_channels_last(model, run_pass, model.create_example())


def _check_patch_size(network: nn.Module, image_size: int) -> None:
    """A patch embedding ignores the pixels past its last whole patch."""
    stem = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    if stem is None or stem.kernel_size != stem.stride or stem.padding not in ((0, 0), "valid"):
        return
    if remainder := image_size % (patch_size := stem.stride[0]):
        raise ValueError(
            f"--image-size {image_size} is not a multiple of the model's patch size, {patch_size}, "
            f"so part of each image would be ignored. Pass {image_size - remainder + patch_size}."
        )


def _list_image_sizes(split: data.Split, size: int) -> list[tuple[int, int]]:
    """Return the sizes of a sample of the images. Those far over `size` are reduced."""
    indices = split.sample(_SIZE_SAMPLE_COUNT).indices.tolist()
    return [split.images.load_image(index, size).size for index in indices]


def _infer_image_size(split: data.Split) -> int:
    sizes = _list_image_sizes(split, 2 * _MAX_INFERRED_SIZE)
    size = median_low(map(min, sizes))
    is_uniform, is_array = {*sizes} == {(size, size)}, isinstance(split.images, data.ImageArray)
    if is_array and not is_uniform:
        raise ValueError(
            f"The images are {' x '.join(map(str, sizes[0]))}, and dac feeds a model square "
            "ones. Pass --image-size to resize them and crop the centre."
        )
    is_kept = is_array or (is_uniform and size < 2 * _MAX_INFERRED_SIZE)
    return size if is_kept else min(size, _MAX_INFERRED_SIZE)


def _count_input_channels(network: nn.Module, image_size: int) -> int:
    for channels in (3, 1):
        try:
            with torch.no_grad(), dac.frozen(network):
                output = network(torch.zeros(2, channels, image_size, image_size))
            if len(dac.extract_logits(output)) == 2:
                return channels
        except RuntimeError, AssertionError, TypeError, ValueError:
            continue
    return 3  # run_example reports the failure
