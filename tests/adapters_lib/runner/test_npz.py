import numpy as np
import pytest
import torch

from adapters_lib.runner import data

IMAGES = np.random.default_rng(0).integers(256, size=(20, 6, 5, 3), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 4


def save_and_load(tmp_path, **arrays):
    np.savez(tmp_path / "données.npz", **arrays)
    return data.load_dataset(tmp_path / "données.npz")


@pytest.mark.parametrize("names", [("{}_images", "{}_labels"), ("X_{}", "y_{}")])
@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES, LABELS),
        (IMAGES / 255, LABELS.astype(float)),
        (IMAGES.astype(np.float32), LABELS[:, None]),
        (IMAGES.astype(">i8"), np.eye(4)[LABELS]),
        (IMAGES.transpose(0, 3, 1, 2), LABELS + 1),
    ],
)
def test_supported_layouts_give_the_same_tensors(tmp_path, names, images, labels):
    parts = {"train": slice(12), "test": slice(12, None)}
    pairs = list(zip(names, (images, labels), strict=True))
    dataset = save_and_load(tmp_path, **{n.format(p): a[parts[p]] for p in parts for n, a in pairs})
    x, y = dataset.test.load_tensors()
    torch.testing.assert_close(x, torch.tensor(IMAGES[12:]).permute(0, 3, 1, 2) / 255)
    assert y.tolist() == LABELS[12:].tolist()
    assert (len(dataset.train), len(dataset.classes)) == (12, 4)


def test_unsplit_file_gets_disjoint_splits(tmp_path):
    dataset = save_and_load(tmp_path, images=IMAGES[..., 0], labels=LABELS)
    assert (len(dataset.train), len(dataset.test), dataset.train.shape) == (16, 4, (1, 6, 5))
    assert (
        len(
            torch.cat([dataset.train.load_tensors()[0], dataset.test.load_tensors()[0]]).unique(
                dim=0
            )
        )
        == 20
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": IMAGES}, "Name its arrays train_images"),
        ({"images": IMAGES}, "no labels"),
        ({"x": IMAGES, "y": LABELS[1:]}, "20 images and 19 labels"),
        ({"x": IMAGES / 128 - 1, "y": LABELS}, "without normalising"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "values from nan"),
        ({"x": IMAGES.reshape(20, -1), "y": LABELS}, "greyscale or RGB"),
        ({"x": IMAGES, "y": 0 * LABELS}, "fewer than two classes"),
        ({"x": IMAGES, "y": LABELS.astype(str)}, "not integers"),
        ({"x": IMAGES.astype(object), "y": LABELS}, "numeric arrays"),
        (
            {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": LABELS + 1},
            "no training images of 4",
        ),
    ],
)
def test_invalid_file_raises_data_error(tmp_path, arrays, message):
    with pytest.raises(data.DataError, match=f"données.npz: .*{message}"):
        save_and_load(tmp_path, **arrays)
