"""Training recipes and operations on their runs. Each `dac` command is a function here."""

# Lazy, so that `dac --help` does not import torch.
lazy from adapters_lib.api import (
    evaluate,
    export,
    load,
    predict,
    recalibrate,
    report,
    train_classifier,
    train_clip,
    train_d3,
    train_encoder,
)
lazy from adapters_lib.runner.recipe import Classifier
lazy from adapters_lib.runner.storage import Run

__all__ = [
    "Classifier",
    "Run",
    "evaluate",
    "export",
    "load",
    "predict",
    "recalibrate",
    "report",
    "train_classifier",
    "train_clip",
    "train_d3",
    "train_encoder",
]
