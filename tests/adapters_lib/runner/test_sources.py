import json
import pickle
import shutil
import unicodedata

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from timm.data import ImageNetInfo
from torch import nn
from torchvision import datasets

import adapters_lib
from adapters_lib.classifier.evaluation import _list_aliases
from adapters_lib.runner import data
from adapters_lib.runner.data import read_class_names
from tests.adapters_lib.tiny import COLOURS, save_images

RANDOM = np.random.default_rng(0)


def get_paths(split):
    return [split.images.paths[row] for row in split.indices]


def labels_match_directories(dataset, split):
    return [dataset.classes[y] for y in split.labels] == [p.parent.name for p in get_paths(split)]


@pytest.mark.parametrize(
    ("counts", "sizes"),
    [
        ({"": 8}, (18, 0, 6)),
        ({"train": 8}, (18, 0, 6)),
        ({"Train": 4, "Test": 2}, (12, 0, 6)),
        ({"train": 4, "val": 3}, (12, 0, 9)),
        ({"train": 4, "valid": 3, "test": 2}, (12, 9, 6)),
        ({"unpacked/train": 4, "unpacked/test": 2}, (12, 0, 6)),
    ],
)
def test_each_layout_gives_disjoint_splits(tmp_path, counts, sizes):
    dataset = data.load_dataset(save_images(tmp_path, counts))
    splits = [split for split in (dataset.train, dataset.val, dataset.test) if split]
    assert (len(dataset.train), len(dataset.val or ()), len(dataset.test)) == sizes
    assert len({path for split in splits for path in get_paths(split)}) == sum(sizes)
    assert all(labels_match_directories(dataset, split) for split in splits)
    assert get_paths(dataset.test) == get_paths(data.load_dataset(tmp_path).test)


def test_system_files_are_ignored_and_names_normalized(tmp_path):
    colours = {unicodedata.normalize("NFD", "café"): 0, "train": 90, "10": 180, "9": 250}
    save_images(tmp_path, {"": 4}, colours)
    for name in (".DS_Store", "9/._0.png", "9/Thumbs.db", "__MACOSX/9/a.png", ".cache/a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("junk")
    dataset = data.load_dataset(tmp_path)
    assert (dataset.classes, len(dataset.train)) == (["9", "10", "café", "train"], 12)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "train/none").mkdir(), "none has no images"),
        (lambda root: (root / "test/red/1.png").write_text("x"), r"red/1\.png"),
        (lambda root: (root / "train/red/IMG.HEIC").write_text("x"), r"IMG\.HEIC"),
        (lambda root: (root / "test/red").rename(root / "test/Red"), "no training images of Red"),
        (lambda root: (root / "test").rename(root / "eval"), "eval is next to the splits"),
        (
            lambda root: [(root / n).rename(root / f"{n}_set") for n in ("train", "test")],
            "look like splits",
        ),
        (lambda root: shutil.rmtree(root / "train"), "no training images"),
        (lambda root: (root / "train/red/1.png").unlink(), r"4 shots in red \(3\).*--shots 3"),
    ],
)
def test_invalid_directory_raises_data_error(tmp_path, corrupt, message):
    corrupt(save_images(tmp_path, {"train": 4, "test": 2}))
    with pytest.raises(data.DataError, match=message):
        data.load_dataset(tmp_path).sample_few_shot(4, seed=0)


def test_few_shot_samples_are_seeded_balanced_and_nested(image_directory):
    dataset = data.load_dataset(image_directory)
    (two, _), (five, rest), (other, _) = (
        dataset.sample_few_shot(*a) for a in ((2, 0), (5, 0), (5, 1))
    )
    assert five.labels.bincount().tolist() == [5, 5, 5]
    assert set(get_paths(two)) < set(get_paths(five)) != set(get_paths(other))
    assert sorted(get_paths(five) + get_paths(rest)) == sorted(get_paths(dataset.train))


