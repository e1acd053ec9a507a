import errno
import json
import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import adapters_lib
from adapters_lib.runner import files
from adapters_lib.runner.storage import Checkpoint, lock_directory
from adapters_lib.runner.training import loop
from tests.adapters_lib import tiny
from tests.processes import run_python

pytestmark = pytest.mark.usefixtures("short_evaluations")

FORMATS = Path(__file__).with_name("formats")
# Runs a command, and kills it in fsync call `kill_number` (0 for none), after a partial write.
KILLED_COMMAND = """
import itertools, os, signal, stat, sys

from adapters_lib.cli import main
from tests.adapters_lib import tiny

numbers, kill_number = itertools.count(1), int(sys.argv[1])

def truncate_and_kill(descriptor):
    if stat.S_ISREG((status := os.fstat(descriptor)).st_mode) and next(numbers) == kill_number:
        os.ftruncate(descriptor, status.st_size - 3)
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = truncate_and_kill
with tiny.register_small_resnet(), tiny.shorten_evaluations():
    main(sys.argv[2:])
"""


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def load_weights(directory):
    return {path.name: load_file(path) for path in directory.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("kind", "kill_numbers", "changes"),
    [
        ("clip", (1, 6, 5, 12), {"steps": 12, "dropout": 0.2, "micro_batch": 4}),
        ("d3", (5, 9, 12), {"steps": 6, "clean_share": 0.5, "adapters": ("ca-ce", "ra-rce")}),
    ],
)
@pytest.mark.slow
def test_resume_after_kills_is_bit_identical(request, tmp_path, kind, kill_numbers, changes):
    """Each step syncs its history and then its checkpoint, so the kills interrupt both writes."""
    options = tiny.get_options(request, kind) | changes | {"test_samples": 1, "save_every": 0}
    interrupted = tmp_path / "interrupted"

    def train(directory, kill_number=0):
        arguments = kill_number, kind, "train", *tiny.to_flags(options | {"out": directory})
        exit_code = -signal.SIGKILL if kill_number else 0
        run_python("-c", KILLED_COMMAND, *arguments, expected_exit_code=exit_code)

    train(tmp_path / "uninterrupted")
    for kill_number in kill_numbers:
        train(interrupted, kill_number)
    assert any(interrupted.glob("*.checkpoint"))
    train(interrupted)
    torch.testing.assert_close(
        load_weights(interrupted), load_weights(tmp_path / "uninterrupted"), atol=0, rtol=0
    )
    histories = (
        json.loads((tmp_path / n / "history.json").read_text())
        for n in ("uninterrupted", "interrupted")
    )
    first, second = ([r | {"seconds": 0} for h in both.values() for r in h] for both in histories)
    assert first == second


