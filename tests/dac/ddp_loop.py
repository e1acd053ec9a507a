"""A user's own loop, for two processes. `test_wrappers.py` starts it and reads what it writes."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import torchattacks
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dac

distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.manual_seed(0)
x, y = torch.rand(41, 1, 4, 4), torch.arange(41) % 3
inner = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
model = nn.parallel.DistributedDataParallel(inner)
optimizer = torch.optim.SGD(model.parameters(), 0.2)


def run_custom_attack(x, y, steps):
    for _ in range(steps):
        x = x.detach().requires_grad_()
        x = x + 0.01 * torch.autograd.grad(nn.functional.cross_entropy(model(x), y), x)[0].sign()
    return x


attacks = [
    dac.PGD(model, 0.05),
    dac.PGD(nn.Sequential(nn.Identity(), model), 0.05),
    torchattacks.PGD(model, 0.05),
    torchattacks.CW(model, steps=10),
    dac.Rerun(run_custom_attack, model, levels=8, threat=dac.Threat(0.05)),
]
passes = []
for attack in attacks:
    # One process stops at once, and the other never does.
    curriculum = dac.Curriculum(
        attack, 2, criterion=lambda batch: torch.full((len(batch),), 9.0 * rank)
    )
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(curriculum(x[rank::2], y[rank::2])), y[rank::2]
        ).backward()
        optimizer.step()
        curriculum.step()
        passes.append(curriculum.last.summary()["passes"])

# The processes see different data, and must still agree on eps and on the number of steps.
adaptive = dac.Curriculum(dac.PGD(model, 0.3))
for _ in range(6):
    adaptive(x[rank::2], y[rank::2] if rank else inner.eval()(x[::2]).argmax(1))
    adaptive.step()

for buffer in inner.buffers():
    distributed.broadcast(buffer, 0)
dataset = TensorDataset(x, y)
shared = dac.evaluate(model, dataset, eps=0.02, batch_size=4, sharded=True)
unsharded = dac.evaluate(inner, x, y, eps=0.02)
single = dac.evaluate(model, x[:1], y[:1], eps=0.02, sharded=True)
for shard in (DataLoader(dataset, sampler=DistributedSampler(dataset)), [(x[rank::2], y[rank::2])]):
    with pytest.raises(ValueError, match="every process all the data"):
        dac.evaluate(model, shard, eps=0.02, sharded=True)

actual = {
    "passes": passes,
    "weights": [parameter.tolist() for parameter in inner.parameters()],
    "state": curriculum.state_dict(),
    "adaptive_state": [adaptive.state_dict()[key] for key in ("eps", "rule")],
    "counts": [
        (result.samples, result.correct, result.robust) for result in (shared, unsharded, single)
    ],
}
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(actual))
distributed.barrier()
os._exit(0)  # DDP keeps gloo's threads alive, and they can abort an ordinary exit
