"""Detection of gradient masking, which inflates robust accuracy (Athalye et al. 2018)."""

import operator
from collections import Counter
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from dac._torch_utils.labels import IGNORED, to_class_logits
from dac._torch_utils.norms import flatten_samples
from dac._torch_utils.rng import RandomSource
from dac._torch_utils.straight_through import StraightThrough
from dac.batch import Batch
from dac.evaluation.attacks import MomentumAttack
from dac.evaluation.stages import (
    FINAL_DRAWS,
    GRADIENT_DRAWS,
    Access,
    Stage,
    WorstCase,
    counts_labels,
)

_DRAW_COUNT = 12  # a coin flip per batch gives equal outputs in all of them once in 2,048
_MAX_ROUNDING_LOSS = 0.05
_PROBE_SIZE = 8  # samples for the checks that cost passes of their own
_MAX_GRADIENT_FREE_RATE = 0.01  # of all samples: the gain that is expected without masking
_COLLAPSE_FRACTION = 0.9


@dataclass(frozen=True)
class ModelTraits:
    """Attributes:
    randomized: Passes over the same inputs differ.
    quantizes: A pass has steps that `StraightThrough` gives a gradient.
    """

    randomized: bool = False
    quantizes: bool = False


def inspect_model(batch: Batch) -> ModelTraits:
    """Probe the model on a few samples. Raise ValueError if no accuracy could be trusted."""
    probe = batch[:_PROBE_SIZE]
    first = _predict_logits(probe)
    draws = [(_predict_logits(probe) - first).abs().amax() for _ in range(_DRAW_COUNT - 1)]
    # The batch size stays the same, so that the kernels and their rounding do too.
    among_copies = _predict_logits(probe[torch.zeros_like(probe.indices)])
    spread = first.abs().amax()
    if counts_labels(batch.task):
        top, runner_up = first.topk(2, dim=1).values.unbind(1)
        spread = (top - runner_up + 1e-2 * top.abs()).amax()  # unaffected by a masked class
    differences = torch.stack(draws).amax(), (first - among_copies)[0].abs().amax()
    spread_value, noise, dependence = torch.stack([spread, *differences]).tolist()
    if dependence > max(5 * noise, 0.02 * spread_value):
        raise ValueError(
            "The model's output for one sample depends on the rest of the batch, so it has no "
            "accuracy per sample. Look for BatchNorm with track_running_stats=False, or a "
            "reduction over dimension 0, and replace it with fixed statistics."
        )
    return ModelTraits(noise > 1e-4 * spread_value, _detect_quantization(probe))


def check_resolution(batch: Batch) -> None:
    """Raise ValueError if the inputs' dtype cannot represent most of `batch.eps`."""
    threat = batch.threat
    if batch.dtype == batch.x0.dtype or not threat.max_eps:
        return
    corner = threat.representable(
        batch.x0, batch.x0 + threat.steepest(batch.x0, torch.ones_like(batch.x0), batch.eps)
    )
    deltas = corner - batch.x0, batch.as_received(corner) - batch.x0
    exact_length, length = (delta.norm(2 if threat.norm == "l2" else 1) for delta in deltas)
    if length < (1 - _MAX_ROUNDING_LOSS) * exact_length:
        raise ValueError(
            f"Inputs in {batch.dtype} are too coarse for {batch.threat}: attacks could use only "
            f"{length / exact_length:.0%} of eps, which would overrate the model. Keep the model "
            "and the inputs in float32, and use torch.autocast for speed."
        )


def _predict_logits(batch: Batch) -> Tensor:
    return to_class_logits(batch.predict(batch.inputs)).nan_to_num(0, 0, 0)


def _detect_quantization(probe: Batch) -> bool:
    modes: list[StraightThrough] = []

    def create_mode(inputs: Tensor) -> StraightThrough:
        modes.append(StraightThrough(inputs))
        return modes[-1]

    _ = probe.configure(context=create_mode).split()[0].output
    return any(mode.applied for mode in modes)


