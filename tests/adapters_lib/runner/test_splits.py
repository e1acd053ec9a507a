import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from adapters_lib.runner import data
from tests.adapters_lib.runner.test_sources import get_paths
from tests.adapters_lib.tiny import save_images


def test_hold_out_keeps_copies_in_any_format_on_one_side(tmp_path):
    for path in list(save_images(tmp_path, {"": 8}).rglob("*.png")):
        with Image.open(path) as image:
            for suffix in (".bmp", ".jpg"):
                image.save(path.with_suffix(suffix))
    dataset = data.load_dataset(tmp_path)
    splits = dataset.test, *dataset.train.split_stratified(0.5)
    originals = [{path.with_suffix("") for path in get_paths(split)} for split in splits]
    assert [len(paths) for paths in originals] == [6, 9, 9]
    assert len(set.union(*originals)) == 24


def test_hold_out_keeps_array_copies_on_one_side(tmp_path):
    x = np.random.default_rng(0).random((40, 4, 4))
    np.savez(tmp_path / "a.npz", x=np.tile(x, (3, 1, 1)), y=[0, 1] * 60)
    dataset = data.load_dataset(tmp_path / "a.npz")
    train, test = (set((split.indices % 40).tolist()) for split in (dataset.train, dataset.test))
    assert (len(train), len(test), train & test) == (30, 10, set())


def test_similar_jpegs_are_not_copies(tmp_path):
    random = np.random.default_rng(0)
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        for index in range(4):
            pixels = random.normal(128, 3, (32, 32, 3)).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / name / f"{index}.jpg")
    dataset = data.load_dataset(tmp_path)
    assert len(torch.cat([dataset.train.groups, dataset.test.groups]).unique()) == 8


def test_copies_with_different_labels_stay_in_training(tmp_path):
    save_images(tmp_path, {"": 2}, {"a": 0, "b": 99})
    (tmp_path / "c").mkdir()
    shutil.copy(tmp_path / "a/0.png", tmp_path / "c")
    with pytest.warns(UserWarning, match="2 training images have a copy with another label"):
        dataset = data.load_dataset(tmp_path)
    assert (dataset.train.labels.bincount().tolist(), len(dataset.test)) == ([2, 1, 1], 1)


def test_overlap_is_excluded_from_validation_and_test(tmp_path):
    save_images(tmp_path, {"train": 2, "val": 2, "test": 2})
    shutil.copy(tmp_path / "train/red/0.png", tmp_path / "val/red/copy.png")
    shutil.copy(tmp_path / "val/red/0.png", tmp_path / "test/red/copy.png")
    with pytest.warns(UserWarning, match="1 (val|test) images are excluded"):
        dataset = data.load_dataset(tmp_path)
    assert [(len(s), s.excluded_count) for s in (dataset.val, dataset.test)] == [(6, 1), (6, 1)]


@pytest.mark.parametrize(
    ("sizes", "count", "expected"),
    [((1000, 3, 1), 200, [198, 1, 1]), ((600, 300, 100), 50, [30, 15, 5]), ((2, 1), "all", [2, 1])],
)
def test_stratified_sample_is_proportional_and_has_every_class(sizes, count, expected):
    labels = np.repeat(range(len(sizes)), sizes)
    split = data.Split.from_images(data.ImageArray(np.zeros((len(labels), 1, 1, 1))), labels)
    assert split.sample_stratified(count).labels.bincount().tolist() == expected


def test_symlink_loops_and_runs_are_not_data(tmp_path):
    root = save_images(tmp_path / "data", {"": 4})
    for link, target in {"red/up": root, "red/self": root / "red", "parent": tmp_path}.items():
        (root / link).symlink_to(target)
    (root / "linked").symlink_to(save_images(tmp_path / "other", {"": 4}, {"x": 128}) / "x")
    for run in (root / "run", root / "runs/a/b", root / "red/run"):
        run.mkdir(parents=True)
        (run / "run.json").write_text('{"format_version": 2}')
        shutil.copy(root / "red/0.png", run / "examples.png")
    dataset = data.load_dataset(root)
    assert (dataset.classes, len(dataset.train.images)) == (["blue", "green", "linked", "red"], 16)
