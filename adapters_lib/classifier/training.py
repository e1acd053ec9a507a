"""From options to a finished classifier run."""

import hashlib
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

import dac
from adapters_lib import models
from adapters_lib.classifier import serialization
from adapters_lib.classifier.architecture import compute_architecture_fingerprint
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.classifier.heads import find_heads, initialize_heads, refit_to_batch_statistics
from adapters_lib.classifier.methods import build_method
from adapters_lib.classifier.model import ImageClassifier
from adapters_lib.models import lora, wrapping
from adapters_lib.models.checkpoints import Checkpoint
from adapters_lib.runner import data, storage, training

_PROBE_SAMPLES, _GPU_PROBE_SAMPLES = 256, 1000
_HEAD_SAMPLES, _MIN_HEAD_SHOTS, _MAX_HEAD_SHOTS = 1000, 4, 100
_WARM_UP = 0.05


def train_classifier(
    options: ClassifierConfig, source: models.ModelSource | None = None
) -> storage.Run:
    """`source` replaces `options.model`, for a function that has no importable name."""
    weights = options.weights and storage.resolve_weights_path(options.weights, False)
    paths = {
        "weights": weights,
        "extra_data": options.extra_data and data.resolve_source(options.extra_data),
    }
    session = training.Session(options, model=models.resolve_name(options.model), **paths)
    resize = session.config.resize or session.stored_config.get("resize")
    config, context = session.config.model_copy(update={"resize": resize}), session.context
    source = source or models.find_source(config.model)
    _check_options(config, source)
    dataset = session.dataset
    validation_split, train_split = _split_validation(dataset, config, options.model_fields_set)
    extra_split = None
    if config.extra_data:
        name_lists = dataset.classes, session.class_names
        extra_split = data.load_extra(
            config.extra_data, name_lists, [validation_split, dataset.val, dataset.test]
        )

    with context.fork_rng(config.seed):
        model, heads, is_pretrained = _build_model(source, config, train_split, session)
        fingerprint = _compute_fingerprint(model, heads, is_pretrained or config.lora)
        architecture = compute_architecture_fingerprint(model, model.image_size)
        if config.lora:
            lora.adapt_network(model.network, heads, config.rank)
    is_opaque = source.library == "function" and not weights
    initial = _compute_initial_fingerprint(source, model) if is_opaque else fingerprint
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"{config.model} has no parameter with requires_grad=True to train.")
    has_batch_norm = any(isinstance(module, _BatchNorm) for module in model.modules())
    session.config = config.resolve_defaults(
        len(train_split), model.image_size, is_pretrained, has_batch_norm, options.model_fields_set
    )
    config = session.resolve_augmentation()
    method = build_method(model.to(context.device), config)
    training_config = replace(
        build_training_config(config, model.transform),
        keep_best=bool(validation_split and method.attack),
        extra_split=extra_split,
    )
    batch_size = min(training_config.batch_size, len(train_split))
    if extra_split and not 0 < (count := round(config.extra_ratio * batch_size)) <= min(
        len(extra_split), batch_size - 1
    ):
        raise ValueError(
            f"--extra-ratio takes {count} of a batch's {batch_size} images from the "
            f"{len(extra_split)} of --extra-data. Change it, or --batch-size."
        )
    wrapping.select_memory_format(model)
    test_loader = session.create_loader(dataset.test, model.transform, config.test_samples)

    def train_and_evaluate() -> None:
        session.print_status(f"The model is {'pretrained' if is_pretrained else 'new'}.")
        shots = min(max(_HEAD_SAMPLES // len(model.class_names), _MIN_HEAD_SHOTS), _MAX_HEAD_SHOTS)
        sample = train_split.sample_per_class(shots, config.seed)[0]
        head_loader = session.create_loader(sample, model.transform)
        has_new_head = is_pretrained and initialize_heads(model, heads, head_loader)
        baseline = (
            {"before_training": session.evaluate(model, test_loader)} if is_pretrained else {}
        )
        if has_new_head:
            refit_to_batch_statistics(model, heads, head_loader)
        probe = build_probe(test_loader, validation_split or train_split, config)
        session.train(config.method, method, train_split, training_config, probe)
        serialization.save_model(session, model, source)
        lora.merge_adapters(model.eval())
        splits = {"trained": train_split, "validated": validation_split, "extra": extra_split}
        evaluation = session.evaluate(model, test_loader) | baseline
        session.finish(model, test_loader, splits, evaluation=evaluation)

    return session.execute(
        model.image_size,
        fingerprint,
        train_and_evaluate,
        extra_fingerprint=extra_split.compute_fingerprint() if extra_split else "",
        architecture_fingerprint=architecture,
        initial_fingerprint=initial,
    )


def build_training_config(
    config: ClassifierConfig, transform: data.ImageTransform
) -> training.TrainingConfig:
    if (config.shift or 0) >= transform.size:
        raise ValueError(f"--shift must be less than the image size, {transform.size}.")
    flags: dict[str, Any] = {"flip": bool(config.flip), "augment": bool(config.augment)}
    transform = replace(transform, **config.model_dump(include={"crop", "shift"}) | flags)
    return training.TrainingConfig.from_options(config, warm_up=_WARM_UP, transform=transform)


def build_probe(
    loader: training.EvaluationLoader, split: data.Split, config: ClassifierConfig
) -> training.Probe:
    samples = _GPU_PROBE_SAMPLES if config.preset == "gpu" else _PROBE_SAMPLES
    return training.Probe(
        replace(loader, split=split, samples=samples), config.eps, norm=config.norm
    )


def _check_options(config: ClassifierConfig, source: models.ModelSource) -> None:
    if config.attack != "pgd":
        training.parse_attack_name(config.attack)
    if config.from_scratch and (config.weights or config.lora or source.library == "function"):
        raise ValueError(
            "--from-scratch requires a timm or Hugging Face --model, without --weights or --lora."
        )


def _split_validation(
    dataset: data.Dataset, options: ClassifierConfig, explicit_names: Container[str]
) -> tuple[data.Split, data.Split]:
    """Return (the images that select the checkpoint, those to train on)."""
    if not options.validation_share:
        return dataset.train[:0], dataset.train
    is_explicit = "validation_share" in explicit_names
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
    source: models.ModelSource,
    config: ClassifierConfig,
    split: data.Split,
    session: training.Session[ClassifierConfig],
) -> tuple[ImageClassifier, list[Any], bool]:
    """Return (the model, its heads, whether its weights are pretrained)."""
    checkpoint = Checkpoint(config.weights) if config.weights else None
    config, class_names = wrapping.apply_notes(config, checkpoint), session.class_names
    downloads = not (config.from_scratch or checkpoint)
    network = source.create_network(len(class_names), config.image_size, downloads)
    model_input = wrapping.resolve_input(source, network, config, split)
    remedy = "Its last layer must use the number of classes that it is called with"
    model = ImageClassifier.from_source(source, network, model_input, class_names, remedy)
    heads = find_heads(model)
    if checkpoint:
        reading = wrapping.load_checkpoint(source, model, checkpoint, config, heads)
        training.print_status(reading, session.context)
    training.print_status(f"The model takes {model.describe_preprocessing()}.", session.context)
    if source.library == "function":
        return model, heads, bool(checkpoint) or has_trained_norms(network)
    return model, heads, not config.from_scratch


def has_trained_norms(network: nn.Module) -> bool:
    """Whether a function returned pretrained weights. A new norm layer's scales are all equal."""
    norms = (m for m in network.modules() if "Norm" in type(m).__name__)
    scales = (getattr(norm, "weight", None) for norm in norms)
    return any(isinstance(s, Tensor) and bool(s.min() < s.max()) for s in scales)


def _compute_fingerprint(model: ImageClassifier, heads: list[Any], needs_values: bool) -> str:
    """Identify the initial weights. Random ones can differ by machine, so shapes stand in."""
    if needs_values:
        return serialization.compute_backbone_fingerprint(model.network, heads)
    shapes = [(name, *tensor.shape) for name, tensor in model.network.state_dict().items()]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def _compute_initial_fingerprint(source: models.ModelSource, model: ImageClassifier) -> str:
    """A function may return any weights, random or not, so those under one seed identify it."""
    with dac.fork_rng(torch.device("cpu"), seed=0):
        network = source.create_network(len(model.class_names), None, False)
    return storage.compute_weights_fingerprint(
        network, filter(is_lazy, network.state_dict(keep_vars=True).values())
    )
