"""Loading a finished D3 run, and exporting it as a `torch.export` program."""

import io
from pathlib import Path

import torch
from torch import Tensor, nn

from adapters_lib.d3.adapter_setup import build_adapter
from adapters_lib.d3.config import D3Config
from adapters_lib.d3.detection.detector import Status
from adapters_lib.d3.model.backbone import load_backbone
from adapters_lib.d3.model.system import D3
from adapters_lib.runner import files, storage

DETECTOR_FILE = "detector.safetensors"
REFERENCES_FILE = "kde.safetensors"


def get_adapter_file(name: str) -> str:
    return f"{name}.safetensors"


def load_system(run: storage.Run, weights: str | None) -> D3:
    config, path = D3Config.parse(run.manifest.config), run.folder / DETECTOR_FILE
    detector_state = storage.load_tensors(path)
    system = load_uncalibrated_system(run, config, weights)
    storage.restore_trainable_state(system.detector, detector_state, path)
    return system


def load_uncalibrated_system(run: storage.Run, config: D3Config, weights: str | None) -> D3:
    backbone = load_backbone(weights or config.weights, config.stem)
    run.check_weights(backbone.fingerprint)
    class_count = len(run.manifest.classes)
    adapters = {n: build_adapter(n, backbone, class_count, config) for n in config.adapters}
    for name, adapter in adapters.items():
        path = run.folder / get_adapter_file(name)
        storage.restore_trainable_state(adapter, storage.load_tensors(path), path)
    system = D3(adapters, config, run.manifest.class_names)
    system.references = storage.load_tensors(run.folder / REFERENCES_FILE)
    return system


def export_system(system: D3, directory: Path) -> None:
    """Write a program for `torch.export.load`, whose module returns the verdict as a dict."""
    example = torch.rand(2, 3, system.image_size, system.image_size)
    for weight in system.parameters():  # torch.export.save warns on channels-last tensors
        weight.data = weight.data.contiguous()
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(_VerdictModule(system), (example,), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, buffer := io.BytesIO())
    files.write_atomic(directory / "model.pt2", buffer.getvalue())
    metadata = {
        "class_names": system.class_names,
        "adapter_names": system.adapter_names,
        "statuses": [status.name.lower() for status in Status],
        "image_size": system.image_size,
    }
    files.write_json(directory / "classes.json", metadata)


class _VerdictModule(nn.Module):
    def __init__(self, system: D3) -> None:
        super().__init__()
        self.system = system

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.system.inspect(images)._asdict()
