import struct

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image, ImageOps

from adapters_lib.runner.data import (
    DataError,
    ImageArray,
    ImageFiles,
    ImageTransform,
    Preprocessor,
    load_unlabelled,
)

COLOUR = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
GREY = COLOUR[..., :1].repeat(3, 2)


def read_pixels(path, size=12):
    return (
        ImageTransform(size).load_pixels(ImageFiles([path]), [0])[0].permute(1, 2, 0).numpy() * 1.0
    )


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # display rotated clockwise
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif)


def build_saver(pixels, mode=None, **options):
    image = Image.fromarray(pixels)
    return lambda path: (image.convert(mode) if mode else image).save(path, **options)


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("turned.png", save_rotated, COLOUR),
        ("turned.tif", save_rotated, COLOUR),
        ("größe 写真.PNG", build_saver(COLOUR), COLOUR),
        ("grey.png", build_saver(GREY[..., 0]), GREY),
        ("palette.gif", build_saver(COLOUR), COLOUR),
        ("opaque.png", build_saver(COLOUR, "RGBA"), COLOUR),
        ("clear.png", build_saver(np.dstack([COLOUR, 0 * GREY[..., 0]])), 0 * COLOUR + 255),
        ("keyed.png", build_saver(0 * GREY[..., 0], "P", transparency=0), 0 * COLOUR + 255),
        ("print.tif", build_saver(COLOUR, "CMYK"), COLOUR),
        ("print.jpg", build_saver(COLOUR, "CMYK", quality=100), COLOUR),
        ("deep.png", build_saver(GREY[..., 0].astype(np.uint16) * 257), GREY),
        ("deep.pgm", build_saver(GREY[..., 0].astype(np.uint16) * 257), GREY),
        ("float.tif", build_saver(GREY[..., 0].astype(np.float32) / 255), GREY),
    ],
)
def test_decode_applies_orientation_and_mode(tmp_path, name, save, expected):
    save(tmp_path / name)
    np.testing.assert_allclose(
        read_pixels(tmp_path / name), expected, atol=3 if ".jpg" in name else 1e-3
    )


@pytest.mark.parametrize("size", [(57, 40), (33, 61), (9, 14), (32, 32)])
def test_resize_matches_open_clip(tmp_path, size):
    image = Image.fromarray(COLOUR).resize(size)
    image.save(tmp_path / "a.png")
    expected, transform = (
        open_clip.image_transform(32, False, (0, 0, 0), (1, 1, 1))(image),
        ImageTransform(32),
    )
    array = ImageArray(np.asarray(image).transpose(2, 0, 1)[None], 255)
    for images in (ImageFiles([tmp_path / "a.png"]), array):
        torch.testing.assert_close(transform.load_pixels(images, [0])[0] / 255, expected)


def test_large_image_reduction_matches_exact_resize(tmp_path):
    Image.fromarray(COLOUR).resize((1500, 1500)).save(tmp_path / "a.jpg", quality=95)
    exact = Image.open(tmp_path / "a.jpg").resize((32, 32))
    assert np.abs(read_pixels(tmp_path / "a.jpg", 32) - np.asarray(exact)).mean() < 2.5


def test_loading_lists_every_corrupt_file(tmp_path):
    Image.fromarray(COLOUR).resize((200, 200)).save(tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:-900])
    (tmp_path / "empty.png").touch()
    with pytest.raises(DataError, match=r"(?s)cut\.jpg.*empty\.png") as error:
        load_unlabelled([tmp_path])
    assert "good" not in str(error.value)


def save_tiff(path, samples, is_inverted=False):
    """Write an uncompressed TIFF, since Pillow cannot write uint32 or 16-bit colour."""
    height, width, channel_count = samples.shape
    tags = {256: width, 257: height, 258: 8 * samples.itemsize}
    tags |= {262: 0 if is_inverted else 1 + channel_count // 3}
    tags |= {273: 8, 277: channel_count, 279: samples.nbytes}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = struct.pack("<2sHI", b"II", 42, 8 + samples.nbytes)
    path.write_bytes(header + samples.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4))


