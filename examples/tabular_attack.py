"""A resumable attack of your own, on a table of measurements instead of images."""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_breast_cancer
from torch import nn

import dac


@dataclass
class MomentumAttack:
    """Shifts each measurement by up to a fifth of its standard deviation."""

    model: nn.Module
    threat: dac.Threat
    loss: dac.losses.Loss = dac.losses.margin
    levels: int = 10

    def advance(self, batch: dac.Batch, level: int) -> dac.Batch:
        velocity = batch.gradient + 0.5 * batch.state.get("velocity", 0)
        return batch.moved(batch.x + batch.eps / level * velocity.sign(), velocity=velocity)


torch.manual_seed(0)
table = load_breast_cancer()
order = torch.randperm(len(table.target))
features, labels = torch.tensor(table.data).float()[order], torch.tensor(table.target)[order]
features = (features - features[:400].mean(0)) / features[:400].std(0)
x, y = features[:400], labels[:400]

model = nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
curriculum = dac.Curriculum(MomentumAttack(model, dac.Threat(0.2, bounds=None)))
for _ in range(100):
    loss = dac.objectives.adversarial_ce(model(curriculum(x, y)), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    curriculum.step()

result = dac.evaluate(model, features[400:], labels[400:], eps=0.2, bounds=None)
print(result)
