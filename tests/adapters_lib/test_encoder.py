"""The encoder recipe, and the CLIP recipe on transformers' format, against the stock libraries."""

import json
import shutil
import string

import open_clip
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

import adapters_lib
from adapters_lib.cli import main
from tests.adapters_lib import tiny
from tests.adapters_lib.models.test_preprocessing import SQUARE, VISION, save_timm_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_attacks")]

QUICK = {"steps": 2, "batch_size": 4, "suite": "pgd20", "test_samples": 3, "device": "cpu"}
QUICK |= {"precision": "fp32", "lr": 0.01}
PROMPTS = [f"a photo of a {name}." for name in tiny.COLOURS]


def save_transformers_clip(directory):
    symbols = [*string.ascii_lowercase, "."]
    tokens = [*symbols, *(f"{s}</w>" for s in symbols), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    text = {key: VISION[key] for key in VISION if key not in ("image_size", "patch_size")}
    text |= {"vocab_size": len(tokens), "bos_token_id": 54, "eos_token_id": 55}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8)
    transformers.CLIPModel(config).save_pretrained(directory)
    transformers.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(directory)
    return directory


def save_dinov2(directory):
    config = {key: VISION[key] for key in VISION if key != "intermediate_size"}
    transformers.Dinov2Model(transformers.Dinov2Config(**config)).save_pretrained(directory)
    transformers.BitImageProcessor(size=36, crop_size=SQUARE).save_pretrained(directory)
    return directory


def embed_with_transformers(directory, images):
    model = transformers.AutoModel.from_pretrained(directory)
    inputs = transformers.AutoImageProcessor.from_pretrained(directory)(images, return_tensors="pt")
    return getattr(model, "get_image_features", model)(**inputs).pooler_output


def embed_with_timm(directory, images):
    model = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(torch.stack([*map(transform, images)]))


def embed_with_open_clip(directory, images):
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{directory}")
    return model.eval().encode_image(torch.stack([*map(transform, images)]))


def read_images(directory):
    paths = sorted(directory.rglob("*.png"))
    return paths, [Image.open(path) for path in paths]


def load_state(directory):
    return load_file(next(directory.glob("*model.safetensors")))


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    return tiny.save_images(tmp_path_factory.mktemp("flat") / "a", {"": 12}, {"": (120, 120, 120)})


@pytest.mark.parametrize(
    ("save_model", "embed", "untrained", "changes"),
    [
        (save_dinov2, embed_with_transformers, "mask_token", {"patch_tokens": True}),
        (save_transformers_clip, embed_with_transformers, "text_", {"lora": True}),
        (save_timm_model, embed_with_timm, "fc.", {}),
        (tiny.save_clip, embed_with_open_clip, "token_emb", {"lora": True, "patch_tokens": True}),
    ],
)
@pytest.mark.usefixtures("short_evaluations")
def test_export_replaces_the_original(unlabelled, tmp_path, save_model, embed, untrained, changes):
    base, (paths, images) = save_model(tmp_path / "base"), read_images(unlabelled)
    run = adapters_lib.train_encoder(
        **QUICK | changes, model=base, data=unlabelled, out=tmp_path / "run"
    )
    export = adapters_lib.export(run)
    rows = adapters_lib.predict(run, paths, device="cpu")
    trained, original = embed(export, images), embed(base, images)
    torch.testing.assert_close(
        torch.tensor([row["embedding"] for row in rows]), trained, atol=1e-3, rtol=1e-3
    )
    assert not trained.allclose(original, atol=1e-2)
    before, after = load_state(base), load_state(export)
    assert before.keys() == after.keys()
    assert {before[name].equal(after[name]) for name in before if untrained in name} == {True}
    result = run.metrics["evaluation"]
    assert (result["measure"], len(run.images["trained"])) == ("retrieval recall", 9)
    assert result["original"]["embedding"]["clean_similarity"] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("save_model", [save_dinov2, save_transformers_clip])
