"""Speed at equal work, on random weights: one attack, one CLIP step and D3 inference."""

from collections.abc import Callable
from functools import partial
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

import dac
from adapters_lib.clip_lora.training import ClipMethod
from adapters_lib.d3.config import AdapterName
from adapters_lib.runner.data import ImageArray, Split
from adapters_lib.runner.training import Attack, TrainingConfig, build_small_cnn, train
from benchmarks.harness import measurement, models
from benchmarks.harness.benchmark import Benchmark, Table

# Lazy, so that ART and foolbox do not count towards D3's peak memory.
lazy from benchmarks.baselines import peers, scripts

_EPS = 8 / 255
_PEERS = ("torchattacks", "foolbox", "ART")
_STOCK = "torchattacks, stock model"
ADAPTER_SUBSETS: list[tuple[AdapterName, ...]] = [
    ("ca-rce",),
    ("ca-ce", "ca-rce", "ra-rce"),
    ("ca-ce", "ca-rce", "ra-ce", "ra-rce"),
]


class AttackSpeed(Benchmark):
    """One full-strength PGD-10 by each package, and by torchattacks on a model of stock layers."""

    cnn: tuple[int, ...] = (1, 16, 256)
    d3: tuple[int, ...] = (1, 16, 256)
    clip: tuple[int, ...] = (1, 16)
    depth: int = 12
    """The number of CLIP's blocks."""
    seconds: float = 3.0
    """The minimum duration of each comparison."""

    def run(self) -> Table:
        cnn = partial(build_small_cnn, 3, len(models.CLASSES))
        clip = partial(models.build_adapted_clip, self.depth)
        script = partial(scripts.build_scripted_clip, self.depth, self.context)
        rows = [
            *(self._measure_row("Small CNN", size, 32, cnn()) for size in self.cnn),
            *(
                self._measure_row(
                    "D3 adapter", size, 32, models.build_d3_adapter(), scripts.build_plain_adapter()
                )
                for size in self.d3
            ),
            *(self._measure_row("CLIP ViT-B/32", n, 224, clip(), script()) for n in self.clip),
        ]
        headings = ["Model", "Batch", "dac", *_PEERS, "Speed-up on the best", _STOCK, "Speed-up"]
        return Table(headings, rows, f"Milliseconds; random weights; {self.context}.")

    def _measure_row(
        self,
        name: str,
        batch_size: int,
        image_size: int,
        model: nn.Module,
        stock_model: nn.Module | None = None,
    ) -> list[str]:
        device = self.context.device
        x = torch.rand(batch_size, 3, image_size, image_size, device=device)
        y = torch.randint(len(models.CLASSES), (batch_size,), device=device)
        attacks = {
            "dac": dac.PGD(model.to(device), _EPS, alpha=_EPS / 4),
            "torchattacks": peers.build_torchattacks_pgd(model, _EPS),
            "foolbox": peers.build_foolbox_pgd(model, _EPS),
            "ART": peers.build_art_pgd(model, _EPS, x),
        }
        if stock_model is not None:
            attacks[_STOCK] = peers.build_torchattacks_pgd(stock_model.to(device).train(), _EPS)
        calls = {key: partial(self.context.autocast()(a), x, y) for key, a in attacks.items()}
        times = measurement.time_interleaved(calls, self.seconds)

        def format_cells(*keys: str) -> list[str]:
            speed_up = min(times[key] for key in keys) / times["dac"]
            return [*(f"{1000 * times[key]:,.1f}" for key in keys), f"{speed_up:.2f}x"]

        stock_cells = format_cells(_STOCK) if _STOCK in times else ["", ""]
        return [
            name,
            str(batch_size),
            *format_cells("dac")[:1],
            *format_cells(*_PEERS),
            *stock_cells,
        ]


class ClipStepSpeed(Benchmark):
    """A step of the CLIP recipe, against the same from open_clip, loralib and torchattacks."""

    attack_steps: tuple[int, ...] = (1, 2)
    batch_size: int = 16
    depth: int = 12
    """The number of CLIP's blocks."""

    def run(self) -> Table:
        device, eps, rows = self.context.device, cast(float, models.CLIP_DEFAULTS.eps), []
        script = scripts.build_scripted_clip(self.depth, self.context).to(device)
        recipe = models.build_adapted_clip(self.depth).to(device)
        for steps in self.attack_steps:
            script_attack = peers.build_torchattacks_pgd(script, eps, steps)
            calls = {
                "script": partial(self._run_step, script, script_attack),
                "dac": partial(self._run_step, recipe, dac.PGD(recipe, eps, steps=steps)),
            }
            baseline, seconds = measurement.time_interleaved(calls, 0).values()
            speed_up = f"{baseline / seconds:.2f}x"
            rows.append([str(steps), f"{baseline:.2f}", f"{seconds:.2f}", speed_up])
        caption = f"Seconds per step of {self.batch_size} images; random weights; {self.context}."
        return Table(["Attack steps", "Script", "dac", "Speed-up"], rows, caption)

    def _run_step(self, model: nn.Module, attack: Attack) -> None:
        size, method = self.batch_size, ClipMethod(model, attack, config=models.CLIP_DEFAULTS)
        images = np.random.default_rng(0).integers(256, size=(size, 3, 224, 224), dtype=np.uint8)
        split = Split.from_images(ImageArray(images, 255), torch.arange(size) % len(models.CLASSES))
        config = TrainingConfig(1, size, size, lr=1e-4, schedule="cosine")
        train(method, split, config, context=self.context)


class D3InferenceSpeed(Benchmark):
    """D3's latency and memory, against one forward pass of a stock ResNet-18 per adapter."""

    stem: Literal["imagenet", "cifar"] = "imagenet"
    batches: tuple[int, ...] = (1, 256)
    seconds: float = 3.0
    """The minimum duration of each comparison."""

    def run(self) -> Table:
        rows = [*measurement.run_in_subprocess(self.measure_rows, s) for s in ADAPTER_SUBSETS]
        headings = ["Adapters", "Batch", "Weights, MiB", "Peak MiB", "ms", "Plain, ms", "Speed-up"]
        return Table(headings, rows, f"Random weights; {self.context}.")

    @torch.no_grad()
    def measure_rows(self, names: tuple[AdapterName, ...]) -> list[list[str]]:
        device, rows = self.context.device, []
        system = models.build_d3_system(names, self.stem).to(device)
        weights_mib = sum(t.nbytes for t in (*system.parameters(), *system.buffers())) / 2**20
        batches = [torch.rand(size, 3, 32, 32, device=device) for size in self.batches]
        with self.context.autocast():
            for x in batches:  # before the plain models exist, which would raise the peak
                system.inspect(x)
                values = len(names), len(x), weights_mib, measurement.get_peak_mib()
                rows.append([f"{value:.0f}" for value in values])
            plain_models = [scripts.build_plain_adapter(self.stem).to(device) for _ in names]
            for row, x in zip(rows, batches, strict=True):
                calls: dict[str, Callable[[], object]] = {
                    "dac": partial(system.inspect, x),
                    "plain": partial(_run_models, plain_models, x),
                }
                fused, plain = measurement.time_interleaved(calls, self.seconds).values()
                row += [f"{1000 * fused:.1f}", f"{1000 * plain:.1f}", f"{plain / fused:.2f}x"]
        return rows


def _run_models(plain_models: list[nn.Module], x: Tensor) -> list[Tensor]:
    return [model(x) for model in plain_models]
