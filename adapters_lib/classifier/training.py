"""From options to a finished classifier run."""

import hashlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

import dac
from adapters_lib.classifier import attacks, building, heads, lora, serialization, sources
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.classifier.model import ImageClassifier
from adapters_lib.classifier.weight_files import load_weights, read_weights
from adapters_lib.runner import data, hardware, storage, training
from adapters_lib.runner.lora import merge_parametrizations

_PROBE_SAMPLES = frozendict(cpu=256, gpu=1000)
_HEAD_SAMPLES, _MIN_HEAD_SHOTS, _MAX_HEAD_SHOTS = 1000, 4, 100
_WARM_UP = 0.05


def train_classifier(
    options: ClassifierConfig, source: sources.ModelSource | None = None
) -> storage.Run:
    """`source` replaces `options.model`, for a function that has no importable name."""
    weights = options.weights and storage.resolve_weights_path(options.weights, False)
    session = training.Session(options, model=sources.resolve_name(options.model), weights=weights)
    config, context = session.config, session.context
    source = source or sources.find_source(config.model)
    _check_options(config, source)
    dataset = session.dataset
    validation_split, train_split = _split_validation(dataset, options)

    with context.fork_rng(config.seed):
        model, head, is_pretrained = _build_model(source, config, train_split, session.class_names)
        fingerprint = _compute_fingerprint(model, head, is_pretrained or config.lora)
        if config.lora:
            lora.add_adapters(model.network, head, config.rank)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"{config.model} has no parameter with requires_grad=True to train.")
    has_batch_norm = any(isinstance(module, _BatchNorm) for module in model.modules())
    session.config = config.resolve_defaults(
        len(train_split), model.image_size, is_pretrained, has_batch_norm, options.model_fields_set
    )
    config = session.resolve_augmentation()
    training_config = build_training_config(config)
    curriculum = attacks.build_curriculum(model.to(context.device), config)
    building.select_memory_format(model)
    transform = data.ImageTransform(model.image_size)
    test_loader = training.EvaluationLoader(
        dataset.test, transform, context, config.micro_batch, config.test_samples
    )

    def train_and_evaluate() -> None:
        count = sum(p.numel() for p in model.parameters() if p.requires_grad)
        training.print_status(
            f"Training {count:,} parameters of a {'pretrained' if is_pretrained else 'new'} model "
            f"on {len(train_split)} images of {len(model.class_names)} classes at "
            f"{model.image_size} px, for {config.steps} steps at learning rate {config.lr:g} "
            f"({config.preset} preset; {context}).",
            context,
        )
        shots = min(max(_HEAD_SAMPLES // len(model.class_names), _MIN_HEAD_SHOTS), _MAX_HEAD_SHOTS)
        sample = train_split.sample_per_class(shots, config.seed)[0]
        head_loader = replace(test_loader, split=sample, samples="all")
        has_new_head = is_pretrained and head and heads.initialize_head(model, head, head_loader)
        evaluate = partial(
            training.evaluate_classifier, model, test_loader, config.eps, config.suite
        )
        baseline = {"before_training": evaluate()} if is_pretrained else {}
        if has_new_head:
            heads.refit_to_batch_statistics(model, head, head_loader)
        result = session.train(
            config.method,
            model,
            train_split,
            curriculum,
            replace(training_config, keep_best=bool(validation_split) and curriculum is not None),
            partial(compute_loss, config=config),
            build_probe_loader(validation_split or train_split, config, context),
            config.eps,
        )
        serialization.save_model(session, model, source)
        merge_parametrizations(model.network)
        training.print_status(
            f"Attacking {len(test_loader)} test images with the {config.suite} suite.", context
        )
        session.finish(
            model,
            test_loader,
            config.eps,
            {config.method: result},
            {"trained": train_split, "validated": validation_split},
            evaluation=evaluate() | baseline,
        )

    return session.execute(model.image_size, fingerprint, train_and_evaluate)


def compute_loss(
    model: nn.Module, clean: Tensor, attacked: Tensor, y: Tensor, *, config: ClassifierConfig
) -> tuple[Tensor, Tensor]:
    if config.objective == "at":
        logits = model(attacked)
        return functional.cross_entropy(logits, y, label_smoothing=config.label_smoothing), logits
    clean_logits, logits = model(torch.cat([clean, attacked])).chunk(2)
    if smoothing := config.label_smoothing:
        class_count = logits.shape[1]
        y = functional.one_hot(y, class_count) * (1 - smoothing) + smoothing / class_count
    objective = dac.objectives.trades if config.objective == "trades" else dac.objectives.mart
    return objective(clean_logits, logits, y, beta=config.beta), logits


def build_training_config(config: ClassifierConfig) -> training.TrainingConfig:
    values = config.model_dump()
    if values["shift"] >= values["image_size"]:
        raise ValueError(f"--shift must be less than the image size, {config.image_size}.")
    transform = data.ImageTransform(
        values["image_size"],
        values["crop"],
        values["shift"],
        bool(config.flip),
        bool(config.augment),
    )
    shared = {k: values[k] for k in training.TrainingConfig.__annotations__ if k in values}
    return training.TrainingConfig(
        **shared, schedule="cosine", warm_up=_WARM_UP, transform=transform
    )


def build_probe_loader(
    split: data.Split, config: ClassifierConfig, context: hardware.ExecutionContext
) -> training.EvaluationLoader:
    transform, samples = data.ImageTransform(config.image_size or 0), _PROBE_SAMPLES[config.preset]
    return training.EvaluationLoader(split, transform, context, config.micro_batch, samples)


def _check_options(config: ClassifierConfig, source: sources.ModelSource) -> None:
    dac.Threat(config.eps)
    if config.attack != "pgd":
        training.find_attack_class(config.attack)
    if config.from_scratch and (config.weights or config.lora or source.library == "function"):
        raise ValueError(
            "--from-scratch requires a timm or Hugging Face --model, without --weights or --lora."
        )


def _split_validation(
    dataset: data.Dataset, options: ClassifierConfig
) -> tuple[data.Split, data.Split]:
    """Return (the images that select the checkpoint, those to train on)."""
    if not options.validation_share:
        return dataset.train[:0], dataset.train
    is_explicit = "validation_share" in options.model_fields_set
    if not dataset.val:
        held_out, rest = dataset.train.split_stratified(options.validation_share)
        # One image of each small class is too few to rank checkpoints, and costly to give up.
        if is_explicit or len(held_out) <= 2 * options.validation_share * len(dataset.train):
            return held_out, rest
        return dataset.train[:0], dataset.train
    if is_explicit:
        raise ValueError("--validation-share has no effect on data with a val split. Remove it.")
    return dataset.val, dataset.train


def _build_model(
    source: sources.ModelSource, config: ClassifierConfig, split: data.Split, class_names: list[str]
) -> tuple[ImageClassifier, Any, bool]:
    """Return (the model, its head or None, whether its weights are pretrained)."""
    state, notes = read_weights(config.weights) if config.weights else (None, {})
    downloads = not (config.from_scratch or config.weights)
    image_size = config.image_size or notes.get("image_size")
    network = source.create_network(len(class_names), image_size, downloads)
    if config.image_size and source.library != "function":
        building.check_patch_size(network, config.image_size)
    model = building.wrap_network(source, network, config, split, class_names, notes)
    if (output_count := building.count_outputs(model)) != len(class_names):
        raise ValueError(
            f"{config.model} has {output_count} outputs for {len(class_names)} classes. Its last "
            "layer must use the number of classes that it is called with."
        )
    head = heads.find_head(model)
    if state is not None:
        load_weights(network, state, str(config.weights), head)
    if source.library == "function":
        return model, head, state is not None or building.has_trained_norms(network)
    return model, head, not config.from_scratch


def _compute_fingerprint(model: ImageClassifier, head: Any, needs_values: bool) -> str:
    """Identify the initial weights. Random ones can differ by machine, so shapes stand in."""
    if needs_values:
        return serialization.compute_backbone_fingerprint(model.network, head)
    shapes = [(name, *tensor.shape) for name, tensor in model.network.state_dict().items()]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()
