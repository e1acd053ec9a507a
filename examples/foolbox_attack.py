"""Put any function of (x, y, level) under the curriculum: here, a foolbox attack."""

import foolbox
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import dac

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
EPS, STEPS = 0.5, 150


def run_l2_pgd(x: Tensor, y: Tensor, level: int) -> Tensor:
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=x.device)
    descent = foolbox.attacks.L2PGD(rel_stepsize=0.5, steps=level)
    adversarial: Tensor = descent(wrapped, x, y, epsilons=EPS)[1]
    return adversarial


attack = dac.Rerun(run_l2_pgd, model, levels=20, threat=dac.Threat(EPS, "l2"))
curriculum = dac.Curriculum(attack)
print(curriculum)

optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for rows in torch.randint(1400, (STEPS, 64)):
    adversarial = curriculum(images[rows], labels[rows])
    optimizer.zero_grad()
    dac.objectives.adversarial_ce(model(adversarial), labels[rows]).backward()
    optimizer.step()
    curriculum.step()

result = dac.evaluate(model, images[-100:], labels[-100:], eps=EPS, norm="l2")
print(result)
