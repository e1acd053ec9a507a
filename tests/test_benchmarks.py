"""The benchmarks run, and their baselines behave as documented."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torchattacks
import tyro

import dac
from adapters_lib.cli import COMMANDS
from adapters_lib.flags import parse_flags
from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.training import build_small_cnn
from benchmarks import __main__ as cli
from benchmarks import suite
from benchmarks.baselines import peers, published, scripts
from benchmarks.comparisons import evaluation, scaling, speed, training
from benchmarks.comparisons.accelerator import AcceleratorSpeed
from benchmarks.comparisons.encoder import EncoderComparison
from benchmarks.comparisons.recipe import RecipeComparison
from benchmarks.comparisons.steps import StepSpeed
from benchmarks.gpu import GpuSuite
from benchmarks.harness import measurement, models, results
from benchmarks.harness.benchmark import Table
from tests.adapters_lib import tiny
from tests.adapters_lib.conftest import (
    encoder_options,
    image_directory,
    session_directory,
    short_evaluations,
)
from tests.helpers import distance, record_batch_sizes
from tests.processes import run_python

__all__ = [
    "encoder_options",
    "image_directory",
    "session_directory",
    "short_evaluations",
]  # fixtures

pytestmark = pytest.mark.slow

TINY = {"steps": 2, "batch_size": 4, "samples": 4, "seeds": 1, "suite": "pgd20"}
EPS = 0.1


@pytest.fixture
def cnn():
    torch.manual_seed(0)
    model, x = build_small_cnn(3, 4).eval(), torch.rand(8, 3, 8, 8)
    return model, x, model(x).argmax(1)


def test_suite_writes_json_tables_plot_and_docs(tmp_path, monkeypatch):
    entries = {
        "training": (training.AttackComparison, TINY),
        "paper": (training.PaperModeComparison, TINY),
    }
    monkeypatch.setattr(suite, "_build_full_entries", lambda data: entries)
    page = tmp_path / "page.md"
    page.write_text("A\n<!-- paper -->\nold\n<!-- end -->\nB\n<!-- other -->\nkept\n<!-- end -->\n")
    for name in entries:
        cli.main(["--full", "--only", name, "--out", str(tmp_path), "--docs", str(page)])

    saved = json.loads((tmp_path / "results.json").read_text())
    assert list(saved) == list(entries)
    passes = {run["method"]: run["passes"] for run in saved["training"]["table"]["records"]}
    assert [passes[f"{peer} PGD-10"] for peer in ("torchattacks", "ART", "foolbox")] == [10] * 3
    assert passes["N-FGSM"] == 1
    assert saved["paper"]["versions"]["torch"] == torch.__version__.split("+")[0]
    assert (tmp_path / "training.png").stat().st_size > 1000
    text = page.read_text(encoding="utf-8")
    assert re.fullmatch(r"A\n<!-- paper -->\n2 steps.*Masked loop.*B\n.*kept.*", text, re.DOTALL)


@pytest.mark.parametrize("old", ["", "old\n"])
def test_replace_table_preserves_surrounding_text(tmp_path, old):
    page, table = tmp_path / "page.md", Table(["A"], [["1"]])
    layout = "<!-- one -->\n{}<!-- end -->\nProse\n<!-- two -->\n<!-- end -->\n"
    page.write_text(layout.format(old))
    results.replace_table(page, "one", table)
    assert page.read_text() == layout.format(f"{table}\n")


@pytest.mark.usefixtures("short_autoattack")
def test_autoattack_runs_on_first_and_last_methods():
    table = training.AttackComparison(**TINY | {"baselines": ("n-fgsm",), "autoattack": 1}).run()
    assert ["autoattack" in run for run in table.records] == [True, False, True]
    assert table.caption.count("under AutoAttack") == 2


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_command_prints_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    assert "--" in capsys.readouterr().out


def test_named_command_prints_its_table(capsys):
    cli.main(["attack", "--cnn", "1", "--d3", "--clip", "--seconds", "0"])
    assert "| Small CNN | 1 |" in capsys.readouterr().out


def test_full_suite_has_one_entry_per_generated_table():
    page = (Path(__file__).parents[1] / "docs/benchmarks.md").read_text(encoding="utf-8")
    markers = set(re.findall(r"<!-- (\S+) -->", page)) - {"end"}
    assert set(suite.Suite(full=True).build_benchmarks()) == markers


def test_quick_suite_parses_and_rejects_unknown_name():
    assert "training" in suite.Suite().build_benchmarks()
    with pytest.raises(ValueError, match="Choose from training"):
        suite.Suite(only=("speed",)).build_benchmarks()


@pytest.mark.parametrize("attack", ["cw", "ead"])
def test_training_under_minimum_norm_attacks(attack, short_evaluations, monkeypatch):
    monkeypatch.setattr(torchattacks, "CW", partial(torchattacks.CW, steps=10))
    monkeypatch.setattr(torchattacks, "EADEN", partial(torchattacks.EADEN, max_iterations=10))
    table = training.AttackComparison(attack=attack, **TINY).run()
    assert [row[0] for row in table.rows] == ["Fixed", "dac"]


def test_fixed_minimum_norm_attack_adds_no_weight_gradients(cnn):
    model, x, y = cnn
    training.AttackComparison(attack="cw").build_frozen_attack(model.train())(x, y)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_peer_attacks_match_dac_loss_increase(cnn):
    model, x, y = cnn

    def compute_loss_increase(attack):
        attacked = attack(x, y)
        assert distance(attacked, x).max() <= EPS + 1e-6
        before, after = (dac.losses.cross_entropy(model.eval()(z), y).mean() for z in (x, attacked))
        return (after - before).item()

    expected = compute_loss_increase(dac.PGD(model, EPS, alpha=EPS / 4))
    peer_attacks = peers.build_torchattacks_pgd(model, EPS), peers.build_foolbox_pgd(model, EPS)
    for attack in (*peer_attacks, peers.build_art_pgd(model, EPS, x)):
        assert compute_loss_increase(attack) == pytest.approx(expected, rel=0.15)


def test_art_trainer_learns_in_configured_steps():
    benchmark = training.AttackComparison(steps=25, batch_size=32, eps=0.01, baselines=("art",))
    model, _ = benchmark.train_model(benchmark.build_trainers()["ART PGD-10"], seed=0)
    x, y = benchmark.load_test_tensors()
    assert model[0][1].num_batches_tracked == 25
    assert (model(x).argmax(1) == y).float().mean() > 0.5


@pytest.mark.parametrize(
    ("build_attack", "threshold", "passes"),
    [
        (published.build_algorithm_2, 0, 65),
        (published.build_algorithm_2, 99, 2),
        (published.build_masked_loop, 99, 11),
    ],
)
def test_published_loops_have_expected_pass_counts(cnn, build_attack, threshold, passes):
    model, x, y = cnn
    with record_batch_sizes(model) as sizes:
        attacked = build_attack(model, EPS, dac.schedules.constant(threshold))(x, y)
    assert sum(sizes) == passes * len(x)
    assert distance(attacked, x).tolist() == pytest.approx([EPS] * len(x), rel=1e-4)


def test_selection_criteria_have_equal_pass_counts():
    passes = [
        run["passes"]
        for run in training.SelectionComparison(**TINY | {"batch_size": 128, "steps": 1})
        .run()
        .records
    ]
    assert passes == pytest.approx([3] * 5, abs=0.02)


def test_clip_script_matches_recipe_model():
    torch.manual_seed(0)
    script = scripts.build_scripted_clip(1, ExecutionContext(torch.device("cpu")))
    torch.manual_seed(0)
    recipe, x = models.build_adapted_clip(1), torch.rand(2, 3, 224, 224)
    torch.testing.assert_close(script(x), recipe(x), atol=1e-4, rtol=0)
    sizes = [sum(p.numel() for p in m.parameters() if p.requires_grad) for m in (script, recipe)]
    assert sizes[0] == sizes[1]


@pytest.fixture
def fixed_times(monkeypatch):
    """Run each timed call once, and report one second for dac's and three for any other."""

    def run_once(calls, min_seconds):
        for call in calls.values():
            call()
        return {name: 1 if name == "dac" else 3 for name in calls}

    monkeypatch.setattr(measurement, "time_interleaved", run_once)


