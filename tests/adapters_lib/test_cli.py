import json

import numpy as np
import pytest
from PIL import Image

from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.cli import main
from adapters_lib.demo.plot import check_output_path


@pytest.fixture(autouse=True)
def quick_suite(monkeypatch):
    presets = {name: {"suite": "pgd20"} for name in ("cpu", "gpu")}
    monkeypatch.setattr(ClassifierConfig, "presets", presets)


@pytest.mark.slow
def test_demo_curriculum_is_robust_with_fewer_passes_than_pgd(tmp_path, capsys):
    plot = tmp_path / "new" / "plot.png"
    main(["demo", "--steps", "60", "--eps", "0.15", "--json", "--out", str(plot)])
    runs = json.loads(capsys.readouterr().out)
    robust = {name: run["evaluation"]["robust_accuracy"] for name, run in runs.items()}
    assert robust["curriculum"] > robust["clean"] + 0.1
    assert robust["curriculum"] == pytest.approx(robust["PGD-10"], abs=0.1)
    assert (
        runs["clean"]["passes"] == 0 < runs["curriculum"]["passes"] < runs["PGD-10"]["passes"] / 2
    )
    with Image.open(plot) as image:
        assert image.width > 500


@pytest.mark.slow
def test_demo_accepts_two_class_npz(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("own.npz", images=np.random.default_rng(0).random((16, 12, 9, 3)), labels=[0, 1] * 8)
    main(["demo", "--data", "own.npz", "--steps", "1", "--eps", "4/255"])
    output = capsys.readouterr().out
    assert all(part in output for part in ("4 test images", "eps=4/255", "PGD-10", "dac-demo.png"))
    check_output_path(tmp_path / "dac-demo.png")  # its own plot may be replaced
    Image.new("RGB", (4, 4)).save("photo.png")
    with pytest.raises(SystemExit, match="is not a plot of dac demo"):
        main(["demo", "--out", "photo.png"])


def test_demo_rejects_oversized_images(tmp_path):
    np.savez(tmp_path / "huge.npz", x=np.indices((8, 300, 400), np.uint8)[0], y=[0, 1] * 4)
    with pytest.raises(SystemExit, match="400 x 300, too large"):
        main(["demo", "--data", str(tmp_path / "huge.npz")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--eps", "8"], "8/255"),
        (["--eps", "eight"], "8/255"),
        (["--steps", "0"], "greater than 0"),
        (["--data", "missing.npz"], "No such file"),
        (["--data", __file__], "numpy.savez"),
        (["--out", "plot.doc"], ".png"),
        (["--out", f"{__file__}/plot.png"], "Choose another --out"),
    ],
)
def test_demo_rejects_invalid_options_before_training(arguments, message, capsys, monkeypatch):
    monkeypatch.delattr("adapters_lib.demo.comparison.train_classifier")
    with pytest.raises(SystemExit) as exit_info:
        main(["demo", *arguments])
    assert exit_info.value.code
    assert message in f"{exit_info.value.code} {capsys.readouterr().err}"


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--samples", "--test-samples"])
def test_evaluate_accepts_the_sample_flag_of_training(classifier_run, flag, capsys):
    model_flags = ["--model", classifier_run.manifest.config["model"], "--suite", "pgd20"]
    main(["evaluate", str(classifier_run.folder), *model_flags, flag, "3", "--json"])
    assert json.loads(capsys.readouterr().out)["samples"] == 3
