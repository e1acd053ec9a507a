"""`evaluate` and `robustness_curve`."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast, get_args

import torch
from torch import nn

from dac._attack_loop.lockstep import run_in_lockstep
from dac._attack_loop.runner import BatchOptions
from dac._torch_utils.freezing import FrozenScope
from dac._torch_utils.inputs import InputKey
from dac._torch_utils.labels import IGNORED
from dac._torch_utils.norms import NormName
from dac._torch_utils.validation import check_count, check_model
from dac.evaluation.accumulator import EvaluationAccumulator
from dac.evaluation.examples import Examples, find_class_names
from dac.evaluation.progress import StageProgress, show_progress
from dac.evaluation.results import Curve, Evaluation
from dac.evaluation.stages import counts_labels
from dac.evaluation.streaming import (
    Shard,
    count_samples,
    is_single_batch,
    read_batch,
    read_batches,
    resize_batches,
)
from dac.evaluation.suites import Suite, build_extra_stages
from dac.evaluation.totals import Totals
from dac.tasks import Classification, ModelLoss, Task
from dac.threats import (
    PIXEL_BOUNDS,
    Bounds,
    Normalization,
    PerFeature,
    Threat,
    build_union,
    resolve_bounds,
)

type BatchCallback = Callable[[dict[str, Any], Examples | None], None]


def evaluate(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    eps: PerFeature | Sequence[PerFeature],
    norm: NormName | Sequence[NormName] = "linf",
    task: Task | None = None,
    layer: nn.Module | None = None,
    suite: Suite = "default",
    attacks: Sequence[Any] = (),
    bounds: Bounds = PIXEL_BOUNDS,
    normalization: Normalization = None,
    input_key: InputKey = None,
    ignore_index: int = IGNORED,
    eight_bit: bool = False,
    batch_size: int = 128,
    micro_batch_size: int | None = None,
    seed: int = 0,
    keep_examples: bool = False,
    sharded: bool = False,
    progress: bool = True,
    per_attack: bool = False,
    on_batch: BatchCallback | None = None,
    resume_from: dict[str, Any] | None = None,
) -> Evaluation:
    """The task's clean and worst-case score, by default accuracy, with checks for gradient masking.

    A sample is robust if the model classifies it correctly when clean and at every iterate of
    every attack. For another score, each sample counts with its worst iterate.

    The model, the inputs and the random state are unchanged. A module that these
    attacks would overrate can set `evaluation_error` to a message, which is raised as a ValueError.

    Args:
        model: The model to evaluate.
        x: Inputs, as a tensor, tuple or mapping. Or a dataset or loader of `(inputs, labels)`,
            or of mappings with a "labels" entry.
        y: Labels, if `x` is one batch of inputs.
        eps: The attacker's budget, in pixels: a number or, in L-infinity, a tensor per feature.
        norm: "linf", "l2", "l1", or "patch" for a square of `eps` pixels a side at the worst of
            many positions. Several norms, with one `eps` each, give their union's worst case.
        task: A `dac.tasks.Task`, for a model that is not a plain classifier.
        layer: A submodule whose output is perturbed in place of the input, as in `PGD`.
        suite: "default", "pgd20" or "autoattack".
        attacks: More attacks to run afterwards, projected into the budget: whatever `Curriculum`
            takes, or functions of `(x, y)`. One built on another model is a transfer attack.
        bounds: The lowest and highest valid pixel, as numbers or tensors per feature, or None.
        normalization: `(mean, std)` per channel, if the inputs are already normalised.
        input_key: The key or index of the tensor to attack, as in `PGD`.
        ignore_index: The label that marks unlabelled samples, pixels or tokens.
        eight_bit: Evaluate examples after rounding to 8 bits, so that they can be saved as PNG.
        batch_size: The most samples that are attacked at once. Smaller batches are merged.
        micro_batch_size: A lower limit on the same, named as in `PGD`.
        seed: The same seed gives the same result.
        keep_examples: Keep every sample in `.examples`. Memory then grows with the data.
        sharded: Share the work among the processes of `torch.distributed`. Each makes this call
            with all the data, and gets the whole result, in which every sample counts once.
        progress: Show progress on standard error: a bar in a terminal, else a line every 20 s.
        per_attack: Run each of `attacks` on every correct sample, for its accuracy alone.
        on_batch: Called after each batch with a state, as JSON data, and any examples to keep,
            which the result then does not hold.
        resume_from: Such a state, from an interrupted call with the same model, data and
            arguments. Its batches are not attacked again.
    """
    threats = _build_threats(eps, norm, resolve_bounds(bounds, layer), normalization, eight_bit)
    if len(threats) > 1 and (keep_examples or per_attack):
        raise ValueError("keep_examples and per_attack need one norm. Evaluate each norm alone.")
    options = BatchOptions(task, layer, input_key, ignore_index, micro_batch_size)
    accumulator = _create_accumulator(model, threats, suite, attacks, options, seed, batch_size)
    task = task or Classification()
    if keep_examples and (layer is not None or not counts_labels(task)):
        raise ValueError(
            "keep_examples needs a task that is scored by accuracy, and no layer=. For other "
            "examples, call dac.PGD."
        )
    accumulator.keep_examples, accumulator.per_attack = keep_examples, per_attack
    accumulator.class_names = find_class_names(model, x)
    shard = Shard.create(x, keep_examples) if sharded else Shard()
    if resume_from:
        if keep_examples and not on_batch:
            raise ValueError("resume_from holds no examples. Receive them through on_batch.")
        accumulator.set_state(resume_from)
    skipped_count = resume_from["batch_count"] if resume_from else 0
    totals = _run_evaluation(accumulator, x, y, progress, shard, on_batch, skipped_count)
    return totals.build_result(suite, threats, task)


def robustness_curve(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    eps: Iterable[PerFeature],
    norm: NormName = "linf",
    task: Task | None = None,
    layer: nn.Module | None = None,
    suite: Suite = "default",
    attacks: Sequence[Any] = (),
    bounds: Bounds = PIXEL_BOUNDS,
    normalization: Normalization = None,
    input_key: InputKey = None,
    ignore_index: int = IGNORED,
    eight_bit: bool = False,
    batch_size: int = 128,
    micro_batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Curve:
    """`evaluate` at each of several `eps`. A sample fooled at one is not attacked at the next."""
    radii, bounds = eps if isinstance(eps, Iterable) else (), resolve_bounds(bounds, layer)
    threats = [*{*_build_threats(r, norm, bounds, normalization, eight_bit) for r in radii}]
    if not threats:
        raise ValueError("eps must list the budgets to try, as eps=[2 / 255, 4 / 255, 8 / 255].")
    threats.sort(key=lambda threat: threat.max_eps)
    for smaller, larger in itertools.pairwise(threats):
        if torch.as_tensor(smaller.eps > larger.eps).any():  # type: ignore[operator]
            raise ValueError("Each per-feature eps must contain the smaller ones, as multiples do.")
    options = BatchOptions(task, layer, input_key, ignore_index, micro_batch_size)
    accumulator = _create_accumulator(model, threats, suite, attacks, options, seed, batch_size)
    totals = _run_evaluation(accumulator, x, y, progress, Shard())
    task = task or Classification()
    clean_score, *scores = totals.compute_mean_scores(task)
    warnings = totals.masking.format_warnings(totals.input_count)
    max_radii = tuple(threat.max_eps for threat in threats)
    return Curve(
        suite,
        norm,
        totals.input_count,
        max_radii,
        tuple(scores),
        clean_score,
        warnings,
        task.score_name,
    )


def _build_threats(
    eps: Any, norm: Any, bounds: Bounds, normalization: Normalization, eight_bit: bool
) -> list[Threat]:
    settings = {"bounds": bounds, "normalization": normalization, "eight_bit": eight_bit}
    threats = build_union(eps, norm, **settings)
    for threat in threats:
        threat.check_length("eps", cast(PerFeature, threat.eps))  # rejects None
    return threats


def _create_accumulator(
    model: nn.Module,
    threats: list[Threat],
    suite: Suite,
    attacks: Sequence[Any],
    options: BatchOptions,
    seed: int,
    batch_size: int,
) -> EvaluationAccumulator:
    check_model(model)
    for module in model.modules():
        if isinstance(message := getattr(module, "evaluation_error", None), str):
            raise ValueError(message)
    check_count("batch_size", batch_size)
    options.validate(model)
    task = options.task
    if (
        task
        and task.higher_is_better is None
        and type(task).compute_score is not Task.compute_score
    ):
        raise ValueError(
            f"{type(task).__name__} defines compute_score, so set its higher_is_better to True or "
            "False. The worst case depends on it."
        )
    batch_size = min(batch_size, options.micro_batch_size or batch_size)
    if suite not in (suites := get_args(Suite.__value__)):
        raise ValueError(f"Unknown suite {suite!r}. Use one of {', '.join(suites)}.")
    if suite != "default" and any(threat.norm == "patch" for threat in threats):
        raise ValueError(f"The {suite} suite has no patch attack. Use the default suite.")
    build_extra_stages(attacks, model, threats[-1], options.layer)  # validates them
    options = replace(options, micro_batch_size=None)
    return EvaluationAccumulator(model, threats, suite, attacks, options, seed, batch_size)


def _run_evaluation(
    accumulator: EvaluationAccumulator,
    x: Any,
    y: Any,
    progress: bool,
    shard: Shard,
    on_batch: BatchCallback | None = None,
    skipped_count: int = 0,
) -> Totals:
    options, batch_size = accumulator.options, accumulator.batch_size
    whole = read_batch(x, y, options) if is_single_batch(x, y) else None
    batches = [whole] if whole else read_batches(x, batch_size, options, accumulator.seed)
    resized = resize_batches(batches, batch_size * shard.process_count)
    has_collectives = shard.process_count > 1 and isinstance(options.task, ModelLoss)
    stage = StageProgress("Evaluating", whole.size if whole else count_samples(x))

    def on_stage(name: str) -> None:
        stage.description = f"Evaluating ({name})"

    with (
        show_progress(stage, progress and not shard.rank),
        run_in_lockstep(FrozenScope(accumulator.model, options.layer), has_collectives) as lockstep,
    ):
        if whole:
            accumulator.validate(whole)
        elif lockstep and (first := next(resized, None)):
            accumulator.validate(first)  # a process that gets no rows has this pass to repeat
            resized = itertools.chain([first], resized)
        for index, batch in enumerate(shard.shard_batches(resized)):
            if index >= skipped_count:
                accumulator.add_batch(batch, on_stage)
                if on_batch:
                    state = accumulator.get_state() | {"batch_count": index + 1}
                    examples = accumulator.totals.examples
                    on_batch(copy.deepcopy(state), examples.pop() if examples else None)
            stage.completed += batch.size * shard.process_count
    return shard.merge(accumulator.totals)
