"""Loading every tensor, from the files that training scripts write, and exporting them."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import constants as hub_constants
from safetensors.torch import load_file, save_file
from torch import nn

import adapters_lib
from tests.adapters_lib.models.test_preprocessing import (
    VISION,
    assert_same_logits,
    compute_timm_logits,
    compute_transformers_logits,
    save_timm_model,
    save_transformers_model,
)


def build_network(class_count):
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Flatten(), nn.Linear(16, class_count))


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


STATE, OTHER_STATE = (build_network(3).state_dict() for _ in range(2))
ARGUMENTS = argparse.Namespace(
    model="a", root=Path("data"), best=np.float64(1), seen=defaultdict(int, a=1)
)


@pytest.fixture
def load(prepare, tmp_path):
    def load(content, entry="", **changes):
        torch.save(content, path := tmp_path / "weights.pth.tar")
        model, *_ = prepare(build_network, weights=f"{path}{entry}", image_size=8, **changes)
        return model.network.state_dict()

    return load


@pytest.mark.parametrize(
    ("content", "reading"),
    [
        ({"net": STATE, "args": ARGUMENTS, "rng": torch.get_rng_state()}, "'net'"),
        (
            {"state_dict": add_prefix("backbone._orig_mod.", STATE)},
            "'state_dict.backbone._orig_mod'",
        ),
        (STATE | add_prefix("attack.model.", STATE), "Loaded /"),
        ({"model": STATE, "module": build_network(3)}, "'model'"),
        ({"state_dict": OTHER_STATE, "state_dict_ema": STATE}, "'state_dict_ema'"),
        (add_prefix("net.", STATE) | {"loss.weight": torch.ones(3)}, "without loss.weight"),
    ],
)
def test_checkpoint_with_one_reading_is_loaded_and_named(load, capsys, content, reading):
    torch.testing.assert_close(load(content), STATE)
    assert reading in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        {"student": OTHER_STATE, "teacher": STATE},
        add_prefix("student.", OTHER_STATE) | add_prefix("teacher.", STATE),
    ],
)
def test_checkpoint_with_two_models_needs_an_entry(load, content):
    for entry in "", "#other":
        with pytest.raises(ValueError, match=r"'student', 'teacher'.*tar#teacher"):
            load(content, entry)
    torch.testing.assert_close(load(content, "#teacher"), STATE)


def test_normalisation_stored_beside_the_network_is_not_dropped(load):
    content = add_prefix("model.", STATE) | {"normalizer.mean": torch.full((3, 1, 1), 0.5)}
    with pytest.raises(ValueError, match=r"normalizer\.mean.*--mean"):
        load(content)
    torch.testing.assert_close(load(content, mean=0.5), STATE)


def test_checkpoint_executes_no_code(load, tmp_path):
    torch.testing.assert_close(load({"model": STATE, "hook": Touch(tmp_path / "marker")}), STATE)
    with pytest.raises(ValueError, match=r"Save `model.state_dict\(\)`"):
        load(build_network(3))
    assert not (tmp_path / "marker").exists()


def test_timm_checkpoint_is_read_as_timm_reads_it(prepare, train, tmp_path):
    network, average = (timm.create_model("test_resnet", num_classes=3) for _ in range(2))
    optimizer, options = torch.optim.SGD(network.parameters()), {"checkpoint_dir": str(tmp_path)}
    saver = timm.utils.CheckpointSaver(network, optimizer, ARGUMENTS, average, **options)
    saver.save_checkpoint(0, 1.0)
    path = tmp_path / "model_best.pth.tar"
    model, *_ = prepare("test_resnet", weights=path, image_size=32)
    torch.testing.assert_close(model.network.state_dict(), average.state_dict())
    run = train("test_resnet", weights=f"{path}#state_dict", image_size=32, lora=True)
    assert adapters_lib.load(run, weights=path).network.bn1.bias.equal(network.bn1.bias)


def test_transformers_weights_file_is_converted_by_transformers(prepare, train, tmp_path):
    base = save_transformers_model(tmp_path / "base", config=transformers.ViTConfig(**VISION))
    export = adapters_lib.export(train(base))
    torch.save(
        {"state_dict": add_prefix("model.", load_file(export / "model.safetensors"))},
        tmp_path / "a.ckpt",
    )
    for path in export / "model.safetensors", tmp_path / "a.ckpt":
        _, logits, images = prepare(base, weights=path)
        assert_same_logits(logits, compute_transformers_logits(export, images))


@pytest.mark.parametrize("save_model", [save_timm_model, save_transformers_model])
@pytest.mark.parametrize("fault", ["renamed", "missing", "mismatched"])
def test_pretrained_tensor_that_does_not_load_is_an_error(train, tmp_path, save_model, fault):
    path = save_model(tmp_path / "base") / "model.safetensors"
    state = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = next(name for name, tensor in state.items() if tensor.ndim == 4)
    weight = state.pop(name)
    state |= {name: weight[1:].clone()} if fault == "mismatched" else {}
    save_file(add_prefix("other." * (fault == "renamed"), state), path, {"format": "pt"})
    np.savez(data := tmp_path / "two.npz", images=np.random.rand(8, 8, 8, 3), labels=[0, 1] * 4)
    with pytest.raises(ValueError, match=r"lacks|Missing key|has shape|size mismatch"):
        train(path.parent, data=data)


def test_d3_refuses_a_backbone_with_missing_tensors(d3_options, tmp_path):
    state = {n: t.clone() for n, t in load_file(d3_options["weights"]).items() if "layer4" not in n}
    save_file(state, path := tmp_path / "partial.safetensors")
    with pytest.raises(ValueError, match="it lacks layer4"):
        adapters_lib.train_d3(**d3_options | {"weights": path}, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"id2label": {"0": "a", "1": "b"}}, "has shape"), ({"depths": [1]}, "architecture has no")],
)
def test_config_that_differs_from_the_weights_is_an_error(prepare, tmp_path, changes, message):
    config = transformers.ResNetConfig(depths=[2], hidden_sizes=[8], embedding_size=8)
    path = save_transformers_model(tmp_path, config=config) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        prepare(tmp_path)


def build_distilled_network(class_count):
    name = "deit_tiny_distilled_patch16_224"
    return timm.create_model(name, num_classes=class_count, img_size=32, depth=1, embed_dim=12)


def test_both_heads_are_replaced_and_trained(train, tmp_path):
    torch.save(build_distilled_network(10).state_dict(), path := tmp_path / "ten.pt")
    run = train(build_distilled_network, weights=path, image_size=32, lora=True)
    saved = load_file(run.folder / "adapter.safetensors")
    network = adapters_lib.load(run, model=build_distilled_network).network
    for name in "head", "head_dist":
        weight = network.get_submodule(name).weight
        assert weight.equal(saved[f"{name}.weight"])
        assert weight.sum(0).norm() < weight.norm()  # centred class means nearly cancel
        assert weight.norm() > 10 * build_distilled_network(3).head.weight.norm()


def test_timm_repository_outside_timm_is_recognised(prepare, tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--tiny"
    snapshot = save_timm_model(repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    _, logits, images = prepare("owner/tiny")
    assert_same_logits(logits, compute_timm_logits(f"local-dir:{snapshot}", images))


@pytest.mark.parametrize("from_scratch", [False, True])
def test_timm_export_names_the_weights_that_were_used(train, tmp_path, from_scratch):
    path = save_timm_model(tmp_path / "base") / "config.json"
    config, expected = json.loads(path.read_text()), {"tag": "own", "license": "cc-by-nc-4.0"}
    config["pretrained_cfg"] |= expected
    path.write_text(json.dumps(config))
    export = adapters_lib.export(train(path.parent, from_scratch=from_scratch))
    exported = json.loads(text := (export / "config.json").read_text())["pretrained_cfg"]
    assert {k: exported[k] for k in expected if k in exported} == ({} if from_scratch else expected)
    assert str(tmp_path) not in text


def test_export_is_single_label_and_holds_no_local_path(train, tmp_path):
    config = transformers.ViTConfig(**VISION, problem_type="multi_label_classification")
    export = adapters_lib.export(
        train(save_transformers_model(tmp_path / "base", config=config)), onnx=True
    )
    assert transformers.AutoConfig.from_pretrained(export).problem_type.startswith("single_label")
    for directory in tmp_path, Path(torch.__file__).parents[1], Path(adapters_lib.__file__).parent:
        assert not [p for p in export.iterdir() if str(directory).encode() in p.read_bytes()]
