"""What a recipe declares to the CLI and the API. Importing it does not import torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

lazy from torch import Tensor

from adapters_lib.runner.options import Options, RecipeOptions, Suite
lazy from adapters_lib.runner import data, storage, training

# Aliases are evaluated on first use. A dataclass evaluates its annotations, which would trigger
# the lazy imports.
type TrainFunction = Callable[[Any], storage.Run]
type LoadFunction = Callable[[storage.Run, str | None], Any]
type BindFunction = Callable[[Any], LoadFunction]
type ExportFunction = Callable[[storage.Run, Any, Path], None]
type EvaluateFunction = Callable[
    [Any, training.EvaluationLoader, Any, Suite, Sequence[str] | None, Any], dict[str, Any]
]
type PrepareFunction = Callable[[storage.Run, Any], tuple[Any, data.Split]]
type PredictFunction = Callable[[Any, Tensor], list[dict[str, Any]]]
type Preprocessor = data.Preprocessor
type TransformFunction = Callable[[Any], data.ImageTransform]


class Classifier(Protocol):
    """The `nn.Module` that `load` returns.

    It maps N x 3 x `image_size` x `image_size` images in [0, 1] to logits over `class_names`.
    `preprocess(image)` converts a PIL image, or any other that `predict` takes, to one of them.
    """

    class_names: list[str]
    image_size: int
    preprocess: Preprocessor
    recipe_name: str

    def __call__(self, images: Tensor, /) -> Tensor: ...

    def to(self, *args: Any, **kwargs: Any) -> Self: ...


class Command[Result](NamedTuple):
    """A CLI command. `options_class` defines its flags, and `function` receives an instance."""

    options_class: type[Options]
    function: Callable[[Any], Result]

    def execute(self, arguments: Mapping[str, Any]) -> Result:
        return self.function(self.options_class.from_arguments(arguments))


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A training method. Declare one in its own package, and list it in `registry.RECIPES`.

    Wrap each function in a lambda over a lazy import, so that `dac --help` does not import torch.

    Attributes:
        config_class: The options of `dac KIND train`. Its `kind` names the recipe, and it must
            have an `eps` field, which `dac evaluate` and the report read.
        train: `(config) -> finished run`. See `training.Session`.
        load: `(run, weights override) -> eval-mode model`, with `class_names` and `image_size`.
        export: `(run, model, output_directory)`, writing a model that runs without dac.
        evaluate: `(model, loader, eps, suite, attack names, norm) -> JSON-compatible metrics`.
            For a union, `eps` and `norm` are tuples.
        prepare_evaluation: `(run, options) -> (what to evaluate, its test images)`, for a recipe
            whose test data need not have the run's classes.
        predict: `(model, images) -> one dict per image`.
        get_transform: `(model) -> the resizing that its images need`.
        load_zero_shot: As `load`, for the model before training.
        replace_classes: `(run, --class-names, --prompt, the data's classes) -> run` whose manifest
            has those classes, for a model that is not limited to the ones that it was trained on.
        bind_model: `(the user's model) -> load`, for runs that open only with `--model`.
        has_command_prefix: Whether its command is `dac KIND train` or plain `dac train`.
        extra_commands: Further `dac KIND NAME` commands, by name.
        attack_names: The recipe's own attacks, which `dac evaluate --attacks` also takes.
    """

    config_class: type[RecipeOptions]
    train: TrainFunction
    load: LoadFunction
    export: ExportFunction
    evaluate: EvaluateFunction = lambda model, loader, eps, suite, attacks, norm: (
        training.evaluate_classifier(model, loader, eps, suite, attacks or (), norm)
    )
    predict: PredictFunction = lambda model, x: training.predict_labels(model(x), model.class_names)
    get_transform: TransformFunction = lambda model: data.ImageTransform(model.image_size)
    load_zero_shot: LoadFunction | None = None
    replace_classes: Callable[..., Any] | None = None
    prepare_evaluation: PrepareFunction | None = None
    bind_model: BindFunction | None = None
    has_command_prefix: bool = True
    extra_commands: Mapping[str, Command[Any]] = frozendict()
    attack_names: tuple[str, ...] = ()
