import random

import pytest
import torch

from dac.replay import Replay
from tests.helpers import DEVICE

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA graphs")


def test_replay_matches_eager_calls_and_updates_state_once_per_call():
    total = torch.zeros((), device=DEVICE)

    def compute_power(inputs, exponent):
        total.add_(1)
        return {"power": inputs["x"] ** exponent + torch.rand_like(inputs["x"])}

    replay = Replay(compute_power)
    calls = [({"x": torch.rand(n, device=DEVICE)}, k) for n in (2, 3) for k in (2, 3) * 5]
    torch.manual_seed(1)
    actual = [replay(*call) for call in calls]
    assert total == len(calls)
    torch.manual_seed(1)
    torch.testing.assert_close(actual, [compute_power(*call) for call in calls], atol=0, rtol=0)
    assert replay.graph_count == (4 if total.is_cuda else 0)


@requires_cuda
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0.5].sum(),
        lambda x: x * random.random(),
        lambda x: x * torch.rand(()),
    ],
)
def test_function_that_depends_on_the_host_is_not_captured(function):
    replay = Replay(function)
    results = [replay(torch.rand(64, device=DEVICE)).sum().item() for _ in range(5)]
    assert (replay.graph_count, len(set(results))) == (0, 5)
