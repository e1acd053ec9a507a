"""Accelerate. Run it with python, torchrun or accelerate launch."""

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import dac

torch.manual_seed(0)
accelerator = Accelerator(
    cpu=not torch.cuda.is_available(), log_with="tensorboard", project_dir="."
)
accelerator.init_trackers("runs")
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
loader = DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=64, shuffle=True)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

epochs = 8
curriculum = dac.Curriculum(dac.PGD(model, eps=0.1))
accelerator.register_for_checkpointing(curriculum)  # do not prepare() it

for _ in range(epochs):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(curriculum(x, y)), y))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            curriculum.step()
            accelerator.log(curriculum.last.summary(), step=curriculum.state_dict()["step"])

# Every process passes all the test images, and attacks its share of them.
result = dac.evaluate(model, images[-100:], labels[-100:], eps=0.1, sharded=True)
accelerator.print(result)
accelerator.end_training()