def test_interleaved_timing_returns_medians_without_the_warm_up(monkeypatch):
    times = iter([100, 200, 1, 10, 9, 30, 2, 20])
    monkeypatch.setattr(measurement, "time_call", lambda call: (next(times), None))
    assert measurement.time_interleaved({"a": None, "b": None}, 0) == {"a": 2, "b": 20}


@pytest.mark.usefixtures("fixed_times")
def test_speed_benchmarks_report_the_ratio_to_dac():
    cnn_row, d3_row = speed.AttackSpeed(cnn=(2,), d3=(1,), clip=()).run().rows
    assert (cnn_row[-3:], d3_row[-3:]) == (["3.00x", "", ""], ["3.00x", "3,000.0", "3.00x"])
    clip_step = speed.ClipStepSpeed(attack_steps=(1,), batch_size=2, depth=1)
    assert clip_step.run().rows == [["1", "3.00", "1.00", "3.00x"]]
    options = {"models": (("test_resnet", 2, 16),), "attack_steps": (1,), "calls": 2}
    assert [row[1:] for row in AcceleratorSpeed(**options).run().rows] == [
        [work, "1500.0", "500.0", "3.00x"] for work in ("PGD-1", "Training step")
    ]


def test_every_evaluation_breaks_an_undefended_model():
    table = evaluation.EvaluationComparison(model="clean", eps=0.4, steps=20, samples=4).run()
    assert [row[1] for row in table.rows] == ["0.00"] * 4
    assert " 0.0% correct" not in table.caption


