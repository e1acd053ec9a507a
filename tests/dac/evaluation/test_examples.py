import csv
import json
import pickle
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import dac
from dac.evaluation import progress

NAMES = ["=cmd()", "$\\x$", "<b>猫"]


@pytest.fixture
def task():
    """A linear model, and images off the 8-bit grid that it classifies correctly."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(108, 3)).eval(), torch.rand(48, 3, 6, 6)
    model.class_names = NAMES
    return model, x, model(x).argmax(1)


def read_manifest(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_levels(path):
    return torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1).float()


@pytest.mark.filterwarnings("ignore:.*are not saved")
@pytest.mark.parametrize(
    ("norm", "levels", "normalization"),
    [("linf", 4, None), ("linf", 4.9, None), ("l2", 40, None), ("linf", 6, (0.5, 0.5))],
)
def test_saved_examples_are_in_the_ball_and_misclassified(
    task, tmp_path, norm, levels, normalization
):
    model, x, _ = task
    normalize = dac.Threat(normalization=normalization).normalize
    y, settings = model(normalize(x)).argmax(1), {"norm": norm, "normalization": normalization}
    result = dac.evaluate(
        model, normalize(x), y, eps=levels / 255, **settings, batch_size=20, keep_examples=True
    )
    rows = read_manifest(result.examples.save(tmp_path))
    assert 0.6 * (48 - result.robust) < len(rows) <= 48 - result.robust
    assert len(list(tmp_path.glob("*.png"))) == 2 * len(rows)
    for row in rows:
        clean, attacked = (
            read_levels(tmp_path / row[f"{k}_path"]) for k in ("clean", "adversarial")
        )
        assert torch.equal(clean, (x[int(row["index"])] * 255).round())
        distance = (attacked - clean).norm(torch.inf if norm == "linf" else 2).item()
        assert distance <= levels + 1e-3
        assert float(row["distance"]) == pytest.approx(distance / 255, abs=1e-6)
        confidence, prediction = model(normalize(attacked[None] / 255))[0].softmax(0).max(0)
        assert int(row["prediction"]) == prediction != int(row["label"]) == y[int(row["index"])]
        assert float(row["confidence"]) == pytest.approx(confidence.item(), abs=1e-5)
        assert row["label_name"] == ["'=cmd()", *NAMES[1:]][int(row["label"])]
        assert row["attack"]
    with pytest.raises(ValueError, match="not empty"):
        result.examples.save(tmp_path)


def test_save_omits_examples_that_no_longer_fool_the_model(task, tmp_path):
    model, x, _ = task
    x = x[model(x).argmax(1) == (label := int(model(x).argmax(1).mode().values))]
    result = dac.evaluate(model, x, torch.full([len(x)], label), eps=0.1, keep_examples=True)
    model[1].bias.data[label] = 100
    with pytest.warns(UserWarning, match=f"{len(x)} of {len(x)} adversarial examples are not"):
        assert read_manifest(result.examples.save(tmp_path)) == []
    assert not list(tmp_path.glob("*.png"))


def test_results_display_in_a_notebook_and_pickle(task):
    result = dac.evaluate(*task, eps=0.1, suite="pgd20", keep_examples=True)
    figure = result.examples.plot(count=2, class_names=NAMES[1:2] * 3)
    assert figure.axes[0].get_title() == f"clean: {NAMES[1]}"
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert f"<td>{result.robust_accuracy:.1%}</td>" in result._repr_html_()
    assert pickle.loads(pickle.dumps(result)).examples.class_names == NAMES


def test_per_attack_accuracy_is_that_of_the_attack_alone(task):
    model, x, y = task
    attacks = [dac.PGD(model, eps, steps=1, alpha=eps, random_start=False) for eps in (0.005, 0.01)]
    result = dac.evaluate(*task, eps=0.02, attacks=attacks, per_attack=True, batch_size=20)
    expected = [(model(attack(x, y)).argmax(1) == y).float().mean().item() for attack in attacks]
    assert list(result.per_attack) == ["default suite", "PGD 1", "PGD 2"]
    assert list(result.per_attack.values()) == pytest.approx([result.robust_accuracy, *expected])
    assert result.robust_accuracy < expected[1] < expected[0]


def test_resumed_evaluation_equals_the_uninterrupted_one(task):
    def summarize(result):
        return result.per_class, result.passes, [(a.attacked, a.fooled) for a in result.attacks]

    states, later_states, settings = [], [], {"eps": 0.02, "batch_size": 16}
    expected = dac.evaluate(*task, **settings, on_batch=lambda state, _: states.append(state))
    settings["on_batch"] = lambda state, _: later_states.append(state)
    resumed = dac.evaluate(*task, **settings, resume_from=json.loads(json.dumps(states[0])))
    assert summarize(resumed) == summarize(expected)
    assert [state["random"] for state in later_states] == [state["random"] for state in states[1:]]


def test_progress_is_printed_during_a_batch_when_redirected(task, monkeypatch):
    lines, printed = [], threading.Event()

    def record_line(line, **options):
        lines.append(line)
        if "wait_for_line" in line:
            printed.set()

    def wait_for_line(x, y):
        assert printed.wait(30)
        return x

    monkeypatch.setattr(progress, "_LINE_INTERVAL", 0.001)
    monkeypatch.setattr(progress, "print", record_line, raising=False)
    dac.evaluate(*task, eps=1e-4, suite="pgd20", attacks=[wait_for_line])
    assert any(line.startswith("Evaluating (wait_for_line): 0 of 48 samples") for line in lines)
