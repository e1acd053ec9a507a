"""Converting one image, from a file or from memory, to the tensor that a model takes."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from adapters_lib.runner.data.decoding import (
    OVERSAMPLING,
    RawImage,
    infer_white_level,
    reduce_image,
)
from adapters_lib.runner.data.image_files import DataError
from adapters_lib.runner.data.prefetch import to_unit_range
from adapters_lib.runner.data.transforms import ImageTransform

type ImageInput = str | Path | bytes | BinaryIO | Image.Image | np.ndarray | Tensor

_CHANNEL_COUNTS = (1, 3, 4)
_PIXEL_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Preprocessor:
    """The decoding and resizing of a run. `white_levels` is as in `ImageFiles`."""

    transform: ImageTransform
    white_levels: dict[str, float] = field(default_factory=dict)

    def __call__(self, image: ImageInput) -> Tensor:
        """Return a 3 x size x size tensor in [0, 1]."""
        size = self.transform.size
        if isinstance(image, np.ndarray | Tensor):
            array = parse_array(image)
            if array.dtype.kind == "f" and array.shape in ((size, size, 1), (size, size, 3)):
                # Rounding to 8 bits would change a small perturbation.
                return torch.from_numpy(array).permute(2, 0, 1).expand(3, -1, -1).contiguous()
        size = self.transform.decoding_size
        raw = read_raw_image(image, size)
        levels = {
            dtype: max(self.white_levels.get(dtype, 0), infer_white_level(dtype, peak))
            for dtype, peak in raw.measure_peak().items()
        }
        return to_unit_range(self.transform.resize(reduce_image(raw.to_rgb(levels), size)))[0]


def read_raw_image(image: Any, size: int | None = None) -> RawImage:
    """With `size`, a large JPEG is decoded at a reduced scale, as in `ImageFiles.load_image`."""
    if isinstance(image, np.ndarray | Tensor):
        array = parse_array(image)
        if array.dtype == np.uint16:
            samples = array[..., :3].repeat(3 if array.shape[2] == 1 else 1, 2)
            return RawImage(Image.new("RGB", array.shape[1::-1]), samples)
        levels = array if array.dtype == np.uint8 else (array * 255).round().astype(np.uint8)
        return RawImage(Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels))
    if isinstance(image, io.TextIOBase):
        raise DataError('The stream is in text mode. Open the file with mode "rb".')
    content = image.read() if hasattr(image, "read") else image
    try:
        if isinstance(content, Image.Image):
            return RawImage.from_image(content)
        if isinstance(content, bytes | bytearray | memoryview):
            return RawImage.read(io.BytesIO(content), size and OVERSAMPLING * size)
        if isinstance(content, str | os.PathLike):
            return RawImage.read(Path(content).expanduser(), size and OVERSAMPLING * size)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(
            f"Cannot decode the image: {str(error).rstrip('.')}. Pass a whole JPEG or PNG file, "
            "and rewind a stream that was already read."
        ) from error
    raise DataError(
        f"Expected a path, bytes, a binary stream, a PIL image or an array, got "
        f"{type(image).__name__}."
    )


def parse_array(image: np.ndarray | Tensor) -> np.ndarray:
    """Return an H x W x C array: uint8, uint16, or float32 in [0, 1]."""
    is_tensor = isinstance(image, Tensor)
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    array = image[..., None] if image.ndim == 2 else image
    if image.ndim == 3 and image.shape[0] in _CHANNEL_COUNTS:
        # Where both layouts fit, tensors have channels first and arrays have them last.
        is_channels_first = is_tensor or image.shape[2] not in _CHANNEL_COUNTS
        array = image.transpose(1, 2, 0) if is_channels_first else image
    if array.ndim != 3 or array.shape[2] not in _CHANNEL_COUNTS or not array.size:
        raise DataError(
            f"An image has shape {image.shape}, expected H x W, H x W x C or C x H x W, with 1, 3 "
            "or 4 channels."
        )
    if array.dtype in (np.uint8, np.uint16):
        return array
    if array.dtype.kind not in "buif":
        raise DataError(f"An image has dtype {array.dtype}, expected numbers.")
    low, high = float(array.min()), float(array.max())
    if low >= -_PIXEL_TOLERANCE and high <= 1 + _PIXEL_TOLERANCE:
        return array.astype(np.float32).clip(0, 1)
    if not 0 <= low <= high <= 255 or (array % 1).any():
        raise DataError(
            f"An image has values from {low:g} to {high:g}. Pass integers from 0 to 255, or floats "
            "from 0 to 1, without normalising."
        )
    return array.astype(np.uint8)
