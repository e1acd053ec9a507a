"""Which attacks an evaluation runs, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from dac._attack_loop.runner import AttackRunner, BatchOptions
from dac._torch_utils.model_wrappers import unwrap_ddp
from dac.attacks import as_potency, is_attack, resolve_threat
from dac.attacks.third_party import Rerun, apply_attack_output
from dac.batch import Batch
from dac.evaluation.attacks import (
    MOST_PROBABLE_COUNT,
    NEAREST_COUNT,
    SCREENED_COUNT,
    ClassScreening,
    LabelGroupAttack,
    MomentumAttack,
    PatchAttack,
    RandomSearch,
    ShrinkingBallAttack,
    StandardPGD,
    TargetedMarginAttack,
    select_nearest_classes,
    select_probable_and_nearest_classes,
    select_probable_classes,
    select_screened_classes,
    standardized_cross_entropy,
)
from dac.evaluation.autoattack import MEMBERS, AutoAttackMember
from dac.evaluation.gradient_masking import ModelTraits
from dac.evaluation.results import AttackStatistics
from dac.evaluation.stages import GRADIENT_DRAWS, Stage, counts_labels
from dac.losses import CLASS_LOSSES, Loss, margin
from dac.potency import Potency
from dac.tasks import CustomLoss, Task
from dac.threats import Threat

type Suite = Literal["default", "pgd20", "autoattack"]

_MAX_LABEL_GROUPS = 32
_RANDOMIZED_TARGET_COUNT = 4
_RESTART_STEPS = 30
# Rounds of (ranks of the nearest classes, largest margin ratio): a nearer miss gets more runs.
_RESTART_ROUNDS = (((0,), 0.35), ((0, 1, 2), 0.2), ((0, 0, 0, 1), 0.1), ((0, 0, 0, 0, 1), 0.05))


@dataclass(frozen=True)
class Subject:
    """What a suite must know about the model and one batch."""

    model: nn.Module
    task: Task
    traits: ModelTraits
    class_count: int
    labels_per_sample: int | None  # None if logits are N x classes
    is_image: bool
    is_collapsed: bool


def build_suite_stages(suite: Suite, subject: Subject, threat: Threat) -> list[Stage]:
    if threat.norm == "patch":
        stages = [Stage("patch", [PatchAttack(subject.model, threat)], threat)]
    elif suite == "pgd20":
        stages = [Stage("PGD-20", [StandardPGD(subject.model, threat, 20)], threat)]
    elif suite == "autoattack":
        stages = _build_autoattack_stages(subject, threat)
    elif counts_labels(subject.task):
        stages = _build_default_stages(subject, threat)
    else:
        stages = _build_score_stages(subject, threat)
    if not subject.traits.quantizes:
        return stages
    # The estimate may be better or worse than the true gradient, so run both.
    white_box = (stage for stage in stages if stage.access == "white-box")
    estimated = [
        replace(s, name=f"{s.name}, straight-through", access="straight-through") for s in white_box
    ]
    return [*estimated, *stages]


def _build_default_stages(subject: Subject, threat: Threat) -> list[Stage]:
    model, wrong_class_count = subject.model, subject.class_count - 1
    stage, momentum = partial(Stage, threat=threat), partial(MomentumAttack, model, threat)
    cross_entropy = momentum(20, standardized_cross_entropy, random_start=True)
    probable_count = min(wrong_class_count, MOST_PROBABLE_COUNT)
    if subject.traits.randomized or subject.labels_per_sample:
        count = (
            min(probable_count, _RANDOMIZED_TARGET_COUNT)
            if subject.traits.randomized
            else probable_count
        )
        targeted: list[Potency] = [
            TargetedMarginAttack(model, threat, [rank], 12) for rank in range(count)
        ]
        group_count = min(subject.labels_per_sample or 0, _MAX_LABEL_GROUPS)
        groups = [
            LabelGroupAttack(model, threat, group, group_count) for group in range(group_count)
        ]
        select = select_probable_classes
        return [
            stage("margin", [momentum(10)]),
            stage("targeted margin", targeted, prepare=select),
            *([stage("label groups", groups, prepare=select)] if groups else []),
            stage("cross-entropy", [cross_entropy]),
        ]

    stages = [stage("margin", [momentum(10)])]
    select, count = select_probable_classes, probable_count
    if wrong_class_count > probable_count:
        screening = ClassScreening(model, threat, min(wrong_class_count, SCREENED_COUNT))
        stages.append(stage("class screening", [screening], prepare=select_screened_classes))
        select = select_probable_and_nearest_classes
        count = min(wrong_class_count, probable_count + NEAREST_COUNT)
    targeted = [TargetedMarginAttack(model, threat, range(count), 12, prune=True)]
    restarts = [
        TargetedMarginAttack(model, threat, [r % count for r in ranks], _RESTART_STEPS, ratio)
        for ranks, ratio in _RESTART_ROUNDS
    ]

    def is_unconverged(earlier: dict[str, AttackStatistics]) -> bool:
        search = earlier.get("random search", AttackStatistics("", 0))
        return subject.is_collapsed or search.fooled > max(2, 0.05 * search.attacked)

    return [
        *stages,
        stage("targeted margin", targeted, prepare=select),
        stage("cross-entropy", [cross_entropy]),
        stage("near misses", restarts, prepare=select_nearest_classes),
        # In L1, APGD's sparse steps in a shrinking ball find examples that the others miss.
        *(_build_autoattack_stages(subject, threat)[:2] if threat.norm == "l1" else []),
        stage("random search", [RandomSearch(model, threat, 100)], access="black-box"),
        stage("shrinking ball", [ShrinkingBallAttack(model, threat)], condition=is_unconverged),
        stage(
            "long random search",
            [RandomSearch(model, threat, 1000)],
            access="black-box",
            condition=is_unconverged,
        ),
    ]


def _build_score_stages(subject: Subject, threat: Threat) -> list[Stage]:
    """The default suite for a score other than accuracy. It attacks both the loss and the score."""
    task, momentum = subject.task, partial(MomentumAttack, subject.model, threat)

    def compute_score_loss(output: Tensor, target: Any) -> Tensor:
        return task.compute_score(output, target) * (-1.0 if task.higher_is_better else 1.0)

    # The score comes last, because it may have no gradient, which ends a stage.
    has_own_score = type(task).compute_score is not Task.compute_score
    losses: list[Loss] = (
        [task.compute_loss, compute_score_loss] if has_own_score else [task.compute_loss]
    )
    restarts = [momentum(20, loss, random_start=True) for loss in losses for _ in range(2)]
    search = RandomSearch(subject.model, threat, 100, compute_score_loss)
    return [
        Stage("clean start", [momentum(10, loss) for loss in losses], threat),
        Stage("random starts", restarts, threat),
        Stage(
            "opposite start", [momentum(10, loss, opposite_start=True) for loss in losses], threat
        ),
        *(
            []
            if subject.traits.randomized
            else [Stage("random search", [search], threat, "black-box")]
        ),
    ]


def _build_autoattack_stages(subject: Subject, threat: Threat) -> list[Stage]:
    if subject.labels_per_sample or not counts_labels(subject.task):
        raise ValueError("AutoAttack needs one class label per sample. Use suite='default'.")
    draw_count = GRADIENT_DRAWS if subject.traits.randomized else 1
    stages = [
        Stage(
            name,
            [AutoAttackMember(name, subject.model, threat, subject.class_count, draw_count)],
            threat,
            "black-box" if name == "Square" else "white-box",
        )
        for name in MEMBERS
    ]
    if not subject.is_image:
        search = RandomSearch(subject.model, threat, 100)
        stages[-1] = Stage("random search", [search], threat, "black-box")
    return stages[:2] if subject.traits.randomized else stages  # FAB and Square use single draws


def build_extra_stages(
    attacks: Sequence[Any],
    model: nn.Module,
    threat: Threat,
    layer: nn.Module | None,
    has_one_label: bool = True,
) -> list[Stage]:
    """The user's own attacks, whose results are projected into `threat`.

    `has_one_label` is whether the task is classification with one label per sample.
    """
    if not isinstance(attacks, Sequence):
        raise TypeError("attacks takes a list, as attacks=[torchattacks.CW(model)].")
    return [_build_extra_stage(attack, model, threat, layer, has_one_label) for attack in attacks]


def number_repeated_names(stages: Sequence[Stage]) -> list[Stage]:
    names = [stage.name for stage in stages]
    return [
        replace(stage, name=f"{stage.name} {index + 1}") if names.count(stage.name) > 1 else stage
        for index, stage in enumerate(stages)
    ]


def _build_extra_stage(
    attack: Any, model: nn.Module, threat: Threat, layer: nn.Module | None, has_one_label: bool
) -> Stage:
    name = getattr(attack, "__name__", type(attack).__name__)
    if getattr(attack, "layer", None) is not layer:
        raise ValueError(f"{name} must be a dac.PGD with the same layer= as this evaluation.")
    if callable(attack) and not is_attack(attack):
        return Stage(
            name, [Rerun(lambda x, y, _: attack(x, y), model, levels=1, threat=threat)], threat
        )

    potency = as_potency(attack, threat)
    own = potency.threat
    if own.targeted and not potency.chooses_targets:
        raise ValueError(
            f"{name} takes labels as its targets, and evaluation would give it the true ones. "
            "Make it untargeted, or let it choose, as set_mode_targeted_least_likely does."
        )
    transfer = unwrap_ddp(potency.model) is not unwrap_ddp(model)
    if not transfer and own.normalization is not None and threat.normalization is None:
        raise ValueError(
            f"{name} expects normalised inputs. Pass the same normalization= to this evaluation."
        )
    # A surrogate that names no normalization takes the same inputs as the model.
    if not transfer or own.normalization is None:
        own = resolve_threat(own, None, threat.normalization)
    # A custom loss expects the model's own output and the caller's labels.
    fits_layout = has_one_label or potency.loss in CLASS_LOSSES
    if not transfer and not own.targeted and own.norm == threat.norm and fits_layout:
        return Stage(name, [potency], threat)
    return Stage(
        name,
        [_CompleteRun(potency, own, model, threat)],
        threat,
        "transfer" if transfer else "white-box",
    )


@dataclass
class _CompleteRun(Potency):
    """An attack whose iterates belong to another model, goal or ball. Only its result counts."""

    attack: Potency
    attack_threat: Threat
    model: nn.Module
    threat: Threat
    levels: int = 1
    loss: Loss = margin
    is_native = True  # the inner run isolates third-party code

    def advance(self, batch: Batch, level: int) -> Batch:
        own, structure = self.attack_threat, batch.structure
        x = structure.assemble(own.normalize(batch.x0).to(batch.dtype))
        y, task = batch.y, self.attack.task or batch.task
        if self.attack.task is None and self.attack.loss not in CLASS_LOSSES:
            y, task = batch.state.get("caller_labels", y), CustomLoss(self.attack.loss)
        options = BatchOptions(task, batch.call.layer, structure.attacked_key)
        result, outcome = AttackRunner().run(
            self.attack, x, y, seed=batch.random.integer(2**62), threat=own, options=options
        )
        if unwrap_ddp(self.attack.model) is batch.model:
            batch.tally.passes += outcome.passes
        if options.layer is not None:
            return apply_attack_output(batch, batch.x0 + result)
        return apply_attack_output(batch, own.to_pixels(structure.extract_attacked(result)))
