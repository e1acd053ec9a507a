import re

import pytest
import torch

import adapters_lib
from adapters_lib import Run
from benchmarks.comparisons import clip_accuracy, clip_training, commands, d3_rules, paper_tables
from benchmarks.suite import Suite
from tests.adapters_lib import tiny

pytestmark = pytest.mark.slow


def write_config(path, options, *excluded_keys):
    values = {k: v for k, v in options.items() if k not in ("data", "preset", *excluded_keys)}
    lines = (
        f"{k} = {v if isinstance(v, int | float) else repr(str(v))}" for k, v in values.items()
    )
    path.write_text("\n".join(lines))
    return path


@pytest.mark.usefixtures("short_attacks")
def test_clip_tables_resume(clip_options, image_directory, tmp_path, capsys):
    config = write_config(tmp_path / "tiny.toml", clip_options | {"steps": 2})
    tables = paper_tables.ClipTables(
        out=tmp_path / "runs",
        datasets=[str(image_directory)],
        models=["tiny"],
        shots=(1, 2),
        config=config,
    )
    first = tables.run()
    capsys.readouterr()
    assert len(re.findall(r"[\d.]+ / [\d.]+ of 12", first)) == 3 + 4
    assert (tables.run(), capsys.readouterr().err.count("already finished")) == (first, 7)


def test_find_eps_matches_the_quantile_of_known_radii():
    radii, attacked_counts = torch.linspace(0, 1, 1000).sqrt(), []

    def attack_images(eps, indices):
        attacked_counts.append(len(indices))
        return radii[indices] > eps

    eps, accuracy = clip_accuracy.find_eps(attack_images, len(radii), 0.36, 1, 12)
    assert (eps, accuracy) == pytest.approx((0.8, 0.36), abs=1e-3)
    assert accuracy == int((radii > eps).sum()) / len(radii)
    assert sum(attacked_counts) < 3 * len(radii)


def test_clip_accuracy_benchmarks_share_one_run(clip_options, image_directory, tmp_path):
    source, config = str(image_directory), write_config(tmp_path / "tiny.toml", {"eps": 0.5})
    target = tiny.save_images(tmp_path / "other", {"": 1}, {"sky": (0, 0, 255), "ink": (0, 0, 0)})
    options = {"out": tmp_path / "runs", "weights": str(clip_options["weights"]), "config": config}
    options |= {"budget": 16, "samples": 6, "precision": "fp32"}
    accuracy = clip_accuracy.ClipAccuracy(**options, datasets=[source], suite_samples=1).run()
    assert [row[1:3] for row in accuracy.rows] == [["pgd20", "6"], ["pgd20", "1"], ["default", "1"]]
    transfer = clip_accuracy.ClipTransfer(**options, data=source, targets=[str(target)]).run()
    assert transfer.rows[0][:3] == ["other", "pgd20", "2"]
    matched = clip_accuracy.ClipMatchedEps(**options, data=source, accuracy=0.1, bisections=1).run()
    run = next((tmp_path / "runs").glob("*-dac"))
    expected = adapters_lib.evaluate(run, eps=0.25, suite="pgd20", samples=6, precision="fp32")
    assert matched.rows[0][::2] == ["63.8/255", f"{100 * expected['robust_accuracy']:.1f}"]
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_clip_script_matches_recipe_accuracy(clip_options, image_directory):
    options = {
        "data": str(image_directory),
        "weights": str(clip_options["weights"]),
        "precision": "fp32",
    }
    benchmark = clip_training.ClipTrainingComparison(
        **options, steps=20, attack_steps=(2,), shorter=()
    )
    script, recipe = benchmark.run().records
    assert (script["passes"], script["samples"]) == (2, recipe["samples"])
    assert script["robust"] == pytest.approx(recipe["robust"], abs=0.1)


@pytest.mark.usefixtures("short_attacks")
def test_d3_tables_print_detection_rows(d3_options, image_directory, tmp_path):
    options = d3_options | {"steps": 1, "attack_steps": 1, "stem": "imagenet", "test_samples": 1}
    config = write_config(tmp_path / "tiny.toml", options, "attacks")
    settings = {
        "datasets": [str(image_directory)],
        "curves": [],
        "attacks": ["transfer"],
        "config": config,
    }
    output = paper_tables.D3Tables(out=tmp_path, **settings).run()
    assert len(re.findall(r"\| photos \| [a-zA-Z ]+ \| [01]\.\d+ \|", output)) == 4
    assert (tmp_path / "report.html").exists()


@pytest.mark.usefixtures("short_attacks")
def test_d3_rules_print_a_row_per_variant(d3_run, monkeypatch):
    monkeypatch.setattr(d3_rules, "_VARIANTS", {"robust": d3_rules._VARIANTS["robust"]})
    table = d3_rules.D3RuleComparison(
        run_directory=d3_run.folder, samples=1, precision="fp32"
    ).run()
    assert re.search(r"\| robust \| [\d.]+ \| [01]\.\d+ \|", str(table))


def test_commands_benchmark_runs_each_operation_as_command_and_call(clip_options, tmp_path):
    operations = {o.label: o for o in commands.CommandBenchmark().list_operations()}
    train, export = operations["`clip train`"], operations["`export clip`"]
    train.options.update(weights=clip_options["weights"], shots=1, layers=["q", "v"])
    commands.save_photos(tmp_path / "photos", 20)
    (directory := tmp_path / "runs").mkdir()
    train.measure_command(directory)
    assert Run.open(directory / "clip").manifest.config["layers"] == ["q", "v"]
    export.measure_call(directory)
    assert (directory / "clip/export/classes.json").exists()


def test_suite_rejects_image_files_before_running(image_directory, tmp_path):
    with pytest.raises(ValueError, match="npz"):
        Suite(full=True, data=str(image_directory), only=("scaling",), out=tmp_path / "a").run()
    assert not (tmp_path / "a").exists()
