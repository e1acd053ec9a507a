import json
import math
import shutil

import pytest
import torch

import adapters_lib
import dac
from adapters_lib.cli import main
from adapters_lib.d3.calibration import split_calibration
from adapters_lib.d3.config import D3Config
from adapters_lib.runner import data, storage
from tests.adapters_lib import tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def system(d3_run):
    return adapters_lib.load(d3_run)


def test_four_adapters_share_one_backbone_and_learn(system, d3_run, image_directory):
    assert len({id(adapter.backbone) for adapter in system.adapters.values()}) == 1
    x, y = data.load_dataset(image_directory).test.load_tensors(transform=data.ImageTransform(8))
    verdict = system.inspect(x)
    accepted_mask = verdict.status < 2
    torch.testing.assert_close(system(x[accepted_mask]), verdict.logits[accepted_mask])
    accuracy = (verdict.label == y).sum().item() / 12
    assert accuracy == d3_run.metrics["evaluation"]["clean_accuracy"] > 0.8
    for logits, name in zip(system.logits(x), system.adapter_names, strict=True):
        torch.testing.assert_close(logits, system.adapters[name](x))
    passes = {name: cost["passes"] > 0 for name, cost in d3_run.metrics["training"].items()}
    assert passes == {"ca-ce": False, "ca-rce": False, "ra-ce": True, "ra-rce": True}


@pytest.mark.parametrize("pixel", [math.nan, math.inf, -math.inf, 1e6, 1.1, -0.1])
def test_invalid_pixel_rejects_only_its_image(system, monkeypatch, pixel):
    never_rejecting = system.config.model_copy(update={"abstain_below": 0})
    monkeypatch.setattr(system.detector, "options", never_rejecting)
    x = torch.rand(3, 3, 8, 8)
    x[0, 0, 0, 0] = -3e-8
    expected = system.inspect(x)
    x[1, 2, 3, 4] = pixel
    verdict = system.inspect(x)
    assert (verdict.status == 2).tolist() == [False, True, False]
    assert (verdict.label[1], verdict.score[1], verdict.confidence[1]) == (-1, math.inf, 0)
    torch.testing.assert_close(verdict.logits[::2], expected.logits[::2])
    with pytest.raises(ValueError, match=r"index 1: pixels must be finite and in \[0, 1\]"):
        system(x)


def test_call_returns_rejected_image_only_on_request(d3_run):
    system, x = adapters_lib.load(d3_run), torch.rand(3, 3, 8, 8)
    scores = system.inspect(x).score
    system.detector.thresholds.fill_(scores.median())
    with pytest.raises(ValueError, match=f"1 of 3 images .* first at index {scores.argmax()}"):
        system(x)
    system.on_reject = "nan"
    assert torch.equal(system(x).isnan().all(1), scores == scores.max())
    system.on_reject = "answer"
    assert torch.equal(system(x), system.inspect(x).logits)
    system.on_reject = "ignore"
    with pytest.raises(ValueError, match="on_reject must be one of"):
        system(x)


def test_generic_evaluation_refuses_routed_system(system):
    x, y = torch.rand(2, 3, 8, 8), torch.zeros(2, dtype=torch.long)
    with pytest.raises(ValueError, match=r"Use adapters_lib\.evaluate\(run\)"):
        dac.evaluate(system, x, y, eps=0.03)
    with pytest.raises(ValueError, match=r"Use adapters_lib\.evaluate\(run\)"):
        dac.robustness_curve(torch.nn.Sequential(system), x, y, eps=[0.03])


def test_tradeoff_curve_starts_at_fallback_adapter(d3_run):
    result, fallback = d3_run.metrics["evaluation"], d3_run.metrics["calibration"]["roles"][1]
    curve, fallback_metrics = result["detection"]["tradeoff"]["curve"], result["adapters"][fallback]
    assert curve["clean_accuracy"][0] == fallback_metrics["clean_accuracy"]
    assert fallback_metrics["robust_accuracy"] >= curve["safe"][0] > curve["safe"][-1] == 0


@pytest.mark.parametrize("size", [1, 5, 40])
def test_system_logits_match_individual_adapters(system, size):
    x = torch.rand(size, 3, 8, 8)
    individual = [system.adapters[name](x) for name in system.adapter_names]
    torch.testing.assert_close(system.logits(x), individual, atol=1e-4, rtol=1e-4)


def test_calibration_split_is_disjoint(d3_run, image_directory):
    dataset = data.load_dataset(image_directory)
    parts = *split_calibration(dataset, D3Config.parse(d3_run.manifest.config)), dataset.test
    assert len({part.images.paths[row] for part in parts for row in part.indices}) == 48
    assert [len(part) for part in parts] == [d3_run.metrics["calibration"]["images"], 24, 12]


@pytest.mark.usefixtures("short_evaluations")
def test_adapter_training_is_independent_of_subset_order(cpu_d3_run, small_d3_options, tmp_path):
    options = small_d3_options | {"adapters": ["ra-ce", "ca-ce"], "attacks": [], "test_samples": 1}
    run = adapters_lib.train_d3(**options, device="cpu", out=tmp_path)
    individual, from_full_run = (
        adapters_lib.load(r).adapters["ra-ce"].state_dict() for r in (run, cpu_d3_run)
    )
    torch.testing.assert_close(individual, from_full_run, atol=0, rtol=0)


