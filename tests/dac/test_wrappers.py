import json
from pathlib import Path

import pytest
import torch
import torchattacks
from torch._dynamo.testing import CompileCounter

import dac
from tests.helpers import get_padded_size, record_batch_sizes
from tests.processes import run_two_ranks


@pytest.mark.slow
def test_two_processes_with_unequal_passes_end_with_equal_weights(tmp_path):
    run_two_ranks(Path(__file__).with_name("ddp_loop.py"), tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert all(a < b for a, b in zip(first.pop("passes"), second.pop("passes"), strict=True))
    assert first == second
    eps_state, rule_state = first["adaptive_state"]
    assert (eps_state["signal_drop"] > 0, len(rule_state["gains"])) == (True, 10)
    shared, unsharded, single = first["counts"]
    assert shared == unsharded
    assert (shared[0], single[0]) == (41, 1)
    assert 0 < shared[2] < shared[1]


@pytest.mark.slow
def test_fsdp2_on_two_processes_equals_one_unsharded_process(tmp_path):
    output = run_two_ranks(Path(__file__).with_name("fsdp_loop.py"), tmp_path)
    assert output.count("All assertions passed.") == 2


@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("make", [dac.PGD, torchattacks.PGD])
@pytest.mark.slow
def test_compiled_model_is_not_recompiled_as_the_batch_shrinks(model, xy, make, in_place, dynamic):
    def attack(network):
        def stop_first_row(batch):
            return (torch.arange(len(batch), device=batch.x.device) > 0).float()

        torch.manual_seed(0)
        return dac.Curriculum(make(network), 9, criterion=stop_first_row)(*xy)

    with record_batch_sizes(model) as sizes:
        expected = attack(model)
    torch.compiler.reset()
    options = {"backend": (counter := CompileCounter()), "dynamic": dynamic}
    compiled = (model.compile(**options) or model) if in_place else torch.compile(model, **options)
    torch.testing.assert_close(attack(compiled), expected)
    assert set(sizes) >= {get_padded_size(row_count, 16) for row_count in range(8, 17)}
    assert counter.frame_count <= 2  # torch picks another convolution under 16 rows


def test_compiled_training_step_excludes_attack_from_graph(model, xy):
    curriculum, counter = dac.Curriculum(dac.PGD(model), 6), CompileCounter()
    torch.compiler.reset()
    step = torch.compile(lambda x, y: model(curriculum(x, y)).sum(), backend=counter)
    passes = []
    for _ in range(6):
        step(*xy).backward()
        passes.append(curriculum.last.passes)
        curriculum.step()
    assert counter.frame_count == 1
    assert passes[0] >= 2 * len(xy[0])  # a scored call
    assert min(passes) >= len(xy[0])
