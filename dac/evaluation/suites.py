"""Which attacks an evaluation runs, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from torch import nn

from dac._attack_loop.runner import AttackRunner, BatchOptions
from dac._torch_utils.model_wrappers import unwrap_ddp
from dac.attacks import as_potency, is_attack, resolve_threat
from dac.attacks.rerun import Rerun
from dac.attacks.third_party import apply_attack_output
from dac.batch import Batch
from dac.evaluation import target_classes
from dac.evaluation.attacks import (
    ClassScreening,
    LabelGroupAttack,
    MomentumAttack,
    RandomSearch,
    ShrinkingBallAttack,
    StandardPGD,
    TargetedMarginAttack,
    standardized_cross_entropy,
)
from dac.evaluation.autoattack import MEMBERS, AutoAttackMember
from dac.evaluation.model_traits import ModelTraits
from dac.evaluation.randomized import GRADIENT_DRAWS
from dac.evaluation.results import AttackStatistics
from dac.evaluation.stages import Stage
from dac.losses import Loss, margin, takes_class_labels
from dac.potency import Potency
from dac.threats import Threat

type Suite = Literal["default", "pgd20", "autoattack"]

_MAX_LABEL_GROUPS = 32
_RANDOMIZED_TARGET_COUNT = 4
_RESTART_STEPS = 30
# Rounds of (ranks of the nearest classes, largest margin ratio): a nearer miss gets more runs.
_RESTART_ROUNDS = (((0,), 0.35), ((0, 1, 2), 0.2), ((0, 0, 0, 1), 0.1), ((0, 0, 0, 0, 1), 0.05))


@dataclass(frozen=True)
class Task:
    """What a suite must know about the model and one batch."""

    model: nn.Module
    traits: ModelTraits
    class_count: int
    labels_per_sample: int | None  # None if logits are N x classes
    is_image: bool
    is_collapsed: bool


def build_suite_stages(suite: Suite, task: Task, threat: Threat) -> list[Stage]:
    if suite == "pgd20":
        stages = [Stage("PGD-20", [StandardPGD(task.model, threat, 20)], threat)]
    elif suite == "autoattack":
        stages = _build_autoattack_stages(task, threat)
    else:
        stages = _build_default_stages(task, threat)
    if not task.traits.quantizes:
        return stages
    # The estimate may be better or worse than the true gradient, so run both.
    white_box = (stage for stage in stages if stage.access == "white-box")
    estimated = [
        replace(s, name=f"{s.name}, straight-through", access="straight-through") for s in white_box
    ]
    return [*estimated, *stages]


def _build_default_stages(task: Task, threat: Threat) -> list[Stage]:
    model, wrong_class_count = task.model, task.class_count - 1
    stage, momentum = partial(Stage, threat=threat), partial(MomentumAttack, model, threat)
    cross_entropy = momentum(20, standardized_cross_entropy, random_start=True)
    probable_count = min(wrong_class_count, target_classes.MOST_PROBABLE_COUNT)
    if task.traits.randomized or task.labels_per_sample:
        count = (
            min(probable_count, _RANDOMIZED_TARGET_COUNT)
            if task.traits.randomized
            else probable_count
        )
        targeted: list[Potency] = [
            TargetedMarginAttack(model, threat, [rank], 12) for rank in range(count)
        ]
        group_count = min(task.labels_per_sample or 0, _MAX_LABEL_GROUPS)
        groups = [
            LabelGroupAttack(model, threat, group, group_count) for group in range(group_count)
        ]
        select = target_classes.select_probable_classes
        return [
            stage("margin", [momentum(10)]),
            stage("targeted margin", targeted, prepare=select),
            *([stage("label groups", groups, prepare=select)] if groups else []),
            stage("cross-entropy", [cross_entropy]),
        ]

    stages = [stage("margin", [momentum(10)])]
    select, count = target_classes.select_probable_classes, probable_count
    if wrong_class_count > probable_count:
        screening = ClassScreening(
            model, threat, min(wrong_class_count, target_classes.SCREENED_COUNT)
        )
        stages.append(
            stage("class screening", [screening], prepare=target_classes.select_screened_classes)
        )
        select = target_classes.select_probable_and_nearest_classes
        count = min(wrong_class_count, probable_count + target_classes.NEAREST_COUNT)
    targeted = [TargetedMarginAttack(model, threat, range(count), 12, prune=True)]
    restarts = [
        TargetedMarginAttack(model, threat, [r % count for r in ranks], _RESTART_STEPS, ratio)
        for ranks, ratio in _RESTART_ROUNDS
    ]

    def is_unconverged(earlier: dict[str, AttackStatistics]) -> bool:
        search = earlier.get("random search", AttackStatistics("", 0))
        return task.is_collapsed or search.fooled > max(2, 0.05 * search.attacked)

    return [
        *stages,
        stage("targeted margin", targeted, prepare=select),
        stage("cross-entropy", [cross_entropy]),
        stage("near misses", restarts, prepare=target_classes.select_nearest_classes),
        stage("random search", [RandomSearch(model, threat, 100)], access="black-box"),
        stage("shrinking ball", [ShrinkingBallAttack(model, threat)], condition=is_unconverged),
        stage(
            "long random search",
            [RandomSearch(model, threat, 1000)],
            access="black-box",
            condition=is_unconverged,
        ),
    ]


def _build_autoattack_stages(task: Task, threat: Threat) -> list[Stage]:
    if task.labels_per_sample:
        raise ValueError("AutoAttack needs one label per sample. Use suite='default'.")
    draw_count = GRADIENT_DRAWS if task.traits.randomized else 1
    members = (
        AutoAttackMember(name, task.model, threat, task.class_count, draw_count) for name in MEMBERS
    )
    *white_box, square = members
    stages = [Stage(member.name, [member], threat) for member in white_box]
    if task.traits.randomized:
        return stages[:2]  # FAB and Square decide on single draws
    if task.is_image:
        return [*stages, Stage(square.name, [square], threat, "black-box")]
    return [
        *stages,
        Stage("random search", [RandomSearch(task.model, threat, 100)], threat, "black-box"),
    ]


def build_extra_stages(
    attacks: Sequence[Any], model: nn.Module, threat: Threat, is_dense: bool = False
) -> list[Stage]:
    """The user's own attacks, whose results are projected into `threat`."""
    if not isinstance(attacks, Sequence):
        raise TypeError("attacks takes a list, as attacks=[torchattacks.CW(model)].")
    return [_build_extra_stage(attack, model, threat, is_dense) for attack in attacks]


