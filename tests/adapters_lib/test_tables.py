import csv
import json
import shutil

import pytest

import adapters_lib
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.cli import main
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.flags import parse_flags
from adapters_lib.runner.options.sweeps import expand_sweep
from tests.adapters_lib import tiny

PROMPT = "=1+1 <i>|a_b & 50% \\x $y$ {}"


@pytest.fixture
def runs(clip_run, tmp_path):
    """Two betas by two seeds, with robust accuracies of 0.1 * beta and 0.1 * beta + 0.2."""
    for beta, seed in (1, 0), (1, 1), (5, 0), (5, 1):
        directory = shutil.copytree(clip_run.folder, tmp_path / f"runs/{beta}-{seed}")
        manifest, metrics = clip_run.manifest.model_dump(), clip_run.metrics
        manifest["config"] |= {"beta": float(beta), "seed": seed, "out": str(directory)}
        manifest["config"] |= {"prompt": PROMPT} if beta == 5 else {}
        metrics["evaluation"]["robust_accuracy"] = 0.1 * beta + 0.2 * seed
        (directory / "run.json").write_text(json.dumps(manifest))
        (directory / "metrics.json").write_text(json.dumps(metrics))
    return tmp_path / "runs"


def test_table_groups_seeds_and_has_a_column_for_each_differing_option(runs, tmp_path):
    rows = json.loads(adapters_lib.report([runs, runs / "1-0"], tmp_path / "a.json").read_text())
    assert list(rows[0])[:3] == ["method", "prompt", "beta"]
    assert [(row["beta"], row["run_count"], row["seeds"]) for row in rows] == [
        (1, 2, "0 1"),
        (5, 2, "0 1"),
    ]
    assert [row["robust_accuracy_mean"] for row in rows] == pytest.approx([0.2, 0.6])
    assert [row["robust_accuracy_std"] for row in rows] == pytest.approx([0.02**0.5] * 2)
    assert (rows[0]["test_attack"], rows[0]["test_eps"]) == ("PGD-20", 2 / 255)
    with adapters_lib.report(runs, tmp_path / "a.csv").open() as file:
        assert [row["prompt"] for row in csv.DictReader(file)][1] == f"'{PROMPT}"


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("md", [r"=1+1 &lt;i&gt;\|a_b &amp; 50% \\x \$y\$ {}", "60.00 ± 14.14"]),
        ("tex", [r"\textbar{}a\_b \& 50\% \textbackslash{}x \$y\$ \{\}", r"60.00 $\pm$ 14.14"]),
        pytest.param("html", ["&lt;i&gt;|a_b &amp; 50%", "60.00 ± 14.14"], marks=pytest.mark.slow),
    ],
)
def test_table_escapes_user_text(runs, tmp_path, suffix, expected):
    page = adapters_lib.report(runs, tmp_path / f"a.{suffix}").read_text(encoding="utf-8")
    assert [text for text in [*expected, "2/255", "PGD-20"] if text not in page] == []


@pytest.mark.parametrize("suffix", ["csv", "md", "tex", "json"])
def test_table_replaces_only_an_existing_table(d3_run, clip_run, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    for _ in range(2):
        assert "ra-ce" in adapters_lib.report([d3_run, clip_run], path).read_text(encoding="utf-8")
    path.write_text("mine")
    with pytest.raises(ValueError, match="not a report"):
        adapters_lib.report(d3_run, path)
    assert path.read_text() == "mine"


@pytest.mark.slow
def test_one_command_trains_each_method_and_seed(clip_options, tmp_path, capsys):
    options = clip_options | {"steps": 1, "test_samples": 3, "out": tmp_path}
    main(["clip", "train", *tiny.to_flags(options | {"method": ("pgd", "clean"), "seed": (0, 1)})])
    heading, row, *notes = capsys.readouterr().out.splitlines()
    assert heading.split()[:2] == ["weights", "data"]
    assert "pgd robust" in heading
    assert (row.split()[1], row.count("±")) == ("photos", 4)
    assert "Runs per cell: 2." in notes
    configs = {p.name: adapters_lib.Run.open(p).manifest.config for p in tmp_path.iterdir()}
    assert {name: (c["method"], c["seed"]) for name, c in configs.items()} == {
        f"{method}-seed-{seed}": (method, seed) for method in ("pgd", "clean") for seed in (0, 1)
    }


def test_sweep_runs_each_distinct_configuration_once():
    required = {"data": "unused", "out": "runs"}
    configs = expand_sweep(ClipConfig, required | {"method": ["zero-shot", "dac"], "seed": [3, 4]})
    assert [config.out.name for config in configs] == ["zero-shot", "dac-seed-3", "dac-seed-4"]
    with pytest.raises(ValueError, match="distinct values"):
        expand_sweep(ClipConfig, required | {"seed": [0, 0]})
    config, _ = expand_sweep(ClipConfig, required | {"seed": [0, 1], "c_max": 1})
    with pytest.raises(ValueError, match="--c-max has no effect"):
        config.apply_preset("cpu", False)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--lr 0.1 1e-3 --no-flip", ["lr-0.1", "lr-0.001"]),
        (
            "--flip true false --seed 1 2",
            [f"flip-{f}-seed-{s}" for f in (True, False) for s in "12"],
        ),
        ("--preset madry awp", ["madry", "awp"]),
        ("--eps 1/4 1/2", ["eps-0.25", "eps-0.5"]),
        ("--weights ../a/b.pt ../c/b.pt", ["weights-.._a_b.pt", "weights-.._c_b.pt"]),
        ("--norm linf l2 --eps 0.1 1 --mean 0.1 0.2 0.3 --lora", []),
    ],
)
def test_any_option_can_be_swept(flags, expected):
    flags = f"--data unused --model unused --out runs {flags}".split()
    arguments = parse_flags("train", ClassifierConfig, flags, "")
    del arguments["json"]
    assert [c.out.name for c in expand_sweep(ClassifierConfig, arguments) or ()] == expected


def test_table_names_all_that_differs_between_baselines(classifier_options, tmp_path):
    options = classifier_options | {"steps": 1, "test_samples": 1, "out": tmp_path}
    runs = adapters_lib.train_classifier(**options | {"preset": ["madry", "cpu"], "method": "pgd"})
    headings = str(runs).splitlines()[0].split()
    assert {"preset", "optimizer", "schedule", "average", "awp", "attack_steps"} <= set(headings)
    alone = adapters_lib.report(runs[1], tmp_path / "a.md").read_text()
    assert "Trained with optimizer = muon, average = 0.1, awp = 0.01." in alone
