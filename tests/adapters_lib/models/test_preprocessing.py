"""The stock library, with its own preprocessing, is the oracle."""

import json
import pickle
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import adapters_lib
from adapters_lib.models.preprocessing import LibraryTransform
from tests.adapters_lib import tiny

SQUARE = {"height": 32, "width": 32}
VISION = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "intermediate_size": 16}
VISION |= {"num_attention_heads": 2, "num_hidden_layers": 1, "initializer_range": 0.5}
PROCESSORS = {
    "ConvNext": {"size": {"shortest_edge": 32}, "crop_pct": 0.8},
    "MobileViT": {"size": {"shortest_edge": 36}, "crop_size": SQUARE},  # in BGR order
    "EfficientNet": {"size": SQUARE, "resample": 0, "rescale_offset": True},  # divides twice
    "Levit": {"size": {"shortest_edge": 32}, "crop_size": SQUARE},
    "Segformer": {"size": SQUARE},  # cannot crop
    "ViT": {"size": SQUARE, "do_rescale": False},
}
TIMM_CONFIGS = [
    {"crop_pct": 0.8, "interpolation": "bilinear"},
    {"crop_pct": 0.9, "crop_mode": "squash"},
    {"crop_pct": 1.0, "crop_mode": "border"},
    {"input_size": (1, 32, 32), "mean": (0.3,), "std": (0.2,)},
]


def save_timm_model(directory, name="test_resnet", config=frozendict(), **arguments):
    config = {"input_size": (3, 32, 32), "mean": (0.1, 0.4, 0.6), **config}
    arguments |= {"num_classes": 3, "in_chans": config["input_size"][0]}
    network, labels = timm.create_model(name, **arguments), {"label_names": list("abc")}
    timm.models.save_for_hf(network, directory, labels, safe_serialization=True, data_config=config)
    return directory


def save_transformers_model(directory, processor="ViT", config=None):
    config = config or transformers.ResNetConfig(depths=[1], hidden_sizes=[8], embedding_size=8)
    config.id2label = dict(enumerate("abc"))
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(directory)
    processor_class = getattr(transformers, f"{processor}ImageProcessor")
    processor_class(**PROCESSORS[processor]).save_pretrained(directory)
    return directory


def compute_timm_logits(name, images, **changes):
    network = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(network) | changes
    transform, mode = timm.data.create_transform(**config), {1: "L"}.get(config["input_size"][0])
    return network(torch.stack([transform(image.convert(mode)) for image in images]))


def compute_transformers_logits(name, images, **arguments):
    network = transformers.AutoModelForImageClassification.from_pretrained(name)
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    return network(inputs.pixel_values.float(), **arguments).logits


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4 * expected.abs().max().item(), rtol=0)


def compute_run_logits(run, images):
    model = pickle.loads(pickle.dumps(adapters_lib.load(run)))
    return model(torch.stack([model.preprocess(image) for image in images]))


@pytest.mark.parametrize("config", TIMM_CONFIGS)
def test_timm_model_gives_stock_logits_through_training_and_export(
    prepare, train, tmp_path, config
):
    base = save_timm_model(tmp_path / "base", config=config)
    _, logits, images = prepare(base)
    assert_same_logits(logits, compute_timm_logits(f"local-dir:{base}", images))
    export = adapters_lib.export(run := train(base))
    expected = compute_timm_logits(f"local-dir:{export}", images, **config)
    assert_same_logits(compute_run_logits(run, images), expected)
    assert_same_logits(compute_timm_logits(f"local-dir:{export}", images), expected)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_transformers_model_gives_stock_logits_through_training_and_export(
    prepare, train, tmp_path, processor
):
    base = save_transformers_model(tmp_path / "base", processor)
    _, logits, images = prepare(base)
    assert_same_logits(logits, compute_transformers_logits(base, images))
    export = adapters_lib.export(run := train(base))
    assert_same_logits(compute_run_logits(run, images), compute_transformers_logits(export, images))
    saved = (json.loads((d / "preprocessor_config.json").read_text()) for d in (base, export))
    assert next(saved) == next(saved)


