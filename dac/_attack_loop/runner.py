"""One attack call: build a checked `Batch`, freeze the model, attack, and convert the result back.

An unscored call of PGD goes to the pure function `run_pgd`, and any other to `run_attack_loop`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dac import losses, tasks
from dac._attack_loop import checks
from dac._attack_loop.attack_replay import AttackReplay
from dac._attack_loop.lockstep import Lockstep, get_lockstep, run_in_lockstep
from dac._attack_loop.loop import StopRecord, create_stop_record, run_attack_loop
from dac._functional import ModelCall, run_pgd
from dac._torch_utils.freezing import FrozenScope
from dac._torch_utils.hooks import capture_output
from dac._torch_utils.inputs import InputKey, LabelledBatch, move_tensors, parse_batch
from dac._torch_utils.labels import IGNORED, is_multi_hot
from dac._torch_utils.model_wrappers import get_model_device, unwrap_ddp
from dac._torch_utils.rng import RandomSource, draw_seed
from dac._torch_utils.transfers import Check, DeferredChecks, check_now
from dac._torch_utils.validation import check_count
from dac.batch import Batch, CallState
from dac.memory_format import prefers_channels_last
from dac.outcome import Outcome
from dac.potency import Potency, ReplayMode, StepPlan, add_default_members
from dac.stopping import AttackConfig, StoppingPolicy
from dac.threats import Threat

type Measure = Callable[[Batch], dict[str, Tensor]]
"""Computes statistics of a call's final examples."""


def run_attack(
    attack: Any, x: Any, y: Any, policy: StoppingPolicy | None = None
) -> tuple[Any, Outcome]:
    """Run one call of a `Potency`. Return detached examples like `x`, and the `Outcome`.

    `policy` decides when each sample stops. By default, all run to `attack.levels`. If the attack
    has a `layer`, the first item is the perturbation of that module's output.
    """
    return AttackRunner().run(add_default_members(attack), x, y, policy, seed=draw_seed())


@dataclass(frozen=True)
class BatchOptions:
    """How to read a batch and run the model on it. `dac.PGD` documents the fields."""

    task: tasks.Task | None = None
    layer: nn.Module | None = None
    input_key: InputKey = None
    ignore_index: int = IGNORED
    micro_batch_size: int | None = None
    replay: ReplayMode = False

    @classmethod
    def read(cls, attack: Potency, **overrides: Any) -> BatchOptions:
        """The attack's own settings, under the `overrides` that are not None."""
        own = {name: getattr(attack, name) for name in cls.__match_args__}
        return cls(**own | {name: value for name, value in overrides.items() if value is not None})

    def validate(self, model: nn.Module) -> None:
        if not isinstance(self.task, tasks.Task | None):
            raise TypeError(
                f"task must be an instance, as dac.tasks.Regression(), got {self.task!r}."
            )
        if self.layer is not None and not any(self.layer is module for module in model.modules()):
            raise ValueError(
                "layer must be a submodule of the model, such as model.get_input_embeddings()."
            )
        if self.replay not in (False, True, "compile"):
            raise ValueError(f"replay must be False, True or 'compile', got {self.replay!r}.")
        if self.replay == "compile" and self.layer is not None:
            raise ValueError("replay='compile' cannot trace the hook of layer=. Pass replay=True.")
        if self.micro_batch_size is not None:
            check_count("micro_batch_size", self.micro_batch_size)


