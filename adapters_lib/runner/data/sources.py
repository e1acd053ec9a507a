"""Loading a `--data` source as validated training and test splits."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from adapters_lib.runner.data import directories, named_datasets, npz
from adapters_lib.runner.data.class_names import format_names, normalize_name
from adapters_lib.runner.data.decoding import WhiteLevels
from adapters_lib.runner.data.discovery import find_images
from adapters_lib.runner.data.image_files import DataError, ImageFiles, choose_white_levels
from adapters_lib.runner.data.label_tables import TABLE_SUFFIXES, read_tables
from adapters_lib.runner.data.leakage import exclude_copies, group_copies
from adapters_lib.runner.data.split import SourceData, Split
from adapters_lib.runner.storage import Run

_TEST_FRACTION = 0.25


@dataclass(frozen=True)
class Dataset:
    """`classes` are the source's own names for them, in the order of the labels."""

    train: Split
    test: Split
    classes: list[str]
    val: Split | None = None

    @property
    def white_levels(self) -> dict[str, float]:
        return self.train.images.white_levels if isinstance(self.train.images, ImageFiles) else {}

    def compute_held_out_fingerprint(self) -> str:
        return "".join(split.compute_fingerprint() for split in (self.test, self.val) if split)

    def sample_few_shot(self, shots: int | str, seed: int) -> tuple[Split, Split]:
        """Return (`shots` training images of each class, or "all"; the remaining ones)."""
        if isinstance(shots, str):
            return self.train, self.train[:0]
        counts = dict(zip(self.classes, self.train.labels.bincount().tolist(), strict=True))
        if insufficient := [f"{name} ({count})" for name, count in counts.items() if count < shots]:
            raise DataError(
                f"Too few training images for {shots} shots in {format_names(insufficient)}. "
                f"Add images, or pass --shots {min(counts.values())} or --shots all. Without a "
                "test split, a quarter of each class is held out."
            )
        return self.train.sample_per_class(shots, seed)


def load_dataset(source: str | Path) -> Dataset:
    """Load a named dataset, class directories, a label table, an .npz file or a CoOp split file."""
    with _prefix_errors(source):
        source_data = _read_source(source)
        splits = dict(source_data.splits)
        if "train" not in splits:
            raise DataError("it has no training images. Add a train split")
        present = set(splits["train"].labels.tolist())
        if missing := [c for label, c in enumerate(source_data.classes) if label not in present]:
            raise DataError(
                f"it has no training images of {format_names(missing)}. Add or drop them"
            )
        if len(source_data.classes) < 2:
            raise DataError("it has fewer than two classes. Add another")
        splits = _inspect_images(splits, {})
        if conflict_count := int(splits["train"].find_conflicting_copies().sum()):
            warnings.warn(
                f"{conflict_count} training images have a copy with another label.", stacklevel=2
            )
        disjoint = {"train": splits["train"]}
        for name in filter(splits.__contains__, ("val", "test")):
            disjoint[name] = exclude_copies(splits[name], name, disjoint)
        if not (test := disjoint.get("test") or disjoint.pop("val", None)):
            return hold_out_test_split(disjoint["train"], source_data.classes)
        return Dataset(disjoint["train"], test, source_data.classes, disjoint.get("val"))


def check_test_images(dataset: Dataset, run: Run) -> None:
    """Raise DataError unless the finished `run` has `dataset`'s test and validation images."""
    if (fingerprint := run.manifest.held_out_fingerprint) is None:  # the run was saved in format 1
        digests = set(dataset.test.compute_format_1_digests())
        is_unchanged = digests == set(run.images["tested"])
    else:
        is_unchanged = fingerprint == dataset.compute_held_out_fingerprint()
    if not is_unchanged:
        raise DataError(
            f"The test or validation images, or their labels, have changed since {run.folder} "
            "finished. Measure it again with `dac evaluate --save`, or use a new --out."
        )


def try_load_dataset(source: str | Path) -> Dataset | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # the caller may not use these splits
            return load_dataset(source)
    except DataError:
        return None


