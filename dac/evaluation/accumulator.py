"""The evaluation loop: every batch through every stage, keeping only totals."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dac._attack_loop.gradients import NoGradientError
from dac._attack_loop.input_checks import check_inputs
from dac._attack_loop.norms import flatten_samples
from dac._attack_loop.runner import AttackRunner, BatchOptions, get_model_device, mark_ignored
from dac._torch_utils.labels import align_labels, to_class_indices
from dac._torch_utils.rng import RandomSource
from dac._torch_utils.straight_through import StraightThrough
from dac._torch_utils.validation import as_labels
from dac.batch import Batch
from dac.evaluation.autoattack import supports_square
from dac.evaluation.example_files import Verifier
from dac.evaluation.examples import Examples
from dac.evaluation.model_traits import ModelTraits, check_resolution, inspect_model
from dac.evaluation.randomized import ExpectedWorstCase
from dac.evaluation.results import AttackStatistics
from dac.evaluation.stages import Stage, WorstCase
from dac.evaluation.streaming import LabelledBatch
from dac.evaluation.suites import (
    Suite,
    Task,
    build_extra_stages,
    build_suite_stages,
    number_repeated_names,
)
from dac.evaluation.totals import Totals
from dac.losses import margin
from dac.threats import Threat


@dataclass
class EvaluationAccumulator:
    """An evaluation in progress, at one threat or at several of increasing eps."""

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
    _traits: ModelTraits | None = None
    _random: RandomSource | None = None

    def validate(self, data: LabelledBatch) -> None:
        """Check every sample and label of `data`, before the first attack starts."""
        check_inputs(data.inputs, self.threats[-1])

        def check_all_labels(batch: Batch) -> None:
            labels = as_labels(data.labels, data.size, batch.x.dtype)
            batch.tally.labels = mark_ignored(labels, self.options.ignore_index)
            batch.tally.full_size = min(self.batch_size, data.size)
            _ = batch.logits

        if data.size:
            self._apply(check_all_labels, data.select(slice(2)))

    def add_batch(self, data: LabelledBatch, on_stage: Callable[[str], None]) -> None:
        check_inputs(data.inputs, self.threats[-1])
        self._apply(partial(self._evaluate_batch, on_stage, data), data)

    def get_state(self) -> dict[str, Any]:
        """Return what the batches so far have changed, as JSON data."""
        assert self._random is not None
        random = {"device": str(self._random.device), "random": self._random.get_state()}
        multi_label = self.runner.output_format.multi_label
        return {"totals": self.totals.to_state(), "multi_label": multi_label} | random

    def set_state(self, state: dict[str, Any]) -> None:
        self.totals = Totals.from_state(state["totals"])
        self._traits = self.totals.masking.traits
        self.runner.output_format.multi_label = state["multi_label"]
        self._random = RandomSource(torch.device(state["device"]), self.seed)
        self._random.set_state(state["random"])

    def _apply[T](self, function: Callable[[Batch], T], data: LabelledBatch) -> T:
        inputs, threat = data.inputs, self.threats[-1]
        self._random = self._random or RandomSource(
            get_model_device(self.model, inputs.device), self.seed
        )
        # Half precision may be too coarse for eps, so keep it only for a half-precision model.
        dtypes = {tensor.dtype for tensor in (*self.model.parameters(), *self.model.buffers())}
        if inputs.itemsize < 4 and inputs.dtype not in dtypes:
            data = data._replace(inputs=inputs.float())
        return self.runner.apply(
            function, self.model, margin, threat, data, random=self._random, options=self.options
        )

    def _evaluate_batch(
        self, on_stage: Callable[[str], None], data: LabelledBatch, batch: Batch
    ) -> None:
        totals, state = self.totals, batch.tally
        state.full_size = max(state.full_size, min(self.batch_size, totals.input_count))
        batch, logits = self._classify(batch)
        if self.extra_attacks and logits.ndim > 2:
            labels = as_labels(data.labels, len(batch), batch.x.dtype)
            batch.state["caller_labels"] = labels.to(batch.x.device, copy=True)
        if self._traits is None:
            check_resolution(
                replace(batch, threat=next((t for t in self.threats if t.max_eps), batch.threat))
            )
            self._traits = totals.masking.traits = inspect_model(batch)
        worst = (ExpectedWorstCase if self._traits.randomized else WorstCase)(batch, logits)
        is_collapsed = self._check_gradients(batch, logits, worst.accuracy)
        if self.suite == "pgd20":
            # Drawn for misclassified samples too, so that all models get the same starts.
            batch.state["noise"] = batch.threat.geometry.noise(batch.x0, 1.0, state.random)
        labels_per_sample = batch.y[0].numel() if logits.ndim > 2 else None
        task = Task(
            self.model,
            self._traits,
            logits.shape[1],
            labels_per_sample,
            supports_square(batch.x0),
            is_collapsed,
        )

        accuracies, fooled_by = [worst.accuracy.clone()], [""] * len(batch)
        for threat_index, threat in enumerate(self.threats):
            stages = build_suite_stages(self.suite, task, threat)
            suite_size = len(stages)
            extra = build_extra_stages(self.extra_attacks, self.model, threat, logits.ndim > 2)
            stages += number_repeated_names(extra) if self.per_attack else extra
            earlier: dict[str, AttackStatistics] = {}
            for stage_index, stage in enumerate(stages):
                if stage.condition is None or stage.condition(earlier):
                    on_stage(stage.name)
                    is_alone = self.per_attack and stage_index >= suite_size
                    target = type(worst)(batch, logits) if is_alone else worst
                    statistics = self._run_stage(stage, worst, target)
                    totals.add_stage((threat_index, stage_index), statistics)
                    earlier[stage.name] = statistics
                    if self.keep_examples:
                        fooled = flatten_samples((worst.accuracy <= 0.5) & (accuracies[0] > 0.5))
                        for row in fooled.any(1).nonzero().flatten().tolist():
                            fooled_by[row] = fooled_by[row] or stage.name
                if self.per_attack and stage_index == suite_size - 1:
                    totals.add_attack_alone(f"{self.suite} suite", float(worst.accuracy.sum()))
            worst.finish()
            accuracies.append(worst.accuracy.clone())
        totals.add_accuracies(batch.y, accuracies, logits.shape[1], state.output_format.multi_label)
        if not (self._traits.randomized or labels_per_sample):
            totals.masking.probe_large_eps(worst.select_remaining())
        totals.masking.record_extrema(state.gradient_extrema)
        if self.keep_examples:
            totals.examples.append(self._build_examples(data, worst, fooled_by))
        totals.passes += state.passes

    def _classify(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Return the batch with class indices as labels, and its clean logits."""
        output_format = batch.tally.output_format
        was_multi_label = output_format.multi_label
        logits, y = align_labels(batch.moved_unchecked(batch.x).logits, batch.y)
        if output_format.multi_label != was_multi_label and self.totals.input_count:
            raise ValueError(
                "The first batch has one label per row and a later one has several, so the task "
                "is ambiguous. Pass all the labels as one tensor, or raise batch_size."
            )
        return replace(batch, y=to_class_indices(y), target=to_class_indices(y)), logits

    def _check_gradients(self, batch: Batch, logits: Tensor, accuracy: Tensor) -> bool:
        """Record the signs of gradient masking. Return whether the model has collapsed."""
        masking, quantizes = self.totals.masking, bool(self._traits and self._traits.quantizes)
        try:
            with batch.tally.use(forward_context=StraightThrough if quantizes else None):
                direction = batch.moved_unchecked(batch.x).direction
        except NoGradientError as error:
            if not self.extra_attacks and self.suite != "autoattack":
                raise ValueError(
                    f"{error} Without one, the robust accuracy would be too high. To attack "
                    "through a surrogate model, pass attacks=[dac.PGD(surrogate, eps)]."
                ) from None
            masking.no_gradient, direction = True, torch.ones_like(batch.x)
        return masking.record_clean_batch(batch.y, logits, accuracy, direction)

    def _run_stage(self, stage: Stage, worst: WorstCase, target: WorstCase) -> AttackStatistics:
        """Attack `target`: `worst`, or a new one, for the stage's accuracy alone."""
        state, start_time = worst.clean.tally, time.perf_counter()
        initial_passes, before = state.passes, worst.accuracy.sum()
        context = StraightThrough if stage.access == "straight-through" else None
        try:
            with state.use(forward_context=context, build_graphs=stage.access != "black-box"):
                if stage.threat.max_eps:
                    target.run_stage(stage)
        except NoGradientError:
            pass  # _check_gradients has reported it, or a straight-through stage has replaced this
        if target is not worst:
            target.finish()
            self.totals.add_attack_alone(stage.name, float(target.accuracy.sum()))
            worst.merge_results(target)
        attacked, remaining = map(round, torch.stack([before, worst.accuracy.sum()]).tolist())
        if stage.access in ("black-box", "transfer"):
            description = f"The {stage.access} attack ({stage.name})"
            self.totals.masking.gradient_free_successes[description] += attacked - remaining
        costs = state.passes - initial_passes, time.perf_counter() - start_time
        return AttackStatistics(
            stage.name, stage.threat.max_eps, attacked, attacked - remaining, *costs
        )

    def _build_examples(self, data: LabelledBatch, worst: WorstCase, names: list[str]) -> Examples:
        batch, threat = worst.clean, self.threats[-1]
        adversarial = threat.to_inputs(batch.x0, worst.pixels, batch.dtype)
        predictions = align_labels(batch.predict(adversarial), batch.y)[0].argmax(1)
        tensors = batch.inputs, adversarial, batch.y, predictions, worst.accuracy > 0.5
        clean, adversarial, labels, predictions, robust = (tensor.cpu() for tensor in tensors)
        structure = data.structure
        eight_bit = replace(self, totals=Totals(), per_attack=False, _random=None)

        def compute_logits(rows: Tensor, inputs: Tensor) -> Tensor:
            selected = LabelledBatch(inputs, structure[rows], labels[rows])
            return eight_bit._apply(lambda batch: eight_bit._classify(batch)[1].cpu(), selected)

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
