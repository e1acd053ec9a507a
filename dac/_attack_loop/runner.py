"""Conversion from the caller's tensors to a `Batch` and back, with no side effects."""

import math
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dac._attack_loop.call_state import CallState, OutputFormat
from dac._attack_loop.input_checks import check_inputs
from dac._attack_loop.loop import Measure, run_attack_loop
from dac._attack_loop.memory_format import prefers_channels_last
from dac._torch_utils.deferred_checks import Check, DeferredChecks, check_now
from dac._torch_utils.freezing import FrozenScope
from dac._torch_utils.inputs import InputKey, InputStructure, move_tensor, split_inputs
from dac._torch_utils.labels import IGNORED
from dac._torch_utils.model_wrappers import unwrap_ddp
from dac._torch_utils.rng import RandomSource, draw_seed
from dac._torch_utils.validation import as_labels
from dac.batch import Batch
from dac.losses import Loss, takes_class_labels
from dac.outcome import Outcome
from dac.potency import Potency
from dac.stopping import AttackConfig, StoppingPolicy
from dac.threats import Threat


def run_attack(
    attack: Potency, x: Any, y: Any, policy: StoppingPolicy | None = None
) -> tuple[Any, Outcome]:
    """Run one call of the attack loop. Return detached examples like `x`, and the `Outcome`.

    `policy` decides when each sample stops. By default, all run to `attack.levels`.
    """
    return AttackRunner().run(attack, x, y, policy, seed=draw_seed())


@dataclass(frozen=True)
class BatchOptions:
    """How to read a batch and run the model on it. `dac.PGD` documents the fields."""

    input_key: InputKey = None
    ignore_index: int = IGNORED
    micro_batch_size: int | None = None

    @classmethod
    def read(cls, attack: object, **overrides: Any) -> BatchOptions:
        """The attack's own settings, under the `overrides` that are not None."""
        own = {name: getattr(attack, name) for name in cls.__match_args__ if hasattr(attack, name)}
        return cls(**own | {name: value for name, value in overrides.items() if value is not None})


