import json
import shutil
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import adapters_lib
import dac
from adapters_lib.classifier import heads
from adapters_lib.classifier import training as classifier_training
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.classifier.model import ImageClassifier
from adapters_lib.cli import main
from adapters_lib.models.preprocessing import InputFormat
from adapters_lib.runner import data, hardware, training
from tests.adapters_lib import tiny

pytestmark = pytest.mark.slow

FUNCTION = f"{__name__}:build_network"
QUICK = {"steps": 2, "batch_size": 6, "suite": "pgd20", "test_samples": 3, "device": "cpu"}
QUICK |= {"flip": False, "precision": "fp32"}
IMAGES = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


class Network(nn.Module):
    def __init__(self, class_count, channels):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(channels, 4, 4, 4), nn.BatchNorm2d(4), nn.SiLU())
        self.hidden, self.head = nn.Linear(64, 8), nn.Linear(8, class_count)

    def forward(self, x):
        return {"logits": self.head(self.hidden(self.features(x).view(len(x), -1)))}


def build_network(class_count, channels=3):
    return Network(class_count, channels)


def build_tied_network(class_count):
    network = build_network(class_count)
    network.tied_head = network.head
    return network


@pytest.fixture(scope="module")
def options(image_directory):
    return QUICK | {"data": image_directory, "model": FUNCTION, "image_size": 16}


@pytest.fixture(scope="module")
def run(options, tmp_path_factory):
    changes = {
        "steps": 20,
        "lr": 0.05,
        "batch_size": 33,
        "test_samples": "all",
        "mean": 0.5,
        "std": [0.2, 0.3, 0.4],
    }
    return adapters_lib.train_classifier(**options | changes, out=tmp_path_factory.mktemp("own"))


def test_function_run_learns_and_reloads_to_the_same_result(run):
    result = run.metrics["evaluation"]
    assert result["robust_accuracy"] > 0.9
    repeated = adapters_lib.evaluate(run, model=FUNCTION, suite="pgd20", device="cpu")
    assert repeated["per_class"] == result["per_class"]
    uses = [set(run.images[use]) for use in ("trained", "validated", "tested")]
    assert all(uses)
    assert len(set.union(*uses)) == sum(map(len, uses))


@pytest.mark.parametrize(("changes", "expected_count"), [({}, 0), ({"validation_share": 0.05}, 1)])
@pytest.mark.usefixtures("short_evaluations")
def test_small_classes_are_held_out_only_on_request(options, tmp_path, changes, expected_count):
    photos = tiny.save_images(tmp_path / "photos", {"train": 4, "test": 1})
    run = adapters_lib.train_classifier(
        **options | changes | {"data": photos}, out=tmp_path / "run"
    )
    class_count = len(run.manifest.class_names)
    assert len(run.images["validated"]) == expected_count * class_count
    assert len(run.images["trained"]) == (4 - expected_count) * class_count


@pytest.mark.parametrize(
    ("is_pretrained", "image_size", "is_tested"),
    [(True, 72, True), (True, 16, False), (False, 72, False)],
)
@pytest.mark.usefixtures("short_evaluations")
def test_fine_tuning_on_photos_tests_for_trivial_augment(
    options, tmp_path, monkeypatch, is_pretrained, image_size, is_tested
):
    monkeypatch.setattr(classifier_training, "has_trained_norms", lambda network: is_pretrained)
    changes = {
        "model": "adapters_lib.classifier.networks:build_small_cnn",
        "image_size": image_size,
    }
    run = adapters_lib.train_classifier(**options | changes, out=tmp_path)
    assert ("augment" in run.manifest.augmentation) == is_tested


def test_opening_a_run_imports_nothing_that_it_names(run, tmp_path, monkeypatch, image_directory):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "stored_module.py").write_text("build = None")
    copied = shutil.copytree(run.folder, tmp_path / "run")
    for path in copied / "run.json", copied / "model.json":
        path.write_text(path.read_text().replace(FUNCTION, "stored_module:build"))
    for arguments in ["evaluate"], ["export"], ["predict", str(image_directory)]:
        with pytest.raises(SystemExit, match="Pass the model again"):
            main([arguments[0], str(copied), *arguments[1:]])
    adapters_lib.report(copied, tmp_path / "page.html")
    assert "stored_module" not in sys.modules


