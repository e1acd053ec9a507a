"""The CLIP recipe's entry in the registry."""

from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.runner.recipe import Recipe
lazy from adapters_lib.clip_lora import new_classes, serialization, training

CLIP_RECIPE = Recipe(
    config_class=ClipConfig,
    train=lambda options: training.train_clip(options),
    load=lambda run, weights: serialization.load_model(run, weights),
    load_zero_shot=lambda run, weights: serialization.load_zero_shot_model(run, weights),
    replace_classes=lambda *arguments: new_classes.replace_classes(*arguments),
    get_transform=lambda model: model.transform,
    export=lambda run, model, directory: serialization.export_model(run, model, directory),
)
