"""Budgets in the commands: norms, unions, the default eps, corruptions and extra data."""

import json

import pytest
import torch
from PIL import Image, ImageEnhance
from torch import nn
from torchvision.transforms.v2 import functional

import adapters_lib
import dac
from adapters_lib.classifier.methods import ClassifierMethod
from adapters_lib.cli import main
from adapters_lib.runner import data, training
from adapters_lib.runner.training.corruptions import CORRUPTIONS
from tests.adapters_lib import tiny

UNION = {"norm": ("linf", "l2"), "eps": (0.02, 0.3)}


def test_union_keeps_each_samples_highest_loss():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 3, bias=False))
    # Only the label's row matters: L2 is stronger on a sparse one, and L-infinity on a dense one.
    model[1].weight.data = torch.tensor([[9.0, 0, 0, 0], [5, 5, 5, 5], [20, 20, 20, 20]]) / 10
    x, y = torch.full((2, 1, 2, 2), 0.5), torch.tensor([0, 1])
    union = training.build_curriculum(model, "pgd", (0.1, 0.18), 1, norm=("linf", "l2"))
    losses = [
        dac.losses.cross_entropy(model(attack(x, y)), y) for attack in (*union.curricula, union)
    ]
    torch.testing.assert_close(losses[2], torch.maximum(*losses[:2]), atol=1e-3, rtol=0)
    assert union.last.passes == 2 * 11 * len(x)


def test_union_run_resumes_and_is_evaluated_over_its_union(classifier_options, tmp_path, capsys):
    options = classifier_options | UNION | {"device": "cpu", "out": tmp_path / "run"}
    with tiny.interrupt_after_step(3):
        adapters_lib.train_classifier(**options)
    main(["train", *tiny.to_flags(options)])
    assert "L-infinity, eps=0.02 or L2, eps=0.3" in capsys.readouterr().out
    run = adapters_lib.Run.open(options["out"])
    whole = adapters_lib.train_classifier(**options | {"out": tmp_path / "whole"})
    assert [r["loss"] for r in run.history["dac"]] == [r["loss"] for r in whole.history["dac"]]
    result = adapters_lib.evaluate(run, model=options["model"], suite="pgd20", save=True)
    assert {attack["name"] for attack in result["attacks"]} == {"linf: PGD-20", "l2: PGD-20"}
    (row,) = json.loads(adapters_lib.report(run, tmp_path / "a.json").read_text())
    assert (row["test_norm"], row["test_eps"]) == ("linf l2", "0.02 0.3")
    assert "or L2, eps=0.3" in adapters_lib.report(run, tmp_path / "a.html").read_text()


@pytest.mark.usefixtures("short_attacks")
@pytest.mark.parametrize(
    ("kind", "budget"), [("clip", UNION), ("encoder", UNION), ("d3", {"norm": "l2", "eps": 1.5})]
)
def test_recipe_trains_and_evaluates_in_its_norm(request, tmp_path, kind, budget):
    name = "small_d3" if kind == "d3" else kind
    options = request.getfixturevalue(f"{name}_options") | budget | {"steps": 1, "test_samples": 2}
    options |= {"adapters": ("ca-ce", "ra-ce"), "attacks": ()} if kind == "d3" else {}
    run = getattr(adapters_lib, f"train_{kind}")(**options, out=tmp_path)
    threat = run.metrics["evaluation"]["threat"]
    assert {key: threat[key] for key in budget} == json.loads(json.dumps(budget))


@pytest.mark.parametrize(("size", "grey_levels"), [(64, 8), (65, 4)])
def test_default_eps_follows_the_image_size(
    classifier_options, tmp_path, capsys, size, grey_levels
):
    shared = {key: classifier_options[key] for key in ("model", "data", "suite")}
    run = adapters_lib.train_classifier(
        **shared,
        image_size=size,
        steps=1,
        batch_size=2,
        method="clean",
        test_samples=1,
        out=tmp_path,
    )
    weights = tmp_path / "model.safetensors"
    result = adapters_lib.evaluate(**shared, image_size=size, samples=1, weights=weights)
    assert run.manifest.config["eps"] == result["threat"]["eps"] == grey_levels / 255
    assert capsys.readouterr().err.count(f"The budget is L-infinity, eps={grey_levels}/255") == 2


def test_corruptions_match_pillow(image_directory, tmp_path):
    image = Image.open(next(image_directory.glob("test/red/*")))
    image.save(tmp_path / "a.jpg", quality=25)
    expected = {
        "JPEG": Image.open(tmp_path / "a.jpg"),
        "brightness": ImageEnhance.Brightness(image).enhance(1.5),
        "contrast": ImageEnhance.Contrast(image).enhance(0.4),
    }
    x = functional.pil_to_tensor(image)[None] / 255
    for name, corrupted in expected.items():
        difference = CORRUPTIONS[name](x)[0] - functional.pil_to_tensor(corrupted) / 255
        assert difference.abs().max() < 2 / 255
    grey = torch.full((1, 3, 64, 64), 0.5)
    assert CORRUPTIONS["noise"](grey).std().item() == pytest.approx(0.08, rel=0.05)
    assert CORRUPTIONS["blur"](x).std((2, 3)).max() < x.std((2, 3)).min()


def test_evaluation_counts_confusions_and_corrupted_accuracy(classifier_run, image_directory):
    model = adapters_lib.load(classifier_run, model=classifier_run.manifest.config["model"])
    x, y = data.load_dataset(image_directory).test.load_tensors(transform=model.transform)
    result, predictions = classifier_run.metrics["evaluation"], model(x).argmax(1)
    assert sum(count for *_, count in result["confusion"]) == len(y)
    for label, output, count in result["confusion"]:
        assert ((y == label) & (predictions == output)).sum() == count
    correct = model(CORRUPTIONS["contrast"](x)).argmax(1) == y
    assert result["corruptions"]["contrast"] == pytest.approx(correct.float().mean().item())


def test_extra_data_fills_its_ratio_of_each_batch_and_is_never_held_out(
    classifier_options, image_directory, tmp_path, monkeypatch
):
    extra = tiny.save_images(tmp_path / "extra", {"": 3}, {"green": 250, "red": 250})
    copy = next(image_directory.glob("test/red/*"))
    (extra / "red/copy.png").write_bytes(copy.read_bytes())
    batches, compute_loss = [], ClassifierMethod.compute_loss

    def record_batch(method, batch, adversarial):
        batches.append(batch)
        return compute_loss(method, batch, adversarial)

    monkeypatch.setattr(ClassifierMethod, "compute_loss", record_batch)
    options = {"extra_data": extra, "extra_ratio": 0.25, "batch_size": 8, "micro_batch": 4}
    options |= {"shift": 0, "validation_share": 0.2, "out": tmp_path / "run"}
    with pytest.warns(UserWarning, match="1 images are excluded"):
        run = adapters_lib.train_classifier(**classifier_options | options)
    masks = [batch.x.mean((1, 2, 3)) > 0.8 for batch in batches]
    assert [mask.tolist() for mask in masks] == [[False, False, False, True]] * 16
    assert {int(batch.y[-1]) for batch in batches} == {1, 2}  # by name, and not by position
    images = run.images
    assert len(images["extra"]) == 6
    assert set(images["extra"]).isdisjoint(images["tested"] + images["validated"])
