"""The benchmarks run, and their baselines behave as documented."""

import json
import re
from pathlib import Path

import pytest
import torch

import dac
from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.training import build_small_cnn
from benchmarks import __main__ as cli
from benchmarks import suite
from benchmarks.baselines import peers, published, scripts
from benchmarks.comparisons import evaluation, scaling, speed, training
from benchmarks.comparisons.accelerator import AcceleratorSpeed
from benchmarks.comparisons.recipe import RecipeComparison
from benchmarks.harness import models, results
from benchmarks.harness.benchmark import Table
from tests.adapters_lib import tiny
from tests.adapters_lib.conftest import clip_options, d3_options, image_directory, session_directory
from tests.helpers import distance, record_batch_sizes

__all__ = ["clip_options", "d3_options", "image_directory", "session_directory"]  # fixtures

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
def test_training_under_minimum_norm_attacks(attack):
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
    benchmark = training.AttackComparison(steps=25, eps=0.01, baselines=("art",))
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
        for run in training.SelectionComparison(**TINY | {"batch_size": 128}).run().records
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


@pytest.mark.parametrize(
    "benchmark",
    [
        speed.AttackSpeed(cnn=(), d3=(1,), clip=(), seconds=0),
        speed.ClipStepSpeed(attack_steps=(1,), batch_size=2, depth=1),
    ],
    ids=["attack", "clip"],
)
def test_speed_benchmark_reports_speed_up(benchmark):
    ((*_, ratio),) = benchmark.run().rows
    assert float(ratio.removesuffix("x")) > 0


def test_small_cnn_has_no_stock_model_columns():
    ((*_, ratio, stock, stock_ratio),) = (
        speed.AttackSpeed(cnn=(2,), d3=(), clip=(), seconds=0).run().rows
    )
    assert float(ratio.removesuffix("x")) > 0
    assert stock == stock_ratio == ""


def test_default_suite_is_as_strong_as_autoattack():
    *_, default, autoattack = (
        evaluation.EvaluationComparison(eps=0.1, steps=30, samples=16).run().rows
    )
    # Both are upper bounds, so the suite may break one of the 16 samples that AutoAttack misses.
    assert 0 <= float(autoattack[1]) - float(default[1]) <= 100 / 16


def test_scaling_benchmark_scales_workloads():
    benchmark, model = scaling.ScalingBenchmark(samples=2), build_small_cnn(1, 10)
    assert (
        benchmark.scale_images(model, 10)[1]().samples
        == len(benchmark.scale_batch(model, 10)[1]())
        == 20
    )
    assert benchmark.scale_classes(model, 2)[1]().correct == 2


def test_d3_adapters_share_backbone_weights():
    benchmark = speed.D3InferenceSpeed(batches=(1,), seconds=0)
    one, _, four = (int(benchmark.measure_rows(names)[0][2]) for names in speed.ADAPTER_SUBSETS)
    assert one < four < 1.6 * one


def test_accelerator_benchmark_compares_attacks_and_training():
    options = {"models": (("test_resnet", 2, 16),), "attack_steps": (1,), "calls": 2}
    attack, training_step = AcceleratorSpeed(**options).run().rows
    assert (attack[1], training_step[1]) == ("PGD-1", "Training step")
    assert all(float(cell.removesuffix("x")) > 0 for cell in attack[2:] + training_step[2:])


def test_recipe_benchmark_records_each_kind_of_trainer(tmp_path):
    methods = "pgd-10", "art-trades", "art-awp", "n-fgsm+recipe", "dac-short"
    options = {"steps": 1, "seeds": 1, "samples": 4, "suite": "pgd20", "methods": methods}
    RecipeComparison(**options, records=tmp_path / "records.jsonl").run()
    records = [*map(json.loads, (tmp_path / "records.jsonl").read_text().splitlines())]
    assert [record["method"] for record in records] == [*methods]
    assert [record["passes"] for record in records[:4]] == [10, 10, 10, 1]


def test_gpu_command_runs_saves_and_resumes_on_tiny_sizes(
    clip_options, d3_options, tmp_path, capsys
):
    clip = f"--weights {clip_options['weights']} --steps 1 --batch-size 2 --attack-steps 1"
    d3 = {key: value for key, value in d3_options.items() if key not in ("data", "preset")}
    model = "--model adapters_lib.classifier.networks:build_small_cnn"
    flags = {
        "steps": "--recipes classifier --network small_cnn --steps 2 --batch-size 2",
        "attacks": "--models test_resnet 2 16 --attack-steps 1 --calls 1",
        "cifar10": f"{model} --steps 1 --test-samples 1",
        "autoattack": f"{model} --samples 1 --suite pgd20",
        "tests": "--numprocesses 0 tests/dac/test_replay.py",
        **dict.fromkeys(("pets-paper", "pets-gpu", "pets-pgd"), f"{clip} --test-samples 1"),
        "d3": " ".join(
            tiny.to_flags(d3 | {"steps": 1, "adapters": ("ca-ce", "ca-rce"), "test_samples": 1})
        ),
        "encoder": f"--model {clip_options['weights']} --steps 2 --batch-size 2 --suite pgd20",
    }
    (tmp_path / "flags.toml").write_text("".join(f"{k} = '{v}'\n" for k, v in flags.items()))
    images = str(clip_options["data"])
    options = {"out": tmp_path, "flags": tmp_path / "flags.toml", "only": tuple(flags)}
    arguments = [
        "gpu",
        *tiny.to_flags(
            options
            | dict.fromkeys(("cifar10", "caltech101", "pets", "dtd"), images)
            | {"parallel": 1}
        ),
    ]

    cli.main([*arguments, "--minutes", "0.001"])
    statuses = re.findall(r"## \S+: (\w+ \w+)", capsys.readouterr().out)
    assert statuses == ["stopped at", *["not started"] * (len(flags) - 1)]
    cli.main(arguments)
    output = capsys.readouterr().out
    assert re.findall(r"## (\S+): finished", output) == list(flags), output
    assert "1 images" in json.loads((tmp_path / "autoattack.json").read_text())["output"]
    cli.main([*arguments, "--minutes", "0.001"])
    assert capsys.readouterr().out == output
