"""Replayed steps give the eager ones' results. Without a GPU there is nothing to compare."""

import pytest
import torch
from safetensors.torch import load_file

import adapters_lib
from tests.adapters_lib import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA graphs")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("classifier", {"model": tiny.build_cnn}),
        ("classifier", {"model": tiny.build_cnn, "objective": "trades", "micro_batch": 4}),
        ("clip", {"dropout": 0.2, "average": 0.2, "awp": 0.01}),
        ("d3", {"adapters": ("ca-ce", "ra-ce", "ra-rce"), "attacks": (), "warm_start": 1}),
    ],
)
@pytest.mark.filterwarnings("ignore:After 24 steps")
def test_replayed_and_resumed_run_matches_eager_run(
    request, tmp_path, monkeypatch, kind, changes, precision
):
    options = request.getfixturevalue(f"{kind}_options") | changes
    options |= {"steps": 24, "precision": precision, "test_samples": 1}
    train, replay, graphs = getattr(adapters_lib, f"train_{kind}"), torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: graphs.append(id(g)) or replay(g))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # deterministic
        train(**options, replay=False, out=tmp_path / "eager")
        assert not graphs
        with tiny.interrupt_after_step(8):
            train(**options, replay=True, out=tmp_path / "replayed")
        train(**options, replay=True, out=tmp_path / "replayed")
    assert len(set(graphs)) >= 2
    weights = (
        {path.name: load_file(path) for path in (tmp_path / name).glob("*.safetensors")}
        for name in ("replayed", "eager")
    )
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)