@pytest.mark.usefixtures("short_evaluations")
def test_resume_is_exact(options, tmp_path):
    options = options | {"steps": 12, "objective": "trades", "label_smoothing": 0.1}
    with tiny.interrupt_after_step(11):
        adapters_lib.train_classifier(**options, out=tmp_path / "resumed")
    states = []
    for name in "resumed", "whole":
        adapters_lib.train_classifier(**options, out=tmp_path / name)
        states.append(load_file(tmp_path / name / "model.safetensors"))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_config_file_turns_on_lora_for_a_function_with_tied_weights(options, tmp_path):
    (tmp_path / "lora.toml").write_text("lora = true")
    changes = {"model": f"{__name__}:build_tied_network", "config": tmp_path / "lora.toml"}
    flags = {key: value for key, value in (options | changes).items() if key != "flip"}
    main(["train", *tiny.to_flags(flags | {"out": tmp_path / "run"})])
    saved = load_file(tmp_path / "run/adapter.safetensors")
    assert all(any(p in name for p in ("lora_", "head.", "features.1.")) for name in saved)
    network = adapters_lib.load(tmp_path / "run", model=build_tied_network).network
    assert network.state_dict().keys() == build_tied_network(3).state_dict().keys()
    assert network.head.weight.equal(saved["head.weight"])


def test_export_gives_the_same_logits_in_torch_and_onnx(run, tmp_path, image_directory):
    from onnx.reference import ReferenceEvaluator

    directory = adapters_lib.export(run, tmp_path / "export", model=build_network, onnx=True)
    expected = adapters_lib.load(run, model=build_network)(IMAGES).detach()
    network = build_network(3).eval()
    network.load_state_dict(load_file(directory / "model.safetensors"))
    normalized = (IMAGES - 0.5) / torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)
    torch.testing.assert_close(network(normalized)["logits"], expected)
    graph = ReferenceEvaluator(str(directory / "model.onnx"))
    np.testing.assert_allclose(graph.run(None, {"images": IMAGES.numpy()})[0], expected, atol=1e-4)
    result = adapters_lib.evaluate(
        model=FUNCTION, weights=directory / "model.safetensors", data=image_directory, suite="pgd20"
    )
    assert result["per_class"] == run.metrics["evaluation"]["per_class"]


def test_evaluate_takes_a_grayscale_function_and_a_ddp_checkpoint(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "gray_nets.py").write_text(
        f"from {__name__} import Network\ndef build(count): return Network(count, 1)"
    )
    network, images = build_network(2, 1).eval(), torch.randint(256, (20, 1, 16, 16)).byte()
    logits = network((images / 255 - 0.1) / 0.3)["logits"]
    network.head.bias.data -= logits.mean(0)
    labels = (logits - logits.mean(0)).argmax(1)
    np.savez("data.npz", images=images[:, 0], labels=labels)
    torch.save({"state_dict": nn.DataParallel(network).state_dict(), "epoch": 3}, "weights.pt")
    flags = "--weights weights.pt --data data.npz --mean 0.1 --std 0.3 --suite pgd20 --json"
    main(["evaluate", "--model", "gray_nets:build", *flags.split()])
    result = json.loads(capsys.readouterr().out)
    assert (result["samples"], result["clean_accuracy"]) == (20, 1)

    arrays = {"x_train": images[:3, 0], "y_train": labels[:3], "x_test": images[:, 0]}
    np.savez("data.npz", **arrays, y_test=labels)
    main(["evaluate", "--model", "gray_nets:build", *flags.split()])
    result = json.loads(capsys.readouterr().out)
    assert (result["samples"], result["excluded_duplicates"]) == (17, 3)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.usefixtures("short_evaluations")
def test_timm_run_exports_a_model_with_its_own_preprocessing(options, tmp_path, lora):
    source = timm.create_model("test_vit", img_size=16, depth=1, num_classes=7)
    data_config = {"input_size": (3, 16, 16), "mean": (0.1, 0.2, 0.3)}
    base = tmp_path / "base"
    timm.models.save_for_hf(source, base, safe_serialization=True, data_config=data_config)
    changes = {"model": base, "image_size": None, "lora": lora, "out": tmp_path / "run"}
    run = adapters_lib.train_classifier(**options | changes)
    assert run.metrics["evaluation"]["before_training"]["clean_accuracy"] == 1  # the class means
    exported = timm.create_model(f"local-dir:{adapters_lib.export(run)}", pretrained=True).eval()
    assert not exported.blocks[0].attn.qkv.weight.equal(source.blocks[0].attn.qkv.weight)
    assert exported.blocks[0].attn.qkv.bias.equal(source.blocks[0].attn.qkv.bias) == lora
    config = timm.data.resolve_model_data_config(exported)
    assert config["mean"] == pytest.approx((0.1, 0.2, 0.3))
    path = next((options["data"] / "test/red").iterdir())
    with Image.open(path) as image:
        logits = exported(timm.data.create_transform(**config)(image.convert("RGB"))[None])
    (row,) = adapters_lib.predict(run, path, device="cpu")
    assert row["confidence"] == pytest.approx(logits.softmax(1).max().item(), abs=1e-4)


