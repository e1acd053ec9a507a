"""The `defaults` benchmark: its tasks, methods and report."""

from dataclasses import replace

import pytest
import torch

from adapters_lib.runner.data import ImageTransform
from adapters_lib.runner.hardware import ExecutionContext
from benchmarks import __main__ as cli
from benchmarks.defaults import loop, report
from benchmarks.defaults.command import DefaultsComparison
from benchmarks.defaults.methods import METHODS, RIVALS
from benchmarks.defaults.tasks import TASKS, TaskSources
from tests.adapters_lib import tiny

pytestmark = pytest.mark.slow

CONTEXT = ExecutionContext(torch.device("cpu"))


def shrink_task(name, image_directory):
    task = TASKS[name]
    transform = replace(task.config.transform or ImageTransform(16), size=16)
    config = replace(task.config, steps=2, batch_size=4, transform=transform)
    return replace(task, source=str(image_directory), config=config)


def test_report_merges_records_of_separate_invocations(tmp_path, capsys):
    path = tmp_path / "records.jsonl"
    flags = ["defaults", "--tasks", "digits", "--steps", "2", "--records", str(path)]
    for methods in (RIVALS, ["dac-duration"]):
        cli.main([*flags, "--seeds", "1", "--samples", "2", "--methods", *methods])
    passes = {record["method"]: record["passes"] for record in report.read_records(path)}
    assert [passes[name] for name in RIVALS] == [10, 10, 2, 1]
    capsys.readouterr()
    cli.main([*flags, "--report-only"])
    assert capsys.readouterr().out.count("| digits |") == len(RIVALS) + 2
    with pytest.raises(SystemExit, match="no record"):
        cli.main([*flags, "--report-only", "--validation"])


def test_summary_uses_latest_records_and_geometric_mean():
    runs = [
        ("svhn", "dac", 0.0, 99),  # superseded
        *(("svhn", "pgd-10", 0.1, 8), ("svhn", "pgd-2", 0.3, 2), ("svhn", "dac", 0.25, 4)),
        *(("l2", "pgd-10", 0.4, 8), ("l2", "dac", 0.39, 1)),
        *(("clip", "pgd-10-ramp", 0.4, 8), ("clip", "dac", 0.41, 2)),
    ]
    shared = {"seed": 0, "clean": 1, "passes": 1, "samples": 1, "hardware": "CPU"}
    keys = "task", "method", "robust", "seconds"
    text = report.format_report([dict(zip(keys, run, strict=True)) | shared for run in runs])
    assert "| svhn | pgd-2 | -5.0 | +15.0 | 2.00x |" in text
    assert "| clip | pgd-10-ramp | +1.0 |  | 4.00x |" in text
    assert "| Mean |  |  | +7.0 | 4.00x |" in text


def test_unknown_task_is_rejected():
    with pytest.raises(ValueError, match="--tasks got 'mnist'"):
        DefaultsComparison(tasks=("mnist",)).run()


@pytest.mark.parametrize(("name", "update_count"), [("frozen-norms", 0), ("trainable-norms", 2)])
def test_only_trainable_norms_update_statistics(name, update_count, image_directory, tmp_path):
    sources = TaskSources(resnet_weights=str(tiny.save_resnet(tmp_path / "resnet.safetensors")))
    task = shrink_task(name, image_directory)
    task_data = task.load_data(sources, CONTEXT.device)
    model = task.build_model(task_data, sources)
    initial_count = model.resnet.bn1.num_batches_tracked.item()
    loop.train_model(model, task, task_data, METHODS["pgd-2"], CONTEXT, seed=0)
    assert model.resnet.bn1.num_batches_tracked == initial_count + update_count


def test_clip_task_is_reproducible(image_directory, clip_options):
    sources = TaskSources(clip_weights=str(clip_options["weights"]), samples=2)
    task = shrink_task("clip", image_directory)
    task_data = task.load_data(sources, CONTEXT.device)
    assert torch.equal(task_data.train[0], task.load_data(sources, CONTEXT.device).train[0])
    model = task.build_model(task_data, sources)
    record = loop.run_method(model, task, task_data, METHODS["n-fgsm"], CONTEXT, seed=0)
    assert (record["passes"], record["samples"]) == (1, 2)


@pytest.mark.parametrize(("method", "fraction"), [("pgd-10", 1), ("pgd-10-ramp", 1 / 120)])
def test_first_l2_attack_has_expected_radius(method, fraction, model, xy):
    (x, y), task = xy, TASKS["l2"]
    radii = (METHODS[method](model, task)(x, y) - x).flatten(1).norm(dim=1)
    assert radii.max().item() == pytest.approx(fraction * task.eps, rel=1e-3)
