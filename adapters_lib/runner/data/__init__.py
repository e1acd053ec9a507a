"""Labelled images from directories, tables, arrays, split files and named datasets."""

from adapters_lib.runner.data.class_names import format_names, read_class_names
from adapters_lib.runner.data.dataset_objects import import_dataset
from adapters_lib.runner.data.directories import is_unlabelled
from adapters_lib.runner.data.image_array import ImageArray
from adapters_lib.runner.data.image_files import DataError, ImageFiles
from adapters_lib.runner.data.leakage import exclude_seen_images
from adapters_lib.runner.data.new_classes import (
    read_given_names,
    replace_classes,
    warn_on_numeric_names,
)
from adapters_lib.runner.data.prefetch import Batch, LoadFunction, prefetch_batches
from adapters_lib.runner.data.preprocessing import ImageInput, Preprocessor
from adapters_lib.runner.data.sources import (
    Dataset,
    check_test_images,
    hold_out_test_split,
    load_dataset,
    load_unlabelled,
    load_with_classes,
    read_classes,
    resolve_source,
    try_load_dataset,
)
from adapters_lib.runner.data.split import Split
from adapters_lib.runner.data.symmetry import is_flip_safe, is_trivial_augment_safe
from adapters_lib.runner.data.transforms import ImageTransform, draw_seeds

__all__ = [
    "Batch",
    "DataError",
    "Dataset",
    "ImageArray",
    "ImageFiles",
    "ImageInput",
    "ImageTransform",
    "LoadFunction",
    "Preprocessor",
    "Split",
    "check_test_images",
    "draw_seeds",
    "exclude_seen_images",
    "format_names",
    "hold_out_test_split",
    "import_dataset",
    "is_flip_safe",
    "is_trivial_augment_safe",
    "is_unlabelled",
    "load_dataset",
    "load_unlabelled",
    "load_with_classes",
    "prefetch_batches",
    "read_class_names",
    "read_classes",
    "read_given_names",
    "replace_classes",
    "resolve_source",
    "try_load_dataset",
    "warn_on_numeric_names",
]
