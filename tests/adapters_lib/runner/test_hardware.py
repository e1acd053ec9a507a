from types import SimpleNamespace

import pytest
import torch

import adapters_lib
from adapters_lib.clip_lora.classifier import ClipClassifier
from adapters_lib.runner.hardware import ExecutionContext, context
from adapters_lib.runner.hardware.precision import disable_tf32
from adapters_lib.runner.options import HardwareOptions
from tests.processes import run_python


@pytest.mark.parametrize(
    ("launcher", "precision", "expected_bf16"),
    [
        ("bf16", "auto", True),
        ("no", "auto", False),
        ("bf16", "fp32", False),
        ("fp16", "bf16", True),
    ],
)
def test_auto_precision_follows_accelerate(monkeypatch, launcher, precision, expected_bf16):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    assert ExecutionContext.from_options(HardwareOptions(precision=precision)).bf16 == expected_bf16


def test_accelerate_fp16_is_rejected_with_the_remedy(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    with pytest.raises(ValueError, match="Use --mixed_precision bf16"):
        ExecutionContext.from_options(HardwareOptions())


@pytest.mark.parametrize(
    ("device_type", "process_count", "expected"), [("cuda", 4, "cuda:3"), ("mps", 1, "mps")]
)
def test_auto_allocates_only_on_its_own_device(monkeypatch, device_type, process_count, expected):
    opened = []
    state = SimpleNamespace(process_index=3, num_processes=4, device=torch.device("cuda:3"))

    def record_allocation(size, device):
        opened.append(device)
        return SimpleNamespace(device=torch.device(device))

    monkeypatch.setenv("WORLD_SIZE", str(process_count))
    monkeypatch.setattr(context, "init_process_group", lambda use_cpu: state)
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda **_: torch.device(device_type)
    )
    monkeypatch.setattr(torch, "zeros", record_allocation)
    device = ExecutionContext.from_options(HardwareOptions(precision="fp32")).device
    assert (opened, str(device)) == ([expected], expected)


@pytest.fixture
def _enable_tf32():
    with disable_tf32():  # restores the flags
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        yield


@pytest.mark.usefixtures("_enable_tf32")
@pytest.mark.parametrize("command", ["train", "evaluate", "predict"])
@pytest.mark.usefixtures("short_evaluations")
def test_fp32_disables_tf32_during_the_call(clip_options, clip_run, tmp_path, monkeypatch, command):
    def get_flags():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    def record_flags(model, features):
        observed.add(get_flags())
        return compute_logits(model, features)

    observed, compute_logits = set(), ClipClassifier.compute_logits
    monkeypatch.setattr(ClipClassifier, "compute_logits", record_flags)
    if command == "train":
        adapters_lib.train_clip(**clip_options | {"steps": 1}, out=tmp_path)
    elif command == "evaluate":
        adapters_lib.evaluate(clip_run, precision="fp32", suite="pgd20", samples=1)
    else:
        adapters_lib.predict(clip_run, clip_options["data"] / "test")
    assert (observed, get_flags()) == ({(False, False)}, (True, True))


@pytest.mark.slow
def test_disable_tf32_restores_fp32_precision_settings():
    """A subprocess, because these settings make torch's `allow_tf32` unreadable."""
    program = """
import torch
from adapters_lib.runner.hardware.precision import disable_tf32

backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
for backend, value in zip(backends, ("tf32", "tf32", "ieee")):
    backend.fp32_precision = value
with disable_tf32():
    print(*(backend.fp32_precision for backend in backends), torch.backends.cudnn.allow_tf32)
print(*(backend.fp32_precision for backend in backends))
"""
    output = run_python("-c", program)
    assert output.splitlines() == ["ieee ieee ieee False", "tf32 tf32 ieee"]