@pytest.mark.parametrize("name", ["split_zhou_UCF101.json", ""])
def test_load_coop_split_file(tmp_path, name):
    save_images(tmp_path / "UCF-101-midframes", {"": 3})
    names = {"red": "Apply_Lipstick", "blue": "Yo_Yo", "green": "Archery"}
    rows = {
        split: [[f"{c}/{i}.png", y, names[c]] for y, c in enumerate(names)]
        for i, split in enumerate(("train", "val", "test"))
    }
    (tmp_path / "split_zhou_UCF101.json").write_text(json.dumps(rows), encoding="utf-8-sig")
    dataset = data.load_dataset(tmp_path / name)
    assert dataset.classes == list(names.values())
    assert [f"{p.parent.name}/{p.name}" for p in get_paths(dataset.test)] == [
        r[0] for r in rows["test"]
    ]
    assert dataset.test.labels.tolist() == [0, 1, 2]


def test_load_with_classes_matches_by_name(tmp_path):
    save_images(tmp_path, {"": 2}, {"Red": 0, "sky_blue": 0})
    name_lists = list(COLOURS), ["sky blue", "grass", "cherry"]
    assert data.load_with_classes(tmp_path, name_lists).labels.tolist() == [2, 2, 0, 0]
    with pytest.raises(data.DataError, match="no output named sky_blue"):
        data.load_with_classes(tmp_path, name_lists[:1])


def test_imagenet_names_keep_their_case_and_repeated_ones_are_refused(tmp_path):
    name_lists = _list_aliases(list(ImageNetInfo().label_descriptions()))
    names = {"Cardigan": 264, "Great_White_Shark": 2, "maillot": 638, "n02012849": 134}
    save_images(tmp_path / "a", {"": 1}, dict.fromkeys(names, 100))
    assert data.load_with_classes(tmp_path / "a", name_lists).labels.tolist() == [*names.values()]
    save_images(tmp_path / "b", {"": 1}, {"cardigan": 100})
    assert data.load_with_classes(tmp_path / "b", name_lists).labels.tolist() == [474]
    for name, outputs in {"crane": "134, 517", "CARDIGAN": "264, 474"}.items():
        root = save_images(tmp_path / name, {"": 1}, {name: 100})
        with pytest.raises(data.DataError, match=rf"{name} \({outputs}\) .* --class-names"):
            data.load_with_classes(root, name_lists)


def test_two_classes_cannot_share_an_output(tmp_path):
    save_images(tmp_path, {"": 1}, {"sky blue": 100, "sky_blue": 100})
    with pytest.raises(data.DataError, match="ambiguous"):
        data.load_with_classes(tmp_path, [["red", "Sky blue"]])


@pytest.mark.parametrize("names", [("2", "10"), ("Zebra", "ant")])
def test_unnamed_outputs_need_an_unambiguous_class_order(tmp_path, names):
    save_images(tmp_path, {"": 2}, dict(zip(names, ((200, 0, 0), (0, 200, 0)), strict=True)))
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2, bias=False))
    model[2].weight.data = torch.eye(3)[[1, 0]]
    options = {"model": model, "data": tmp_path, "suite": "pgd20"}
    with pytest.raises(ValueError, match=r"is ambiguous.* --class-names"):
        adapters_lib.evaluate(**options)
    assert adapters_lib.evaluate(**options, class_names=names[::-1])["clean_accuracy"] == 1


@pytest.mark.parametrize("saved", ["chat\nchien é", "\ufeffchat \r\nchien\u00a0e\u0301\r\n\r\n"])
def test_read_class_names_normalizes_text(tmp_path, saved):
    (tmp_path / "names").write_bytes(saved.encode())
    assert read_class_names(tmp_path / "names", ["0", "1"]) == ["chat", "chien é"]
    with pytest.raises(ValueError, match="2 names for 3 classes"):
        read_class_names(tmp_path / "names", ["0", "1", "2"])


def save_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(RANDOM.integers(256, size=(9, 9, 3), dtype=np.uint8)).save(path)


def write_caltech(root):
    for name in ("BACKGROUND_Google", "Faces", "Faces_easy", "ant"):
        for index in range(4):
            save_image(root / f"caltech101/101_ObjectCategories/{name}/image_{index + 1:04}.jpg")
    return ["ant", "face"]


