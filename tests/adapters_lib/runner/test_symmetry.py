import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from adapters_lib.runner import data


def build_split(characters, colours=None, count=30):
    """`count` images of each character, at random positions and sizes."""
    random, images = np.random.default_rng(0), []
    for character, colour in zip(characters, colours or ["black"] * len(characters), strict=True):
        for _ in range(count):
            image = Image.fromarray(random.normal(200, 5, (32, 32, 3)).astype(np.uint8))
            font = ImageFont.load_default(int(random.integers(18, 26)))
            position = tuple(random.integers(12, 21, 2).tolist())
            ImageDraw.Draw(image).text(position, character, colour, font, anchor="mm")
            images.append(np.asarray(image).transpose(2, 0, 1))
    labels = np.repeat(range(len(characters)), count)
    return data.Split.from_images(data.ImageArray(np.stack(images), 255), labels)


def mirror_at_random(split, labels):
    """Make the classes in `labels` symmetric by construction."""
    images = split.images.array
    mask = np.isin(split.labels, labels) & (np.random.default_rng(1).random(len(images)) < 0.5)
    images[mask] = images[mask, ..., ::-1]
    return split


@pytest.mark.parametrize(
    ("characters", "labels", "expected"),
    [("bdpq", [], False), ("OXHT()", [0, 1, 2, 3], False), ("OXRF", [0, 1, 2, 3], True)],
)
def test_flip_is_safe_only_if_every_class_is_symmetric(characters, labels, expected):
    split = mirror_at_random(build_split(characters, count=100), labels)
    assert data.is_flip_safe(split) == expected


@pytest.mark.parametrize(
    ("characters", "colours", "expected"),
    [
        ("OO", ["black", "white"], False),
        ("HHH", ["red", "green", "blue"], False),
        ("bd", None, False),
        ("nu", None, False),
        ("O#.", None, True),
    ],
)
def test_trivial_augment_is_safe_only_if_classes_stay_apart(characters, colours, expected):
    assert data.is_trivial_augment_safe(build_split(characters, colours)) == expected


def test_flip_is_off_if_any_class_has_few_distinct_images():
    split = mirror_at_random(build_split("OX", count=100), [0, 1])
    assert data.is_flip_safe(split)
    assert not data.is_flip_safe(split[np.r_[:120]])
    assert not data.is_flip_safe(split[np.r_[:120].repeat(8)])
