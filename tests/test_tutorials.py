"""The tutorials run, and give the results that they describe."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset

import adapters_lib
from adapters_lib.cli import main
from tests.adapters_lib import tiny
from tests.helpers import read_code_blocks

DOCS = Path(__file__).parents[1] / "docs"
SHORT_RUN = ["--image-size", "32", "--steps", "2", "--batch-size", "8"]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_python_blocks(page_name):
    namespace = {}
    exec("\n".join(read_code_blocks(DOCS / page_name)), namespace)
    return namespace


def run_commands(page_name):
    for line in "".join(read_code_blocks(DOCS / page_name, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        assert program == "dac"
        with tiny.shorten_evaluations():
            main(arguments + SHORT_RUN * (arguments[0] == "train"))


def save_photos():
    generator = np.random.default_rng(0)
    for name, colour in {"heron": (170, 170, 200), "otter": (90, 50, 20)}.items():
        Path("photos", name).mkdir(parents=True)
        for index in range(1, 9):
            pixels = (colour + generator.integers(30, size=(48, 64, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(f"photos/{name}/{index:03}.jpg")


@pytest.mark.download
def test_loop_tutorial_trains_a_robust_model():
    """With two blocks of the pretrained network and 12 test images, which take seconds."""
    setup, *blocks = read_code_blocks(DOCS / "tutorial-loop.md")
    exec(setup, namespace := {})
    model = namespace["model"]
    del model.layer1[1], model.layer2[1]
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 10)
    namespace["optimizer"].add_param_group({"params": model.fc.parameters(), "lr": 5e-3})
    namespace["test_loader"] = DataLoader(Subset(namespace["test_loader"].dataset, range(12)), 12)
    exec("\n".join(blocks), namespace)
    assert namespace["curriculum"].last.eps == namespace["eps"]
    assert namespace["result"].robust_accuracy > 0.3
    assert namespace["result"].warnings == ()


@pytest.mark.download
def test_photos_tutorial_exports_a_model_that_the_audit_command_evaluates():
    save_photos()
    run_commands("tutorial-photos.md")
    (prediction,) = adapters_lib.predict("runs/photos", "photos/heron/001.jpg")
    namespace = run_python_blocks("tutorial-photos.md")
    assert namespace["label"] == prediction["label"]
    confidence = namespace["logits"].softmax(1).max().item()
    assert confidence == pytest.approx(prediction["confidence"], abs=1e-3)
    assert "otter" in Path("report.html").read_text(encoding="utf-8")

    Path("models").mkdir()
    Path("runs/photos/export").move("models/claimed")
    run_commands("tutorial-audit.md")
    assert Path("audit/manifest.csv").exists()


@pytest.mark.slow
def test_audit_tutorial_refutes_the_claim():
    namespace = run_python_blocks("tutorial-audit.md")
    assert namespace["claimed_accuracy"] > 0.8
    assert namespace["result"].robust_accuracy < 0.05
    assert len(list(Path("examples").rglob("*.png"))) > 100
