"""Loading a finished CLIP run, and exporting it as open_clip weights."""

from pathlib import Path

import safetensors.torch
from open_clip.push_to_hf_hub import save_for_hf

from adapters_lib.clip_lora import encoders
from adapters_lib.clip_lora.classifier import ClipClassifier
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.models.clip import backbone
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
    pretrained = backbone.load_backbone(config.model, config.weights, weights, is_stored=True)
    run.check_weights(storage.compute_weights_fingerprint(pretrained.clip))
    return ClipClassifier(pretrained, run.manifest.class_names, config.prompt)


def export_model(run: storage.Run, model: ClipClassifier, directory: Path) -> None:
    """Write the files that open_clip reads as the model `local-dir:{directory}`."""
    save_for_hf(model.clip, model.tokenizer, model.architecture, directory, skip_weights=True)
    config_path = directory / "open_clip_config.json"
    preprocess = {"preprocess_cfg": model.clip.visual.preprocess_cfg}  # it omits fill_color
    files.write_json(config_path, files.read_json(config_path) | preprocess)
    state = storage.copy_tensors(encoders.get_open_clip_state(model.clip))
    safetensors.torch.save_file(state, directory / "open_clip_model.safetensors")
    classes = {"class_names": model.class_names, "prompt": run.manifest.config["prompt"]}
    files.write_json(directory / "classes.json", classes)
