"""The public functions. Each takes its command's flags as keyword arguments."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

from torch import nn

from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.d3.config import D3Config, RecalibrateOptions
from adapters_lib.encoder.config import EncoderConfig
from adapters_lib.operations import evaluation, loading, prediction, reporting
from adapters_lib.operations.signatures import document_options
from adapters_lib.registry import RECIPE_COMMANDS, RECIPES, get_recipe
from adapters_lib.runner import data, files, storage
from adapters_lib.runner.options import (
    EvaluateOptions,
    ExportOptions,
    LoadOptions,
    PredictOptions,
    RecipeOptions,
    ReportOptions,
)
from adapters_lib.runner.options.sweeps import expand_sweep
from adapters_lib.runner.recipe import Classifier
from adapters_lib.runner.storage import Run
lazy from adapters_lib import models
lazy from adapters_lib.classifier import training as classifier_training

type StrPath = str | Path
type Model = StrPath | Callable[[int], nn.Module] | nn.Module
type Images = data.ImageInput | Iterable[data.ImageInput]


@document_options(ClassifierConfig)
def train_classifier(**options: Any) -> Run | list[Run]:
    """`dac train`: train or resume, then evaluate. Return the finished run.

    Here and in the functions below, `model` may also be the function itself, or a module to copy,
    and `data` a torch or Hugging Face dataset. A list of values gives a list of runs.
    """
    if not callable(model := options.get("model")):
        return _train(ClassifierConfig, options)
    return _train(
        ClassifierConfig,
        options | {"model": models.FunctionSource(model).name},
        lambda config: classifier_training.train_classifier(config, models.FunctionSource(model)),
    )


@document_options(ClipConfig)
def train_clip(**options: Any) -> Run | list[Run]:
    """`dac clip train`: train or resume, then evaluate. Return the finished run."""
    return _train(ClipConfig, options)


@document_options(EncoderConfig)
def train_encoder(**options: Any) -> Run | list[Run]:
    """`dac encoder train`: train or resume, then evaluate. Return the finished run."""
    return _train(EncoderConfig, options)


@document_options(D3Config)
def train_d3(**options: Any) -> Run | list[Run]:
    """`dac d3 train`: train or resume, calibrate, then evaluate. Return the finished run."""
    return _train(D3Config, options)


@document_options(RecalibrateOptions)
def recalibrate(run: StrPath | Run, **options: Any) -> Run:
    """`dac d3 recalibrate`: copy a D3 run, and fit its detector to other clean images."""
    options = _import_data(options, run) | {"run": _get_directory(run)}
    return RECIPE_COMMANDS["d3 recalibrate"].execute(options)


def load(
    run: StrPath | Run,
    *,
    weights: StrPath | None = None,
    model: Model | None = None,
    class_names: StrPath | Iterable[str] | None = None,
    prompt: str | None = None,
) -> Classifier:
    """Return the run's model, in eval mode on the CPU.

    Pass `weights` if the pretrained weights have moved since training. A CLIP run takes other
    `class_names`, or the path of a text file of them, and another `prompt`. A run of the
    user's own function opens only if that is passed again, as `model`.
    """
    values = {"weights": weights, "class_names": class_names, "prompt": prompt}
    return loading.load_model(LoadOptions.parse(values | {"run": _get_directory(run)}), model)


@document_options(EvaluateOptions)
def evaluate(
    run: StrPath | Run | None = None, *, model: Model | None = None, **options: Any
) -> dict[str, Any]:
    """`dac evaluate`: return clean and robust accuracy, as JSON-compatible data.

    With several `eps`, the result's "evaluations" lists one such dict for each.
    """
    options = _import_data(options, run) | {"run": run and _get_directory(run)}
    return evaluation.run_evaluation(EvaluateOptions.parse(options), model)


@document_options(PredictOptions)
def predict(
    run: StrPath | Run | Classifier, images: Images, *, model: Model | None = None, **options: Any
) -> list[dict[str, Any]]:
    """`dac predict`: return each image's `file`, `label` and `confidence`, and any verdict.

    An encoder run returns its `embedding` in place of the label and the confidence.

    `run` may be the model that `load` returned, which is then not loaded again. An image is a
    path, bytes, a binary stream, a PIL image, an array or a tensor. `file` is None but for a path.
    """
    if not isinstance(run, str | Path | Run):
        return prediction.predict_with_model(run, options | {"model": model}, images)
    parsed = PredictOptions.parse(options | {"run": _get_directory(run), "images": [""]})
    return prediction.predict_with_run(parsed, model, images)


@document_options(ExportOptions)
def export(
    run: StrPath | Run, out: StrPath | None = None, *, model: Model | None = None, **options: Any
) -> Path:
    """`dac export`: write a model that runs without dac. Return its directory."""
    parsed = ExportOptions.parse(options | {"run": _get_directory(run), "out": out})
    run = loading.select_classes(Run.open(parsed.run), parsed)
    output_directory = (parsed.out or run.folder / "export").expanduser()
    if files.is_occupied(output_directory):
        raise ValueError(f"{output_directory} already exists. Pass a new --out, or delete it.")
    if parsed.onnx:
        storage.require_onnx()
    recipe = get_recipe(run, model)
    classifier = recipe.load(run, parsed.weights)
    with files.create_directory_atomic(output_directory) as temporary_directory:
        recipe.export(run, classifier, temporary_directory)
        if parsed.onnx:
            transform = recipe.get_transform(classifier).measure_geometry()
            path = temporary_directory / "model.onnx"
            storage.export_onnx(
                cast(nn.Module, classifier), transform, classifier.class_names, path
            )
    return output_directory


def report(
    runs: StrPath | Run | Iterable[StrPath | Run],
    out: StrPath | None = None,
    *,
    pivot: str | None = None,
) -> Path:
    """`dac report`: compare runs, in the format that `out` ends in. Return its path."""
    directories = [*map(_get_directory, [runs] if isinstance(runs, str | Path | Run) else runs)]
    values = {"runs": directories, "pivot": pivot} | ({"out": out} if out else {})
    return reporting.write_runs_report(ReportOptions.parse(values))


def _train(
    config_class: type[RecipeOptions],
    options: dict[str, Any],
    train_run: Callable[[Any], Run] | None = None,
) -> Run | list[Run]:
    train_run, options = train_run or RECIPES[config_class.kind].train, _import_data(options)
    if sweep := expand_sweep(config_class, options):
        return reporting.Runs(map(train_run, sweep))
    return train_run(config_class.from_arguments(options))


def _import_data(options: dict[str, Any], run: StrPath | Run | None = None) -> dict[str, Any]:
    """Replace a dataset object by a directory. Its unnamed labels index the classes of `run`."""
    sources = value if isinstance(value := options.get("data"), list | tuple) else [value]
    if sources and all(isinstance(source, str | Path | None) for source in sources):
        return options
    classes = Run.open(_get_directory(run)).manifest.classes if run else ()
    return options | {"data": data.import_dataset(options["data"], classes)}


def _get_directory(run: StrPath | Run) -> StrPath:
    return run.folder if isinstance(run, Run) else run
