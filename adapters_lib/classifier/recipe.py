"""The classifier recipe's entry in the registry."""

from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.runner.recipe import Recipe
lazy from adapters_lib.classifier import serialization, training

CLASSIFIER_RECIPE = Recipe(
    config_class=ClassifierConfig,
    train=lambda options: training.train_classifier(options),
    load=lambda run, weights: serialization.load_model(run, weights),
    bind_model=lambda model: lambda run, weights: serialization.load_model(run, weights, model),
    export=lambda run, model, directory: serialization.export_model(run, model, directory),
    get_transform=lambda model: model.transform,
    has_command_prefix=False,
)
