"""The unscored attack: one pure function, which shares its step with the scored loop."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import dac
from dac._functional.pgd import run_pgd
from dac.rules import AttackConfig, StoppingPolicy

NORMS = pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.3), ("l1", 2.0)])


class NeverStops(StoppingPolicy):
    def select_stopped(self, batch, level):
        return None


@NORMS
def test_unscored_call_equals_the_scored_loop(model, xy, norm, eps):
    results = []
    for policy in StoppingPolicy(AttackConfig(4)), NeverStops(AttackConfig(4, range(1, 4))):
        torch.manual_seed(0)
        results.append(dac.run_attack(dac.PGD(model, eps, norm=norm), *xy, policy))
    assert torch.equal(results[0][0], results[1][0])
    assert results[0][1].passes == results[1][1].passes == 4 * 16


@pytest.mark.slow
@NORMS
def test_pure_function_compiles_to_one_graph_for_every_eps(model, xy, norm, eps):
    (x, y), counter = xy, CompileCounterWithBackend("eager")
    torch.compiler.reset()
    compiled = torch.compile(run_pgd, fullgraph=True, backend=counter)
    constants = model, dac.losses.cross_entropy, dac.Threat(eps, norm), x.dtype, x, y, None
    for radius in eps, eps / 2, eps / 3:
        expected = dac.PGD(model, radius, steps=2, norm=norm, random_start=False)(x, y)
        radius = x.new_tensor(radius)
        with dac.frozen(model):
            actual, _ = compiled(*constants, radius, 0 * x, [2 * radius, radius.clone()])
        torch.testing.assert_close(actual, expected)
    assert counter.frame_count == 1
