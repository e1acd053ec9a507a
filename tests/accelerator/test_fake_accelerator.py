import copy

import pytest
import torch
from torch import nn

import dac
from tests.fake_accelerator import record_activity


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.ones(4)[x > 0],
        lambda x: x.uniform_(generator=torch.Generator()),
    ],
)
def test_mixed_devices_raise(device, operation):
    with pytest.raises(RuntimeError, match=r"same device|CPU generator"):
        operation(torch.ones(4, device=device))


def test_float64_raises_only_when_disallowed(device):
    x = torch.ones(4, device=device)
    with record_activity(allow_float64=False), pytest.raises(TypeError, match="float64"):
        x.double()
    assert x.double().dtype == torch.float64


@pytest.mark.parametrize(
    ("operation", "expected_count"),
    [
        (lambda x: (x * torch.tensor(2.0)).sum(), 0),
        (lambda x: x.__setitem__(x > 0, 0), 0),
        (lambda x: torch.ones(4).to(x.device, non_blocking=True), 0),
        (lambda x: torch.ones(4).to(x.device), 1),
        (lambda x: torch.tensor([1.0], device=x.device), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[[0, 1]], 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.tolist(), 1),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_syncs_are_counted(device, operation, expected_count, inference):
    with torch.inference_mode(inference):
        x = torch.ones(4, device=device)
        with record_activity() as activity:
            operation(x)
    assert activity.sync_count == expected_count


def test_non_blocking_copy_is_invalid_until_the_event_wait(device):
    with record_activity() as activity:
        values = torch.ones(2, device=device).to("cpu", non_blocking=True)
        event = torch.Event(device)
        event.record(torch.accelerator.current_stream(device))
        assert values.isnan().all()
        event.synchronize()
    assert (values.tolist(), activity.sync_count, activity.event_wait_count) == ([1, 1], 0, 1)


def test_device_rng_is_separate_from_cpu_rng(device):
    cpu_state = torch.get_rng_state()
    first, second = torch.rand(4, device=device), torch.rand(4, device=device)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_attack_matches_cpu_and_records_convolutions(device):
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))
    x, y = torch.rand(5, 3, 4, 4), torch.arange(5) % 3
    expected = dac.PGD(model, steps=2, random_start=False)(x, y)
    attack = dac.PGD(copy.deepcopy(model).to(device), steps=2, random_start=False)
    with record_activity(allow_float64=False) as activity:
        outputs = [attack(x.to(device), y.to(device)).cpu() for _ in range(3)]
    torch.testing.assert_close(outputs, [expected] * 3)
    assert activity.convolution_batch_sizes == {5: 6}
