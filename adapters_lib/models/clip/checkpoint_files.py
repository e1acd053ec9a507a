"""Loading a local checkpoint into an open_clip model, with errors that name any mismatch."""

from pathlib import Path

import open_clip
from torch import nn

from adapters_lib.models import checkpoints
from adapters_lib.runner.storage import translate_load_errors

_REMEDY = "Pass the --model that it was trained as, or a directory with its open_clip_config.json"


def load_checkpoint(clip: nn.Module, name: str, weights: str, allows_resizing: bool) -> None:
    """Load `weights`, a file or an open_clip directory, into `clip`, whose model name is `name`."""
    path = weights
    if Path(weights).is_dir() and not (
        path := open_clip.factory._find_checkpoint_in_dir(Path(weights))
    ):
        raise ValueError(f"{weights} has no weights file, such as open_clip_model.safetensors.")
    expected_content = f"a whole state dict of {name}, as safetensors or from torch.save"
    with translate_load_errors(path, expected_content), checkpoints.ignore_objects(path):
        state = open_clip.factory.load_state_dict(path)
    if any(key.startswith("vision_model.") for key in state):
        raise ValueError(f"{path} has transformers' tensor names. Pass its directory as --model.")
    if not any(key.endswith("logit_scale") for key in state):
        raise ValueError(
            f"{path} does not fit {name}: it has no logit_scale, so it is one encoder or another "
            "kind of model. Pass a checkpoint of both encoders."
        )
    mismatches = checkpoints.describe_mismatches(state, clip.state_dict())
    # open_clip would interpolate position embeddings to the architecture's length.
    if fatal := [m for m in mismatches if not (allows_resizing and "positional_embedding" in m)]:
        checkpoints.raise_load_error(path, mismatched=fatal, remedy=_REMEDY)
    with translate_load_errors(path, expected_content), checkpoints.ignore_objects(path):
        missing, unexpected = open_clip.load_checkpoint(clip, path, strict=False)
    if missing or unexpected:
        checkpoints.raise_load_error(path, missing, unexpected, remedy=_REMEDY)
