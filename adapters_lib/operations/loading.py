"""Opening a run's model for use outside dac."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from adapters_lib.registry import get_recipe
from adapters_lib.runner import data
from adapters_lib.runner.options import EvaluateOptions, LoadOptions
from adapters_lib.runner.recipe import Classifier
from adapters_lib.runner.storage import Run

# Wide enough for unclamped noise and for attacks that step outside [0, 1] before they project.
_MIN_PIXEL, _MAX_PIXEL = -0.5, 1.5


def load_model(options: LoadOptions, passed_model: Any) -> Classifier:
    run = select_classes(Run.open(options.run), options)
    recipe = get_recipe(run, passed_model)
    model: Classifier = recipe.load(run, options.weights)
    model.preprocess = data.Preprocessor(recipe.get_transform(model), run.manifest.white_levels)
    model.recipe_name = run.manifest.kind
    cast(nn.Module, model).register_forward_pre_hook(_check_images, with_kwargs=True)
    return model


def select_classes(run: Run, options: LoadOptions) -> Run:
    """Return `run` with the classes and the prompt that `options` ask for."""
    if not (replace_classes := get_recipe(run).replace_classes):
        if options.class_names or options.prompt:
            raise ValueError(
                f"--class-names and --prompt require a CLIP run. {run.folder} has fixed classes."
            )
        return run
    classes = run.manifest.classes if isinstance(options, EvaluateOptions) else None
    if isinstance(options, EvaluateOptions) and options.data:
        classes = data.read_classes(options.data, data.inherit_columns(run, options.data, options))
    return cast(Run, replace_classes(run, options.class_names, options.prompt, classes))


def _check_images(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Refuse pixels that would get wrong logits, and give a single image a batch dimension."""
    images = args[0] if args else kwargs.get("images")
    if not isinstance(images, Tensor) or not images.is_floating_point():
        raise ValueError(
            f"images must be a floating-point tensor in [0, 1], got "
            f"{getattr(images, 'dtype', type(images).__name__)}. Convert each image with "
            "model.preprocess(image), or divide a uint8 tensor by 255."
        )
    images = images[None] if images.ndim == 3 else images
    # A traced graph cannot raise, and a model with a detector rejects such images itself.
    is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if not is_traced and images.numel() and getattr(model, "on_reject", "answer") == "answer":
        low, high = torch.stack(images.detach().aminmax()).tolist()
        if low < _MIN_PIXEL or high > _MAX_PIXEL:
            raise ValueError(
                f"images must be in [0, 1], got pixels from {low:g} to {high:g}. Divide pixels "
                "from 0 to 255 by 255, and do not normalise: the model does that."
            )
    return (images,), {}