def write_dtd(root):
    (root / "dtd/dtd/labels").mkdir(parents=True)
    for split in ("train", "val", "test"):
        files = [f"{name}/{split}.jpg" for name in ("banded", "woven")]
        (root / f"dtd/dtd/labels/{split}1.txt").write_text("\n".join(files))
        for file in files:
            save_image(root / "dtd/dtd/images" / file)
    return ["banded", "woven"]


def write_pets(root):
    (root / "oxford-iiit-pet/annotations").mkdir(parents=True)
    for index, split in enumerate(("trainval", "test")):
        names = [f"Maine_Coon_{index}", f"great_pyrenees_{index}"]
        rows = [f"{name} {y} {y} 1" for y, name in enumerate(names, 1)]
        (root / f"oxford-iiit-pet/annotations/{split}.txt").write_text("\n".join(rows))
        for name in names:
            save_image(root / f"oxford-iiit-pet/images/{name}.jpg")
    return ["great pyrenees", "maine coon"]


def write_gtsrb(root):
    for y in range(43):
        save_image(root / f"gtsrb/GTSRB/Training/{y:05}/a.ppm")
        save_image(root / f"gtsrb/GTSRB/Final_Test/Images/{y}.ppm")
    rows = ["Filename;ClassId", *(f"{y}.ppm;{y}" for y in range(43))]
    (root / "gtsrb/GT-final_test.csv").write_text("\n".join(rows))
    return {0: "speed limit 20", 14: "stop", 38: "keep right", 42: "end of no overtaking by trucks"}


def write_svhn(root):
    for split in ("train", "test"):
        arrays = {"X": RANDOM.integers(256, size=(32, 32, 3, 2), dtype=np.uint8), "y": [[10], [7]]}
        scipy.io.savemat(root / f"{split}_32x32.mat", arrays)
    return ["zero", "seven"]


def write_cifar(dataset_class, root):
    (root / dataset_class.base_folder).mkdir()
    for name, _ in dataset_class.train_list + dataset_class.test_list:
        batch = {"data": RANDOM.integers(256, size=(2, 3072), dtype=np.uint8), "labels": [0, 1]}
        (root / dataset_class.base_folder / name).write_bytes(pickle.dumps(batch))
    names = {dataset_class.meta["key"]: ["apple", "bear"]}
    (root / dataset_class.base_folder / dataset_class.meta["filename"]).write_bytes(
        pickle.dumps(names)
    )
    return ["apple", "bear"]


@pytest.mark.parametrize(
    ("name", "write_files"),
    {
        "Caltech101": write_caltech,
        "dtd": write_dtd,
        "oxford-pets": write_pets,
        "gtsrb": write_gtsrb,
        "svhn": write_svhn,
        "CIFAR-10": lambda root: write_cifar(datasets.CIFAR10, root),
        "cifar100": lambda root: write_cifar(datasets.CIFAR100, root),
    }.items(),
)
def test_load_torchvision_dataset_by_name(tmp_path, monkeypatch, name, write_files):
    """torchvision's own classes read small copies of the files that they would download."""
    monkeypatch.setenv("DAC_DATA", str(tmp_path))
    for module in (datasets.cifar, datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda *arguments: True)
    for dataset_class in ("Caltech101", "DTD", "OxfordIIITPet", "GTSRB", "SVHN", "CIFAR10"):
        for method in ("download", "_download"):
            monkeypatch.setattr(
                getattr(datasets, dataset_class), method, lambda self: None, raising=False
            )
    expected, dataset = write_files(tmp_path), data.load_dataset(name)
    expected = expected if isinstance(expected, dict) else dict(enumerate(expected))
    assert {y: dataset.classes[y] for y in expected} == expected
    assert len(dataset.classes) == max(expected) + 1
    assert dataset.test.load_tensors(transform=data.ImageTransform(8))[0].shape == (
        len(dataset.classes),
        3,
        8,
        8,
    )