@pytest.mark.download
@pytest.mark.parametrize("name", ["resnet18.tv_in1k", "microsoft/resnet-50"])
def test_pretrained_model_gives_stock_logits_on_a_large_photo(prepare, tmp_path, name):
    from sklearn.datasets import load_sample_images

    for label, pixels in zip(("pagoda", "daisy"), load_sample_images().images, strict=True):
        (directory := tmp_path / label.replace("pagoda", "palace")).mkdir()
        Image.fromarray(pixels).resize((2900, 1900)).save(directory / "photo.jpg")
    _, logits, images = prepare(name, data=tmp_path)
    compute_logits = compute_transformers_logits if "/" in name else compute_timm_logits
    assert_same_logits(logits, compute_logits(name, images))


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_image_size_interpolates_the_positions_of_a_dual_encoder(train, photos, tmp_path, family):
    config = getattr(transformers, f"{family}Config")(vision_config=VISION)
    run = train(save_transformers_model(tmp_path / "base", "Levit", config), image_size=48)
    images = [Image.open(photos / "test/a/0.png")]
    export = adapters_lib.export(run)
    expected = compute_transformers_logits(export, images, interpolate_pos_encoding=True)
    assert adapters_lib.load(run).image_size == 48
    assert_same_logits(compute_run_logits(run, images), expected)


def test_images_of_the_requested_size_are_not_cropped(train, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (12, 16, 16, 3), np.uint8)
    np.savez(path := tmp_path / "data.npz", images=images, labels=np.arange(12) % 3)
    run = train(
        save_timm_model(tmp_path / "base", config=TIMM_CONFIGS[0]), data=path, image_size=16
    )
    pixels = adapters_lib.load(run).preprocess(images[0])
    torch.testing.assert_close(pixels, torch.tensor(images[0]).permute(2, 0, 1) / 255)


@pytest.mark.parametrize("processor", ["Segformer", "Levit", "MobileViT"])
def test_square_resizing_keeps_the_processors_normalisation(prepare, tmp_path, processor):
    model, *_ = prepare(save_transformers_model(tmp_path, processor), resize="square")
    assert model.transform.measure_geometry()["resize_size"] == 32
    assert model.input_format == prepare(tmp_path)[0].input_format


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_format_2_run_keeps_its_square_resizing(train, photos, tmp_path, library):
    save_model = save_timm_model if library == "timm" else save_transformers_model
    changes = {"config": TIMM_CONFIGS[0]} if library == "timm" else {"processor": "ConvNext"}
    run = train(base := save_model(tmp_path / "base", **changes))
    manifest, description = (
        json.loads((run.folder / f"{n}.json").read_text()) for n in ("run", "model")
    )
    del manifest["config"]["resize"], description["preprocessing"]
    description["architecture"].pop("pretrained_cfg", None)
    (run.folder / "run.json").write_text(json.dumps(manifest | {"format_version": 2}))
    (run.folder / "model.json").write_text(json.dumps(description))
    image = Image.open(photos / "test/a/0.png")
    expected = np.asarray(image.resize((46, 32), Image.Resampling.BICUBIC))[:, 7:39] / 255
    np.testing.assert_allclose(
        adapters_lib.load(run.folder).preprocess(image).permute(1, 2, 0), expected, atol=1e-6
    )
    assert train(base).manifest.config["resize"] == "square"
    export = adapters_lib.export(run.folder)
    exported = prepare_exported_logits(library, export, image)
    torch.testing.assert_close(compute_run_logits(run.folder, [image]), exported, atol=5e-3, rtol=0)


def prepare_exported_logits(library, directory, image):
    if library == "timm":
        return compute_timm_logits(f"local-dir:{directory}", [image])
    return compute_transformers_logits(directory, [image])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x: x[:, :32, :32] ** 2.2, "more than a resizing"),
        (lambda x: (x - x.mean())[:, :32, :32], "more than a resizing"),
        (lambda x: x, "96 x 64 images.*--resize square"),
    ],
)
def test_transform_that_cannot_be_split_is_refused(transform, message):
    with pytest.raises(ValueError, match=message):
        LibraryTransform(
            lambda image: transform(torch.tensor(np.array(image)).permute(2, 0, 1) / 255), 3, 0
        )


def test_override_that_a_processor_ignores_is_refused(prepare, tmp_path):
    with pytest.raises(ValueError, match="Remove --mean"):
        prepare(save_transformers_model(tmp_path, "MobileViT"), mean=0.5)


@pytest.mark.parametrize("config", TIMM_CONFIGS[:3])
def test_serving_example_resizes_as_the_library_does(prepare, tmp_path, monkeypatch, config):
    model, _, images = prepare(save_timm_model(tmp_path, config=config))
    monkeypatch.setitem(sys.modules, "onnxruntime", SimpleNamespace())
    example = runpy.run_path(Path(tiny.__file__).parents[2] / "examples/serving/serve_onnx.py")
    served = SimpleNamespace(transform=json.loads(json.dumps(model.transform.measure_geometry())))
    for image in images:
        actual = example["Classifier"].preprocess(served, image)
        np.testing.assert_allclose(actual * 255, model.transform.resize(image)[0], atol=1e-3)