def test_full_disk_preserves_last_checkpoint(clip_options, cpu_clip_run, tmp_path, monkeypatch):
    writes, clip_options = iter(range(100)), clip_options | {"device": "cpu"}

    def fsync_until_disk_full(descriptor):
        if next(writes) > 9:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", fsync_until_disk_full)
        with pytest.raises(
            OSError, match=r"No space left on device\. Previously saved files are intact"
        ):
            adapters_lib.train_clip(**clip_options, save_every=0, out=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {
        ".lock",
        "run.json",
        "dac.checkpoint",
        "dac.checkpoint.history",
    }
    with pytest.raises(ValueError, match="unfinished"):
        adapters_lib.load(tmp_path)

    resumed, restore = [], Checkpoint.restore
    monkeypatch.setattr(Checkpoint, "restore", lambda *a: resumed.extend(h := restore(*a)) or h)
    run = adapters_lib.train_clip(**clip_options, micro_batch=7, out=tmp_path)
    assert (len(resumed), run.manifest.config["micro_batch"]) == (4, 7)
    torch.testing.assert_close(load_weights(tmp_path), load_weights(cpu_clip_run.folder))


@pytest.mark.slow
def test_train_does_not_overwrite_existing_directory(
    clip_options, d3_options, clip_run, tmp_path, capsys
):
    directory = shutil.copytree(clip_run.folder, tmp_path / "run")
    assert adapters_lib.train_clip(**clip_options, out=directory).metrics == clip_run.metrics
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(ValueError, match="steps was 30, not 31"):
        adapters_lib.train_clip(**clip_options | {"steps": 31}, out=directory)
    with pytest.raises(ValueError, match="it is a clip run"):
        adapters_lib.train_d3(**d3_options, out=directory)
    with pytest.raises(ValueError, match="the images differ"):
        adapters_lib.train_clip(
            **clip_options | {"data": clip_options["data"] / "train"}, out=directory
        )
    with lock_directory(directory), pytest.raises(ValueError, match="Another process is writing"):
        adapters_lib.train_clip(**clip_options, out=directory)
    with pytest.raises(ValueError, match="not a run"):
        adapters_lib.train_clip(**clip_options, out=tmp_path)
    assert read_files(directory) == read_files(clip_run.folder)


@pytest.mark.slow
def test_resume_accepts_other_precision_and_evaluation_options(clip_options, tmp_path, capsys):
    options = clip_options | {"steps": 4, "out": tmp_path}
    with tiny.interrupt_after_step(2):
        adapters_lib.train_clip(**options)
    options |= {"precision": "bf16", "suite": "default", "test_samples": 1}
    with pytest.raises(ValueError, match=r"settings \(rank was 2, not 3; lr was 0.02, not 0.1\)"):
        adapters_lib.train_clip(**options | {"rank": 3, "lr": 0.1})
    evaluation = adapters_lib.train_clip(**options).metrics["evaluation"]
    assert "resumed at step 3 of 4" in capsys.readouterr().err
    assert (evaluation["suite"], evaluation["samples"]) == ("default", 1)
    assert evaluation["machine"].endswith("bf16")


def test_finished_run_rejects_other_test_data_and_evaluation_options(clip_options, tmp_path):
    root = tiny.save_images(tmp_path / "photos", {"train": 4, "test": 2})
    options = clip_options | {"data": root, "steps": 1, "out": root / "runs/a"}
    assert adapters_lib.train_clip(**options).metrics == adapters_lib.train_clip(**options).metrics
    with pytest.raises(ValueError, match="finished, with test_samples"):
        adapters_lib.train_clip(**options, test_samples=1)
    (root / "test/green/0.png").rename(root / "test/blue/9.png")
    with pytest.raises(ValueError, match="or their labels, have changed"):
        adapters_lib.train_clip(**options)


@pytest.mark.parametrize("command", ["load", "evaluate", "export", "report"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda run: run["config"].pop("alpha"), "It lacks 'alpha'"),
        (lambda run: run.pop("white_levels"), "lacks 'white_levels'"),
        (lambda run: run["config"].update(micro_batch="many"), "micro_batch = 'many'"),
        (lambda run: run["class_names"].pop(), "one name for each"),
        (lambda run: run.update(image_size=10**6), "no valid 'image_size'"),
    ],
)
def test_edited_manifest_is_refused(clip_run, tmp_path, monkeypatch, command, edit, message):
    monkeypatch.chdir(shutil.copytree(clip_run.folder, tmp_path / "run"))
    edit(manifest := clip_run.manifest.model_dump())
    Path("run.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        getattr(adapters_lib, command)(".")


class FailOnUnpickle:
    def __reduce__(self):
        return pytest.fail, ("A run's file was unpickled.",)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("run.json", lambda old: old[:50], "truncated"),
        ("run.json", lambda old: b'{"loss": 1}', "not written by dac"),
        ("run.json", lambda old: old.replace(b'version": 3', b'version": 4'), "Upgrade dac"),
        ("run.json", lambda old: old.replace(b'"kind": "clip"', b'"kind": "x"'), "has kind 'x'"),
        ("run.json", lambda old: old.replace(b'"classes"', b'"x"'), "no valid 'classes'"),
        (
            "run.json",
            lambda old: old.replace(b'"rank": 2', b'"rank": 3'),
            r"has shape \(2, 8\), expected \(3, 8\)",
        ),
        ("run.json", lambda old: old.replace(b'print": "', b'print": "0'), "no longer holds"),
        ("adapter.safetensors", lambda old: old[:-9], "truncated"),
        ("adapter.safetensors", lambda old: pickle.dumps(FailOnUnpickle()), "corrupt"),
        ("adapter.safetensors", lambda old: old.replace(b'sion":"3', b'sion":"7'), "Upgrade dac"),
    ],
)
def test_load_rejects_corrupt_run(clip_run, tmp_path, name, corrupt, message):
    path = shutil.copytree(clip_run.folder, tmp_path / "run") / name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        adapters_lib.load(path.parent)