def test_scaling_benchmark_scales_workloads(short_evaluations):
    benchmark, model = scaling.ScalingBenchmark(samples=2), build_small_cnn(1, 10)
    assert (
        benchmark.scale_images(model, 10)[1]().samples
        == len(benchmark.scale_batch(model, 10)[1]())
        == 20
    )
    assert benchmark.scale_classes(model, 2)[1]().correct == 2


@pytest.mark.usefixtures("fixed_times")
def test_d3_adapters_share_backbone_weights():
    benchmark = speed.D3InferenceSpeed(batches=(1,), seconds=0)
    one, _, four = (int(benchmark.measure_rows(names)[0][2]) for names in speed.ADAPTER_SUBSETS)
    assert one < four < 1.6 * one


def test_recipe_benchmark_records_each_kind_of_trainer(tmp_path):
    methods = "madry", "art-trades", "art-awp", "n-fgsm+update"
    options = {"steps": 1, "seeds": 1, "samples": 1, "suite": "pgd20", "methods": methods}
    RecipeComparison(**options, records=tmp_path / "records.jsonl").run()
    records = [*map(json.loads, (tmp_path / "records.jsonl").read_text().splitlines())]
    assert {r["method"]: r["passes"] for r in records} == dict(
        zip(methods, [7, 10, 10, 1], strict=True)
    )


def test_gpu_jobs_have_valid_arguments():
    for module, *arguments in GpuSuite().list_jobs().values():
        if module == "benchmarks":
            tyro.cli(cli.COMMANDS[arguments[0]], args=arguments[1:])
        elif module == "adapters_lib":
            name = next(n for n in COMMANDS if " ".join(arguments).startswith(n))
            options_class = COMMANDS[name].options_class
            values = parse_flags(name, options_class, arguments[len(name.split()) :], "")
            assert values.pop("json") is False
            options_class.from_arguments(values)


def test_step_benchmark_trains_alike_with_and_without_replay():
    options = {"network": "small_cnn", "steps": 2, "batch_size": 2, "attack_steps": (1,)}
    own, *plain_loops = StepSpeed(**options, recipes=("classifier",), device="cpu").run().rows
    assert (own[-1], [row[1] for row in plain_loops]) == ("0", ["1", "10"])


def test_encoder_benchmark_compares_with_the_script(encoder_options):
    source, model = (str(encoder_options[key]) for key in ("data", "model"))
    options = {"data": source, "test_data": (source,), "model": model, "suite": "pgd20"}
    rows = EncoderComparison(**options, steps=2, batch_size=2, samples=3).run().rows
    assert [(row[0], row[2]) for row in rows[:2]] == [("Original", "0.0"), ("FARE script", "10.0")]
    assert [row[1][-4:] for row in rows] == ["of 3"] * 3


def test_gpu_command_runs_saves_and_resumes(image_directory, tmp_path, capsys):
    run_python("-c", "pass")  # starts the tests' fork server, which the command then shares
    model = "--model adapters_lib.classifier.networks:build_small_cnn"
    flags = {
        "cifar10": f"{model} --steps 1 --test-samples 1",
        "autoattack": f"{model} --samples 1 --suite pgd20",
    }
    (tmp_path / "flags.toml").write_text("".join(f"{k} = '{v}'\n" for k, v in flags.items()))
    options = {"out": tmp_path, "flags": tmp_path / "flags.toml", "only": tuple(flags)}
    arguments = ["gpu", *tiny.to_flags(options | {"cifar10": image_directory, "parallel": 1})]

    cli.main([*arguments, "--minutes", "0.001"])
    assert re.findall(r"## \S+: (\w+ \w+)", capsys.readouterr().out) == [
        "stopped at",
        "not started",
    ]
    cli.main(arguments)
    output = capsys.readouterr().out
    assert re.findall(r"## (\S+): finished", output) == list(flags), output
    assert "1 images" in json.loads((tmp_path / "autoattack.json").read_text())["output"]
    cli.main([*arguments, "--minutes", "0.001"])
    assert capsys.readouterr().out == output