def load_with_classes(
    source: str | Path,
    name_lists: Sequence[Sequence[str]],
    split_order: Sequence[str] = ("test", "val", "train"),
    white_levels: WhiteLevels = frozendict(),
    exclude_overlap: bool = False,
) -> Split:
    """Load the first split in `split_order`, labelled by each class's index in `name_lists`.

    With `exclude_overlap`, it lacks the images that are also in a later split of `split_order`.
    """
    with _prefix_errors(source):
        source_data = _read_source(source)
        split_names = [name for name in split_order if name in source_data.splits]
        label_by_name = {
            normalize_name(name): label for names in name_lists for label, name in enumerate(names)
        }
        label_by_name |= {name: label for label, name in enumerate(name_lists[0])}
        labels = [
            label_by_name.get(name, label_by_name.get(normalize_name(name), -1))
            for name in source_data.classes
        ]
        if unknown := [name for name, y in zip(source_data.classes, labels, strict=True) if y < 0]:
            raise DataError(
                f"the run does not know {format_names(unknown)}. "
                f"It has {format_names(name_lists[0])}"
            )
        used_names = split_names if exclude_overlap else split_names[:1]
        splits = _inspect_images({n: source_data.splits[n] for n in used_names}, white_levels)
        split = splits.pop(used_names[0])
        if splits:
            split = exclude_copies(split, used_names[0], splits)
        return replace(split, labels=torch.tensor(labels)[split.labels])


def read_classes(source: str | Path) -> list[str]:
    with _prefix_errors(source):
        return _read_source(source).classes


def load_unlabelled(sources: Sequence[Path], white_levels: WhiteLevels = frozendict()) -> Split:
    """Load image files, searching directories recursively. All labels are zero."""
    paths = []
    for source in (source.expanduser() for source in sources):
        if not source.exists():
            raise DataError(f"There is no file or directory {source}.")
        if not (images := find_images(source) if source.is_dir() else [source]):
            raise DataError(f"{source} has no images. Pass JPEG, PNG or similar files.")
        paths += images
    peaks = dict(zip(paths, ImageFiles(paths).measure_peaks(), strict=True))
    files = ImageFiles(paths, choose_white_levels(peaks, white_levels))
    return Split.from_images(files, [0] * len(paths))


def hold_out_test_split(split: Split, classes: list[str]) -> Dataset:
    test, train = split.split_stratified(_TEST_FRACTION)
    if not test:
        raise DataError("it has one distinct image of each class, and none to test on. Add more")
    return Dataset(train, test, classes)


def resolve_source(source: str) -> str:
    """Return the dataset's canonical name, or an absolute path."""
    return _match_dataset_name(source) or str(Path(source).expanduser().resolve())


def _match_dataset_name(source: str | Path) -> str | None:
    """Return the dataset that `source` names, unless a path of that name exists."""
    names = {normalize_name(name): name for name in named_datasets.DATASET_LOADERS}
    return (
        None
        if Path(source).exists() or "/" in str(source)
        else names.get(normalize_name(str(source)))
    )


def _read_source(source: str | Path) -> SourceData:
    if name := _match_dataset_name(source):
        return named_datasets.DATASET_LOADERS[name]()
    path = Path(source).expanduser()
    if path.is_dir():
        return directories.read_directory(path)
    if not path.exists():
        raise DataError(
            "No such file or directory. Check the path, or name one of the datasets "
            + ", ".join(named_datasets.DATASET_LOADERS)
        )
    if {".tar", ".tgz", ".zip"} & {suffix.lower() for suffix in path.suffixes}:
        raise DataError("it is an archive. Unpack it, and pass the directory")
    if path.suffix.lower() in (*TABLE_SUFFIXES, ".txt"):  # Excel saves a TSV as .txt
        return directories.build_from_listings(read_tables(path.parent, [path]))
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise DataError("it is a spreadsheet. Save it as CSV UTF-8, and pass that file")
    return directories.read_coop(path) if path.suffix.lower() == ".json" else npz.read_npz(path)


def _inspect_images(splits: dict[str, Split], white_levels: WhiteLevels) -> dict[str, Split]:
    """Check that every file decodes, set the files' white levels, and identify copies."""
    collections = [s.images for s in splits.values() if isinstance(s.images, ImageFiles)]
    peaks = {
        path: summary.peak
        for images in collections
        for path, summary in zip(images.paths, images.summaries, strict=True)
    }
    levels = choose_white_levels(peaks, white_levels)
    for images in collections:
        images.white_levels.update(levels)
    return group_copies(splits)


@contextmanager
def _prefix_errors(source: str | Path) -> Iterator[None]:
    try:
        yield
    except (DataError, OSError) as error:
        raise DataError(f"Cannot use {source}: {str(error).rstrip('.')}.") from error