@pytest.mark.parametrize(
    "directory", sorted(FORMATS.glob("*-[0-9]/")), ids=lambda directory: directory.name
)
def test_runs_from_earlier_releases_load(request, directory, tmp_path):
    """`formats/KIND-VERSION/` are never regenerated. `logits.json` has the original output."""
    if (kind := directory.name.split("-")[0]) == "classifier":
        model = adapters_lib.load(directory, model=f"{tiny.__name__}:build_cnn")
    else:
        weights = request.getfixturevalue(f"{kind}_options")["weights"]
        model = adapters_lib.load(directory, weights=weights)
    x = (torch.arange(6 * model.image_size**2) * 0.37 % 1).view(2, 3, model.image_size, -1)
    expected = torch.tensor(json.loads((directory / "logits.json").read_text()))
    torch.testing.assert_close(model(x), expected, atol=1e-3, rtol=1e-3)
    assert directory.name in adapters_lib.report(directory, tmp_path / "a.html").read_text()


def test_format_1_checkpoint_resumes_from_its_whole_state(clip_options, tmp_path, monkeypatch):
    """`formats/clip-1-interrupted/` is a format 1 run that was stopped after step 5 of 12."""
    options = clip_options | {"steps": 12, "shots": 4, "eps_ramp": 0.2, "rank": 1, "device": "cpu"}
    options |= {"layers": ("q", "v"), "encoders": "image"}
    directory = shutil.copytree(FORMATS / "clip-1-interrupted", tmp_path / "resumed")
    with safe_open(directory / "dac.checkpoint", "pt") as file:
        names, stored_history = file.keys(), json.loads(file.metadata()["notes"])[2]
        stored = {name: file.get_tensor(name).clone() for name in names}
    run_step, states = loop.Trainer.run_step, []

    def record_state(trainer, method, batch):
        tensors = {n: p for n, p in method.model.named_parameters() if p.requires_grad}
        for index, state in trainer.optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{key}": value for key, value in state.items()}
        step = method.attack.state_dict()["step"]
        states.append((step, {name: tensor.detach().clone() for name, tensor in tensors.items()}))
        return run_step(trainer, method, batch)

    monkeypatch.setattr(loop.Trainer, "run_step", record_state)
    resumed = adapters_lib.train_clip(**options, out=directory)
    assert [step for step, _ in states] == list(range(5, 12))
    torch.testing.assert_close(states[0][1], stored, atol=0, rtol=0)
    assert resumed.manifest.format_version == 3
    assert resumed.manifest.augmentation == {"flip": True, "augment": True}
    history = resumed.history["dac"]
    assert [r["loss"] for r in history[:5]] == [r["loss"] for r in stored_history]
    expected = adapters_lib.train_clip(**options, out=tmp_path / "uninterrupted").history["dac"]
    assert [r["lr"] for r in history[5:]] == pytest.approx([r["lr"] for r in expected[5:]])