def test_labelled_metrics_use_the_originals_head(
    unlabelled, image_directory, tmp_path, capsys, save_model
):
    base = save_model(tmp_path / "base")
    run = adapters_lib.train_encoder(**QUICK, model=base, data=unlabelled, out=tmp_path / "run")
    flags = {"data": image_directory, "suite": "pgd20", "device": "cpu", "precision": "fp32"}
    main(["evaluate", str(run.folder), *tiny.to_flags(flags), "--samples", "12", "--save"])
    assert "original encoder" in capsys.readouterr().out
    images = read_images(image_directory / "test")[1]
    trained, original = (
        functional.normalize(embed_with_transformers(d, images))
        for d in (adapters_lib.export(run), base)
    )
    if save_model is save_dinov2:
        shots = embed_with_transformers(base, read_images(image_directory / "train")[1])
        head = functional.normalize(shots).view(3, 12, -1).mean(1)
    else:
        tokens = transformers.AutoTokenizer.from_pretrained(run.folder / "export")(
            PROMPTS, padding=True, return_tensors="pt"
        )
        head = (
            transformers.AutoModel.from_pretrained(base).get_text_features(**tokens).pooler_output
        )
    result, labels = run.metrics["evaluation"], torch.arange(12) // 4
    for metrics, embeddings in (result, trained), (result["original"], original):
        accuracy = ((embeddings @ functional.normalize(head).T).argmax(1) == labels).float().mean()
        recall = ((embeddings @ original.T).argmax(1) == torch.arange(12)).float().mean()
        expected = accuracy, recall, (embeddings * original).sum(1).mean()
        actual = (
            metrics["clean_accuracy"],
            *map(metrics["embedding"].get, ("clean_recall", "clean_similarity")),
        )
        assert actual == pytest.approx([value.item() for value in expected], abs=1e-4)
        assert metrics["embedding"]["robust_similarity"] < actual[2]
    page = adapters_lib.report(run, tmp_path / "page.html").read_text()
    assert all(text in page for text in ("Embeddings: run", "<td>green", "retrieval recall"))


def test_training_raises_the_worst_case_similarity_and_resumes_exactly(encoder_options, tmp_path):
    options = encoder_options | {"steps": 30, "eps": 0.1, "device": "cpu", "attack_steps": 2}
    with tiny.interrupt_after_step(20):
        adapters_lib.train_encoder(**options, out=tmp_path / "resumed")
    runs = [adapters_lib.train_encoder(**options, out=tmp_path / n) for n in ("resumed", "whole")]
    states = (load_file(run.folder / "encoder.safetensors") for run in runs)
    torch.testing.assert_close(*states, atol=0, rtol=0)
    result = runs[0].metrics["evaluation"]
    trained, original = (r["embedding"]["robust_similarity"] for r in (result, result["original"]))
    assert trained > original


@pytest.mark.usefixtures("short_evaluations")
def test_clip_recipe_takes_and_writes_transformers_format(image_directory, tmp_path):
    base = save_transformers_clip(tmp_path / "base")
    options = QUICK | {"data": image_directory, "encoders": "both", "flip": False, "augment": False}
    run = adapters_lib.train_clip(**options, model=str(base), out=tmp_path / "run")
    export = adapters_lib.export(run, weights=shutil.move(base, tmp_path / "moved"))
    images = read_images(image_directory / "test")[1]
    inputs = transformers.AutoProcessor.from_pretrained(export)(
        text=PROMPTS, images=images, padding=True, return_tensors="pt"
    )
    expected = transformers.CLIPModel.from_pretrained(export)(**inputs).logits_per_image
    model = adapters_lib.load(run, weights=tmp_path / "moved")
    torch.testing.assert_close(
        model(torch.stack([*map(model.preprocess, images)])), expected, atol=1e-3, rtol=0
    )
    before, after = load_state(tmp_path / "moved"), load_state(export)
    assert {n.split(".")[0] for n in before if not before[n].equal(after[n])} == {
        "vision_model",
        "text_model",
    }


@pytest.mark.usefixtures("short_evaluations")
def test_extra_data_holds_embeddings_and_never_includes_test_images(clip_options, tmp_path):
    extra = tiny.save_images(tmp_path / "extra", {"": 8}, {"grey": (90, 90, 90)})
    shutil.copy(clip_options["data"] / "test/red/0.png", extra / "copy.png")
    options, similarities = clip_options | {"steps": 12, "device": "cpu", "encoders": "image"}, []
    images = read_images(extra / "grey")[1]
    for changes in {}, {"extra_data": extra}:
        run = adapters_lib.train_clip(**options | changes, out=tmp_path / str(len(changes)))
        pair = (
            embed_with_open_clip(d, images) for d in (adapters_lib.export(run), options["weights"])
        )
        similarities.append(functional.cosine_similarity(*pair).mean())
    assert 1 - similarities[1] < (1 - similarities[0]) / 2
    assert len(json.loads((run.folder / "images.json").read_text())["extra"]) == 8
