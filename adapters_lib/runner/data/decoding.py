"""Converting an image file of any depth and mode to 8-bit RGB."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from PIL import ExifTags, Image

# The sample value that maps to 255, keyed by the dtype of files with more than 8 bits.
type WhiteLevels = Mapping[str, float]

OVERSAMPLING = 4  # images are first reduced cheaply, to at least this multiple of the size
_MIN_CONTRAST = 64  # mean distance from white, of 255, for content to be composited on white
_LOW_BYTE_MODES = frozendict(
    {
        f"{bands};16{order}": f"{bands};16{opposite}"
        for bands in ("RGB", "RGBA", "RGBX")
        for order, opposite in ("BL", "LB", "NB")
    }
)
# By EXIF orientation. `ImageOps.exif_transpose` rewrites the other tags, and fails on bad ones.
_TRANSPOSITIONS = frozendict(zip(range(2, 9), (0, 3, 1, 5, 4, 6, 2), strict=True))


@dataclass(frozen=True)
class RawImage:
    """Pillow's upright image, and its `samples` without alpha if they have more than 8 bits."""

    image: Image.Image
    samples: Any = None

    @classmethod
    def read(cls, path: Path | BinaryIO, min_size: int | None = None) -> Self:
        """With `min_size`, a large JPEG is decoded at a reduced scale."""
        with Image.open(path) as file:
            file.draft(None, (min_size, min_size) if min_size else None)
            return cls.from_image(file)

    @classmethod
    def from_image(cls, file: Image.Image) -> Self:
        tags = getattr(file, "tag_v2", {})
        low_bytes, image = _read_low_bytes(file), _load_upright(file)
        if low_bytes is not None:
            return cls(image, (np.asarray(image, np.uint16) * 256 + low_bytes)[..., :3])
        bit_count = tags.get(ExifTags.Base.BitsPerSample, (8,))[0]
        if image.mode[0] not in "IF":
            if bit_count > 8 and np.asarray(image)[..., :3].max() < 64:
                raise ValueError(
                    "it has dark 16-bit colour samples, of which Pillow gives only the top 8 bits"
                )
            return cls(image)
        samples = np.asarray(image)
        if image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1:
            samples = samples.view(np.uint32)  # Pillow reads it as int32
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # Pillow inverts only 8 bits
            samples = (1 if image.mode == "F" else 2**bit_count - 1) - samples
        return cls(image, samples)

    def measure_peak(self) -> dict[str, float]:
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


def reduce_image(image: Image.Image, size: int) -> Image.Image:
    return image.reduce(max(1, min(image.size) // (OVERSAMPLING * size)))


def infer_white_level(dtype: str, peak: float) -> float:
    """Return the maximum of the smallest usual range that holds `peak`.

    Cameras store 10, 12 or 14 bits in 16-bit files, which do not record the depth.
    """
    if peak < (16 if dtype.startswith("float") else 2):
        return max(1.0, peak)
    bit_count = max(8, math.ceil(peak).bit_length())
    return float(2 ** (bit_count + bit_count % 2 * (bit_count < 16)) - 1)


def _load_upright(file: Image.Image) -> Image.Image:
    file.load()  # which transposes a TIFF, and removes its orientation
    method = _TRANSPOSITIONS.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    return file.copy() if method is None else file.transpose(Image.Transpose(method))


def _remove_alpha(image: Image.Image) -> Image.Image:
    """Composite on white, or on black if the content is so light that white would hide it."""
    on_white, on_black = (
        Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA"))
        for colour in ("white", "black")
    )
    contrast = 255 - np.asarray(on_white).min(2).mean()
    opacity = np.asarray(image.convert("RGBA").getchannel("A")).mean() / 255
    return (on_black if contrast < _MIN_CONTRAST * opacity else on_white).convert("RGB")


def _read_low_bytes(file: Any) -> Any:
    """Return the bytes that Pillow drops from 16-bit colour, if `file` is not yet loaded.

    Pillow keeps the high byte, which is the low one in the opposite byte order. It ignores the
    byte order of a compressed TIFF with separate planes.
    """
    tiles = getattr(file, "tile", ())
    arguments = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in tiles]
    if not any(mode in _LOW_BYTE_MODES for mode, *_ in arguments) or (
        file.format == "TIFF" and file.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2
    ):
        return None
    with Image.open(file.fp) as swapped:
        swapped.tile = [
            tile._replace(args=(_LOW_BYTE_MODES[mode], *rest) if rest else _LOW_BYTE_MODES[mode])
            for tile, (mode, *rest) in zip(tiles, arguments, strict=True)
        ]
        return np.asarray(_load_upright(swapped))
