"""Saving, loading and exporting the model of a classifier run."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from adapters_lib import models
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.classifier.model import ImageClassifier
from adapters_lib.models import checkpoints, lora, wrapping
from adapters_lib.runner import files, hardware, storage, training

MODEL_FILE, ADAPTER_FILE, DESCRIPTION_FILE = (
    "model.safetensors",
    "adapter.safetensors",
    "model.json",
)


class ModelDescription(wrapping.ModelInput):
    """model.json. `library` and `name` identify a `ModelSource`."""

    library: str
    name: str
    architecture: dict[str, Any]


def save_model(
    session: training.Session[ClassifierConfig], model: ImageClassifier, source: models.ModelSource
) -> None:
    description = ModelDescription(
        library=source.library,
        name=source.name,
        architecture=source.describe_architecture(model.network, session.config.from_scratch),
        input_format=model.input_format,
        preprocessing=model.preprocessing,
    )
    session.save_json(DESCRIPTION_FILE, description.model_dump(mode="json"))
    if session.config.lora:
        session.save_tensors(ADAPTER_FILE, storage.get_trainable_state(model.network))
    else:
        session.save_tensors(MODEL_FILE, model.network.state_dict())


def load_model(run: storage.Run, weights: str | None, passed_model: Any = None) -> ImageClassifier:
    """Only `passed_model` is ever imported or called, never a name that the run holds."""
    config, class_names = ClassifierConfig.parse(run.manifest.config), run.manifest.class_names
    if weights and not config.lora:
        raise ValueError(f"--weights has no effect: {run.folder} holds all of its weights.")
    path = run.folder / (ADAPTER_FILE if config.lora else MODEL_FILE)
    state, description = storage.load_tensors(path), _read_description(run)
    source = _select_source(run, description, passed_model)
    size, weights = description.input_format.image_size, weights or config.weights
    with hardware.ExecutionContext(torch.device("cpu")).fork_rng(config.seed):
        if config.lora:
            network = source.create_network(len(class_names), size, pretrained=not weights)
        else:
            network = source.restore_network(description.architecture, len(class_names))
        model = ImageClassifier.from_source(source, network, description, class_names)
        wrapping.select_memory_format(model)
        if not config.lora:
            checkpoints.load_state(network, state, str(path))
            return model.eval()
        # Beside the adapters, the file holds the weights of the heads alone.
        heads = [module for name, module in network.named_modules() if f"{name}.weight" in state]
        candidates = (
            checkpoints.Checkpoint(weights).find_candidates(network, heads) if weights else {}
        )
        for candidate in candidates.values():  # the fingerprint says which the run was trained on
            source.load_state(network, candidate, str(weights), heads)
            if compute_backbone_fingerprint(network, heads) == run.manifest.weights_fingerprint:
                break
        run.check_weights(compute_backbone_fingerprint(network, heads))
        lora.adapt_network(network, heads, config.rank)
    storage.restore_trainable_state(network, state, path)
    lora.merge_adapters(model.eval())
    return model


def export_model(run: storage.Run, model: ImageClassifier, directory: Path) -> None:
    description = _read_description(run)
    passed_model = model.network if description.library == "function" else None
    source = _select_source(run, description, passed_model)
    source.export(model, model.class_names, directory)
    metadata = {"class_names": model.class_names} | asdict(model.input_format)
    files.write_json(directory / "classes.json", metadata)


def compute_backbone_fingerprint(network: nn.Module, heads: Collection[nn.Module]) -> str:
    """Identify the weights outside `heads`, which may be new and random."""
    return storage.compute_weights_fingerprint(network, [*head.parameters() for head in heads])


def _read_description(run: storage.Run) -> ModelDescription:
    try:
        return ModelDescription.model_validate(files.read_json(run.folder / DESCRIPTION_FILE))
    except ValidationError:
        raise ValueError(
            f"{run.folder / DESCRIPTION_FILE} was not written by dac. Copy the run again."
        ) from None


def _select_source(
    run: storage.Run, description: ModelDescription, passed_model: Any
) -> models.ModelSource:
    if passed_model is not None:
        source = models.find_source(passed_model)
        if source.library != description.library:
            raise ValueError(
                f"{run.folder} was trained on {description.name!r}, not {source.name}."
            )
        return source
    if description.library == "function":
        raise ValueError(
            f"{run.folder} was trained on {description.name!r}, and opening a run never executes "
            "code. Pass the model again: --model module:function, or load(run, model=...)."
        )
    return models.create_source(description.library, description.name)
