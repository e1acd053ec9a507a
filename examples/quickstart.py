"""Train a robust digit classifier in your own loop, then measure it."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import dac

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)  # in [0, 1]
labels = torch.tensor(digits.target)
loader = DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=64, shuffle=True)

model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 6 * 6, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
epochs = 10
curriculum = dac.Curriculum(dac.PGD(model, eps=0.1))

for epoch in range(epochs):
    for x, y in loader:
        loss = cross_entropy(model(curriculum(x, y)), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curriculum.step()
    if epoch % 5 == 4:
        print(f"epoch {epoch + 1}: {curriculum.last.summary()['passes']:.1f} passes per sample")

result = dac.evaluate(model, images[-100:], labels[-100:], eps=0.1)
print(result)
