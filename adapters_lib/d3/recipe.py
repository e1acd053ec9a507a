"""The D3 recipe's entry in the registry."""

from typing import get_args

from adapters_lib.d3.config import D3Config, RecalibrateOptions, SystemAttack
from adapters_lib.runner.recipe import Command, Recipe
lazy from adapters_lib.d3 import recalibration, serialization, training
lazy from adapters_lib.d3.evaluation import metrics

D3_RECIPE = Recipe(
    config_class=D3Config,
    train=lambda options: training.train_d3(options),
    load=lambda run, weights: serialization.load_system(run, weights),
    export=lambda run, system, directory: serialization.export_system(system, directory),
    evaluate=lambda *arguments: metrics.evaluate_system(*arguments),
    predict=lambda system, images: system.predict_verdicts(images),
    extra_commands={
        "recalibrate": Command(
            RecalibrateOptions, lambda options: recalibration.recalibrate_run(options)
        )
    },
    attack_names=get_args(SystemAttack),
)