def test_deep_white_is_zero_tiff_is_inverted(tmp_path):
    save_tiff(tmp_path / "a.tif", GREY[..., :1].astype(np.uint16) * 257, is_inverted=True)
    np.testing.assert_allclose(read_pixels(tmp_path / "a.tif"), 255 - GREY, atol=1e-3)


def test_opened_deep_colour_image_is_read_or_refused(tmp_path):
    save_tiff(tmp_path / "a.tif", (COLOUR / 255 * 4095).round().astype(np.uint16))
    preprocess = Preprocessor(ImageTransform(12))
    with Image.open(tmp_path / "a.tif") as image:
        np.testing.assert_allclose(preprocess(image).permute(1, 2, 0) * 255, COLOUR, atol=1e-3)
        with pytest.raises(ValueError, match="only the top 8 bits"):  # it is loaded by now
            preprocess(image)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_despite_a_mistyped_tag(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(COLOUR).save(tmp_path / "valid.jpg", exif=exif)
    entries = struct.pack("<HHIIHHI4s", 274, 3, 1, orientation, 282, 2, 3, b"72")
    mistyped = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.fromarray(COLOUR).save(tmp_path / "mistyped.jpg", exif=mistyped)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "valid.jpg"))
    np.testing.assert_allclose(read_pixels(tmp_path / "mistyped.jpg"), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "white", "channel_count"),
    [
        *(("uint16", white, count) for white in (1023, 4095, 65535) for count in (1, 3)),
        *(("uint32", white, 1) for white in (255, 4095, 2**24 - 1, 2**32 - 1)),
        ("int32", 2**31 - 1, 1),
        ("float32", 255, 1),
        ("float32", 4095, 1),
    ],
)
def test_deep_images_share_one_white_level(tmp_path, dtype, white, channel_count):
    expected = np.stack([COLOUR, COLOUR // 8])[..., :channel_count] / 255
    for index, samples in enumerate((expected * white).astype(dtype)):
        if dtype.startswith("u"):
            save_tiff(tmp_path / f"{index}.tif", samples)
        else:
            Image.fromarray(samples[..., 0]).save(tmp_path / f"{index}.tif")
    both = load_unlabelled([tmp_path])
    dark = load_unlabelled([tmp_path / "1.tif"], both.images.white_levels)
    for split, pixels in ((both, expected), (dark, expected[1:])):
        x = split.load_tensors(transform=ImageTransform(12))[0].permute(0, 2, 3, 1)
        np.testing.assert_allclose(x[..., :channel_count], pixels, atol=1.1 / 255)


def test_negative_samples_are_refused(tmp_path):
    Image.fromarray(np.array([[-1000, 3000]], np.int32)).save(tmp_path / "scan.tif")
    with pytest.raises(DataError, match=r"scan\.tif: its samples range from -1000 to 3000"):
        load_unlabelled([tmp_path])


@pytest.mark.parametrize("value", [0, 255])
def test_shape_on_transparency_stays_visible(tmp_path, value):
    mask = GREY[..., 0] > 200
    pixels = np.dstack([np.full(mask.shape, value), 255 * mask]).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert (read_pixels(tmp_path / "a.png")[..., 0] == np.where(mask, value, 255 - value)).all()


@pytest.mark.parametrize("size", [(400, 3), (3, 400)])
def test_elongated_image_is_cropped_before_resizing(tmp_path, monkeypatch, size):
    image = Image.fromarray(COLOUR).resize(size)
    image.save(tmp_path / "a.png")
    expected = open_clip.image_transform(32, is_train=False, mean=(0, 0, 0), std=(1, 1, 1))(image)
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *a: sizes.append(a[1]) or resize(*a))
    actual = ImageTransform(32).load_pixels(ImageFiles([tmp_path / "a.png"]), [0])[0] / 255
    torch.testing.assert_close(actual, expected, atol=2 / 255, rtol=0)
    assert sizes == [(32, 32)]
