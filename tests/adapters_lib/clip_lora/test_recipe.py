import json
import shutil
import sys
from importlib.metadata import PackageNotFoundError

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import adapters_lib
import dac
from adapters_lib.cli import main
from adapters_lib.clip_lora import training
from adapters_lib.clip_lora.classifier import ClipClassifier
from adapters_lib.runner import data
from tests.adapters_lib import tiny
from tests.adapters_lib.clip_lora.test_classifier import compute_open_clip_logits
from tests.helpers import DEVICE
from tests.processes import run_python


@pytest.fixture
def eps_multiples(monkeypatch):
    """The size of each training step's perturbation, as a multiple of the run's eps."""
    multiples, compute_loss = [], training.ClipMethod.compute_loss

    def record_perturbation(method, batch, attacked):
        multiples.append((attacked - batch.x).abs().max().item() / method.config.eps)
        return compute_loss(method, batch, attacked)

    monkeypatch.setattr(training.ClipMethod, "compute_loss", record_perturbation)
    return multiples


def test_training_improves_robust_accuracy(clip_run, clip_options, image_directory, tmp_path):
    untrained = tiny.train_clip(**clip_options, method="zero-shot", out=tmp_path)
    result = clip_run.metrics["evaluation"]
    assert result["robust_accuracy"] > untrained.metrics["evaluation"]["clean_accuracy"] + 0.3
    x, y = data.load_dataset(image_directory).test.load_tensors(DEVICE, data.ImageTransform(16))
    reloaded = dac.evaluate(adapters_lib.load(clip_run).to(DEVICE), x, y, eps=2 / 255)
    assert (reloaded.samples, reloaded.robust) == (result["samples"], result["robust"])


@pytest.mark.usefixtures("short_evaluations")
def test_default_trains_on_every_image_and_paper_preset_on_four(clip_options, tmp_path):
    options = {key: clip_options[key] for key in ("data", "weights", "suite")}
    for preset, image_count in (("cpu", 36), ("paper", 12)):
        changes = {"preset": preset, "method": "clean", "steps": 1, "test_samples": 1}
        run = adapters_lib.train_clip(**options | changes, out=tmp_path / preset)
        assert len(run.images["trained"]) == image_count


@pytest.mark.usefixtures("short_evaluations")
def test_weight_update_options_change_the_adapter(clip_options, tmp_path):
    variants = [{}, {"optimizer": "muon"}, {"average": 1}, {"awp": 0.1}]
    options, sums = clip_options | {"steps": 3, "eps_ramp": 0, "test_samples": 1}, set()
    for index, changes in enumerate(variants):
        run = adapters_lib.train_clip(**options | changes, out=tmp_path / str(index))
        tensors = load_file(run.folder / "adapter.safetensors").values()
        sums.add(sum(tensor.double().sum().item() for tensor in tensors))
    assert len(sums) == len(variants)


@pytest.mark.usefixtures("short_evaluations")
def test_keep_scales_the_saved_update(cpu_clip_run, clip_options, tmp_path):
    keep = cpu_clip_run.manifest.config["keep"] / 2
    adapters_lib.train_clip(**clip_options, keep=keep, device="cpu", out=tmp_path)
    default, half = (load_file(f / "adapter.safetensors") for f in (cpu_clip_run.folder, tmp_path))
    torch.testing.assert_close(half, {n: t / 2 if "lora_B" in n else t for n, t in default.items()})


@pytest.mark.parametrize(
    ("options", "expected_multiples"),
    [
        ({"rule": "paper", "c_max": 0}, [1, 1, 1]),
        ({"eps_ramp": 1}, [1 / 3, 2 / 3, 1]),
        ({"method": "pgd"}, [1, 1, 1]),
    ],
)
@pytest.mark.filterwarnings("ignore:After 3 steps")
@pytest.mark.usefixtures("short_evaluations")
def test_training_eps_per_step(clip_options, tmp_path, eps_multiples, options, expected_multiples):
    adapters_lib.train_clip(**clip_options | options | {"steps": 3}, out=tmp_path)
    assert eps_multiples == pytest.approx(expected_multiples, abs=1e-3)


@pytest.mark.usefixtures("short_evaluations")
def test_default_rule_reduces_eps_at_chance_level_and_warns(clip_options, tmp_path, eps_multiples):
    with pytest.warns(UserWarning, match=r"Training is at only \d+% of eps"):
        run = adapters_lib.train_clip(**clip_options | {"steps": 2}, out=tmp_path)
    logged = [record["eps"] / run.manifest.config["eps"] for record in run.history["dac"]]
    assert eps_multiples == pytest.approx(logged, abs=1e-3)
    assert 0 < logged[1] < logged[0] == pytest.approx(1)


