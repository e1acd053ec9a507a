"""Lightning, with attacked validation and the curriculum's state in the checkpoint."""

from typing import Any

import lightning
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import dac


class Robust(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.attack = dac.PGD(self.model, eps=0.1)
        self.curriculum = dac.Curriculum(self.attack)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch
        loss = cross_entropy(self.model(self.curriculum(x, y)), y)
        self.log_dict(self.curriculum.last.summary())
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.curriculum.step()  # this hook runs once per step, whatever the accumulation

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        x, y = batch  # under inference mode, which the attack exits by itself
        correct = self.model(self.attack(x, y)).argmax(1) == y
        self.log("robust_accuracy", correct.float().mean(), sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["curriculum"] = self.curriculum.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.curriculum.load_state_dict(checkpoint["curriculum"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
train = DataLoader(TensorDataset(images[:1200], labels[:1200]), batch_size=60, shuffle=True)
validation = DataLoader(TensorDataset(images[1200:1400], labels[1200:1400]), batch_size=200)

# Stop half way, and resume from the checkpoint with a new module.
first = lightning.Trainer(max_epochs=5, devices=1, enable_progress_bar=False)
first.fit(Robust(), train, validation)
first.save_checkpoint("half-way.ckpt")
module = Robust()
second = lightning.Trainer(max_epochs=10, devices=1, enable_progress_bar=False)
second.fit(module, train, validation, ckpt_path="half-way.ckpt")

curriculum = module.curriculum
result = dac.evaluate(module.model, images[-100:], labels[-100:], eps=0.1)
print(result)
