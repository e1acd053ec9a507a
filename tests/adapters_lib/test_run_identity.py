"""A run's metrics stay with its own model, and with the warnings of its training."""

import json
from unittest.mock import patch

import pytest
import torch
from torch import nn

import adapters_lib
from dac.evaluation.example_files import ExampleWriter
from tests.adapters_lib import tiny

pytestmark = pytest.mark.usefixtures("short_evaluations")


class Network(nn.Sequential):
    def __init__(self, width=4, activation=torch.relu, seed=0):
        torch.manual_seed(seed)
        super().__init__(nn.Linear(48, width), nn.Linear(width, 3))
        self.activation = activation

    def forward(self, x):
        return self[1](self.activation(self[0](x.flatten(1))))


def build_network(class_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(48, class_count))


CHANGES = [{"width": 5}, {"activation": torch.tanh}, {"seed": 1}]


@pytest.fixture
def options(classifier_options):
    return classifier_options | {"steps": 3, "image_size": 4, "test_samples": 3}


def read_table(runs, tmp_path):
    return json.loads(adapters_lib.report(runs, tmp_path / "table.json").read_text())


def test_table_has_a_row_for_each_model_and_merges_its_seeds(options, tmp_path):
    for index, model in enumerate([Network(), *(Network(**c) for c in CHANGES), build_network]):
        for seed in range(2 if index in (0, 4) else 1):
            out = tmp_path / f"runs/{index}-{seed}"
            adapters_lib.train_classifier(**options | {"model": model}, seed=seed, out=out)
    rows = read_table(tmp_path / "runs", tmp_path)
    assert [(row["model"].partition(":")[2], row["seeds"]) for row in rows] == [
        ("Network", "0 1"),
        *((f"Network ({number})", "0") for number in (2, 3, 4)),
        ("build_network", "0 1"),
    ]


def test_finished_run_refuses_a_changed_model(options, tmp_path):
    def train_model(**changes):
        return adapters_lib.train_classifier(
            **options | {"model": Network(**changes)}, out=tmp_path
        )

    assert train_model().metrics == train_model().metrics
    for changes in CHANGES:
        with pytest.raises(ValueError, match=r"the model's .* differ"):
            train_model(**changes)


def test_unfinished_run_resumes_from_other_initial_weights_but_not_layers(options, tmp_path):
    options |= {"out": tmp_path}
    with tiny.interrupt_after_step(1):
        adapters_lib.train_classifier(**options | {"model": Network()})
    with pytest.raises(ValueError, match="the model's layers differ"):
        adapters_lib.train_classifier(**options | {"model": Network(activation=torch.tanh)})
    with pytest.warns(UserWarning, match="started from other initial weights"):
        assert adapters_lib.train_classifier(**options | {"model": Network(seed=1)}).finished


@pytest.mark.filterwarnings("ignore")
def test_training_warning_persists_after_an_interruption_and_is_in_each_report(options, tmp_path):
    options |= {"model": build_network, "eps": 0.9, "out": tmp_path / "run"}
    with tiny.interrupt_after_step(3):  # the step that warns
        adapters_lib.train_classifier(**options)
    run = adapters_lib.train_classifier(**options)
    text = run.metrics["training"]["dac"]["warnings"][0]
    assert "Training is at only" in text
    later = adapters_lib.evaluate(run, model=build_network, suite="pgd20", samples=1)
    assert text == run.metrics["evaluation"]["warnings"][0] == later["warnings"][0]
    assert text in read_table(run, tmp_path)[0]["warnings"]
    table = adapters_lib.report(run, tmp_path / "a.md").read_text()
    assert "| (1)" in table
    assert f"(1) Warning: {text}" in table
    assert text in adapters_lib.report(run, tmp_path / "a.html").read_text(encoding="utf-8")


def test_saved_examples_resume_from_the_first_batch(options, tmp_path):
    run = adapters_lib.train_classifier(**options | {"model": build_network}, out=tmp_path / "run")
    settings = {"model": build_network, "eps": 0.9, "suite": "pgd20"}
    write_batch = ExampleWriter.write_batch

    def write_and_interrupt(*arguments):
        write_batch(*arguments)
        raise KeyboardInterrupt

    with (
        patch.object(ExampleWriter, "write_batch", write_and_interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        adapters_lib.evaluate(run, **settings, save_examples=tmp_path / "resumed")
    assert any(tmp_path.glob("resumed/*.png"))
    for name in "resumed", "direct":
        adapters_lib.evaluate(run, **settings, save_examples=tmp_path / name)
    resumed, direct = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("resumed", "direct")
    )
    assert resumed == direct
