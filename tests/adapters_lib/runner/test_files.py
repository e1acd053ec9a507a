from pathlib import Path

import pytest
from torch import nn

from adapters_lib.reports.text import format_result
from adapters_lib.runner import files
from adapters_lib.runner.results import Predictions
from adapters_lib.runner.storage import Checkpoint


@pytest.mark.parametrize("exists", [False, True])
def test_directory_is_created_under_windows_rename_rules(tmp_path, monkeypatch, exists):
    replace, is_held_open = Path.replace, iter([True])

    def replace_as_windows(source, target):
        if target.is_dir() or next(is_held_open, False):
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_as_windows)
    if exists:
        (tmp_path / "out").mkdir()
    with files.create_directory_atomic(tmp_path / "out") as directory:
        files.write_atomic(directory / "model", b"weights")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "out"]


def test_checkpoint_writes_only_the_new_history(tmp_path):
    model, checkpoint = nn.Linear(1, 1), Checkpoint(tmp_path / "state")
    history = [{"loss": float(step)} for step in range(10_000)]
    checkpoint.save(model, {}, history)
    checkpoint.save(model, {}, [None] * len(history) + [{"loss": 0.5}])
    assert checkpoint.path.stat().st_size < 1000

    with checkpoint.history_path.open("a") as file:  # a kill between the two writes of a save
        file.write('{"loss": 1.0}\n{"lo')
    resumed = Checkpoint(checkpoint.path)
    resumed.save(model, {}, [*resumed.restore(model, {}), {"loss": 2.0}])
    assert Checkpoint(resumed.path).restore(model, {}) == [*history, {"loss": 0.5}, {"loss": 2.0}]
    resumed.history_path.unlink()
    with pytest.raises(ValueError, match="missing or truncated"):
        resumed.restore(model, {})


def test_predictions_escape_control_characters():
    output = format_result(Predictions([{"file": "a\tb\n猫.png", "label": "\x1b[2J\x9b\u202e"}]))
    assert output.split("\t") == [r"a\tb\n猫.png", r"\x1b[2J\x9b\u202e"]
