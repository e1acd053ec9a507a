"""Loading a `--data` source as validated, disjoint splits."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from adapters_lib.runner.data import directories, label_tables, npz
from adapters_lib.runner.data.class_names import find_outputs, format_names, normalize_name
from adapters_lib.runner.data.decoding import WhiteLevels
from adapters_lib.runner.data.discovery import SPLIT_ALIASES, find_images, list_subdirectories
from adapters_lib.runner.data.fingerprints import HASH_LENGTH, group_copies
from adapters_lib.runner.data.image_files import DataError, ImageFiles, set_white_levels
from adapters_lib.runner.data.image_index import ImageIndex
from adapters_lib.runner.data.named_datasets import DATASET_LOADERS
from adapters_lib.runner.data.split import SourceData, Split
from adapters_lib.runner.options import TableOptions
from adapters_lib.runner.storage import Run
from adapters_lib.runner.terminal import escape_controls

_TEST_FRACTION, _MAX_UNLABELLED_TEST = 0.25, 1000
_NO_COLUMNS = TableOptions()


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


def read_source(source: str | Path, options: TableOptions = _NO_COLUMNS) -> SourceData:
    """List a named dataset, class directories, a label table, an .npz file or a CoOp split file."""
    path = Path(source).expanduser()
    with _prefix_errors(source):
        if loader := DATASET_LOADERS.get(resolve_source(str(source))):
            content = loader()
        elif path.is_dir():
            content = directories.read_directory(path, options)
        elif not path.exists():
            raise DataError(
                "No such file or directory. Check the path, or name one of the datasets "
                + ", ".join(DATASET_LOADERS)
            )
        elif {".tar", ".tgz", ".zip"} & {suffix.lower() for suffix in path.suffixes}:
            raise DataError("it is an archive. Unpack it, and pass the directory")
        elif (suffix := path.suffix.lower()) in (".xlsx", ".xls", ".ods"):
            raise DataError("it is a spreadsheet. Save it as CSV UTF-8, and pass that file")
        elif suffix in (*label_tables.TABLE_SUFFIXES, ".txt"):  # Excel saves a TSV as .txt
            index = ImageIndex(path.parent)
            content = label_tables.merge_entries(
                index, *label_tables.read_tables(index, [path], options)
            )
        else:
            content = directories.read_coop(path) if suffix == ".json" else npz.read_npz(path)
        if options.has_columns() and not content.readings:
            raise DataError("it has no label table. Remove the --*-column options")
    return content


def read_classes(source: str | Path, options: TableOptions = _NO_COLUMNS) -> list[str]:
    return read_source(source, options).classes


def load_dataset(source: str | Path, options: TableOptions = _NO_COLUMNS) -> Dataset:
    """Load `source` for training."""
    with _open_source(source, options) as content:
        return _build_dataset(content)


def load_optionally_labelled(source: str | Path, options: TableOptions) -> Dataset:
    """As `load_dataset`. A directory whose images have no classes gives a dataset with none."""
    root = Path(source).expanduser()
    try:
        return load_dataset(source, options)
    except DataError:
        if not root.is_dir() or options.has_columns():
            raise
    print(f"Reading the images in {escape_controls(str(root))} without labels.", file=sys.stderr)
    named = {SPLIT_ALIASES.get(path.name.lower()): path for path in list_subdirectories(root)}
    if "train" in named and "test" in named:
        splits = _separate_splits(
            {name: load_unlabelled([named[name]]) for name in ("train", "test")}
        )
        return Dataset(splits["train"], splits["test"], [])
    split = load_unlabelled([root])
    test, train = split.split_stratified(min(_TEST_FRACTION, _MAX_UNLABELLED_TEST / len(split)))
    if len(test.select_distinct()) < 2:
        raise DataError(f"{root} has too few distinct images to hold out two. Pass at least 8.")
    return Dataset(train, test, [])


def load_with_classes(
    source: str | Path, name_lists: Sequence[Sequence[str]], options: TableOptions = _NO_COLUMNS
) -> Split:
    """Load the test images of `source`, or all if it has no splits, for a model without a run.

    Each of `name_lists` names the model's outputs, and the labels index those.
    """
    with _open_source(source, options) as content:
        *_, split = _separate_splits(content.splits).values()
        return _relabel(split, content.classes, name_lists)


def load_extra(
    source: str, name_lists: Sequence[Sequence[str]], held_out: Sequence[Split | None]
) -> Split:
    """Load the training images of a second source, without copies of the `held_out` ones."""
    with _open_source(source, _NO_COLUMNS) as content:
        split, *_ = _separate_splits(content.splits).values()
        split = _relabel(split, content.classes, name_lists)
        return exclude_copies(split, held_out, "they are test or validation images")


def load_unseen(
    run: Run,
    source: str | Path,
    options: TableOptions,
    select_own: Callable[[Dataset], Split] = lambda dataset: dataset.test,
    split_order: Sequence[str] = ("test", "val", "train"),
    uses: Sequence[str] = ("trained", "extra", "calibrated", "validated"),
) -> Split:
    """Load images of `source` that are not copies of any that `run.images` lists under `uses`.

    They are `select_own` of the run's own data, and the first split in `split_order` of other data.
    """
    manifest = run.manifest
    with _open_source(source, inherit_columns(run, source, options)) as content:
        own = None
        with suppress(DataError), warnings.catch_warnings(action="ignore"):
            dataset = _build_dataset(content)
            if dataset.train.compute_fingerprint() == manifest.data_fingerprint:
                own = select_own(dataset)
        split = own or content.splits[next(n for n in split_order if n in content.splits)]
        split = _relabel(split, content.classes, (manifest.classes, manifest.class_names))
        _set_white_levels([split], manifest.white_levels)
        # An unfinished run lists no images.
        return split if own and not run.finished else exclude_seen_images(split, run, uses)


def inherit_columns(run: Run, source: str | Path, options: TableOptions) -> TableOptions:
    """Return `options`, with the run's columns as defaults if `source` is the run's data."""
    config = run.manifest.config
    stored = config if resolve_source(str(source)) == config["data"] else {}
    return TableOptions.parse(
        {n: getattr(options, n) or stored.get(n) for n in TableOptions.model_fields}
    )


def load_unlabelled(
    sources: Sequence[Path], white_levels: WhiteLevels = frozendict(), draft_size: int | None = None
) -> Split:
    """Load image files, searching directories recursively, as `ImageFiles`. All labels are zero."""
    paths = [*list_images(source) for source in sources]
    set_white_levels([files := ImageFiles(paths, draft_size=draft_size)], white_levels)
    return replace(
        Split.from_images(files, [0] * len(paths)), groups=group_copies(files.fingerprints)
    )


def list_images(source: str | os.PathLike[str]) -> list[Path]:
    """Return the file `source`, or the images at any depth in that directory."""
    if not (path := Path(source).expanduser()).exists():
        raise DataError(f"There is no file or directory {path}.")
    if not (paths := find_images(path) if path.is_dir() else [path]):
        raise DataError(f"{path} has no images. Pass JPEG, PNG or similar files.")
    return paths


def exclude_seen_images(split: Split, run: Run, uses: Sequence[str]) -> Split:
    """Return `split` without copies of the images that `run.images` lists under any of `uses`."""
    images = run.images
    seen = [*images.get(use, ()) for use in uses]
    # Earlier formats store no thumbnails, so take them from the run's data if that is still there.
    if HASH_LENGTH in map(len, seen) and (path := Path(run.manifest.config["data"])).exists():
        with suppress(DataError), warnings.catch_warnings(action="ignore"):
            thumbnails = {
                key[:HASH_LENGTH]: pair[0][HASH_LENGTH:]
                for part in read_source(path).splits.values()
                for pair in zip(
                    part.compute_digests(), part.compute_format_1_digests(), strict=True
                )
                for key in pair
            }
            seen = [entry + thumbnails.get(entry, "") for entry in seen]
    groups = group_copies([*split.compute_digests(), *split.compute_format_1_digests(), *seen])
    own, format_1, used = groups.split([len(split), len(split), len(seen)])
    mask = torch.isin(own, torch.cat([used, own[torch.isin(format_1, used)]]))
    description = " or ".join(use for use in uses if use in images)
    return replace(split, groups=own).exclude(mask, "images", f"the run was {description} on them")


def exclude_copies(split: Split, others: Sequence[Split | None], reason: str) -> Split:
    """Return `split` without copies of the images in `others`."""
    digests = [*other.compute_digests() for other in (split, *others) if other]
    groups = group_copies(digests)
    return split.exclude(torch.isin(groups[: len(split)], groups[len(split) :]), "images", reason)


def check_test_images(dataset: Dataset, run: Run) -> None:
    """Raise DataError unless the finished `run` has `dataset`'s test and validation images."""
    fingerprint = run.manifest.held_out_fingerprint  # None in format 1
    if (
        fingerprint != dataset.compute_held_out_fingerprint()
        if fingerprint
        else set(dataset.test.compute_format_1_digests()) != set(run.images["tested"])
    ):
        raise DataError(
            f"The test or validation images, or their labels, have changed since {run.folder} "
            "finished. Measure it again with `dac evaluate --save`, or use a new --out."
        )