@dataclass
class MaskingDetector:
    """Accumulates the results of the checks over batches, and formats them as warnings."""

    traits: ModelTraits = field(default_factory=ModelTraits)
    no_gradient: bool = False
    zero_gradient_count: int = 0
    non_finite: bool = False
    predicted_classes: set[int] = field(default_factory=set)
    label_classes: set[int] = field(default_factory=set)
    probed_count: int = 0
    large_eps_robust_count: int = 0
    gradient_free_successes: Counter[str] = field(default_factory=Counter)

    def record_clean_batch(self, worst: WorstCase, output: Tensor, direction: Tensor) -> bool:
        """Return whether the model has collapsed: nearly one prediction, or zero gradients."""
        is_zero = worst.find_remaining() & (flatten_samples(direction).abs().amax(1) == 0)
        columns = [is_zero, flatten_samples(output).isnan().any(1)]
        if counts_labels(worst.clean.task) and output.ndim == 2:
            columns += [worst.clean.y, output.argmax(1)]
        zero_flags, nan_flags, *classes = torch.stack(columns).tolist()
        self.zero_gradient_count += sum(zero_flags)
        self.non_finite |= any(nan_flags)
        if not classes:
            return False
        labels, predictions = classes
        self.predicted_classes.update(predictions)
        self.label_classes.update(set(labels) - {IGNORED})
        ((top_class, top_count),) = Counter(predictions).most_common(1)
        is_constant = (
            top_count >= _COLLAPSE_FRACTION * len(labels)
            and labels.count(top_class) <= 0.75 * top_count
        )
        return is_constant or any(zero_flags)

    def probe_large_eps(self, robust_batch: Batch) -> None:
        """Attack a few samples with an eps at which every attack should succeed."""
        threat, batch = robust_batch.threat, robust_batch[:_PROBE_SIZE]
        if self.probed_count >= _PROBE_SIZE or self.no_gradient or not len(batch):
            return
        self.probed_count += len(batch)
        diameter = threat.diameter(batch.x0[0].numel())
        if diameter == torch.inf:
            diameter = 100 * max(float(threat.geometry.size(batch.x0).amax()), threat.max_eps)
        # A generator of its own keeps the suite's random starts independent of this check.
        indices, random = (
            torch.arange(len(batch), device=batch.x.device),
            RandomSource(batch.x.device, 0),
        )
        batch = replace(batch, indices=indices, random=random)
        worst = WorstCase(batch, batch.predict(batch.inputs))
        for fraction in (0.25, 0.999, 0.5, 0.1):
            large_threat = threat.replace_eps(fraction * diameter)
            attack = MomentumAttack(batch.model, large_threat, 20, random_start=True)
            access: Access = "straight-through" if self.traits.quantizes else "white-box"
            worst.run_stage(Stage("unbounded", [attack], large_threat, access))
        self.large_eps_robust_count += len(worst.select_remaining())

    def merge_results(self, other: MaskingDetector) -> None:
        """Add the results of `other`, which checked other samples."""
        self.traits = self.traits if other.traits == ModelTraits() else other.traits
        for name, value in vars(other).items():
            if name != "traits":
                combine = operator.or_ if isinstance(value, bool | set) else operator.add
                setattr(self, name, combine(getattr(self, name), value))

    def format_warnings(self, sample_count: int) -> tuple[str, ...]:
        checks = [
            (
                self.no_gradient,
                "The model has no gradient with respect to its input, so no white-box attack ran "
                "and the robust accuracy is too high. Remove torch.no_grad(), .detach() or integer "
                "casts from the model, or give that step a straight-through gradient.",
            ),
            (
                self.traits.quantizes,
                "The model has steps with no gradient, such as rounding, so it was also attacked "
                "through a straight-through estimate. An attack written for it may be stronger.",
            ),
            (
                self.zero_gradient_count,
                f"The gradient was zero on {self.zero_gradient_count} of {sample_count} samples, "
                "which disables white-box attacks without making the model robust. Look for "
                "saturated activations and inactive units.",
            ),
            (
                self.non_finite,
                "The model gave NaN outputs or non-finite gradients, which attacks cannot follow. "
                "Check its weights, and evaluate in float32.",
            ),
            (
                self.traits.randomized,
                "The model gives different outputs for the same input. Attacks averaged "
                f"{GRADIENT_DRAWS} gradients, and each accuracy is a mean over "
                f"{FINAL_DRAWS} draws.",
            ),
            (
                len(self.predicted_classes) == 1 < len(self.label_classes),
                "The model gives every sample the same class, so its accuracy is only that "
                "class's frequency. Train it for longer, or with a smaller eps.",
            ),
            *(
                (
                    count > max(1, _MAX_GRADIENT_FREE_RATE * sample_count),
                    f"{name} fooled the model on {count} of {sample_count} samples that were "
                    "robust to the white-box attacks, without the model's gradients. They are "
                    "misleading, and a longer attack would lower the robust accuracy further.",
                )
                for name, count in self.gradient_free_successes.items()
            ),
            (
                self.large_eps_robust_count,
                f"Accuracy does not fall to zero as eps grows: {self.large_eps_robust_count} of "
                f"{self.probed_count} samples were robust to an attack that may replace the whole "
                "input. Either the gradients are misleading, or the model ignores its input.",
            ),
        ]
        return tuple(message for has_failed, message in checks if has_failed)
