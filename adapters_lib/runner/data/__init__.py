"""Labelled images from directories, tables, arrays, split files and named datasets."""

from adapters_lib.runner.data.class_names import (
    depends_on_sorting,
    find_outputs,
    format_names,
    pair_names,
    read_class_names,
    read_given_names,
)
from adapters_lib.runner.data.dataset_objects import import_dataset
from adapters_lib.runner.data.directories import is_unlabelled
from adapters_lib.runner.data.image_array import ImageArray
from adapters_lib.runner.data.image_files import DataError, ImageFiles
from adapters_lib.runner.data.prefetch import Batch, prefetch_batches
from adapters_lib.runner.data.preprocessing import ImageInput, Preprocessor
from adapters_lib.runner.data.sources import (
    Dataset,
    check_test_images,
    exclude_copies,
    exclude_seen_images,
    hold_out_test_split,
    inherit_columns,
    list_images,
    load_dataset,
    load_extra,
    load_optionally_labelled,
    load_unlabelled,
    load_unseen,
    load_with_classes,
    read_classes,
    read_source,
    resolve_source,
)
from adapters_lib.runner.data.split import Split
from adapters_lib.runner.data.symmetry import is_flip_safe, is_trivial_augment_safe
from adapters_lib.runner.data.transforms import ImageTransform

__all__ = [
    "Batch",
    "DataError",
    "Dataset",
    "ImageArray",
    "ImageFiles",
    "ImageInput",
    "ImageTransform",
    "Preprocessor",
    "Split",
    "check_test_images",
    "depends_on_sorting",
    "exclude_copies",
    "exclude_seen_images",
    "find_outputs",
    "format_names",
    "hold_out_test_split",
    "import_dataset",
    "inherit_columns",
    "is_flip_safe",
    "is_trivial_augment_safe",
    "is_unlabelled",
    "list_images",
    "load_dataset",
    "load_extra",
    "load_optionally_labelled",
    "load_unlabelled",
    "load_unseen",
    "load_with_classes",
    "pair_names",
    "prefetch_batches",
    "read_class_names",
    "read_classes",
    "read_given_names",
    "read_source",
    "resolve_source",
]