@dataclass(eq=False)
class AttackRunner:
    """Runs the calls of one attack object.

    On an accelerator, only the first call waits for its checks. Each later call reports the
    checks of the one before.
    """

    _default_task: tasks.Task | None = None  # selected once, from the first batch
    _custom_task: tasks.CustomLoss | None = None
    _validated: bool = False
    _replay: AttackReplay = field(default_factory=AttackReplay)
    _pending_checks: DeferredChecks = field(default_factory=DeferredChecks)

    def __reduce__(self) -> tuple[Any, ...]:
        return AttackRunner, (self._default_task,)

    def run(
        self,
        attack: Potency,
        x: Any,
        y: Any,
        policy: StoppingPolicy | None = None,
        *,
        seed: int | None,
        mask: Any = None,
        threat: Threat | None = None,
        options: BatchOptions | None = None,
        eps_scale: float = 1.0,
        measure: Measure = lambda batch: {},
        builds_outcome: bool = True,
        is_collective: bool = False,
    ) -> tuple[Any, Any]:
        """Run `attack`. `threat` and `options` replace its own; `seed` is as in `RandomSource`.

        Return the examples, or with a layer its perturbation, and the `Outcome`, which has the
        results of `measure`, or None without `builds_outcome`. `is_collective` says that every
        process makes this call.
        """
        policy = policy or StoppingPolicy(AttackConfig(attack.levels))
        config, threat = policy.config, threat or attack.threat
        if not attack.starts_afresh and config.max_level > attack.levels:
            raise ValueError(
                f"max_level={config.max_level} exceeds the attack's {attack.levels} levels."
            )
        options = options or BatchOptions.read(attack)
        data = parse_batch(x, y, options.input_key, options.layer)
        random = RandomSource(get_model_device(attack.model, data.inputs.device), seed)
        previous_checks, self._pending_checks = self._pending_checks, DeferredChecks()
        previous_checks.run_callbacks()
        check = self._pending_checks if self._validated else check_now

        scope = FrozenScope(attack.model, options.layer)
        try:
            # A model's own loss may average over the processes, as DETR's does.
            has_collectives = is_collective and isinstance(options.task, tasks.ModelLoss)
            with enable_autograd(), run_in_lockstep(scope, has_collectives) as lockstep:
                if lockstep and not data.size:
                    raise ValueError("A sharded model needs a sample on every process. Pad x.")
                batch, clean = self.create_batch(
                    scope, attack.loss, threat, data, random, options, check, mask
                )
                ramp = eps_scale * config.eps_scale
                batch = replace(
                    batch, threat=threat.scale_eps(ramp), ramp=ramp, large_steps=config.large_steps
                )
                plan = self._plan_unscored_call(attack, batch, config, options, lockstep)
                result = record = None
                if plan and options.replay and self._validated and not lockstep:
                    # A replay freezes the model itself, so that its graph has that work too.
                    result = self._replay(batch, plan, scope, threat, options.replay == "compile")
                with scope:
                    if plan:
                        with lockstep.allow_passes() if lockstep else nullcontext():
                            pixels, output, extrema = result or run_pgd(
                                batch.call,
                                batch.loss,
                                batch.threat,
                                batch.dtype,
                                batch.structure,
                                batch.x0,
                                batch.y,
                                batch.mask,
                                batch.eps,
                                *plan,
                            )
                        batch.tally.passes += len(batch) * len(plan[1])
                        batch.tally.record_output(output)
                        batch.tally.gradient_extrema += extrema
                    else:
                        pixels, record = run_attack_loop(attack, batch, policy)
                    outcome = (
                        _build_outcome(batch, pixels, record, policy, measure)
                        if builds_outcome
                        else None
                    )
        finally:
            scope.restore()  # again, in case a KeyboardInterrupt skipped the scope's exit

        checks.check_extrema(batch.tally, check)
        if config.scored_levels and not self._validated:
            checks.check_batch_statistics(scope.modules)
        self._validated |= len(batch) > 0
        self._pending_checks.start_copy()
        adversarial = batch.threat.to_inputs(batch.x0, pixels, batch.dtype)
        if threat.normalization is not None:  # unchanged values skip the round trip's error
            adversarial = torch.where(pixels == batch.x0, clean, adversarial)
        if options.layer is not None:
            return adversarial.to(pixels.dtype) - clean, outcome
        return data.structure.assemble(adversarial.to(data.inputs.device)), outcome

    def create_batch(
        self,
        scope: FrozenScope,
        loss: losses.Loss,
        threat: Threat,
        data: LabelledBatch,
        random: RandomSource,
        options: BatchOptions,
        check: Check = check_now,
        mask: Any = None,
        all_labels: Any = None,
    ) -> tuple[Batch, Tensor]:
        """Return the checked, clean batch on the model's device, and the tensor that it attacks.

        Any pass that this needs runs inside `scope`. If `data` is part of a data set, `all_labels`
        has that set's labels, to select the task and to be checked.
        """
        model, device, layer = unwrap_ddp(scope.modules[0]), random.device, options.layer
        structure = data.structure.to(data.inputs.device, device)
        # Copies, because autograd rejects tensors that were created under inference mode.
        clean = move_tensors(data.inputs, device, copy=True)
        y = move_tensors(data.labels, device, copy=True)
        is_whole = all_labels is None or all_labels is data.labels
        data, all_labels = LabelledBatch(clean, structure, y), y if is_whole else all_labels
        task = options.task or self._select_default_task(scope, loss, data, all_labels, check)
        y = _prepare_target(task, y, options.ignore_index)
        micro_batch_size = options.micro_batch_size if task.is_per_sample else 1
        call = ModelCall(model, task, None, micro_batch_size, lockstep=get_lockstep(model))
        if not self._validated and any(map(is_lazy, model.parameters())):
            with scope, torch.no_grad():
                call(structure, y, clean.clone())
        if layer is not None:
            parts = data._replace(labels=y).split(options.micro_batch_size or data.size or 1)
            runs = (partial(call, p.structure, p.labels, p.inputs) for p in parts)
            structure = structure.with_constant(clean)
            with scope:
                clean = torch.cat([capture_output(layer, run, not call.lockstep) for run in runs])
            if not clean.is_floating_point() or clean.shape[:1] != (data.size,):
                raise ValueError(
                    f"layer= must return floats with one row for each of {data.size} samples, got "
                    f"{clean.dtype} of shape {tuple(clean.shape)}. Choose another module."
                )
        checks.check_inputs(clean, threat, check, is_masked=mask is not None)
        x0 = threat.clamp(threat.to_pixels(clean))
        tally = CallState(min(data.size, call.micro_batch_size or data.size))
        if isinstance(task, tasks.Classification):
            labels = y if is_whole else _prepare_target(task, all_labels, options.ignore_index)
            tally.check_output = partial(checks.check_logits, labels, check, not self._validated)
        channels_last = prefers_channels_last(scope.modules, x0)
        batch = Batch(
            call=replace(call, layer=layer, channels_last=channels_last),
            loss=tasks.select_loss(task, loss),
            threat=threat,
            dtype=clean.dtype,
            x0=x0,
            x=x0,
            y=y,
            target=y,
            indices=torch.arange(data.size, device=device),
            structure=structure,
            tally=tally,
            random=random,
            mask=None if mask is None else checks.broadcast_mask(mask, x0),
        )
        return batch, clean

    def _plan_unscored_call(
        self,
        attack: Potency,
        batch: Batch,
        config: AttackConfig,
        options: BatchOptions,
        lockstep: Lockstep | None,
    ) -> StepPlan | None:
        """Return the arguments for `run_pgd`, or None if the call needs the attack loop."""
        fits_one_pass = 0 < len(batch) <= (options.micro_batch_size or len(batch))
        if batch.call.lockstep:  # all processes must take the same path, whatever their batch size
            fits_one_pass &= lockstep is not None and options.micro_batch_size is None
        # The loop checks the graph of a classifier's first output for a softmax.
        is_checked = self._validated or not isinstance(batch.task, tasks.Classification)
        if fits_one_pass and is_checked and config.max_level and not config.scored_levels:
            return attack.plan_steps(batch, config.max_level)
        return None

    def _select_default_task(
        self,
        scope: FrozenScope,
        loss: losses.Loss,
        data: LabelledBatch,
        all_labels: Any,
        check: Check,
    ) -> tasks.Task:
        if loss not in losses.CLASS_LOSSES:
            if self._custom_task is None or self._custom_task.loss != loss:
                self._custom_task = tasks.CustomLoss(loss)
            return self._custom_task
        if self._default_task is None and data.size:
            model = unwrap_ddp(scope.modules[0])
            y, shape = tasks.Classification().prepare_target(all_labels), None
            if y.shape[1:].numel() > 1:  # the layout depends on the shape of the logits
                inputs, structure, labels = data.select(slice(2))
                call = ModelCall(model, tasks.Task(), lockstep=get_lockstep(model))
                with scope, torch.no_grad():
                    shape = call(structure, labels, inputs.clone()).shape
            self._default_task = tasks.select_default_task(model, y, shape)
        elif (
            type(self._default_task) is tasks.Classification
            and data.size
            and getattr(all_labels, "ndim", 0) == 2
        ):
            # The earlier batches of multi-label data may have had one label per row.
            check(
                [is_multi_hot(all_labels) & (all_labels.shape[1] > 1)], self._switch_to_multi_label
            )
        return self._default_task or tasks.Classification()

    def _switch_to_multi_label(self, has_several_labels: float) -> None:
        self._default_task = tasks.MultiLabel() if has_several_labels else self._default_task


