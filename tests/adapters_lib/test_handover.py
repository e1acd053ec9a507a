"""What follows training, for every recipe: prediction, evaluation and saved examples."""

import copy
import csv
import inspect
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
import torchattacks
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

import adapters_lib
import dac
from adapters_lib.cli import main
from adapters_lib.runner import data, storage, training
from tests.adapters_lib import tiny

pytestmark = pytest.mark.slow

QUICK = {"suite": "pgd20", "device": "cpu", "precision": "fp32"}
FORMATS = Path(__file__).parent / "formats"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DAC_DATA", str(tmp_path / "cache"))


def select_attacks(run, *names):
    return [*names, "transfer"] if run.manifest.kind == "d3" else [*names]


def test_predict_gives_the_same_result_for_every_image_type(any_run, image_directory):
    (run, load_options), path = any_run, image_directory / "test/red/0.png"
    (expected,) = adapters_lib.predict(run, path, device="cpu", **load_options)
    model, image = adapters_lib.load(run, **load_options), Image.open(path)
    pixels = np.array(image)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    inputs = [image, pixels, pixels / 255, pixels.astype(float), pixels[None], tensor, tensor / 255]
    inputs += [path.read_bytes(), io.BytesIO(path.read_bytes()), model.preprocess(image)]
    for item in inputs:
        assert adapters_lib.predict(model, item) == [expected | {"file": None}]
    rows = adapters_lib.predict(copy.deepcopy(model), iter([image, path, pixels]), batch_size=2)
    assert [row["file"] for row in rows] == [None, str(path), None]
    with pytest.raises(ValueError, match=r"Image 1: .* without normalising"):
        adapters_lib.predict(model, [image, pixels / 64 - 2])
    with pytest.raises(ValueError, match="Image 0: Cannot decode"):
        adapters_lib.predict(model, io.BytesIO(b"text"))


def test_loaded_model_refuses_pixels_in_another_range(any_run):
    model = adapters_lib.load(any_run[0], **any_run[1])
    x = torch.rand(2, 3, model.image_size, model.image_size)
    for _ in range(2):
        for pixels in x * 255, (x * 255).byte(), (x - 0.45) / 0.25:
            with pytest.raises(ValueError, match=r"in \[0, 1\]"):
                model(pixels)
        model.on_reject = "answer"  # as in a D3 run of format 1


def test_range_check_does_not_change_an_evaluation(clip_run):
    model, x = adapters_lib.load(clip_run), torch.rand(4, 3, 16, 16)
    result = dac.evaluate(model, x, model(x).argmax(1), eps=0.01, suite="pgd20")
    assert [attack.name for attack in result.attacks] == ["PGD-20"]


@pytest.mark.filterwarnings("ignore:.*are not saved")
@pytest.mark.usefixtures("short_attacks")
@pytest.mark.parametrize(("norm", "eps"), [("linf", 150 / 255), ("l2", 10.0)])
def test_evaluate_saves_verified_examples(any_run, tmp_path, norm, eps):
    run = adapters_lib.Run.open(shutil.copytree(any_run[0].folder, tmp_path / ".run"))
    if (path := run.folder / "detector.safetensors").exists():  # it would reject every example
        storage.save_tensors(
            path, storage.load_tensors(path) | {"thresholds": torch.full([2], 1e30)}
        )
    load_options, model = any_run[1], adapters_lib.load(run, **any_run[1])
    settings = QUICK | load_options | {"attacks": select_attacks(run, "FGSM"), "batch_size": 2}
    result = adapters_lib.evaluate(
        run, eps=eps, norm=norm, samples=3, save_examples=tmp_path, **settings
    )
    assert (result["threat"]["norm"], result["threat"]["eps"]) == (norm, eps)
    assert "FGSM" in result["per_attack"]
    rows = list(csv.DictReader((tmp_path / "manifest.csv").read_text().splitlines()))
    assert rows
    for row in rows:
        paths = tmp_path / row["clean_path"], tmp_path / row["adversarial_path"], row["source"]
        clean, attacked, source = map(model.preprocess, paths)
        assert torch.equal(clean, source)
        assert (attacked - clean).norm(torch.inf if norm == "linf" else 2) <= eps + 1e-5
        assert model(attacked).argmax() == int(row["prediction"]) != int(row["label"])
        assert row["label_name"] == Path(row["source"]).parent.name


def test_each_attack_alone_matches_torchattacks(clip_run, image_directory, capsys):
    names = ["FGSM", "BIM:steps=3,alpha=2/255", "PGDL2:steps=2", "CW:steps=2"]
    flags = tiny.to_flags(QUICK | {"eps": ("16/255", "48/255"), "attacks": tuple(names)})
    main(["evaluate", str(clip_run.folder), *flags, "--json"])
    model, split = adapters_lib.load(clip_run), data.load_dataset(image_directory).test
    x, y = split.load_tensors("cpu", data.ImageTransform(16))
    results = json.loads(capsys.readouterr().out)["evaluations"]
    for eps, result in zip((16 / 255, 48 / 255), results, strict=True):
        attacked = torchattacks.FGSM(model, eps)(x, y)
        correct = (model(attacked).argmax(1) == y) & (model(x).argmax(1) == y)
        assert result["per_attack"]["FGSM"] == pytest.approx(correct.float().mean().item())
        assert list(result["per_attack"]) == ["pgd20 suite", *names]
        assert result["robust_accuracy"] <= min(result["per_attack"].values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": "FSGM"}, "Did you mean"),
        ({"attacks": "PGD:step=3"}, "no setting 'step'"),
        ({"attacks": "routing"}, "requires a d3 run"),
        ({"norm": "l2"}, "requires --eps"),
        ({"eps": 0.001, "save_examples": "unused"}, "less than one grey level"),
        ({"save_examples": FORMATS}, "not empty"),
    ],
)
def test_evaluate_rejects_invalid_options(clip_run, options, message):
    with pytest.raises(ValueError, match=message):
        adapters_lib.evaluate(clip_run, **options)
    assert not list(clip_run.folder.glob(".evaluation*"))


