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
from adapters_lib import models
from adapters_lib.classifier import attacks, serialization
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.classifier.heads import find_heads, initialize_heads, refit_to_batch_statistics
from adapters_lib.classifier.model import ImageClassifier
from adapters_lib.models import lora, wrapping
from adapters_lib.models.checkpoints import Checkpoint
from adapters_lib.runner import data, storage, training

PROBE_SAMPLES = frozendict(cpu=256, gpu=1000)
_HEAD_SAMPLES, _MIN_HEAD_SHOTS, _MAX_HEAD_SHOTS = 1000, 4, 100
_WARM_UP = 0.05


def train_classifier(
    options: ClassifierConfig, source: models.ModelSource | None = None
) -> storage.Run:
    """`source` replaces `options.model`, for a function that has no importable name."""
    weights = options.weights and storage.resolve_weights_path(options.weights, False)
    session = training.Session(options, model=models.resolve_name(options.model), weights=weights)
    resize = session.config.resize or session.stored_config.get("resize")
    config, context = session.config.model_copy(update={"resize": resize}), session.context
    source = source or models.find_source(config.model)
    _check_options(config, source)
    dataset = session.dataset
    validation_split, train_split = _split_validation(dataset, options)

    with context.fork_rng(config.seed):
        model, heads, is_pretrained = _build_model(source, config, train_split, session)
        fingerprint = _compute_fingerprint(model, heads, is_pretrained or config.lora)
        if config.lora:
            lora.adapt_network(model.network, heads, config.rank)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"{config.model} has no parameter with requires_grad=True to train.")
    has_batch_norm = any(isinstance(module, _BatchNorm) for module in model.modules())
    session.config = config.resolve_defaults(
        len(train_split), model.image_size, is_pretrained, has_batch_norm, options.model_fields_set
    )
    config = session.resolve_augmentation()
    training_config = build_training_config(config, model.transform)
    curriculum = attacks.build_curriculum(model.to(context.device), config)
    wrapping.select_memory_format(model)
    test_loader = training.EvaluationLoader(
        dataset.test, model.transform, context, config.micro_batch, config.test_samples
    )

    def train_and_evaluate() -> None:
        count = sum(p.numel() for p in model.parameters() if p.requires_grad)
        training.print_status(
            f"Training {count:,} parameters of a {'pretrained' if is_pretrained else 'new'} model "
            f"on {len(train_split)} images of {len(model.class_names)} classes, "
            f"for {config.steps} steps at learning rate {config.lr:g} "
            f"({config.preset} preset; {context}).",
            context,
        )
        shots = min(max(_HEAD_SAMPLES // len(model.class_names), _MIN_HEAD_SHOTS), _MAX_HEAD_SHOTS)
        sample = train_split.sample_per_class(shots, config.seed)[0]
        head_loader = replace(test_loader, split=sample, samples="all")
        has_new_head = is_pretrained and initialize_heads(model, heads, head_loader)
        evaluate = partial(
            training.evaluate_classifier, model, test_loader, config.eps, config.suite
        )
        baseline = {"before_training": evaluate()} if is_pretrained else {}
        if has_new_head:
            refit_to_batch_statistics(model, heads, head_loader)
        result = session.train(
            config.method,
            model,
            train_split,
            curriculum,
            replace(training_config, keep_best=bool(validation_split) and curriculum is not None),
            partial(compute_loss, config=config),
            replace(
                test_loader,
                split=validation_split or train_split,
                samples=PROBE_SAMPLES[config.preset],
            ),
            config.eps,
        )
        serialization.save_model(session, model, source)
        lora.merge_adapters(model.eval())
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


def build_training_config(
    config: ClassifierConfig, transform: data.ImageTransform
) -> training.TrainingConfig:
    values = config.model_dump()
    if values["shift"] >= values["image_size"]:
        raise ValueError(f"--shift must be less than the image size, {config.image_size}.")
    flags = {name: bool(values[name]) for name in ("flip", "augment")}
    transform = replace(transform, crop=values["crop"], shift=values["shift"], **flags)
    shared = {k: values[k] for k in training.TrainingConfig.__annotations__ if k in values}
    return training.TrainingConfig(
        **shared, schedule="cosine", warm_up=_WARM_UP, transform=transform
    )


def _check_options(config: ClassifierConfig, source: models.ModelSource) -> None:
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
