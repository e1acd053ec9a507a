"""Exporting a classifier as ONNX. onnx and onnxscript are optional."""

import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
lazy from onnx_ir.passes import common as onnx_passes


def require_onnx() -> None:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise ValueError("--onnx needs the onnx extra: `pip install onnx onnxscript`.")


def export_onnx(
    model: nn.Module, transform: Mapping[str, Any], class_names: Sequence[str], path: Path
) -> None:
    """Write `model` as a graph from any batch of "images" in [0, 1] to "logits" or "embeddings".

    Its metadata holds `class_names` and `transform`, the resizing that images need, as JSON.
    """
    example = torch.zeros(2, 3, transform["size"], transform["size"])
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # about torch's own internals
            program = torch.onnx.export(
                model.eval(),
                (example,),
                input_names=["images"],
                output_names=["logits" if class_names else "embeddings"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise ValueError(
            f"torch cannot convert this model to ONNX: {reason}. Export it without --onnx."
        ) from error
    assert program is not None
    # The exporter's debugging records hold stack traces, with this machine's paths.
    onnx_passes.ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props["class_names"] = json.dumps(list(class_names))
    program.model.metadata_props["transform"] = json.dumps(transform)
    program.save(path)