@pytest.mark.usefixtures("short_evaluations")
def test_eps_overshoots_while_the_attack_fails(clip_options, tmp_path, monkeypatch):
    monkeypatch.setattr("dac.Batch.fooled", property(lambda batch: batch.y < 0))
    options = {"steps": 10, "eps_ramp": 0, "overshoot": 1.1, "test_samples": 1, "suite": "pgd20"}
    run = adapters_lib.train_clip(**clip_options | options, out=tmp_path)
    multiples = [record["eps"] / run.manifest.config["eps"] for record in run.history["dac"]]
    assert multiples == pytest.approx([1] * 9 + [1.1])


def test_format_1_run_without_augment_rejects_resume_with_it(clip_run, clip_options, tmp_path):
    manifest = clip_run.manifest.model_dump() | {"format_version": 1}
    del manifest["config"]["augment"]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="augment was False"):
        adapters_lib.train_clip(**clip_options, out=tmp_path)


def test_missing_torchattacks_names_the_install_command(clip_options, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchattacks", None)
    with pytest.raises(ValueError, match="pip install --no-deps torchattacks"):
        adapters_lib.train_clip(**clip_options, attack="torchattacks-cw", out=tmp_path)


def test_run_directory_contents(clip_run):
    names = {path.name for path in clip_run.folder.glob("[!.]*")}
    assert names == {
        "run.json",
        "metrics.json",
        "history.json",
        "adapter.safetensors",
        "examples.png",
        "images.json",
    }
    assert all("lora_" in name for name in load_file(clip_run.folder / "adapter.safetensors"))
    assert clip_run.manifest.versions["torch"].startswith(torch.__version__.split("+")[0])
    assert len(clip_run.history["dac"]) == 30


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"method": "clean"}, (0, 0)),
        ({"method": "pgd"}, (10, 10)),
        ({"rule": "paper", "c_max": 1e6, "attack_steps": 5}, (2, 2)),
        ({"rule": "paper", "c_max": 0, "attack_steps": 5}, (5, 5)),
        ({"attack": "torchattacks-pgd", "attack_steps": 4}, (3.5, 5)),  # a check costs 4 + 2
        ({"attack": "torchattacks-cw", "attack_steps": 8}, (1, 20)),
        ({"attack": "torchattacks-ead", "attack_steps": 10, "encoders": "text"}, (1, 200)),
    ],
)
@pytest.mark.usefixtures("short_evaluations")
def test_attack_passes_per_method(clip_options, tmp_path, options, passes):
    run = tiny.train_clip(**clip_options | options | {"steps": 2, "out": tmp_path})
    (cost,) = run.metrics["training"].values()
    assert passes[0] <= cost["passes"] <= passes[1]


@pytest.mark.slow
@pytest.mark.usefixtures("short_evaluations")
def test_reloaded_and_exported_models_match_trained_logits(clip_options, tmp_path, monkeypatch):
    x, trained, merge_adapters = torch.rand(3, 3, 16, 16), [], ClipClassifier.merge_adapters

    def record_then_merge(model):
        trained.append(model.eval()(x.to(model.mean.device)).detach().cpu())
        merge_adapters(model)

    monkeypatch.setattr(ClipClassifier, "merge_adapters", record_then_merge)
    run = adapters_lib.train_clip(**clip_options | {"steps": 5, "dropout": 0.2}, out=tmp_path / "a")
    save_file({"x": x}, tmp_path / "x")
    program = (
        "import adapters_lib, safetensors.torch as s; "
        "print(adapters_lib.load('a')(s.load_file('x')['x']).tolist())"
    )
    reloaded = json.loads(run_python("-c", program, cwd=tmp_path))
    exported = open_clip.create_model(f"local-dir:{adapters_lib.export(run)}")
    for logits in (torch.tensor(reloaded), compute_open_clip_logits(exported, x, tiny.COLOURS)):
        torch.testing.assert_close(logits, trained[0], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="already exists"):
        adapters_lib.export(run)


