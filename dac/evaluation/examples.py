"""The adversarial examples that an evaluation keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
lazy from matplotlib.figure import Figure

from dac.evaluation.example_files import (
    ExampleBatch,
    ExampleWriter,
    Verifier,
    check_output_directory,
)
from dac.threats import Threat
lazy from dac.evaluation import plots

_TENSOR_NAMES = ("clean", "adversarial", "labels", "predictions", "robust")


@dataclass(frozen=True)
class Examples:
    """Every sample in order, on the CPU. `adversarial` is the clean input unless one was found.

    Attributes:
        attacks: For each sample, the name of the attack that fooled it, or "".
        class_names: The model's `class_names` or `config.id2label`, or the dataset's `classes`.
    """

    clean: Tensor
    adversarial: Tensor
    labels: Tensor
    predictions: Tensor
    robust: Tensor
    attacks: tuple[str, ...]
    threat: Threat
    class_names: Sequence[str] = ()
    _verifiers: tuple[Verifier, ...] = field(default=(), repr=False)  # one per batch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_verifiers": ()}  # they hold the model

    def plot(
        self, path: str | Path | None = None, count: int = 6, class_names: Sequence[str] = ()
    ) -> Figure:
        """Draw clean image, perturbation and adversarial image, for `count` fooled samples."""
        unchanged = (self.adversarial == self.clean).flatten(1).all(1)
        selected = unchanged.argsort(stable=True)[:count]
        names = dict(enumerate(class_names or self.class_names))
        labels, predictions = (
            [names.get(i, f"class {i}") if isinstance(i, int) else "several labels" for i in column]
            for column in (self.labels[selected].tolist(), self.predictions[selected].tolist())
        )
        clean, adversarial = map(self.threat.to_pixels, (self.clean, self.adversarial))
        return plots.plot_examples(
            clean[selected], adversarial[selected], labels, predictions, path
        )

    def save(self, output_directory: str | Path, class_names: Sequence[str] = ()) -> Path:
        """Write a clean and an adversarial PNG of each fooled sample. Return manifest.csv's path.

        Each pair is read back, and kept only if it is within eps and the model, with its current
        weights, misclassifies it. A sample that rounding to 8 bits corrects is attacked again.
        """
        check_output_directory(output_directory := Path(output_directory).expanduser())
        writer = ExampleWriter(output_directory, class_names or self.class_names)
        self.write_images(writer)
        return writer.write_manifest()

    def write_images(self, writer: ExampleWriter, first_index: int = 0) -> None:
        if not self._verifiers:
            raise ValueError("Copied or unpickled examples have no model. Save the original ones.")
        start = 0
        for verifier in self._verifiers:
            rows = slice(start, start + verifier.batch_size)
            columns = self.clean[rows], self.adversarial[rows], self.labels[rows]
            batch = ExampleBatch(*columns, self.attacks[rows], self.threat, first_index + start)
            writer.write_batch(batch, verifier)
            start = rows.stop


def concatenate_examples(parts: Sequence[Examples]) -> Examples:
    if len({(part.clean.shape[1:], part.labels.shape[1:]) for part in parts}) > 1:
        raise ValueError("keep_examples needs batches of one shape. Pad them all to one length.")
    tensors: dict[str, Any] = {n: torch.cat([getattr(p, n) for p in parts]) for n in _TENSOR_NAMES}
    return replace(
        parts[0],
        **tensors,
        attacks=tuple(*part.attacks for part in parts),
        _verifiers=tuple(*part._verifiers for part in parts),
    )


def find_class_names(model: Any, data: Any) -> list[str]:
    if id2label := getattr(getattr(model, "config", None), "id2label", None):
        return [str(id2label[index]) for index in sorted(id2label)]
    names = getattr(model, "class_names", None)
    while names is None and data is not None:  # through loaders and subsets
        names, data = getattr(data, "classes", None), getattr(data, "dataset", None)
    return [*map(str, names)] if isinstance(names, Sequence) else []
