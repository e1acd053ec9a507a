"""Plain PyTorch with autocast, gradient accumulation and TensorBoard."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.tensorboard import SummaryWriter

import dac

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
digits = load_digits()
images = torch.tensor(digits.data / 16, dtype=torch.float32, device=device)
labels = torch.tensor(digits.target, device=device)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
step_count, micro_batch_count = 200, 2
curriculum = dac.Curriculum(dac.PGD(model, eps=0.1))

with SummaryWriter() as writer:
    for step in range(step_count):
        for rows in torch.randint(1400, (micro_batch_count, 32)):
            x, y = images[rows], labels[rows]
            with torch.autocast(device, torch.bfloat16):  # the perturbation stays in float32
                loss = cross_entropy(model(curriculum(x, y)), y) / micro_batch_count
            loss.backward()  # the attack leaves accumulated gradients alone
        optimizer.step()
        optimizer.zero_grad()
        curriculum.step()  # once per optimiser step, not once per micro-batch
        for name, value in curriculum.last.summary().items():
            writer.add_scalar(f"curriculum/{name}", value, step)

result = dac.evaluate(model, images[-100:], labels[-100:], eps=0.1)
print(result)