def hold_out_test_split(split: Split, classes: list[str]) -> Dataset:
    test, train = split.split_stratified(_TEST_FRACTION)
    if not test:
        raise DataError("it has one distinct image of each class, and none to test on. Add more")
    return Dataset(train, test, classes)


def resolve_source(source: str) -> str:
    """Return an absolute path, or a dataset's canonical name if no such path exists."""
    names = {normalize_name(name): name for name in DATASET_LOADERS}
    name = None if Path(source).exists() else names.get(normalize_name(source))
    return name or str(Path(source).expanduser().resolve())


def _build_dataset(content: SourceData) -> Dataset:
    if "train" not in content.splits:
        raise DataError("it has no training images. Add a train split")
    present = set(content.splits["train"].labels.tolist())
    if missing := [name for label, name in enumerate(content.classes) if label not in present]:
        raise DataError(f"it has no training images of {format_names(missing)}. Add or drop them")
    if len(content.classes) < 2:
        raise DataError("it has fewer than two classes. Add another")
    splits = _separate_splits(content.splits)
    if count := int(splits["train"].find_conflicting_copies().sum()):
        warnings.warn(f"{count} training images have a copy with another label.", stacklevel=2)
    if not (test := splits.get("test") or splits.pop("val", None)):
        return hold_out_test_split(splits["train"], content.classes)
    return Dataset(splits["train"], test, content.classes, splits.get("val"))


