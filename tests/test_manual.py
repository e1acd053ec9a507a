"""The README, the docs and the examples all run."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from adapters_lib.runner import data
from tests.adapters_lib import tiny
from tests.helpers import read_code_blocks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# test_tutorials.py runs the tutorials.
PAGES_WITH_CODE = [p for p in PAGES if read_code_blocks(p) and not p.name.startswith("tutorial")]


def truncate_layers(model):
    """Keep the first block of each encoder, decoder and ResNet stage. GPT-2 stays whole."""
    for name, module in list(model.named_modules()):
        is_sequence = isinstance(module, nn.ModuleList | nn.Sequential)
        if is_sequence and re.search(r"(coder\.layers|stages\.\d\.layers|layer\d)$", name):
            del module[1:]
    return model


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda p: p.name)
def test_page_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = data.load_dataset("digits")
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    x, y = dataset.test[:40].load_tensors()
    namespace = {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters(), 1e-2),
        "loader": DataLoader(TensorDataset(*dataset.train.load_tensors()), 128),
        "epochs": 2,
        "x": x,
        "y": y,
        "x_test": x,
        "y_test": y,
    }
    for block in read_code_blocks(page):
        exec(block, namespace)
    if page.name == "README.md":
        assert namespace["curriculum"].state_dict()["step"] == 2 * len(namespace["loader"])
        assert (model(x).argmax(1) == y).float().mean() > 0.5


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    ("name", "path"),
    {
        "format_api": "docs/api.md",
        "format_options": "docs/options.md",
        "format_stub": "adapters_lib/__init__.pyi",
    }.items(),
)
def test_the_reference_is_current(name, path):
    expected = runpy.run_path(str(ROOT / "docs/reference.py"))[name]()
    assert (ROOT / path).read_text(encoding="utf-8") == expected, "Run make docs."


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
@pytest.mark.slow
def test_each_example_trains_a_robust_model(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(example))
    result = names["result"]
    assert names["curriculum"].state_dict()["step"] >= 100
    assert names["curriculum"].last.eps == result.threat.eps
    assert result.robust_accuracy > 0.55
    assert result.warnings == ()


@pytest.mark.download
@pytest.mark.parametrize(
    "example", sorted(ROOT.glob("examples/pretrained/*.py")), ids=lambda p: p.name
)
def test_each_pretrained_example_attacks_its_model(example):
    names = runpy.run_path(str(example))
    result = names["result"]
    assert (names["predictions"] != names["labels"]).all()
    assert (result.clean_accuracy, result.robust_accuracy, result.warnings) == (1, 0, ())


@pytest.mark.download
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/tasks/*.py")), ids=lambda p: p.name)
def test_each_task_example_improves_its_score_under_attack(example, tmp_path, monkeypatch):
    """On the first blocks of DETR and wav2vec2, because the whole models take minutes."""
    load_model = transformers.PreTrainedModel.from_pretrained.__func__
    load_truncated = classmethod(lambda *a, **k: truncate_layers(load_model(*a, **k)))
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", load_truncated)
    monkeypatch.chdir(tmp_path)
    with tiny.shorten_evaluations(step_count=5):
        names = runpy.run_path(str(example))
    before, after = names["before"], names["after"]
    sign = 1 if names["task"].higher_is_better else -1
    assert sign * before.robust_score < sign * before.clean_score
    assert sign * before.robust_score < sign * after.robust_score


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "adapters_lib", "clip", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert "--micro-batch" in process.stdout
    assert not re.search(r"\| +(torch|numpy)\n", process.stderr)


@pytest.mark.slow
def test_importing_dac_skips_slow_imports():
    heavy = {"matplotlib", "pyautoattack", "pydantic", "rich", "scipy", "sklearn", "torchattacks"}
    program = "import sys, dac; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT).split()
    assert "dac.curriculum" in loaded
    assert heavy.isdisjoint(loaded)
