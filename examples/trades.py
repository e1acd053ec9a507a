"""TRADES under the curriculum, with a robustness curve."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import dac

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
curriculum = dac.Curriculum(dac.PGD(model, eps=0.1))

for rows in torch.randint(1400, (200, 64)):
    x, y = images[rows], labels[rows]
    clean = model(x)
    # Cross-entropy against the clean prediction has the gradient of TRADES' KL term.
    adversarial = model(curriculum(x, clean.softmax(1)))
    optimizer.zero_grad()
    dac.objectives.trades(clean, adversarial, y).backward()
    optimizer.step()
    curriculum.step()

result = dac.evaluate(model, images[-100:], labels[-100:], eps=0.1)
print(result)
print(dac.robustness_curve(model, images[-100:], labels[-100:], eps=[0.1, 0.2, 0.3]))
