"""Loading a finished CLIP run, and exporting it in the format of its pretrained weights."""

from pathlib import Path

from adapters_lib.clip_lora import encoders
from adapters_lib.clip_lora.classifier import ClipClassifier
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.clip_lora.pretrained import load_pretrained
from adapters_lib.runner import files, storage

ADAPTER_FILE = "adapter.safetensors"


def load_model(run: storage.Run, weights: str | None) -> ClipClassifier:
    config, path = ClipConfig.parse(run.manifest.config), run.folder / ADAPTER_FILE
    adapter_state = storage.load_tensors(path)
    model = _load_pretrained_model(run, config, weights)
    if config.method != "zero-shot":
        model.add_adapters(config)
    storage.restore_trainable_state(model, adapter_state, path)
    model.merge_adapters()
    return model


def load_zero_shot_model(run: storage.Run, weights: str | None) -> ClipClassifier:
    return _load_pretrained_model(run, ClipConfig.parse(run.manifest.config), weights).eval()


def _load_pretrained_model(
    run: storage.Run, config: ClipConfig, weights: str | None
) -> ClipClassifier:
    pretrained = load_pretrained(config, weights, is_stored=True)
    run.check_weights(storage.compute_weights_fingerprint(pretrained.clip))
    return ClipClassifier(pretrained, run.manifest.class_names, config.prompt)


def export_model(run: storage.Run, model: ClipClassifier, directory: Path) -> None:
    model.backbone.save(directory, encoders.get_open_clip_state(model.clip))
    classes = {"class_names": model.class_names, "prompt": run.manifest.config["prompt"]}
    files.write_json(directory / "classes.json", classes)