@dataclass(eq=False)
class AttackRunner:
    """Runs the calls of one attack object, and keeps what they learn about the model.

    On an accelerator, only the first call waits for its checks. Each later call reports the
    checks of the one before.
    """

    output_format: OutputFormat = field(default_factory=OutputFormat)
    _validated: bool = False
    _checked_batch_statistics: bool = False
    _pending_checks: deque[DeferredChecks] = field(default_factory=deque)

    def __reduce__(self) -> tuple[Any, ...]:
        return AttackRunner, (self.output_format,)

    def run(
        self,
        attack: Potency,
        x: Any,
        y: Any,
        policy: StoppingPolicy | None = None,
        *,
        seed: int | None,
        threat: Threat | None = None,
        options: BatchOptions | None = None,
        eps_scale: float = 1.0,
        measure: Measure | None = lambda batch: {},
    ) -> tuple[Any, Any]:
        """Run `attack`. `threat` and `options` replace its own; `seed` is as in `RandomSource`.

        Return the examples and the `Outcome`, which has the results of `measure`. With `measure`
        None, no outcome is built.
        """
        policy = policy or StoppingPolicy(AttackConfig(attack.levels))
        threat, options = threat or attack.threat, options or BatchOptions.read(attack)
        inputs, structure = split_inputs(x, options.input_key)
        device = get_model_device(attack.model, inputs.device)
        while self._pending_checks:
            self._pending_checks.popleft().run_callbacks()
        deferred = DeferredChecks() if self._validated and device.type != "cpu" else None
        check_inputs(inputs, threat, deferred or check_now)

        def attack_batch(batch: Batch) -> tuple[Tensor, Outcome | None]:
            batch.tally.checks_output = not self._validated
            batch.ramp = eps_scale * policy.config.eps_scale
            batch.threat = threat.scale_eps(batch.ramp)
            pixels, build_outcome = run_attack_loop(attack, batch, policy)
            outcome = build_outcome(measure) if measure else None
            _check_gradients(batch.tally)
            if policy.config.scored_levels and not self._checked_batch_statistics:
                self._checked_batch_statistics = True
                _check_batch_statistics(batch.tally.scope.modules)
            adversarial = batch.threat.to_inputs(batch.x0, pixels, inputs.dtype)
            if threat.normalization is not None:  # unchanged values skip the round trip's error
                clean = move_tensor(inputs.detach(), device)
                adversarial = torch.where(pixels == batch.x0, clean, adversarial)
            return adversarial.to(inputs.device), outcome

        adversarial, outcome = self.apply(
            attack_batch,
            attack.model,
            attack.loss,
            threat,
            (inputs, structure, y),
            random=RandomSource(device, seed),
            options=options,
            check=deferred or check_now,
        )
        self._validated |= len(inputs) > 0
        if deferred:
            deferred.start_copy()
            self._pending_checks.append(deferred)
        return structure.assemble(adversarial), outcome

    def apply[T](
        self,
        function: Callable[[Batch], T],
        model: nn.Module,
        loss: Loss,
        threat: Threat,
        data: tuple[Tensor, InputStructure, Any],
        *,
        random: RandomSource,
        options: BatchOptions,
        check: Check = check_now,
    ) -> T:
        """Call `function` on the clean batch, with the model frozen and autograd on."""
        (inputs, structure, y), device = data, random.device
        scope, model = FrozenScope(model), unwrap_ddp(model)
        try:
            with torch.inference_mode(False), torch.enable_grad(), scope:
                # Copies, because autograd rejects tensors that were created under inference mode.
                x0 = threat.clamp(threat.to_pixels(move_tensor(inputs.detach(), device, copy=True)))
                labels, class_labels = as_labels(y, len(inputs), x0.dtype), None
                if takes_class_labels(loss):
                    labels = class_labels = mark_ignored(
                        move_tensor(labels, device), options.ignore_index
                    )
                else:
                    labels = move_tensor(labels, device, copy=True)
                size = min(len(inputs), options.micro_batch_size or len(inputs))
                state = CallState(
                    model,
                    scope,
                    random,
                    class_labels,
                    check,
                    self.output_format,
                    size,
                    options.micro_batch_size,
                    channels_last=prefers_channels_last(scope.modules, x0),
                )
                rows = torch.arange(len(inputs), device=device)
                structure = structure.to(inputs.device, device)
                batch = Batch(
                    model,
                    loss,
                    threat,
                    inputs.dtype,
                    x0,
                    x0,
                    labels,
                    labels,
                    rows,
                    structure,
                    state,
                )
                if scope.has_lazy_parameters and len(batch):
                    structure.call(model, batch.inputs.clone())
                    scope.freeze_parameters()
                return function(batch)
        except RuntimeError as error:
            if "nference tensor" not in str(error):
                raise
            raise ValueError(
                "The model holds tensors that were created under torch.inference_mode(), which "
                "cannot be differentiated. Build, load and move the model outside inference_mode, "
                "or use torch.no_grad() there."
            ) from error
        finally:
            scope.restore()


def get_model_device(model: nn.Module, default: torch.device) -> torch.device:
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors), default)


def mark_ignored(labels: Tensor, ignore_index: int) -> Tensor:
    """Return a copy of `labels`, as int64 or floats, with `IGNORED` in place of `ignore_index`."""
    labels = labels.to(labels.dtype if labels.is_floating_point() else torch.long, copy=True)
    return (
        labels if ignore_index == IGNORED else labels.masked_fill_(labels == ignore_index, IGNORED)
    )


def _check_batch_statistics(modules: list[nn.Module]) -> None:
    if any(isinstance(m, _BatchNorm) and not m.track_running_stats for m in modules):
        warnings.warn(
            "The model has BatchNorm with track_running_stats=False, so its output changes as "
            "stopped samples leave the batch, and the others get a weaker attack. Track running "
            "statistics, or use a norm that is per sample.",
            stacklevel=2,
        )


def _check_gradients(state: CallState) -> None:
    def warn(max_output: float, max_gradient: float = 1.0) -> None:
        if math.isnan(max_output) or not math.isfinite(max_gradient):
            message = (
                "The attack encountered NaN or infinity, and left the affected pixels unchanged. "
                "Check the model's weights, and prefer bfloat16 to float16."
            )
        elif max_gradient == 0:
            message = (
                "The input gradient was zero for the whole batch, so it was not attacked. Unless "
                "the last layer is still all zeros, look for rounding or saturation in the model."
            )
        else:
            return
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    if state.output_extrema:
        extrema = filter(None, (state.output_extrema, state.gradient_extrema))
        state.check([torch.stack(values).abs().amax() for values in extrema], warn)
