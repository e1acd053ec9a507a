"""Adversarial examples as verified PNG files, with a manifest."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from PIL import Image

from dac.evaluation.markup import encode_csv
from dac.threats import Threat

_COLUMNS = (
    *("index", "clean_path", "adversarial_path", "label", "label_name", "prediction"),
    *("prediction_name", "confidence", "distance", "norm", "eps", "attack", "source"),
)
_DISTANCE_TOLERANCE = 1e-3  # grey levels, as in `Threat.representable`


@dataclass(frozen=True)
class Verifier:
    """The model behind one batch. Its functions take (row indices, those rows' inputs).

    Attributes:
        compute_logits: A row of NaN means that the model gave no answer.
        attack_eight_bit: Returns adversarial inputs on the 8-bit grid, and each one's attack.
    """

    batch_size: int
    compute_logits: Callable[[Tensor, Tensor], Tensor]
    attack_eight_bit: Callable[[Tensor, Tensor], tuple[Tensor, Sequence[str]]] | None = None


class ExampleBatch(NamedTuple):
    """As in `Examples`. `first_index` is the first sample's index in the data."""

    clean: Tensor
    adversarial: Tensor
    labels: Tensor
    attacks: Sequence[str]
    threat: Threat
    first_index: int


def check_output_directory(path: Path) -> None:
    if path.is_file() or any(path.glob("[!.]*")):
        raise ValueError(f"{path} exists and is not empty. Save the examples to a new directory.")


def check_eight_bit_eps(threat: Threat) -> None:
    if threat.max_eps < threat.grey_level * (1 - _DISTANCE_TOLERANCE):
        raise ValueError(
            f"eps={threat.max_eps:g} is less than one grey level, {threat.grey_level:g}, so a PNG "
            "cannot hold the perturbation. Use a larger eps, or save the tensors."
        )


@dataclass
class ExampleWriter:
    """Attributes:
    sources: Where each sample of the data came from, if that is known.
    rows: The manifest so far.
    omitted_count: The examples that failed verification.
    """

    output_directory: Path
    class_names: Sequence[str]
    sources: Sequence[str] = ()
    rows: list[list[Any]] = field(default_factory=list)
    omitted_count: int = 0

    def write_batch(self, batch: ExampleBatch, verifier: Verifier) -> None:
        self.omitted_count += len(self.try_write_batch(batch, verifier))

    def try_write_batch(self, batch: ExampleBatch, verifier: Verifier) -> Tensor:
        """Write the rows that name an attack. Return those that failed verification."""
        clean, threat = batch.clean, replace(batch.threat, eight_bit=True)
        if clean.ndim != 4 or clean.shape[1] not in (1, 3) or batch.labels.ndim != 1:
            raise ValueError(
                "Only N x C x H x W greyscale or RGB images with one label each can be saved, got "
                f"inputs {tuple(clean.shape)} and labels {tuple(batch.labels.shape)}. Save "
                "`.clean` and `.adversarial` with torch.save."
            )
        check_eight_bit_eps(threat)
        self.output_directory.mkdir(parents=True, exist_ok=True)
        rows = torch.tensor([bool(name) for name in batch.attacks]).nonzero().squeeze(1)
        if not len(rows):
            return rows
        pixels = threat.to_pixels(clean)
        x0 = threat.round_to_grey_levels(pixels)
        moved = threat.clamp(x0 + threat.to_pixels(batch.adversarial) - pixels)[rows]
        x, names = threat.representable(x0[rows], moved), [batch.attacks[i] for i in rows.tolist()]
        rows = rows[~self._write_verified(batch, verifier, rows, x0[rows], x, names)]
        if len(rows) and verifier.attack_eight_bit:
            inputs = threat.normalize(x0[rows]).to(clean.dtype)
            inputs, new_names = verifier.attack_eight_bit(rows, inputs)
            x, names = threat.to_pixels(inputs), [name or "8-bit rounding" for name in new_names]
            rows = rows[~self._write_verified(batch, verifier, rows, x0[rows], x, names)]
        return rows

    def write_manifest(self) -> Path:
        if self.omitted_count:
            warnings.warn(
                f"{self.omitted_count} of {len(self.rows) + self.omitted_count} adversarial "
                "examples are not saved: as 8-bit images they no longer fool the model.",
                stacklevel=3,
            )
        path = self.output_directory / "manifest.csv"
        path.write_bytes(encode_csv(_COLUMNS, sorted(self.rows)))
        return path

    def _write_verified(
        self,
        batch: ExampleBatch,
        verifier: Verifier,
        rows: Tensor,
        x0: Tensor,
        x: Tensor,
        attack_names: Sequence[str],
    ) -> Tensor:
        """Write the pixels of `rows`, and return a mask of those whose files pass verification."""
        threat, indices = batch.threat, (rows + batch.first_index).tolist()
        eps_text = f"{threat.max_eps / threat.grey_level:.6g}"
        paths = [self.output_directory / f"{i:05}_adversarial_{eps_text}.png" for i in indices]
        clean_paths = [path.with_stem(path.stem.replace("adversarial", "clean")) for path in paths]
        x0, x = _write_and_read(x0, clean_paths, threat), _write_and_read(x, paths, threat)
        logits = verifier.compute_logits(rows, threat.normalize(x).to(batch.clean.dtype))
        confidences, predictions = logits.float().softmax(1).max(1)
        distances, labels = threat.geometry.size(x - x0), batch.labels[rows]
        tolerance = _DISTANCE_TOLERANCE * threat.grey_level
        verified = (predictions != labels) & confidences.isfinite()
        verified &= distances <= threat.max_eps + tolerance
        verified &= (threat.project(x0, x) - x).abs().flatten(1).amax(1) <= tolerance  # per feature
        names = dict(enumerate(self.class_names))
        for i, pair in enumerate(zip(clean_paths, paths, strict=True)):
            if verified[i]:
                label, prediction = int(labels[i]), int(predictions[i])
                classes = label, names.get(label, ""), prediction, names.get(prediction, "")
                measures = round(float(confidences[i]), 6), round(float(distances[i]), 7)
                source = self.sources[indices[i]] if self.sources else ""
                setting = threat.norm, threat.max_eps, attack_names[i], source
                self.rows.append(
                    [indices[i], *(p.name for p in pair), *classes, *measures, *setting]
                )
            else:
                for path in pair:
                    path.unlink()
        return verified


def _write_and_read(pixels: Tensor, paths: Sequence[Path], threat: Threat) -> Tensor:
    """Write each image, and return the pixels that the files hold."""
    black = -1 if threat.has_bounds(-1, 1) else 0
    levels = ((pixels - black) / threat.grey_level).round()
    if not 0 <= levels.min() <= levels.max() <= 255:
        raise ValueError(
            f"Pixels from {pixels.min():g} to {pixels.max():g} do not fit a PNG. Evaluate with "
            "bounds of (0, 1), (-1, 1) or (0, 255), and normalization= if they are normalised."
        )
    arrays = []
    for image, path in zip(levels.byte().permute(0, 2, 3, 1).squeeze(3), paths, strict=True):
        Image.fromarray(image.numpy()).save(path)
        with Image.open(path) as file:
            arrays.append(np.atleast_3d(np.asarray(file)))
    stored = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).contiguous().to(pixels.dtype)
    return stored / round(1 / threat.grey_level, 1) + black
