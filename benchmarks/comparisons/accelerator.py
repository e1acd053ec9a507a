"""Attack and training speed beside torchattacks', on stock models with random weights."""

from collections.abc import Callable
from functools import partial

import torch
import torchattacks
from torch import nn
lazy import timm

import dac
from adapters_lib.runner.training import Attack
from benchmarks.harness import measurement
from benchmarks.harness.benchmark import Benchmark, Table

_EPS = 8 / 255
_CLASS_COUNT = 10


class AcceleratorSpeed(Benchmark):
    """For a GPU. It needs no data or weights, and takes a few minutes."""

    models: tuple[tuple[str, int, int], ...] = (
        ("resnet18", 128, 32),
        ("resnet50", 64, 224),
        ("vit_base_patch32_224", 64, 224),
    )
    """Each is a timm name, a batch size and an image size."""
    attack_steps: tuple[int, ...] = (1, 10)
    calls: int = 16
    """Consecutive calls in each timing: one interval between measurements of eps."""
    replay: bool = True
    """dac's attacks replay CUDA graphs."""

    def run(self) -> Table:
        rows = [row for setting in self.models for row in self._measure_model(*setting)]
        headings = ["Model", "Work", "torchattacks", "dac", "Speed-up"]
        caption = (
            f"Milliseconds per call; random weights; {self.context}. Training is PGD-10 against "
            "the default rule held to one step, as where one step suffices."
        ) + " dac's attacks are replayed." * self.replay
        return Table(headings, rows, caption)

    def _measure_model(self, name: str, batch_size: int, image_size: int) -> list[list[str]]:
        device = self.context.device
        model = timm.create_model(name, num_classes=_CLASS_COUNT).to(device)
        x = torch.rand(batch_size, 3, image_size, image_size, device=device)
        y = torch.randint(_CLASS_COUNT, (batch_size,), device=device)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        build_pgd = partial(dac.PGD, model, _EPS, replay=self.replay)

        def run_attack(attack: Attack) -> torch.Tensor:
            with self.context.autocast():
                return attack(x, y)

        def run_training_step(attack: Attack) -> None:
            adversarial = run_attack(attack)
            with self.context.autocast():
                loss = nn.functional.cross_entropy(model(adversarial), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if isinstance(attack, dac.Curriculum):
                attack.step()

        rows = []
        for steps in self.attack_steps:
            attacks = torchattacks.PGD(model, _EPS, steps=steps), build_pgd(steps=steps)
            rows.append([name, f"PGD-{steps}", *self._compare(run_attack, *attacks)])
        # Random labels say nothing about how many steps suffice, so the count is fixed.
        curriculum = dac.Curriculum(build_pgd(steps=1))
        cells = self._compare(run_training_step, torchattacks.PGD(model, _EPS), curriculum)
        return [*rows, [name, "Training step", *cells]]

    def _compare(self, run: Callable[[Attack], object], peer: Attack, own: Attack) -> list[str]:
        def repeat(attack: Attack) -> None:
            for _ in range(self.calls):
                run(attack)

        calls = {"peer": partial(repeat, peer), "dac": partial(repeat, own)}
        peer_seconds, own_seconds = measurement.time_interleaved(calls, 0).values()
        cells = [f"{1000 * seconds / self.calls:.1f}" for seconds in (peer_seconds, own_seconds)]
        return [*cells, f"{peer_seconds / own_seconds:.2f}x"]
