import json
import sys

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import adapters_lib
from tests.adapters_lib import tiny
from tests.processes import find_free_port, run_python, run_two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_evaluations")]

SHORT_COMMAND = """
from adapters_lib.cli import main
from tests.adapters_lib import tiny

with tiny.register_small_resnet(), tiny.shorten_evaluations():
    main()
"""


def test_two_process_clip_training_matches_one_process(clip_options, tmp_path):
    # Augmentation is seeded per image, so without an attack the split of the batch cannot matter.
    options = clip_options | {"method": "clean", "batch_size": 5, "steps": 6}
    del options["beta"]
    arguments = tiny.to_flags(options | {"out": tmp_path / "two", "log_with": "tensorboard"})
    output = run_two_ranks("-m", "adapters_lib", "clip", "train", *arguments, "--json")
    one = adapters_lib.train_clip(**options, device="cpu", out=tmp_path / "one")
    adapters = (load_file(tmp_path / name / "adapter.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(*adapters, atol=1e-3, rtol=0)
    metrics = json.loads(output)
    assert metrics["machine"].startswith("2 x")
    for key in ("samples", "correct"):
        assert metrics["evaluation"][key] == one.metrics["evaluation"][key]
    events = EventAccumulator(str(tmp_path / "two/logs/dac")).Reload()
    logged = events.Scalars("clean/loss")
    assert max(event.value for event in events.Scalars("clean/lr")) == pytest.approx(0.02, rel=0.1)
    (final,) = events.Scalars("test/robust_accuracy")
    assert final.value == pytest.approx(metrics["evaluation"]["robust_accuracy"])
    losses = [record["loss"] for record in one.history["clean"]]
    assert [event.value for event in logged] == pytest.approx(losses, rel=1e-2)


def test_one_process_run_resumes_on_two_processes(clip_options, tmp_path):
    options = clip_options | {"method": "clean", "steps": 6, "device": "cpu"}
    del options["beta"]
    with tiny.interrupt_after_step(3):
        adapters_lib.train_clip(**options, out=tmp_path / "resumed")
    arguments = tiny.to_flags(options | {"out": tmp_path / "resumed"})
    output = run_two_ranks("-c", SHORT_COMMAND, "clip", "train", *arguments, "--json")
    assert json.loads(output)["machine"].startswith("2 x")
    adapters_lib.train_clip(**options, out=tmp_path / "one")
    adapters = (load_file(tmp_path / name / "adapter.safetensors") for name in ("one", "resumed"))
    torch.testing.assert_close(*adapters, atol=1e-3, rtol=0)


def test_two_process_d3_training_and_evaluation(small_d3_options, tmp_path):
    options = small_d3_options | {
        "adapters": ("ca-ce", "ra-rce"),
        "attack_steps": 6,
        "test_samples": 3,
    }
    arguments = tiny.to_flags(options | {"out": tmp_path, "steps": 5})
    result = json.loads(run_two_ranks("-c", SHORT_COMMAND, "d3", "train", *arguments, "--json"))
    settings = {"attacks": (), "samples": 3, "suite": "pgd20", "precision": "fp32"}
    single_process = adapters_lib.evaluate(tmp_path, device="cpu", **settings)
    assert (result["calibration"]["images"], result["evaluation"]["clean_samples"]) == (12, 12)
    # One process loads rank 0's weights, so any divergence on rank 1 would change the scores.
    scores = result["evaluation"]["detection"]["scores"]
    assert scores == pytest.approx(single_process["detection"]["scores"], abs=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_accelerate_launch_forms_a_process_group_and_no_gloo_thread_remains_at_exit(tmp_path):
    """The launcher starts new interpreters through torchrun, so nothing is imported in advance."""
    script = """
import atexit, pathlib, torch
from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.options import HardwareOptions

def print_has_gloo_thread():
    names = (path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm"))
    if context.is_main_process:
        print(any("gloo" in name for name in names))

atexit.register(print_has_gloo_thread)
context = ExecutionContext.from_options(HardwareOptions(precision="fp32"))
torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))]).step()
ranks = context.all_gather(context.rank)
if context.is_main_process:
    print(*ranks)
print_has_gloo_thread()
"""
    (tmp_path / "job.py").write_text(script)
    flags = "--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port"
    arguments = *flags.split(), find_free_port(), tmp_path / "job.py"
    output = run_python("-m", "accelerate.commands.launch", *arguments)
    assert output.splitlines() == ["0 1", "True", "False"]
