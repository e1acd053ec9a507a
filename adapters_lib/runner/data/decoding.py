"""Converting an image file of any depth and mode to 8-bit RGB."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from PIL import Image, ImageOps

# The sample value that maps to 255, keyed by the dtype of files with more than 8 bits.
type WhiteLevels = Mapping[str, float]
type Peak = dict[str, float]

OVERSAMPLING = 4  # images are first reduced cheaply, to at least this multiple of the size
_TIFF_SAMPLE_FORMAT = 339  # 1, the default, is unsigned
_LOW_BYTE_MODES = frozendict(
    {
        f"{bands};16{order}": f"{bands};16{opposite}"
        for bands in ("RGB", "RGBA", "RGBX")
        for order, opposite in ("BL", "LB", "NB")
    }
)
_MIN_CONTRAST = 64  # mean distance from white, of 255, for content to be composited on white


@dataclass(frozen=True)
class RawImage:
    """Pillow's image, and its `samples` without alpha if they have more than 8 bits."""

    image: Image.Image
    format: str | None
    samples: Any = None

    @classmethod
    def read(cls, path: Path | BinaryIO, min_size: int | None = None) -> Self:
        """Apply EXIF rotation. With `min_size`, a large JPEG is decoded at a reduced scale."""
        with Image.open(path) as file:
            if min_size:
                file.draft(None, (min_size, min_size))
            is_unsigned = getattr(file, "tag_v2", {}).get(_TIFF_SAMPLE_FORMAT, (1,))[0] == 1
            is_deep_colour = any(_get_raw_mode(tile) in _LOW_BYTE_MODES for tile in file.tile)
            image = ImageOps.exif_transpose(file)
        samples = np.asarray(image) if is_deep_colour or image.mode[0] in "IF" else None
        if samples is not None and is_deep_colour:
            samples = (samples.astype(np.uint16) * 256 + _read_low_bytes(path))[..., :3]
        elif samples is not None and image.mode == "I" and is_unsigned:
            samples = samples.view(np.uint32)  # Pillow reads it as int32
        return cls(image, file.format, samples)

    def measure_peak(self) -> Peak:
        """Return {dtype: maximum sample}, or {} for an 8-bit image."""
        if self.samples is None:
            return {}
        low, high = float(self.samples.min()), float(self.samples.max())
        if not 0 <= low <= high < math.inf:
            raise ValueError(f"its samples range from {low:g} to {high:g}, expected finite >= 0")
        return {self.samples.dtype.name: high}

    def to_rgb(self, white_levels: WhiteLevels = frozendict()) -> Image.Image:
        image = self.image
        for dtype, peak in self.measure_peak().items():  # Pillow's own conversion clips at 255
            scale = 255 / (white_levels.get(dtype) or infer_white_level(dtype, peak))
            image = Image.fromarray((self.samples * scale).round().clip(0, 255).astype(np.uint8))
            if self.image.mode == "RGBA":
                image.putalpha(self.image.getchannel("A"))
        return _remove_alpha(image) if image.has_transparency_data else image.convert("RGB")


def decode_image(path: Path, size: int, white_levels: WhiteLevels = frozendict()) -> Image.Image:
    """Return the image in 8-bit RGB, ready for resizing to `size`."""
    return reduce_image(RawImage.read(path, OVERSAMPLING * size).to_rgb(white_levels), size)


def reduce_image(image: Image.Image, size: int) -> Image.Image:
    factor = min(image.size) // (OVERSAMPLING * size)
    return image.reduce(factor) if factor > 1 else image


def infer_white_level(dtype: str, peak: float) -> float:
    """Return the maximum of the smallest usual range that holds `peak`.

    Cameras store 10, 12 or 14 bits in 16-bit files, which do not record the depth.
    """
    if peak < (16 if dtype.startswith("float") else 2):
        return max(1.0, peak)
    bit_count = max(8, math.ceil(peak).bit_length())
    return float(2 ** (bit_count + bit_count % 2 * (bit_count < 16)) - 1)


def _remove_alpha(image: Image.Image) -> Image.Image:
    """Composite on white, or on black if the content is so light that white would hide it."""
    image = image.convert("RGBA")
    on_white, on_black = (
        Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")
        for colour in ("white", "black")
    )
    contrast = 255 - np.asarray(on_white).min(2).mean()
    opacity = np.asarray(image.getchannel("A")).mean() / 255
    return on_black if contrast < _MIN_CONTRAST * opacity else on_white


def _get_raw_mode(tile: Any) -> Any:
    return tile.args[0] if isinstance(tile.args, tuple) else tile.args


def _read_low_bytes(path: Path | BinaryIO) -> Any:
    """Pillow keeps the high byte of 16-bit colour. In the opposite byte order that is the low."""

    def swap_byte_order(tile: Any) -> Any:
        mode = _LOW_BYTE_MODES[_get_raw_mode(tile)]
        return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)

    with Image.open(path) as file:
        file.tile = [swap_byte_order(tile) for tile in file.tile]
        return np.asarray(ImageOps.exif_transpose(file))
