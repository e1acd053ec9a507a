"""Each recipe on an accelerator without float64, which `--device auto` selects."""

import json

import numpy as np
import pytest
import torch

import adapters_lib
from adapters_lib.cli import main
from tests.adapters_lib import tiny
from tests.fake_accelerator import record_activity

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_evaluations")]


@pytest.fixture(autouse=True)
def activity():
    with record_activity(allow_float64=False) as activity:
        yield activity


def assert_predictions_match_cpu(run, images):
    actual, expected = (adapters_lib.predict(run, images, device=name) for name in ("auto", "cpu"))
    assert actual == [pytest.approx(row, abs=1e-3) for row in expected]


def test_demo(activity, tmp_path, capsys):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).random((8, 8, 8)), y=[0, 1] * 4)
    options = {"data": tmp_path / "a.npz", "steps": 3, "eps": 0.5, "out": tmp_path / "a.png"}
    main(["demo", *tiny.to_flags(options), "--json"])
    assert json.loads(capsys.readouterr().out)["PGD-10"]["passes"] == 10
    assert activity.convolution_batch_sizes[6] > 0  # 8 images, less 2 to test


def test_clip(clip_options, tmp_path):
    options = clip_options | {"steps": 4, "micro_batch": 4}
    run = adapters_lib.train_clip(**options | {"preset": "auto", "precision": "auto"}, out=tmp_path)
    assert (run.manifest.config["preset"], run.metrics["machine"]) == ("gpu", "fake:0 in fp32")
    result = adapters_lib.evaluate(run, samples=3, eps=0.5, save_examples=tmp_path / "examples")
    assert len(list(tmp_path.glob("examples/*.png"))) == 2 * (result["correct"] - result["robust"])
    assert (result["machine"], result["suite"]) == ("fake:0 in fp32", "default")
    assert_predictions_match_cpu(run, options["data"] / "test")


def test_d3(small_d3_options, tmp_path):
    options = small_d3_options | {"steps": 2, "adapters": ("ca-ce", "ra-rce")}
    options |= {"attacks": (), "test_samples": 2}
    run = adapters_lib.train_d3(**options, out=tmp_path / "run")
    assert run.metrics["machine"] == "fake:0 in fp32"
    attacks = ("consensus",)
    result = adapters_lib.evaluate(run, samples=2, eps=0.5, suite="pgd20", attacks=attacks)
    assert tuple(result["detection"]["attacks"])[:1] == attacks
    assert_predictions_match_cpu(run, options["data"] / "test")

    images = tiny.save_images(tmp_path / "images", {"": 4}, dict.fromkeys(tiny.COLOURS, 128))
    changes = {"data": images, "rule": "paper", "fusion": "equal"}
    actual, expected = (
        adapters_lib.recalibrate(run, **changes, device=name, out=tmp_path / name).metrics
        for name in ("auto", "cpu")
    )
    assert actual["calibration"]["thresholds"] == pytest.approx(
        expected["calibration"]["thresholds"], abs=0.01
    )


@pytest.mark.parametrize(("first", "second"), [("cpu", "fake"), ("fake", "cpu")])
def test_run_resumes_on_another_device(clip_options, tmp_path, capsys, first, second):
    options = clip_options | {"steps": 4, "preset": "auto"}
    with tiny.interrupt_after_step(2):
        adapters_lib.train_clip(**options, device=first, out=tmp_path)
    run = adapters_lib.train_clip(**options, device=second, out=tmp_path)
    assert "resumed at step 3 of 4" in capsys.readouterr().err
    assert run.manifest.config["preset"] == ("cpu" if first == "cpu" else "gpu")
    assert ("fake" in run.metrics["machine"]) == (second == "fake")
    assert torch.tensor([record["loss"] for record in run.history["dac"]]).isfinite().sum() == 4
