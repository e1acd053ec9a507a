"""Classes that a run was not trained on, and the zero-shot model's results."""

import json
from pathlib import Path

import open_clip
import pytest
import torch

import adapters_lib
from adapters_lib.cli import main
from adapters_lib.runner import data
from tests.adapters_lib import tiny
from tests.adapters_lib.clip_lora.test_classifier import compute_open_clip_logits

NAMES = ["sky", "grass_land", "fire", "snow"]
NEW_COLOURS = {"fire": (250, 90, 0), "grass_land": (20, 200, 20), "sky": (90, 140, 250)}


@pytest.fixture(scope="module")
def stock_clip(clip_run, tmp_path_factory):
    directory = adapters_lib.export(clip_run, tmp_path_factory.mktemp("export") / "clip")
    return open_clip.create_model(f"local-dir:{directory}")


@pytest.fixture(scope="module")
def new_data(tmp_path_factory):
    return tiny.save_images(tmp_path_factory.mktemp("new"), {"": 2}, NEW_COLOURS)


def count_correct(clip, split, names):
    x, y = split.load_tensors("cpu", data.ImageTransform(16))
    return int((compute_open_clip_logits(clip, x, names).argmax(1) == y).sum())


def test_load_with_new_names_matches_open_clip(clip_run, stock_clip, tmp_path):
    (path := tmp_path / "names.txt").write_text("\r\n".join([*NAMES, ""]), "utf-8-sig")
    x = torch.rand(2, 3, 16, 16)
    for class_names in (NAMES, path):
        model = adapters_lib.load(clip_run, class_names=class_names)
        assert model.class_names == NAMES
        torch.testing.assert_close(model(x), compute_open_clip_logits(stock_clip, x, NAMES))
    shortened = adapters_lib.load(clip_run, class_names=["x", "y"], prompt="a photo of a red {}.")
    expected = compute_open_clip_logits(stock_clip, x, ["red x", "red y"])
    torch.testing.assert_close(shortened(x), expected)


def test_predict_command_takes_new_names(clip_run, stock_clip, new_data, capsys):
    main(["predict", str(clip_run.folder), str(new_data), "--class-names", *NAMES, "--json"])
    x, _ = data.load_unlabelled([new_data]).load_tensors("cpu", data.ImageTransform(16))
    expected = [NAMES[index] for index in compute_open_clip_logits(stock_clip, x, NAMES).argmax(1)]
    assert [row["label"] for row in json.loads(capsys.readouterr().out)] == expected


@pytest.mark.parametrize(
    ("class_names", "expected_names"),
    [
        (None, [*NEW_COLOURS]),
        (NAMES, [*NEW_COLOURS, "snow"]),
        (["red", "green", "blue"], ["red", "green", "blue"]),
    ],
)
def test_evaluate_on_new_classes(clip_run, stock_clip, new_data, class_names, expected_names):
    result = adapters_lib.evaluate(clip_run, data=new_data, class_names=class_names, suite="pgd20")
    split = data.load_with_classes(new_data, [[*NEW_COLOURS]])
    pretrained = open_clip.create_model(f"local-dir:{clip_run.manifest.config['weights']}")
    assert result["class_names"] == expected_names
    assert result["correct"] == count_correct(stock_clip, split, expected_names)
    assert result["zero_shot"]["correct"] == count_correct(pretrained, split, expected_names)


def test_results_show_the_zero_shot_model(clip_run, tmp_path, capsys):
    stored = clip_run.metrics["evaluation"]
    zero_shot = adapters_lib.evaluate(clip_run, suite="pgd20", precision="fp32")["zero_shot"]
    keys = "samples", "correct", "robust"
    assert [stored["zero_shot"][key] for key in keys] == [zero_shot[key] for key in keys]
    assert zero_shot["correct"] < stored["correct"]
    main(["evaluate", str(clip_run.folder), "--suite", "pgd20", "--precision", "fp32"])
    assert f"zero-shot model: {zero_shot['clean_accuracy']:.1%}" in capsys.readouterr().out
    page = adapters_lib.report(clip_run, tmp_path / "report.html").read_text()
    assert f"{zero_shot['clean_accuracy']:.1%}" in page.partition("<td>zero-shot")[2][:200]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": ["cat"]}, "'cat' is not a file"),
        ({"class_names": ["cat", "dog"]}, "blue, green, red"),
        ({"class_names": ["cat", "dog", "Cat"]}, "same prompt"),
        ({"class_names": NAMES[:3], "save": True}, "--save requires the run's own classes"),
        ({"prompt": "a photo"}, "where the class name goes"),
    ],
)
def test_evaluate_rejects_invalid_classes(clip_run, options, message):
    with pytest.raises(ValueError, match=message):
        adapters_lib.evaluate(clip_run, **options)


def test_run_with_fixed_classes_rejects_new_names():
    with pytest.raises(ValueError, match="require a CLIP run"):
        adapters_lib.load(Path(tiny.__file__).with_name("formats") / "d3-1", class_names=NAMES)


@pytest.mark.slow
def test_torch_export_leaves_a_loaded_model_usable(clip_run):
    model, x = adapters_lib.load(clip_run), torch.rand(3, 3, 16, 16)
    program = torch.export.export(model, (x[:2],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    expected = adapters_lib.load(clip_run)(x)
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(program.module()(x), expected)


@pytest.mark.slow
def test_onnx_export_has_the_new_classes(clip_run, stock_clip, tmp_path):
    from onnx.reference import ReferenceEvaluator

    directory = adapters_lib.export(clip_run, tmp_path / "export", onnx=True, class_names=NAMES)
    x = torch.rand(3, 3, 16, 16)
    (logits,) = ReferenceEvaluator(str(directory / "model.onnx")).run(None, {"images": x.numpy()})
    expected = compute_open_clip_logits(stock_clip, x, NAMES)
    torch.testing.assert_close(torch.from_numpy(logits), expected, atol=1e-3, rtol=0)
    assert json.loads((directory / "classes.json").read_text())["class_names"] == NAMES
