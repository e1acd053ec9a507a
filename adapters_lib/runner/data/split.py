"""Labelled images, and seeded sampling from them."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from adapters_lib.runner.data.augmentation import DRAW_COUNT, augment_batch
from adapters_lib.runner.data.discovery import get_natural_sort_key
from adapters_lib.runner.data.fingerprints import compute_hash
from adapters_lib.runner.data.image_array import ImageArray
from adapters_lib.runner.data.image_files import DataError, ImageFiles
from adapters_lib.runner.data.prefetch import Batch, prefetch_batches, to_unit_range
from adapters_lib.runner.data.transforms import ImageTransform


@dataclass(frozen=True)
class Split:
    """The images at `indices` of `images`, with their labels. Pixels are read on demand.

    Attributes:
        groups: One id per image, which its copies share. See `fingerprints.group_copies`.
        excluded_count: The number of images that `exclude` removed to give this split.
    """

    images: ImageArray | ImageFiles
    indices: Tensor
    labels: Tensor
    groups: Tensor
    excluded_count: int = 0

    @classmethod
    def from_images(cls, images: ImageArray | ImageFiles, labels: object) -> Self:
        indices = torch.arange(len(images))
        return cls(images, indices, torch.as_tensor(labels).long(), indices)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, selection: Tensor | slice) -> Split:
        return Split(
            self.images, self.indices[selection], self.labels[selection], self.groups[selection]
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """(channels, height, width). Only array-backed splits have one."""
        return tuple(self._array.array.shape[1:])

    def load_pixels(self, transform: ImageTransform | None) -> Batch:
        """Return (pixels, labels) on the CPU, in the stored form of `transform`."""
        indices, stored_form = (
            self.indices.tolist(),
            transform and transform.get_stored_form(self.images),
        )
        if stored_form is None:
            return self._array.load_pixels(indices), self.labels
        return stored_form.load_pixels(self.images, indices), self.labels

    def load_tensors(
        self, device: torch.device | str = "cpu", transform: ImageTransform | None = None
    ) -> Batch:
        """Return (images in [0, 1], labels). Any augmentation draws from the global generator."""
        x = to_unit_range(self.load_pixels(transform)[0].to(device))
        if transform and transform != transform.get_stored_form(self.images):
            draws = torch.rand(len(x), DRAW_COUNT)
            x = augment_batch(x, transform, draws, self.images.sizes[self.indices])
        return x, self.labels.to(device)

    def iter_batches(
        self, size: int, device: torch.device | str, transform: ImageTransform | None
    ) -> Iterator[Batch]:
        """Yield consecutive batches. `transform` must not be random."""
        batches = (self[start : start + size] for start in range(0, len(self), size))
        return prefetch_batches((partial(b.load_pixels, transform) for b in batches), device)

    def sample_per_class(self, per_class: Tensor | int, seed: int) -> tuple[Split, Split]:
        """Return (up to `per_class` images of each class, the rest). Samples of a seed nest."""
        shuffled = self._shuffle(seed)
        limit = per_class[shuffled.labels] if isinstance(per_class, Tensor) else per_class
        selected = _rank_among_equals(shuffled.labels) < limit
        return shuffled[selected], shuffled[~selected]

    def split_stratified(self, fraction: float) -> tuple[Split, Split]:
        """Return (a fixed `fraction` of each class, the rest). The rest keeps every class.

        All copies of an image are on one side. Copies with different labels are in the rest.
        """
        distinct = self[~self.find_conflicting_copies()].select_distinct()
        counts = distinct.labels.bincount()
        limits = (counts * fraction).round().clamp(min=1).minimum(counts - 1)
        shuffled = self._shuffle(seed=0)
        selected = torch.isin(shuffled.groups, distinct.sample_per_class(limits, seed=0)[0].groups)
        return shuffled[selected], shuffled[~selected]

    def sample(self, count: int | str) -> Split:
        """Return `count` images, or "all", in a fixed random order, so that runs compare."""
        return self._shuffle(seed=0)[: count if isinstance(count, int) else None]

    def sample_stratified(self, count: int | str) -> Split:
        """Like `sample`, with one image of each class first, and then the classes' proportions."""
        shuffled = self._shuffle(seed=0)
        quantiles = _rank_among_equals(shuffled.labels) / self.labels.bincount()[shuffled.labels]
        selected = quantiles.argsort(stable=True)[: count if isinstance(count, int) else None]
        return shuffled[selected.sort().values]

    def select_distinct(self) -> Split:
        """Return the first copy of each image."""
        return self[_rank_among_equals(self.groups) == 0]

    def find_conflicting_copies(self) -> Tensor:
        """Return a mask of the images that have a copy with another label."""
        groups = torch.stack([self.groups, self.labels]).unique(dim=1)[0]
        return torch.isin(self.groups, groups[_rank_among_equals(groups) > 0])

    def exclude(self, mask: Tensor, description: str, reason: str) -> Split:
        """Return the images outside `mask`, and warn that the others are excluded for `reason`."""
        if mask.all():
            raise DataError(f"all {description} are excluded: {reason}. Pass other images")
        if count := int(mask.sum()):
            warnings.warn(f"{count} {description} are excluded: {reason}.", stacklevel=2)
        return replace(self[~mask], excluded_count=self.excluded_count + count)

    def compute_digests(self) -> list[str]:
        """Return each image's fingerprint, as in images.json."""
        return [self.images.fingerprints[index] for index in self.indices.tolist()]

    def compute_format_1_digests(self) -> list[str]:
        """Return a hash of each image's stored bytes, which format 1 has in images.json."""
        return [compute_hash(self.images.read_bytes(index)) for index in self.indices.tolist()]

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256(self.labels.numpy().tobytes())
        for index in self.indices.tolist():
            digest.update(self.images.read_bytes(index))
        return digest.hexdigest()

    def _shuffle(self, seed: int) -> Split:
        return self[torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))]

    @property
    def _array(self) -> ImageArray:
        if isinstance(self.images, ImageFiles):
            raise DataError("Image files must be resized first. Pass an .npz file here.")
        return self.images


def _rank_among_equals(values: Tensor) -> Tensor:
    """Return, for each element, the number of equal elements before it."""
    sorted_values, order = values.sort(stable=True)
    ranks = torch.arange(len(values)) - torch.searchsorted(sorted_values, sorted_values)
    return ranks[order.argsort()]


class Entry(NamedTuple):
    """What a source says of one image file. `location` is the row of a label table, if any."""

    path: Path
    label: str
    split: str | None = None
    location: str = ""


@dataclass(frozen=True)
class SourceData:
    """The contents of a source: its classes, and any of "train", "val" and "test".

    Attributes:
        has_class_order: Whether the source numbers its classes. Otherwise they are sorted by name.
        readings: How each label table was read, to be printed.
    """

    classes: list[str]
    splits: dict[str, Split]
    has_class_order: bool = True
    readings: Sequence[str] = ()

    @classmethod
    def from_entries(
        cls, entries: Sequence[Entry], classes: Sequence[str] = (), readings: Sequence[str] = ()
    ) -> Self:
        names = classes or sorted({entry.label for entry in entries}, key=get_natural_sort_key)
        labels, splits = {name: label for label, name in enumerate(names)}, {}
        for split in ("train", "val", "test"):
            if rows := [entry for entry in entries if (entry.split or "train") == split]:
                files = ImageFiles([row.path for row in rows])
                splits[split] = Split.from_images(files, [labels[row.label] for row in rows])
        is_numbered = all(entry.location and entry.label.isdecimal() for entry in entries)
        return cls([*names], splits, bool(classes) or is_numbered, readings)