def _separate_splits(splits: Mapping[str, Split]) -> dict[str, Split]:
    """Return train, val and test with `groups` set, each without the images of an earlier one."""
    names = [name for name in ("train", "val", "test") if name in splits]
    _set_white_levels([*splits.values()], {})
    groups = group_copies([*splits[name].compute_digests() for name in names])
    separate, start = {}, 0
    for position, name in enumerate(names):
        split = replace(splits[name], groups=groups[start : start + len(splits[name])])
        reason = f"they are also in {' or '.join(names[:position])}"
        separate[name] = split.exclude(
            torch.isin(split.groups, groups[:start]), f"{name} images", reason
        )
        start += len(split)
    return separate


def _set_white_levels(splits: Sequence[Split], minimums: WhiteLevels) -> None:
    set_white_levels([s.images for s in splits if isinstance(s.images, ImageFiles)], minimums)


def _relabel(split: Split, classes: list[str], name_lists: Sequence[Sequence[str]]) -> Split:
    """Replace each label, which indexes `classes`, by the output of that name in `name_lists`."""
    outputs = dict(zip(classes, find_outputs(classes, name_lists), strict=True))
    if unknown := [name for name in classes if not outputs[name]]:
        raise DataError(
            f"the model has no output named {format_names(unknown)}; it has "
            f"{format_names(name_lists[0])}. Rename the classes, or pass --class-names"
        )
    labels = torch.tensor([min(outputs[name]) for name in classes])
    counts = labels[split.labels.unique()].bincount(minlength=len(name_lists[0]))
    if ambiguous := [
        f"{name} ({', '.join(map(str, sorted(outputs[name])))})"
        for name in map(classes.__getitem__, split.labels.unique().tolist())
        if len(outputs[name]) > 1 or counts[min(outputs[name])] > 1
    ]:
        raise DataError(
            f"the outputs of {format_names(ambiguous)} are ambiguous, because names repeat or "
            "differ only in case. Give each output its own name, in order, with --class-names"
        )
    return replace(split, labels=labels[split.labels])


@contextmanager
def _open_source(source: str | Path, options: TableOptions) -> Iterator[SourceData]:
    """Print how the tables of `source` were read, and name it in the block's errors."""
    content = read_source(source, options)
    for reading in content.readings:
        print(f"{escape_controls(reading).rstrip('.')}.", file=sys.stderr)
    with _prefix_errors(source):
        yield content


@contextmanager
def _prefix_errors(source: str | Path) -> Iterator[None]:
    try:
        yield
    except (DataError, OSError) as error:
        raise DataError(f"Cannot use {source}: {str(error).rstrip('.')}.") from error
