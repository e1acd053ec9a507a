"""Metrics of a D3 system under attack, with the KDE baseline and each adapter alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
lazy from sklearn.metrics import roc_auc_score

import dac
from adapters_lib.d3.config import is_robust
from adapters_lib.d3.detection.detector import Status, compute_margin
from adapters_lib.d3.detection.kde import KdeDetector
from adapters_lib.d3.evaluation import attacks, examples, tradeoff
from adapters_lib.d3.evaluation.margins import find_min_margins
from adapters_lib.d3.model.system import D3
from adapters_lib.runner import options, training

DEFAULT_ATTACKS = tuple(name for name in attacks.ATTACKS if name not in ("cw", "ead"))
_CURVE_EPS_MULTIPLES = (0.25, 0.5, 1, 2, 4)
_MAX_CURVE_SAMPLES = 100
_MAX_STORED_SCORES = 200
_MARGIN_ATTACK_STEPS = 10


def check_attacks(names: Sequence[str]) -> None:
    for name in {"cw", "ead"} & set(names):
        training.parse_attack_name(name)


@torch.no_grad()
def evaluate_system(
    system: D3,
    loader: training.EvaluationLoader,
    eps: float,
    suite: options.Suite,
    names: Sequence[str] | None = None,
    norm: options.Norm = "linf",
) -> dict[str, Any]:
    """Attack `system`, and return its metrics.

    `detection.worst_case` is the fraction of images that any attack makes misclassified and not
    rejected.
    """
    if norm not in ("linf", "l2"):
        raise ValueError("The attacks on a D3 system need one --norm, linf or l2.")
    added_names = [name for name in names or () if name not in attacks.ATTACKS]  # of torchattacks
    if names is None or (names and len(names) == len(added_names)):
        names = *DEFAULT_ATTACKS, *added_names
    check_attacks(names)
    threat = dac.Threat(eps, norm)
    evaluator = _SystemEvaluator(system, loader, eps, suite, norm)
    no_attack = partial(attacks.score_images, system)
    clean = evaluator.collect_observations(replace(loader, samples="all"), no_attack)
    observations = {"none": evaluator.collect_observations(loader, no_attack)}
    for name in names:
        training.print_status(f"Attacking {len(loader)} images: {name}.", loader.context)
        observations[name] = evaluator.run_attack(name)
    for name in system.adapter_names:
        training.print_status(f"Attacking {len(loader)} images: {name} alone.", loader.context)
        observations[f"on {name}"] = evaluator.run_adapter_attack(name)
    if loader.example_writer:
        successes = {name: (item.success_mask, item.attack) for name, item in observations.items()}
        examples.save_examples(system, loader, threat, successes)
    # Each adapter is scored on every example that the system is, so that the two are comparable.
    within_eps = [item for name, item in observations.items() if name not in ("cw", "ead")]
    robust_mask = torch.stack([item.adapter_correct for item in within_eps]).all(0)
    adapters: dict[str, Any] = {
        name: {
            "clean_accuracy": _compute_fraction(clean.adapter_correct[:, index]),
            "robust_accuracy": _compute_fraction(
                robust_mask[:, index] & observations[f"on {name}"].unperturbed_mask
            ),
            "per_class": _compute_class_accuracies(
                observations["none"].y,
                observations["none"].adapter_correct[:, index],
                robust_mask[:, index] & observations[f"on {name}"].unperturbed_mask,
            ),
        }
        for index, name in enumerate(system.adapter_names)
    }

    worst_case = _compute_fraction(
        torch.stack([item.success_mask for item in observations.values()]).any(0)
    )
    candidates = [name for name in adapters if is_robust(name)] or list(adapters)
    best = max(candidates, key=lambda name: adapters[name]["robust_accuracy"])
    adapter_error = 1 - adapters[best]["robust_accuracy"]
    warnings = sorted({*item for item in loader.context.all_gather(evaluator.warnings)})
    if worst_case - adapter_error > _compute_allowed_excess(system, len(loader)) + 1e-9:
        is_margin_rule = system.detector.options.rule == "margin"
        warnings.append(
            f"Routing is less safe than {best} alone: {worst_case:.1%} of images can be made "
            f"wrong and not rejected, against {adapter_error:.1%}. Recalibrate "
            + (
                "on labelled images like these, or with a lower --safety-cost."
                if is_margin_rule
                else "with --rule margin, which bounds the difference."
            )
        )
    if skipped := [name for name in DEFAULT_ATTACKS if name not in names]:
        warnings.append(f"Not run: {', '.join(skipped)}. `dac evaluate` runs them all.")
    return {
        "samples": len(loader),
        "clean_samples": len(loader.split),
        "suite": suite,
        "threat": {"eps": eps, "norm": norm},
        "per_attack": {n: _compute_fraction(~observations[n].success_mask) for n in added_names},
        "machine": str(loader.context),
        "clean_accuracy": _compute_fraction(clean.correct),
        "adapters": adapters,
        "detection": {
            "worst_case": worst_case,
            "best_robust_adapter": best,
            "flagged": _compute_fraction(clean.status > Status.BENIGN),
            "rejected": _compute_fraction(clean.status == Status.REJECTED),
            "kde_flagged": _compute_fraction(clean.kde > evaluator.kde_detector.threshold),
            "tradeoff": evaluator.measure_tradeoff(clean, within_eps, names),
            "thresholds": system.detector.thresholds.tolist(),
            "scores": _compute_quantiles(clean.score),
            "attacks": {
                n: evaluator.summarize_attack(item, clean)
                for n, item in observations.items()
                if n != "none"
            },
        },
        "transfer_curve": evaluator.compute_transfer_curve() if "transfer" in names else None,
        "warnings": warnings,
    }


@dataclass(frozen=True)
class _Observations:
    """One row per image. `logits` has shape images x adapters x classes."""

    success_mask: Tensor
    correct: Tensor
    status: Tensor
    score: Tensor
    kde: Tensor
    unperturbed_mask: Tensor
    logits: Tensor
    y: Tensor
    attack: examples.Attack

    @property
    def adapter_correct(self) -> Tensor:
        return self.logits.argmax(2) == self.y[:, None]


class _SystemEvaluator:
    def __init__(
        self,
        system: D3,
        loader: training.EvaluationLoader,
        eps: float,
        suite: options.Suite,
        norm: options.Norm,
    ) -> None:
        self.system, self.loader, self.eps, self.suite = system, loader, eps, suite
        self.norm, self.warnings = norm, loader.journal.warnings
        self.primary = int(system.detector.roles[0])
        self.kde_detector = KdeDetector(system.references[system.adapter_names[self.primary]])

    def collect_observations(self, loader: training.EvaluationLoader, attack: Any) -> _Observations:
        def measure_batch(x: Tensor, y: Tensor) -> list[Tensor]:
            attack_result = attack(x, y)
            features = self.system.compute_features(attack_result.images)
            logits = torch.stack(self.system.apply_heads(features), 1)
            verdict = self.system.detector(logits)
            return [  # in the order of _Observations' fields
                attack_result.success_mask,
                verdict.label == y,
                verdict.status,
                verdict.score,
                self.kde_detector.compute_score(
                    features[self.primary]
                ).float(),  # MPS lacks float64
                (attack_result.images == x).flatten(1).all(1),
                logits,
                y,
            ]

        fields: list[Any] = [*loader.map_batches(measure_batch), attack]
        return _Observations(*fields)

    def run_attack(self, name: str) -> _Observations:
        attack = attacks.ATTACKS.get(name, partial(attacks.run_named_attack, name))
        return self.collect_observations(
            self.loader, lambda x, y: attack(self.system, x, y, self.eps, self.norm)
        )

    def run_adapter_attack(self, name: str) -> _Observations:
        """Run the suite on one adapter, then score its examples on the whole system."""

        def attack(x: Tensor, y: Tensor) -> attacks.AttackResult:
            result = dac.evaluate(
                self.system.adapters[name],
                x,
                y,
                eps=self.eps,
                norm=self.norm,
                suite=self.suite,
                batch_size=len(x),
                seed=self.loader.seed,
                keep_examples=True,
                progress=False,
            )
            self.warnings |= {f"{name}: {warning}" for warning in result.warnings}
            assert result.examples is not None
            return attacks.score_images(self.system, result.examples.adversarial.to(x), y)

        return self.collect_observations(self.loader, attack)

    def measure_tradeoff(
        self, clean: _Observations, attacked: list[_Observations], names: Sequence[str]
    ) -> dict[str, Any]:
        """Return clean accuracy and safety under the paper's rule, and along the margin rule."""
        system, paper_system = self.system, tradeoff.copy_with_paper_rule(self.system)
        # In reverse, because the later attacks stop early and leave few images for the others.
        cascade = [name for name in reversed(DEFAULT_ATTACKS) if name in names]
        if is_paper_rule := system.detector.options.rule == "paper":
            cascade = []  # `attacked` already has these attacks
        fallback = int(system.detector.roles[1])
        adapter = system.adapters[system.adapter_names[fallback]]
        temperature = system.detector.temperatures[fallback]
        paper_success_mask, min_margins = self.loader.map_batches(
            lambda x, y: [
                attacks.run_attack_cascade(
                    cascade, paper_system, x, y, self.eps, self.norm
                ).success_mask,
                find_min_margins(
                    adapter, temperature, x, y, self.eps, _MARGIN_ATTACK_STEPS, self.norm
                ),
            ]
        )
        for item in attacked:
            paper_success_mask |= item.success_mask & is_paper_rule
            paper_success_mask |= attacks.compute_success_mask(
                paper_system.detector(item.logits), item.y
            )
            min_margins = min_margins.minimum(
                compute_margin(item.logits[:, fallback] / temperature, item.y)
            )
        paper_correct = paper_system.detector(clean.logits).label == clean.y
        return {
            "paper": {
                "clean_accuracy": _compute_fraction(paper_correct),
                "safe": _compute_fraction(~paper_success_mask),
            },
            "curve": tradeoff.compute_margin_curve(system, clean.logits, clean.y, min_margins),
        }

    def summarize_attack(self, attacked: _Observations, clean: _Observations) -> dict[str, Any]:
        """AUROC and scores use only the images that the attack perturbed."""
        perturbed_mask = ~attacked.unperturbed_mask
        return {
            "auroc": _compute_auroc(clean.score, attacked.score[perturbed_mask]),
            "kde_auroc": _compute_auroc(clean.kde, attacked.kde[perturbed_mask]),
            "accuracy": _compute_fraction(attacked.correct),
            "flagged": _compute_fraction(attacked.status > Status.BENIGN),
            "rejected": _compute_fraction(attacked.status == Status.REJECTED),
            "kde_flagged": _compute_fraction(attacked.kde > self.kde_detector.threshold),
            "breached": _compute_fraction(attacked.success_mask),
            "scores": _compute_quantiles(attacked.score[perturbed_mask]),
        }

    def compute_transfer_curve(self) -> dict[str, Any]:
        """The paper's Figure 3: each adapter's accuracy under transfer PGD of growing eps."""
        system, loader = self.system, self.loader
        loader = replace(loader, samples=min(len(loader), _MAX_CURVE_SAMPLES))
        radii = [self.eps * m for m in _CURVE_EPS_MULTIPLES if 0 < self.eps * m < 1]

        def compute_masks(x: Tensor, y: Tensor) -> list[Tensor]:
            attacked = (attacks.run_transfer_attack(system, x, y, r, self.norm) for r in radii)
            batches = x, *(result.images for result in attacked)
            return [torch.stack(system.logits(b), 1).argmax(2) == y[:, None] for b in batches]

        masks = loader.map_batches(compute_masks)
        return {"eps": [0.0, *radii], "samples": len(loader)} | {
            name: [_compute_fraction(mask[:, index]) for mask in masks]
            for index, name in enumerate(system.adapter_names)
        }


