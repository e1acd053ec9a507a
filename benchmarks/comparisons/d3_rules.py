"""Scores and routing rules for a D3 run, compared on its calibration images only."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import tyro
from sklearn.metrics import roc_auc_score

from adapters_lib.d3 import calibration, serialization
from adapters_lib.d3.config import D3Config
from adapters_lib.d3.evaluation import attacks
from adapters_lib.d3.model.system import D3
from adapters_lib.runner import data, storage, training
from benchmarks.harness.benchmark import Benchmark, Table

_VARIANTS: dict[str, dict[str, Any]] = {
    "paper, equal JSD": {"rule": "paper", "divergences": ("jsd",), "fusion": "equal"},
    "paper, equal sKL": {"rule": "paper", "divergences": ("skl",), "fusion": "equal"},
    "guarded": {"rule": "guarded"},
    "margin, cost 10": {"rule": "margin", "safety_cost": 10},
    "margin, cost 5": {"rule": "margin", "safety_cost": 5},
    "margin, cost 2": {"rule": "margin", "safety_cost": 2},
    "robust": {"rule": "robust"},
}
_ATTACKS = ("routing", "consensus", "selective")


class D3RuleComparison(Benchmark):
    """Calibrates each rule on half of a run's calibration images, and attacks the other half."""

    run_directory: tyro.conf.Positional[Path]
    samples: int = 100
    """The number of images to attack."""

    @torch.no_grad()
    def run(self) -> Table:
        run, rows = storage.Run.open(self.run_directory), []
        config = D3Config.parse(run.manifest.config)
        split = calibration.split_calibration(data.load_dataset(config.data), config)[0]
        calibration_loader, loader = (
            training.EvaluationLoader(
                half, data.ImageTransform(config.image_size), self.context, config.micro_batch
            )
            for half in split.split_stratified(0.5)
        )
        for name, overrides in _VARIANTS.items():
            variant = config.model_copy(update=overrides)
            system = serialization.load_uncalibrated_system(run, variant, None)
            calibration.calibrate(system.to(self.context.device), calibration_loader)
            rows.append([name, *_evaluate_system(system, loader, self.samples)])
        headings = ["Rule", "Clean %", "Transfer AUROC", "Wrong and not rejected %"]
        caption = f"{len(loader)} clean images, of which {min(self.samples, len(loader))} attacked"
        return Table(headings, rows, caption)


def _evaluate_system(system: D3, loader: training.EvaluationLoader, samples: int) -> list[str]:
    budget = system.config.eps, system.config.norm

    def attack_batch(x: torch.Tensor, y: torch.Tensor) -> list[torch.Tensor]:
        transfer = attacks.run_transfer_attack(system, x, y, *budget)
        cascade = attacks.run_attack_cascade(_ATTACKS, system, x, y, *budget)
        return [system.inspect(transfer.images).score, transfer.success_mask | cascade.success_mask]

    correct_mask, clean_scores = loader.map_batches(
        lambda x, y: [(output := system.inspect(x)).label == y, output.score]
    )
    attacked_scores, success_mask = replace(loader, samples=samples).map_batches(attack_batch)
    is_attacked = [False] * len(clean_scores) + [True] * len(attacked_scores)
    return [
        f"{100 * correct_mask.float().mean():.1f}",
        f"{roc_auc_score(is_attacked, torch.cat([clean_scores, attacked_scores]).cpu()):.3f}",
        f"{100 * success_mask.float().mean():.1f}",
    ]
