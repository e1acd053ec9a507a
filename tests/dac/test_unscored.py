"""The unscored attack: one pure function, which shares its step with the scored loop."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import dac
from dac._functional.model_call import ModelCall
from dac._functional.pgd import run_pgd
from dac._torch_utils.inputs import InputStructure

NORMS = pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.3), ("l1", 2.0)])


@NORMS
def test_unscored_call_equals_the_attack_loop(model, xy, norm, eps):
    attack = dac.PGD(model, eps, steps=4, norm=norm)
    attack(*xy)  # a classifier's first call takes the loop, as `run_attack` always does
    torch.manual_seed(0)
    expected, _ = dac.run_attack(attack, *xy)
    torch.manual_seed(0)
    assert torch.equal(attack(*xy), expected)


@pytest.mark.parametrize("loss", [dac.losses.cross_entropy, dac.losses.margin])
def test_unscored_call_reports_invalid_labels(model, xy, loss):
    attack = dac.PGD(model.cpu(), loss=loss)
    x, y = (tensor.cpu() for tensor in xy)
    attack(x, y)
    with pytest.raises(ValueError, match="Number them from 0 to 4"):
        attack(x, y + 5)


@pytest.mark.slow
@NORMS
def test_pure_function_compiles_to_one_graph_for_every_eps(model, xy, norm, eps):
    (x, y), counter = xy, CompileCounterWithBackend("eager")
    torch.compiler.reset()
    compiled = torch.compile(run_pgd, fullgraph=True, backend=counter)
    call, threat = ModelCall(model, dac.tasks.Classification()), dac.Threat(eps, norm)
    constants = call, dac.losses.cross_entropy, threat, x.dtype, InputStructure(), x, y, None
    for radius in eps, eps / 2, eps / 3:
        expected = dac.PGD(model, radius, steps=2, norm=norm, random_start=False)(x, y)
        radius = x.new_tensor(radius)
        with dac.frozen(model):
            actual, *_ = compiled(*constants, radius, 0 * x, [2 * radius, radius.clone()])
        torch.testing.assert_close(actual, expected)
    assert counter.frame_count == 1