def _compute_allowed_excess(system: D3, sample_count: int) -> float:
    """Return by how much the worst case may exceed the best adapter's error without a warning."""
    detection = system.detector.options
    if detection.rule == "margin":
        cost = detection.safety_cost / 100
        return cost + 2 * math.sqrt(cost / sample_count)  # two standard errors
    return math.inf if detection.rule == "robust" else 0


def _compute_class_accuracies(y: Tensor, clean_mask: Tensor, robust_mask: Tensor) -> dict[str, Any]:
    return {
        str(label): {
            "label_count": int((y == label).sum()),
            "clean_accuracy": _compute_fraction(clean_mask[y == label]),
            "robust_accuracy": _compute_fraction(robust_mask[y == label]),
        }
        for label in y.unique().tolist()
    }


def _compute_fraction(mask: Tensor) -> float:
    return int(mask.sum()) / len(mask)


def _compute_auroc(clean: Tensor, attacked: Tensor) -> float | None:
    if not len(attacked):
        return None
    is_attacked = [0] * len(clean) + [1] * len(attacked)
    return float(roc_auc_score(is_attacked, torch.cat([clean, attacked]).cpu().numpy()))


def _compute_quantiles(scores: Tensor) -> list[float]:
    count = min(len(scores), _MAX_STORED_SCORES)
    indices = ((torch.arange(count) + 0.5) * len(scores) / max(count, 1)).long()
    return [round(score, 3) for score in scores.cpu().sort().values[indices].tolist()]