@pytest.mark.usefixtures("short_evaluations")
def test_worst_case_bounds_every_attack(d3_run, tmp_path, capsys):
    directory = shutil.copytree(d3_run.folder, tmp_path / "run")
    path, thresholds = directory / "detector.safetensors", torch.full([2], 1e30)  # never rejects
    storage.save_tensors(path, storage.load_tensors(path) | {"thresholds": thresholds})
    names = ["transfer", "adaptive", "consensus", "cw"]
    settings = ["--eps", "0.6", "--samples", "3", "--suite", "pgd20", "--precision", "fp32"]
    main(["evaluate", str(directory), *settings, "--attacks", *names, "--json"])
    result = json.loads(capsys.readouterr().out)
    detection = result["detection"]
    assert list(detection["attacks"])[:4] == names
    assert (
        detection["worst_case"]
        >= max(part["breached"] for part in detection["attacks"].values())
        > 0
    )
    assert "Not run: detector-aware, selective, orthogonal, routing" in result["warnings"][-1]


def test_predict_and_export_match_inspect(system, d3_run, image_directory, tmp_path):
    rows = adapters_lib.predict(d3_run, image_directory / "test", device="cpu")
    x, _ = data.load_dataset(image_directory).test.load_tensors(transform=data.ImageTransform(8))
    verdict = system.inspect(x)
    assert [row["label"] for row in rows] == [system.class_names[y] for y in verdict.label]
    assert [row["score"] for row in rows] == pytest.approx(verdict.score.tolist(), abs=1e-3)
    assert {row["status"] for row in rows} <= {"benign", "suspicious", "rejected"}
    bf16_rows = adapters_lib.predict(
        d3_run, image_directory / "test", device="cpu", precision="bf16"
    )
    confidences = [[row["confidence"] for row in predictions] for predictions in (rows, bf16_rows)]
    assert confidences[0] != confidences[1]
    assert sum(a["label"] != b["label"] for a, b in zip(rows, bf16_rows, strict=True)) <= 2
    program = torch.export.load(
        adapters_lib.export(d3_run, tmp_path / "out") / "model.pt2"
    ).module()
    assert program(x[:2].index_fill(3, torch.tensor([0]), math.nan))["status"].tolist() == [2, 2]
    for images in (x, x[:1]):
        # Standardising magnifies the rounding, which differs when adapters share one pass.
        actual, expected = program(images), system.inspect(images)._asdict()
        torch.testing.assert_close(actual.pop("score"), expected.pop("score"), atol=1e-3, rtol=0)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.usefixtures("short_evaluations")
def test_recalibration_refits_detector_and_keeps_adapters(system, d3_run, tmp_path, labelled):
    low_contrast = {"blue": (90, 100, 130), "green": (100, 130, 100), "red": (130, 100, 90)}
    root = tiny.save_images(tmp_path / "own", {"": 13}, low_contrast)
    source = root if labelled else root / "red"
    run = adapters_lib.recalibrate(
        d3_run, data=source, out=tmp_path / "new", rejected=0.91, suspicious=0.5, precision="fp32"
    )
    new, (x, _) = (
        adapters_lib.load(run),
        data.load_unlabelled([source]).load_tensors(transform=data.ImageTransform(8)),
    )
    assert new.inspect(x).status.bool().float().mean() == pytest.approx(0.5, abs=0.05)
    assert torch.equal(new.detector.temperatures, system.detector.temperatures) != labelled
    torch.testing.assert_close(new.logits(x), system.logits(x), atol=0, rtol=0)
    with pytest.raises(ValueError, match="finished run"):
        adapters_lib.recalibrate(d3_run, data=source, out=d3_run.folder)


@pytest.mark.usefixtures("short_evaluations")
def test_recalibration_changes_adapters_and_rule(d3_run, image_directory, tmp_path):
    changes = {"adapters": ("ca-ce", "ca-rce", "ra-rce"), "rule": "robust", "fusion": "logistic"}
    arguments = tiny.to_flags(
        changes | {"data": shutil.copytree(image_directory, tmp_path / "p"), "out": tmp_path / "n"}
    )
    main(["d3", "recalibrate", str(d3_run.folder), *arguments])
    assert {row["adapter"] for row in adapters_lib.predict(tmp_path / "n", image_directory)} == {
        "ra-rce"
    }
    assert json.loads((tmp_path / "n/metrics.json").read_text())["calibration"]["images"] == 12
    assert "Not evaluated" in adapters_lib.report(tmp_path / "n", tmp_path / "a.html").read_text()
    with pytest.raises(ValueError, match="all images are excluded: the run was trained or tested"):
        adapters_lib.recalibrate(d3_run, data=image_directory / "test", out=tmp_path / "x")
    settings = {"eps": 0.2, "suite": "pgd20", "attacks": ["consensus"], "precision": "fp32"}
    result = adapters_lib.evaluate(tmp_path / "n", samples=6, **settings)
    assert (
        result["detection"]["worst_case"]
        <= 1 - result["adapters"]["ra-rce"]["robust_accuracy"] + 1e-9
    )
    unlabelled = tiny.save_images(tmp_path / "unlabelled", {"": 10}, {"": 128})
    with pytest.raises(ValueError, match="--rule needs labels"):
        adapters_lib.recalibrate(d3_run, data=unlabelled, out=tmp_path / "x", rule="paper")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"calibration_share": 0.1}, "too few to calibrate"),
        ({"weights": "resnet50"}, "one of timm's"),
        ({"weights": __file__}, "Pass a state dict"),
        ({"suspicious": 0.95}, "Swap them"),
    ],
)
def test_invalid_input_raises_before_writing(d3_options, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        adapters_lib.train_d3(**d3_options | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
