"""The `defaults` benchmark: its tasks, methods and report."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import __main__ as cli
from benchmarks.defaults import loop, report
from benchmarks.defaults.command import DefaultsComparison
from benchmarks.defaults.methods import METHODS
from benchmarks.defaults.tasks import TASKS

pytestmark = pytest.mark.slow


def test_command_resumes_and_counts_attack_passes(tmp_path, capsys):
    path = tmp_path / "records.jsonl"
    flags = ["defaults", "--tasks", "custom-loss", "--records", str(path), "--seeds", "1"]
    for methods in (["n-fgsm"], ["n-fgsm", "steps-3"]):
        cli.main([*flags, "--steps", "2", "--methods", *methods])
    assert [record["passes"] for record in report.read_records(path)] == [10, 10, 1, 3]
    capsys.readouterr()
    cli.main([*flags, "--steps", "2", "--report-only"])
    assert capsys.readouterr().out.count("| custom-loss |") == 4
    with pytest.raises(SystemExit, match="no record"):
        cli.main([*flags, "--report-only"])


def test_summary_separates_held_out_tasks_and_uses_the_better_reference():
    runs = [
        *(("svhn", "pgd-10", 0.1, 8), ("svhn", "pgd-10-ramp", 0.3, 8), ("svhn", "dac", 0.25, 4)),
        *(("cifar10", "pgd-10", 0.4, 8), ("cifar10", "dac", 0.39, 1)),
        *(("gtsrb-l2", "pgd-10", 0.4, 8), ("gtsrb-l2", "dac", 0.41, 4)),
    ]
    shared = {"seed": 0, "clean": 1, "passes": 1, "samples": 1}
    keys = "task", "method", "robust", "seconds"
    text = report.format_report([dict(zip(keys, run, strict=True)) | shared for run in runs])
    assert "| Tuning | dac | 2 | -5.0 | -3.0 | 1.0 | 4.0x |" in text
    assert "| Held out | dac | 1 | +1.0 | +1.0 | 1.0 | 2.0x |" in text


def test_unknown_task_is_rejected():
    with pytest.raises(ValueError, match="--tasks got 'mnist'"):
        DefaultsComparison(tasks=("mnist",)).run()


def test_tuning_tasks_see_no_test_image():
    task = TASKS["digits-gelu"]
    tuning_images = torch.cat([images for images, _ in task.load_examples(Path())])
    (train_images, _), _ = replace(task, is_held_out=True).load_examples(Path())
    assert torch.equal(tuning_images.unique(dim=0), train_images.unique(dim=0))


@pytest.mark.download
@pytest.mark.parametrize(("name", "update_count"), [("frozen-norms", 0), ("trainable-norms", 2)])
def test_only_trainable_norms_update_statistics(name, update_count, xy):
    task = replace(TASKS[name], steps=2)
    model = task.build_model(xy[0].shape[1:], 10).to(xy[0].device)
    initial_count = model.resnet.bn1.num_batches_tracked.item()
    loop.train_model(model, METHODS["pgd-10"], task, xy, seed=0)
    assert model.resnet.bn1.num_batches_tracked == initial_count + update_count


@pytest.mark.parametrize(("method", "fraction"), [("pgd-10", 1), ("pgd-10-ramp", 1 / 90)])
def test_first_l2_attack_has_expected_radius(method, fraction, model, xy):
    (x, y), task = xy, TASKS["gtsrb-l2"]
    radii = (METHODS[method](model, task)(x, y) - x).flatten(1).norm(dim=1)
    assert radii.max().item() == pytest.approx(fraction * task.eps, rel=1e-3)