@pytest.mark.usefixtures("short_evaluations")
def test_transformers_run_loads_offline_and_exports_its_class_names(options, tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **sizes)
    transformers.ViTModel(config).save_pretrained(base := tmp_path / "base")
    with pytest.raises(ValueError, match="normalisation is unknown"):
        adapters_lib.train_classifier(**options | {"model": base, "out": tmp_path / "run"})
    transformers.ViTImageProcessor(size=16, image_mean=[0.1] * 3).save_pretrained(base)
    with pytest.raises(ValueError, match="not a finished classifier"):
        adapters_lib.evaluate(model=base, data=options["data"])
    changes = {
        "model": base,
        "image_size": None,
        "objective": "mart",
        "lr": 1e-6,
        "out": tmp_path / "run",
    }
    run = adapters_lib.train_classifier(**options | changes)
    shutil.rmtree(base)
    directory = adapters_lib.export(run)
    exported = transformers.AutoModelForImageClassification.from_pretrained(directory)
    expected = adapters_lib.load(run)(IMAGES)
    torch.testing.assert_close(exported((IMAGES - 0.1) / 0.5).logits, expected)
    # Classes are matched by name: alone, "red" would have label 0.
    red_only = tiny.save_images(tmp_path / "red", {"": 3}, {"red": tiny.COLOURS["red"]})
    assert adapters_lib.evaluate(model=directory, data=red_only, suite="pgd20")["correct"] == 3


def test_loaded_convolutional_model_runs_channels_last(classifier_run):
    model = adapters_lib.load(classifier_run, model=classifier_run.manifest.config["model"])
    inputs = []
    model.network.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    logits = model(IMAGES)
    assert inputs[0].is_contiguous(memory_format=torch.channels_last)
    for expected in model.network(IMAGES), torch.vmap(model)(IMAGES[None])[0]:
        torch.testing.assert_close(logits, expected, atol=1e-5, rtol=1e-4)


def test_initialize_head_keeps_a_head_that_already_classifies(run, image_directory):
    model = adapters_lib.load(run, model=FUNCTION)
    (head,), context = heads.find_heads(model), hardware.ExecutionContext(torch.device("cpu"))
    split, trained = data.load_dataset(image_directory).train, head.weight.detach().clone()
    loader = training.EvaluationLoader(split, data.ImageTransform(16), context, 16)
    heads.initialize_heads(model, [head], loader)
    assert head.weight.equal(trained)
    head.weight.data.zero_()
    heads.initialize_heads(model, [head], loader)
    x, y = split.load_tensors("cpu", loader.transform)
    assert model(x).argmax(1).equal(y)


@pytest.mark.parametrize(
    "name", ["PGD", "pgdl2", "FGSM", "torchattacks-deepfool", "APGDT", "PIFGSM"]
)
def test_torchattacks_class_stays_in_the_budget(name):
    model = ImageClassifier(build_network(4), InputFormat(16), list("abcd")).eval()
    options = {"data": "", "out": "", "model": "", "method": "pgd", "attack": name, "eps": 0.05}
    config = ClassifierConfig.parse(options | {"attack_steps": None if name == "FGSM" else 10})
    curriculum = classifier_training.build_method(model, config).attack
    assert isinstance(curriculum, dac.Curriculum)
    assert 0 < (curriculum(IMAGES, model(IMAGES).argmax(1)) - IMAGES).abs().max() <= 0.05 + 1e-6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "resnet81"}, "Did you mean resnet"),
        ({"model": "no_such_module:build"}, "Cannot import"),
        ({"model": f"{__name__}:IMAGES"}, "no function or class 'IMAGES'"),
        ({"model": lambda: None}, "must take the number of classes"),
        ({"model": lambda count: build_network(10)}, "10 outputs for 3 classes"),
        ({"image_size": 20}, "pass --image-size"),
        ({"model": "test_vit", "from_scratch": True, "image_size": 28}, "patch size, 16.*Pass 32"),
        ({"attack": "PDG"}, "Did you mean"),
        ({"attack": "FGSM", "attack_steps": 3}, "--attack-steps has no effect"),
        ({"rank": 4}, "--rank has no effect without --lora"),
        ({"mean": [0.1, 0.2]}, "--mean has 2 values"),
    ],
)
def test_invalid_options_are_refused_before_writing(options, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        adapters_lib.train_classifier(**options | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_report_has_baseline_classes_curve_and_a_legend_on_each_chart(run, tmp_path):
    page = adapters_lib.report(run, tmp_path / "page.html").read_text(encoding="utf-8")
    assert all(part in page for part in ("before training", "<td>green<td>4", "against eps"))
    assert page.count("image/svg") == page.count('class="legend"><span>') == 7
    assert run.metrics["curve"]["accuracy"][0] == run.metrics["evaluation"]["clean_accuracy"]