@pytest.mark.usefixtures("short_attacks")
def test_interrupted_evaluation_resumes(any_run, tmp_path, monkeypatch):
    directory, written = shutil.copytree(any_run[0].folder, tmp_path / "run"), []
    settings = QUICK | any_run[1] | {"attacks": [], "eps": 0.1, "samples": 3, "batch_size": 2}
    if any_run[0].manifest.kind == "d3":  # it has many stages, so one batch of each suffices
        settings |= {"samples": 1, "batch_size": 6}
    write = training.Journal.write

    def evaluate(interrupt_at=None):
        def write_and_count(journal, name, *content):
            write(journal, name, *content)
            written.append(name)
            if len(written) == interrupt_at:
                raise KeyboardInterrupt

        written.clear()
        monkeypatch.setattr(training.Journal, "write", write_and_count)
        result = json.dumps(adapters_lib.evaluate(directory, **settings))
        return json.loads(result, object_hook=lambda d: d | {"seconds": 0}), [*written]

    expected, batches = evaluate()
    with pytest.raises(KeyboardInterrupt):
        evaluate(interrupt_at := (len(batches) // 2) | 1)
    assert evaluate() == (expected, batches[interrupt_at:])
    assert not list(directory.glob(".evaluation*"))


def test_saving_keeps_the_evaluation_of_a_format_1_run(clip_options, image_directory, tmp_path):
    run = adapters_lib.Run.open(shutil.copytree(FORMATS / "clip-1", tmp_path / "run"))
    original, options = run.evaluations, QUICK | {"weights": clip_options["weights"]}
    result = adapters_lib.evaluate(run, data=image_directory, eps=[0.1, 0.2], save=True, **options)
    assert run.evaluations == original + json.loads(json.dumps(result["evaluations"]))
    rows = json.loads(adapters_lib.report(run, tmp_path / "table.json").read_text())
    assert [row["test_eps"] for row in rows] == [original[0]["threat"]["eps"], 0.1, 0.2]
    assert run._repr_html_().count("<tr>") == 4
    assert result._repr_html_().count("<tr>") == 3


def test_dataset_objects_give_the_images_and_labels_of_their_source(image_directory):
    datasets = {split: ImageFolder(image_directory / split) for split in ("train", "test")}
    directory = data.import_dataset(datasets)
    actual, expected = map(data.load_dataset, (directory, image_directory))
    assert directory == data.import_dataset(datasets)
    assert actual.classes == expected.classes
    assert actual.test.compute_digests() == expected.test.compute_digests()
    assert torch.equal(actual.test.labels, expected.test.labels)

    rows = [{"img": image, "label": 2 - label} for image, label in datasets["train"]]
    assert data.read_classes(data.import_dataset(rows, "abc")) == ["a", "b", "c"]
    with pytest.raises(ValueError, match="without normalising"):
        data.import_dataset(TensorDataset(torch.randn(4, 3, 8, 8), torch.arange(4)))


@pytest.mark.usefixtures("short_evaluations")
def test_run_on_a_dataset_object_can_be_evaluated_later(classifier_options, tmp_path):
    dataset = Subset(ImageFolder(classifier_options["data"] / "train"), range(0, 36, 2))
    options = classifier_options | {"data": dataset, "steps": 1, "method": "clean"}
    run = adapters_lib.train_classifier(**options, out=tmp_path / "run")
    result = adapters_lib.evaluate(run, model=options["model"], suite="pgd20")
    assert run.manifest.class_names == list(tiny.COLOURS)
    assert result["correct"] == run.metrics["evaluation"]["correct"]


def test_help_shows_the_options():
    parameters = inspect.signature(adapters_lib.train_clip).parameters
    assert "options" not in parameters
    assert parameters["rank"].default == 16
    assert "rank: The rank of each adapter." in adapters_lib.train_clip.__doc__


@pytest.mark.download
def test_onnx_runtime_example_serves_the_same_logits(classifier_run, image_directory, tmp_path):
    """It runs in an environment of its own, which has ONNX Runtime and no torch."""
    name, path = classifier_run.manifest.config["model"], image_directory / "test/red/0.png"
    directory = adapters_lib.export(classifier_run, tmp_path / "export", model=name, onnx=True)
    model = adapters_lib.load(classifier_run, model=name)
    example = Path(__file__).parents[2] / "examples/serving/serve_onnx.py"
    command = [sys.executable, "-m", "uv", "run", "--python", "3.14", "--script", example]
    command += [directory / "model.onnx", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            answer = json.load(build_opener(ProxyHandler({})).open(url, path.read_bytes(), 60))
        finally:
            server.terminate()
    expected = model(model.preprocess(path))[0]
    torch.testing.assert_close(torch.tensor(answer["logits"]), expected, atol=1e-4, rtol=1e-4)
    assert answer["label"] == model.class_names[expected.argmax()]