@contextmanager
def enable_autograd() -> Iterator[None]:
    """Turn autograd on, also under `no_grad` or `inference_mode`."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    except RuntimeError as error:
        if "nference tensor" not in str(error):
            raise
        raise ValueError(
            "The model holds tensors that were created under torch.inference_mode(), which "
            "cannot be differentiated. Build, load and move the model outside inference_mode, "
            "or use torch.no_grad() there."
        ) from error


def _build_outcome(
    batch: Batch,
    pixels: Tensor,
    record: StopRecord | None,
    policy: StoppingPolicy,
    measure: Measure,
) -> Outcome:
    result, threat = batch.configure(build_graphs=False).moved_unchecked(pixels), batch.threat
    statistics = policy.get_statistics(result) | measure(result)
    return Outcome(
        *(record or create_stop_record(batch, policy)),
        unperturbed=threat.unmoved(batch.x0, batch.as_received(pixels)),
        passes=batch.tally.passes,
        threshold=policy.config.threshold,
        eps=None if threat.eps is None else threat.max_eps,
        statistics=statistics,
        gap=policy.config.gap,
    )


def _prepare_target(task: tasks.Task, y: Any, ignore_index: int) -> Any:
    y = task.prepare_target(y)
    is_marked = ignore_index == IGNORED or not isinstance(task, tasks.Classification)
    return y if is_marked else y.masked_fill(y == ignore_index, IGNORED)
