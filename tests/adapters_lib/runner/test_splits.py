import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import adapters_lib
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


def save_photos(root, transform=lambda image: image, suffix=".png", **options):
    """Save 8 crops of each of two real photos, as two classes."""
    for name, photo in zip("ab", load_sample_images().images, strict=True):
        (root / name).mkdir(parents=True)
        for index in range(8):
            crop = Image.fromarray(photo[200:296, 100 + 40 * index :][:, :96])
            transform(crop).save(root / name / f"{index}{suffix}", **options)
    return root


@pytest.mark.parametrize(
    ("transform", "suffix"),
    [
        (lambda image: image, ".webp"),
        (lambda image: image.resize((32, 32)), ".jpg"),
        (lambda image: image.resize((200, 150), Image.Resampling.NEAREST), ".png"),
    ],
)
def test_reencoded_and_resized_copies_leave_the_test_split(tmp_path, transform, suffix):
    save_photos(tmp_path / "test", transform, suffix)
    save_photos(tmp_path / "train").joinpath("a/3.png").unlink()
    with pytest.warns(UserWarning, match="15 test images are excluded"):
        assert [path.stem for path in get_paths(data.load_dataset(tmp_path).test)] == ["3"]


def test_evaluation_excludes_copies_of_the_images_of_a_run(tmp_path, classifier_options):
    options = classifier_options | {"data": save_photos(tmp_path / "a"), "steps": 1}
    run = adapters_lib.train_classifier(**options, method="clean", out=tmp_path / "run")
    copies = save_photos(tmp_path / "b", lambda image: image.resize((64, 64)), ".jpg")
    shutil.rmtree(options["data"])
    with pytest.warns(UserWarning, match="12 images are excluded"):
        result = adapters_lib.evaluate(run, model=options["model"], data=copies, suite="pgd20")
    assert result["samples"] == 4


@pytest.mark.parametrize(("name", "count"), [("clip-1", 4), ("clip-2", 4), ("classifier-2", 11)])
def test_earlier_runs_exclude_copies(image_directory, tmp_path, name, count):
    """Each run has `count` of the blue images. Re-encoded copies need its data too."""
    run = adapters_lib.Run.open(Path(__file__).parents[1] / "formats" / name)
    for path in (originals := image_directory / "train/blue").iterdir():
        Image.open(path).save(tmp_path / f"{path.stem}.jpg", quality=90)
    for source, run_data in (originals, tmp_path / "missing"), (tmp_path, image_directory):
        run.manifest.config["data"] = str(run_data)
        with pytest.warns(UserWarning, match=f"^{count} images are excluded"):
            split = data.exclude_seen_images(data.load_unlabelled([source]), run, ["trained"])
        assert len(split) == 12 - count


def test_handwritten_digits_have_no_copies():
    dataset = data.load_dataset("digits")
    assert len(torch.cat([dataset.train.groups, dataset.test.groups]).unique()) == 1797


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
