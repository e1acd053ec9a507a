"""The evaluation loop: every batch through every stage, keeping only totals."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dac._attack_loop.checks import check_inputs
from dac._attack_loop.runner import AttackRunner, BatchOptions, enable_autograd
from dac._functional import NoGradientError
from dac._torch_utils.freezing import FrozenScope
from dac._torch_utils.inputs import LabelledBatch
from dac._torch_utils.labels import align_labels, to_class_indices, to_class_logits
from dac._torch_utils.model_wrappers import get_model_device
from dac._torch_utils.norms import flatten_samples
from dac._torch_utils.rng import RandomSource
from dac._torch_utils.straight_through import StraightThrough
from dac.batch import Batch
from dac.evaluation.example_files import Verifier
from dac.evaluation.examples import Examples
from dac.evaluation.gradient_masking import ModelTraits, check_resolution, inspect_model
from dac.evaluation.results import AttackStatistics
from dac.evaluation.stages import ExpectedWorstCase, Stage, WorstCase, counts_labels
from dac.evaluation.suites import (
    Subject,
    Suite,
    build_extra_stages,
    build_suite_stages,
    number_repeated_names,
)
from dac.evaluation.totals import Totals
from dac.losses import margin
from dac.tasks import Task
from dac.threats import Threat

_MIN_SCORE_CHANGE = 0.1  # of a sample's whole change so far, for a stage to count it as fooled


@dataclass
class EvaluationAccumulator:
    """An evaluation in progress, of the worst case over each threat and all those before it."""

    model: nn.Module
    threats: Sequence[Threat]
    suite: Suite
    extra_attacks: Sequence[Any]
    options: BatchOptions
    seed: int
    batch_size: int
    keep_examples: bool = False
    per_attack: bool = False
    class_names: Sequence[str] = ()

    totals: Totals = field(default_factory=Totals)
    runner: AttackRunner = field(default_factory=AttackRunner)
    _task: Task | None = None
    _traits: ModelTraits | None = None
    _random: RandomSource | None = None

    def validate(self, data: LabelledBatch) -> None:
        """Check every sample and label of `data`, before the first attack starts."""
        self._check_inputs(data.inputs, self.threats)
        if data.size:
            self._call_on_clean_batch(lambda batch: batch.output, data.select(slice(2)), data)

    def add_batch(self, data: LabelledBatch, on_stage: Callable[[str], None]) -> None:
        self._check_inputs(data.inputs, self.threats[:-1])  # creating the batch checks the last
        self._call_on_clean_batch(partial(self._evaluate_batch, on_stage, data), data)

    def _check_inputs(self, inputs: Tensor, threats: Sequence[Threat]) -> None:
        for threat in threats if self.options.layer is None else ():
            check_inputs(inputs, threat)

    def get_state(self) -> dict[str, Any]:
        """Return what the batches so far have changed, as JSON data."""
        assert self._random is not None
        random = {"device": str(self._random.device), "random": self._random.get_state()}
        return {"totals": self.totals.to_state()} | random

    def set_state(self, state: dict[str, Any]) -> None:
        self.totals = Totals.from_state(state["totals"])
        self._traits = self.totals.masking.traits
        self._random = RandomSource(torch.device(state["device"]), self.seed)
        self._random.set_state(state["random"])

    def _call_on_clean_batch[T](
        self,
        function: Callable[[Batch], T],
        data: LabelledBatch,
        whole: LabelledBatch | None = None,
    ) -> T:
        """Call `function` on the clean batch, with the model frozen. `data` is part of `whole`."""
        inputs, threat, whole = data.inputs, self.threats[-1], whole or data
        self._random = self._random or RandomSource(
            get_model_device(self.model, inputs.device), self.seed
        )
        # Half precision may be too coarse for eps, so keep it only for a half-precision model.
        dtypes = {tensor.dtype for tensor in (*self.model.parameters(), *self.model.buffers())}
        if inputs.is_floating_point() and inputs.itemsize < 4 and inputs.dtype not in dtypes:
            data = data._replace(inputs=inputs.float())
        scope = FrozenScope(self.model, self.options.layer)
        with enable_autograd():
            batch, _ = self.runner.create_batch(
                scope, margin, threat, data, self._random, self.options, all_labels=whole.labels
            )
            if batch.task.is_per_sample:
                sample_count = max(whole.size, self.totals.input_count)
                batch.tally.full_size = min(self.batch_size, sample_count)
            with scope:
                return function(batch)

    def _evaluate_batch(
        self, on_stage: Callable[[str], None], data: LabelledBatch, batch: Batch
    ) -> None:
        totals, output = self.totals, batch.moved_unchecked(batch.x).output
        self._task = self._task or batch.task
        if type(batch.task) is not type(self._task):
            raise ValueError(
                "The first batch has one label per row and a later one has several, so the task "
                "is ambiguous. Pass task=dac.tasks.MultiLabel()."
            )
        if has_classes := counts_labels(batch.task):
            output, y = align_labels(output, batch.y)
            batch.y = batch.target = to_class_indices(y)
        has_one_label = has_classes and output.ndim == 2
        if self.extra_attacks and has_classes and not has_one_label:
            batch.state["caller_labels"] = data.labels.detach().to(batch.x.device, copy=True)
        if self._traits is None:
            check_resolution(
                replace(batch, threat=next((t for t in self.threats if t.max_eps), batch.threat))
            )
            self._traits = totals.masking.traits = inspect_model(batch)
        worst = (ExpectedWorstCase if self._traits.randomized else WorstCase)(batch, output)
        direction = self._compute_clean_direction(batch, self._traits)
        norms = {threat.norm: threat.geometry for threat in self.threats}
        for norm, geometry in norms.items() if self.suite == "pgd20" else ():
            # Drawn for misclassified samples too, so that all models get the same starts.
            batch.state[f"{norm} noise"] = geometry.noise(batch.x0, 1.0, batch.random)
        subject = Subject(
            self.model,
            batch.task,
            self._traits,
            class_count=output.shape[1] if has_classes else 0,
            labels_per_sample=batch.y[0].numel() if has_classes and not has_one_label else None,
            is_image=batch.x0.ndim == 4 and min(batch.x0.shape[2:]) >= 4,  # Square's windows fit
            is_collapsed=totals.masking.record_clean_batch(worst, output, direction),
        )

        scores, fooled_by = [worst.scores.clone()], [""] * len(batch)
        for threat_index, threat in enumerate(self.threats):
            stages = build_suite_stages(self.suite, subject, threat)
            suite_size, layer = len(stages), self.options.layer
            extra = build_extra_stages(self.extra_attacks, self.model, threat, layer, has_one_label)
            stages += number_repeated_names(extra) if self.per_attack else extra
            earlier: dict[str, AttackStatistics] = {}
            for stage_index, stage in enumerate(stages):
                if stage.condition is None or stage.condition(earlier):
                    on_stage(stage.name)
                    is_alone = self.per_attack and stage_index >= suite_size
                    target = type(worst)(batch, output) if is_alone else worst
                    statistics = self._run_stage(stage, worst, target, scores[0])
                    name = f"{threat.norm}: {stage.name}" if len(norms) > 1 else stage.name
                    totals.add_stage((threat_index, stage_index), replace(statistics, name=name))
                    earlier[stage.name] = statistics
                    if self.keep_examples:
                        fooled = flatten_samples((worst.scores <= 0.5) & (scores[0] > 0.5))
                        for row in fooled.any(1).nonzero().flatten().tolist():
                            fooled_by[row] = fooled_by[row] or stage.name
                if self.per_attack and stage_index == suite_size - 1:
                    totals.per_attack[f"{self.suite} suite"] += float(worst.scores.sum())
            worst.finish()
            scores.append(worst.scores.clone())
        if has_classes:
            totals.add_accuracies(batch.y, scores, output.shape[1], batch.task)
        else:
            totals.add_scores(scores)
        if has_one_label and not self._traits.randomized:
            totals.masking.probe_large_eps(worst.select_remaining())
        if extrema := batch.tally.gradient_extrema:
            totals.masking.non_finite |= not torch.stack(extrema).isfinite().all()
        if self.keep_examples:
            totals.examples.append(self._build_examples(data, worst, fooled_by))
        totals.passes += batch.tally.passes

    def _compute_clean_direction(self, batch: Batch, traits: ModelTraits) -> Tensor:
        """Return the gradient's direction, and record or reject a model that has none."""
        batch = batch.configure(context=StraightThrough if traits.quantizes else nullcontext)
        try:
            # A loss such as the distance to the clean output has no gradient at the clean input.
            return (batch if counts_labels(batch.task) else batch.with_random_start()).direction
        except NoGradientError as error:
            if not self.extra_attacks and self.suite != "autoattack":
                raise ValueError(
                    f"{error} Without one, the model would be overrated. To attack "
                    "through a surrogate model, pass attacks=[dac.PGD(surrogate, eps)]."
                ) from None
            self.totals.masking.no_gradient = True
            return torch.ones_like(batch.x)

    def _run_stage(
        self, stage: Stage, worst: WorstCase, target: WorstCase, clean_scores: Tensor
    ) -> AttackStatistics:
        """Attack `target`: `worst`, or a new one, for the stage's score alone."""
        tally, start_time = worst.clean.tally, time.perf_counter()
        initial_passes, before = tally.passes, worst.scores.clone()
        if stage.threat.max_eps:
            # A missing gradient has been reported, or a straight-through stage replaces this one.
            with suppress(NoGradientError):
                target.run_stage(stage)
        if target is not worst:
            target.finish()
            self.totals.per_attack[stage.name] += float(target.scores.sum())
            worst.merge_results(target)
        after = worst.scores
        if not counts_labels(worst.clean.task):
            tolerance = _MIN_SCORE_CHANGE * (clean_scores - after) + 1e-5 * clean_scores.abs()
            before, after = torch.ones_like(before), (~(before - after > tolerance)).to(after)
        attacked, remaining = map(round, torch.stack([before.sum(), after.sum()]).tolist())
        if stage.access in ("black-box", "transfer"):
            description = f"The {stage.access} attack ({stage.name})"
            self.totals.masking.gradient_free_successes[description] += attacked - remaining
        costs = tally.passes - initial_passes, time.perf_counter() - start_time
        return AttackStatistics(
            stage.name, stage.threat.max_eps, attacked, attacked - remaining, *costs
        )

    def _build_examples(self, data: LabelledBatch, worst: WorstCase, names: list[str]) -> Examples:
        batch, threat = worst.clean, self.threats[-1]
        adversarial = threat.to_inputs(batch.x0, worst.pixels, batch.dtype)
        predictions = align_labels(batch.predict(adversarial), batch.y)[0].argmax(1)
        tensors = batch.inputs, adversarial, batch.y, predictions, worst.scores > 0.5
        clean, adversarial, labels, predictions, robust = (tensor.cpu() for tensor in tensors)
        structure = data.structure
        eight_bit = replace(self, totals=Totals(), per_attack=False, _random=None)

        def compute_logits(rows: Tensor, inputs: Tensor) -> Tensor:
            selected = LabelledBatch(inputs, structure[rows], labels[rows])
            return eight_bit._call_on_clean_batch(
                lambda batch: to_class_logits(batch.output).cpu(), selected
            )

        def attack_eight_bit(rows: Tensor, inputs: Tensor) -> tuple[Tensor, Sequence[str]]:
            eight_bit.threats = [replace(threat, eight_bit=True)]
            eight_bit.add_batch(
                LabelledBatch(inputs, structure[rows], labels[rows]), lambda _: None
            )
            examples = eight_bit.totals.examples.pop()
            return examples.adversarial, examples.attacks

        verifier = Verifier(len(clean), compute_logits, attack_eight_bit)
        columns = clean, adversarial, labels, predictions, robust, tuple(names)
        return Examples(*columns, threat, self.class_names, (verifier,))
