"""The encoder recipe's entry in the registry."""

from adapters_lib.encoder.config import EncoderConfig
from adapters_lib.runner.recipe import Recipe
lazy from adapters_lib.encoder import evaluation, model, training

ENCODER_RECIPE = Recipe(
    config_class=EncoderConfig,
    train=lambda options: training.train_encoder(options),
    load=lambda run, weights: model.load_encoders(run, weights)[0],
    export=lambda run, encoder, directory: encoder.export(directory),
    prepare_evaluation=lambda run, options: evaluation.prepare_evaluation(run, options),
    evaluate=lambda comparison, *settings: comparison.evaluate(*settings),
    predict=lambda encoder, images: [{"embedding": row} for row in encoder(images).tolist()],
    get_transform=lambda encoder: encoder.transform,
)
