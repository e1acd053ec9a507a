import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.cli import main
from adapters_lib.demo.plot import check_output_path
from adapters_lib.runner.data.named_datasets import DATASET_LOADERS
from adapters_lib.runner.options.base import DATASET_NAMES
from tests.adapters_lib import tiny


@pytest.fixture(autouse=True)
def quick_suite(monkeypatch):
    presets = {name: {"suite": "pgd20"} for name in ("cpu", "gpu")}
    monkeypatch.setattr(ClassifierConfig, "presets", presets)


@pytest.mark.slow
def test_demo_curriculum_is_robust_with_fewer_passes_than_pgd(tmp_path, capsys):
    plot = tmp_path / "new" / "plot.png"
    images, labels = load_digits(n_class=4, return_X_y=True)
    np.savez(data := tmp_path / "digits.npz", x=images[:320].reshape(-1, 8, 8) / 16, y=labels[:320])
    options = {"data": data, "steps": 30, "eps": 0.2, "out": plot}
    main(["demo", *tiny.to_flags(options), "--json"])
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


def test_wrong_options_fail_before_torch_is_imported():
    train = "train --model unused --out unused --data"
    messages = {
        f"{train} digits --eps 4": "pass 4/255",
        f"{train} digits --rank 4": "no effect without --lora",
        f"{train} digits --norm l2": "requires --eps",
        f"{train} digits --lr 0.1 0": "greater than 0",
        f"{train} digits --rnak 4": "Did you mean --rank?",
        f"{train} missing": "No such file",
        "d3 train --out unused --data digits --eps -1": "does not fit",
        "evaluate --model unused --data digits --norm linf l2 --eps 0.1": "one value for each",
        f"evaluate {Path(__file__).with_name('formats') / 'clip-2'} --eps 4": "pass 4/255",
        "predict missing a.jpg": "No such file",
        "demo --eps 8": "pass 8/255",
    }
    program = f"""
import sys
from adapters_lib.cli import main
for command in {[*messages]}:
    try:
        main(command.split())
    except SystemExit as error:
        print(error.code)
print("torch" in sys.modules)"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    pairs = zip([*messages.values(), "False"], lines, strict=True)
    assert [(message, line) for message, line in pairs if message not in line] == []


def test_options_know_every_named_dataset():
    assert set(DATASET_NAMES) == set(DATASET_LOADERS)


def test_help_starts_with_an_example_and_the_common_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    parts = "example: dac train --model", "common options", "--eps", "attack options", "--device"
    assert sorted(parts, key=text.index) == [*parts]


def test_version_is_the_distributions(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"dac {version('dac-curriculum')}\n"