@pytest.mark.slow
@pytest.mark.usefixtures("short_evaluations")
def test_train_evaluate_and_predict_commands(clip_options, image_directory, tmp_path, capsys):
    def run_json_command(*arguments):
        main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    options = clip_options | {"out": tmp_path, "eps": "4/255", "layers": ("q", "mlp")}
    trained = run_json_command("clip", "train", *tiny.to_flags(options))["evaluation"]
    result = run_json_command("evaluate", tmp_path, "--precision", "fp32", "--save")
    assert (result["suite"], result["threat"]["eps"]) == ("default", 4 / 255)
    assert result["correct"] == trained["correct"]
    assert json.loads((tmp_path / "metrics.json").read_text())["evaluation"] == result
    rows = run_json_command(
        "predict", tmp_path, image_directory / "test", image_directory / "train/red/0.png"
    )
    assert len(rows) == 13
    assert sum(row["label"] == row["file"].split("/")[-2] for row in rows[:12]) == result["correct"]
    main(["evaluate", str(tmp_path), "--data", str(image_directory / "train"), "--suite", "pgd20"])
    assert "24 images; L-infinity, eps=4/255; PGD-20" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("short_evaluations")
def test_train_prints_only_default_suite_robust_accuracy(clip_options, tmp_path, capsys):
    options = clip_options | {"steps": 2, "test_samples": 2, "out": tmp_path}
    del options["suite"]
    main(["clip", "train", *tiny.to_flags(options)])
    output, progress = capsys.readouterr()
    assert "2 images; L-infinity, eps=2/255; default suite" in output
    assert f"2 of 12 test images. For more, run: dac evaluate {tmp_path} --samples 12" in output
    assert "step 2 of 2, clean" in progress
    assert "robust" not in progress


@pytest.mark.usefixtures("short_evaluations")
def test_train_works_without_package_metadata(clip_options, tmp_path, monkeypatch):
    def raise_not_found(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr("adapters_lib.runner.storage.runs.version", raise_not_found)
    run = tiny.train_clip(**clip_options, method="zero-shot", out=tmp_path)
    assert run.manifest.versions["dac-curriculum"] == "unknown"


@pytest.mark.usefixtures("short_evaluations")
def test_train_on_npz_with_class_names_file(clip_options, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(16, 9, 12), dtype=np.uint8)
    np.savez(tmp_path / "grey.npz", x=pixels, y=[3, 8] * 8)
    (tmp_path / "names.txt").write_text("three\neight\n")
    changes = {"data": tmp_path / "grey.npz", "class_names": tmp_path / "names.txt", "steps": 1}
    run = adapters_lib.train_clip(**clip_options | changes, out=tmp_path / "run")
    model = adapters_lib.load(run)
    assert (model.class_names, model.image_size, model.training) == (["three", "eight"], 16, False)
    assert adapters_lib.evaluate(run, suite="pgd20")["samples"] == 4


@pytest.mark.usefixtures("short_evaluations")
def test_evaluate_excludes_training_images_from_changed_data(clip_options, tmp_path):
    root = tiny.save_images(tmp_path / "photos", {"": 8})
    run = adapters_lib.train_clip(**clip_options | {"data": root, "steps": 1}, out=tmp_path / "run")
    moved = shutil.copytree(root, tmp_path / "moved")
    assert adapters_lib.evaluate(run, data=moved, suite="pgd20")["samples"] == 6
    for directory, source in ((root, None), (moved, moved)):
        Image.new("RGB", (9, 9)).save(directory / "blue/new.png")
        with pytest.warns(UserWarning, match="12 images are excluded"):
            result = adapters_lib.evaluate(run, data=source, suite="pgd20")
        assert (result["samples"], result["data"]) == (13, str(directory))


@pytest.mark.usefixtures("short_evaluations")
def test_result_records_excluded_copies_and_unmeasured_classes(clip_options, tmp_path):
    root = tiny.save_images(tmp_path / "photos", {"train": 4, "test": 1})
    Image.open(root / "train/red/0.png").save(root / "test/red/0.png", "BMP")
    with pytest.warns(UserWarning, match="1 test images are excluded"):  # noqa: PT031
        run = adapters_lib.train_clip(**clip_options | {"data": root, "steps": 1}, out=root / "run")
        results = run.metrics["evaluation"], adapters_lib.evaluate(run, suite="pgd20")
    for result in results:
        assert (result["samples"], result["excluded_duplicates"]) == (2, 1)
        assert result["unmeasured_classes"] == ["red"]
        assert result["warnings"][-1].endswith("none of them: red.")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eps": 2}, "2/255"),
        ({"shots": 13}, "--shots 12"),
        ({"device": "abacus"}, "--device cpu"),
        ({"prompt": "word " * 30 + "{}"}, "same prompt"),
        ({"log_with": ("slate",)}, "'slate' is not installed"),
    ],
)
def test_invalid_input_raises_before_writing(clip_options, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        adapters_lib.train_clip(**clip_options | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