def number_repeated_names(stages: Sequence[Stage]) -> list[Stage]:
    names = [stage.name for stage in stages]
    return [
        replace(stage, name=f"{stage.name} {index + 1}") if names.count(stage.name) > 1 else stage
        for index, stage in enumerate(stages)
    ]


def _build_extra_stage(attack: Any, model: nn.Module, threat: Threat, is_dense: bool) -> Stage:
    name = getattr(attack, "__name__", type(attack).__name__)
    if callable(attack) and not is_attack(attack):
        return Stage(
            name, [Rerun(lambda x, y, _: attack(x, y), model, levels=1, threat=threat)], threat
        )

    potency = as_potency(attack, threat)
    own = potency.threat
    if own.targeted and not getattr(potency, "chooses_targets", False):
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
    # With several labels per sample, a custom loss expects the caller's layout and labels.
    fits_layout = not is_dense or takes_class_labels(potency.loss)
    if not transfer and not own.targeted and own.norm == threat.norm and fits_layout:
        return Stage(name, [potency], threat)
    return Stage(
        name,
        [_CompleteRun(potency, own, model, threat)],
        threat,
        "transfer" if transfer else "white-box",
    )


@dataclass(frozen=True)
class _CompleteRun:
    """An attack whose iterates belong to another model, goal or ball. Only its result counts."""

    attack: Potency
    attack_threat: Threat
    model: nn.Module
    threat: Threat
    levels: int = 1
    loss: Loss = margin
    is_native: bool = True  # the inner run isolates third-party code

    def advance(self, batch: Batch, level: int) -> Batch:
        own, structure, state = self.attack_threat, batch.structure, batch.tally
        x = structure.assemble(own.normalize(batch.x0).to(batch.dtype))
        options = BatchOptions(structure.attacked_key)
        has_custom_layout = batch.y.ndim > 1 and not takes_class_labels(self.attack.loss)
        y = batch.state["caller_labels"] if has_custom_layout else batch.y
        runner = AttackRunner(replace(state.output_format))
        result, outcome = runner.run(
            self.attack, x, y, seed=state.random.integer(2**62), threat=own, options=options
        )
        if unwrap_ddp(self.attack.model) is batch.model:
            state.passes += outcome.passes
        attacked = result if structure.is_single_tensor else result[structure.attacked_key]
        return apply_attack_output(batch, own.to_pixels(attacked))
