"""The curriculum: an attack whose strength a rule sets at each optimiser step."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dac._attack_loop.runner import AttackRunner, BatchOptions
from dac._torch_utils.hooks import check_has_no_layer, perturb_output
from dac._torch_utils.inputs import InputKey
from dac._torch_utils.model_wrappers import disable_compilation, gather_statistics
from dac._torch_utils.rng import derive_seed
from dac._torch_utils.validation import StaleModelDetector, check_model
from dac.attacks import as_potency, resolve_threat
from dac.batch import Criterion
from dac.outcome import Outcome
from dac.potency import Potency, ReplayMode
from dac.rules import Rule, build_rule
from dac.schedules import Schedule
from dac.tasks import Task
from dac.threats import Normalization, Threat

# A call's mode ranks how much it looks like training: 2 for model.train(), plus 1 for autograd.
_MODE_COUNT = 4
_CALLS_BEFORE_STEP_WARNING = 65  # more than gradient accumulation is likely to need


class Curriculum:
    """Runs only as much of an attack as training needs.

    A rule from `dac.rules` decides eps and when the attack stops. Without `rule`, the other
    arguments build one: a `PaperRule` with `c_max` or `criterion`, and otherwise a `DefaultRule`.

    Args:
        attack: `dac.PGD`, a torchattacks object, a `Rerun` or any `Potency`.
        duration: The run's length in optimiser steps. The default rule warns there if eps is
            still reduced, and the paper's rule reaches full strength there.
        rule: A `dac.rules.Rule`, in place of the arguments that build one.
        c_max: Follow the paper: absolute FOSC, under a threshold that falls linearly from this.
        schedule: Any function from step to threshold, in place of `duration` and `c_max`. It
            turns the default rule's control of eps off.
        criterion: Any function from a `Batch` to one score per sample.
        threat: A ball and bounds to project into, in place of the attack's own.
        eps_ramp: Steps over which the ball grows to full size, or a function from step to
            fraction of eps. It replaces the default rule's own control of eps.
        initial: The first level to score.
        maximum: The level of full strength, in place of the attack's own setting.
        increment: The gap between scored levels. By default they quadruple for an attack that
            must be re-run, and rise by one otherwise.
        task: As in `PGD`, like the five arguments after it, which apply to any attack. Under the
            default rule, torchattacks' PGD, PGDL2 and BIM use `replay` too.
        synchronize: Under `torch.distributed`, sum the rule's statistics over all processes, so
            that they share one state. Every process must then call `step()`.

    Attributes:
        rule: The rule in use.
        last: The `Outcome` of the latest call.
    """

    def __init__(
        self,
        attack: Any,
        duration: int | None = None,
        *,
        rule: Rule | None = None,
        c_max: float | None = None,
        schedule: Schedule | None = None,
        criterion: Criterion | None = None,
        threat: Threat | None = None,
        eps_ramp: int | Schedule | None = None,
        initial: int = 1,
        maximum: int | None = None,
        increment: int | None = None,
        task: Task | None = None,
        normalization: Normalization = None,
        input_key: InputKey = None,
        ignore_index: int | None = None,
        micro_batch_size: int | None = None,
        replay: ReplayMode | None = None,
        synchronize: bool = True,
    ) -> None:
        arguments: dict[str, Any] = {"duration": duration, "c_max": c_max, "schedule": schedule}
        arguments |= {"criterion": criterion, "eps_ramp": eps_ramp, "initial": initial}
        arguments |= {"maximum": maximum, "increment": increment}
        passed = [k for k, v in arguments.items() if v is not None and (k, v) != ("initial", 1)]
        if rule is not None and passed:
            raise ValueError(f"{passed[0]}= has no effect with rule=. Configure the rule instead.")
        if rule is not None and not isinstance(rule, Rule):
            raise TypeError(f"rule must be an instance of dac.rules.Rule, got {rule!r}.")
        if threat is not None and not isinstance(threat, Threat):
            raise TypeError("threat= takes a dac.Threat, such as Threat(8 / 255, 'linf').")
        self.attack, self.rule = attack, rule or build_rule(**arguments)
        self._threat, self._normalization = threat, normalization
        self._options: dict[str, Any] = {"task": task, "input_key": input_key, "replay": replay}
        self._options |= {"ignore_index": ignore_index, "micro_batch_size": micro_batch_size}
        self._runner, self._step, self._synchronize = AttackRunner(), 0, synchronize
        self._call_counts = [0] * _MODE_COUNT
        self._statistics: dict[int, dict[str, Tensor]] = {}  # of this step, by mode
        self._last: Outcome | None = None
        self._is_copy = False
        self._stale_model_detector: StaleModelDetector | None = None

        potency = self._get_potency()
        check_model(potency.model)
        BatchOptions.read(potency, **self._options).validate(potency.model)
        self.rule.create_policy(0, potency)  # validates the rule's settings against the attack
        self.rule.eps_scheduler.get_scale(0)
        if self._resolve_threat(potency).eps is None and eps_ramp is not None:
            raise ValueError("eps_ramp requires threat.eps, which is None. Pass threat= too.")

    def __call__(self, x: Any, y: Any, *, mask: Any = None) -> Any:
        """Return adversarial examples for this step, detached, with the structure of `x`.

        `mask` broadcasts to the attacked tensor, and only its true entries change.
        """
        return self._attack(x, y, mask, allows_layer=False)[1]

    def perturb(self, x: Any, y: Any, *, mask: Any = None) -> AbstractContextManager[Any]:
        """Attack the batch, and return a context manager that yields the model's inputs.

        With `layer=`, those are `x`, and the perturbation is added to the layer's output inside the
        block, so earlier layers get their gradients. Under gradient checkpointing, run the backward
        pass inside the block too.
        """
        layer, result = self._attack(x, y, mask, allows_layer=True)
        return perturb_output(layer, x, result)

    @disable_compilation
    def _attack(self, x: Any, y: Any, mask: Any, allows_layer: bool) -> tuple[Any, Any]:
        """Return the attack's layer, and the examples or that layer's perturbation."""
        potency = self._get_potency()
        check_has_no_layer(None if allows_layer else potency.layer)
        policy = self.rule.create_policy(self._step, potency)
        # Each mode has its own random starts and statistics, so validation cannot affect training.
        mode = 2 * int(potency.model.training) + int(torch.is_grad_enabled())
        call_count = self._call_counts[mode]
        adversarial, self._last = self._runner.run(
            potency,
            x,
            y,
            policy,
            seed=derive_seed(call_count) if call_count else None,
            mask=mask,
            threat=self._resolve_threat(potency),
            options=BatchOptions.read(potency, **self._options),
            eps_scale=self.rule.eps_scheduler.get_scale(self._step),
            measure=partial(self.rule.eps_scheduler.measure, self._step),
            is_collective=self._synchronize and mode == _MODE_COUNT - 1,
        )
        self._call_counts[mode] += 1
        statistics = self._statistics.setdefault(mode, {})
        for name, value in self._last.statistics.items():
            statistics[name] = statistics[name] + value if name in statistics else value
        if self._is_copy and not self._stale_model_detector:
            self._stale_model_detector = StaleModelDetector(potency.model)
        if self._step == 0 and mode and self._call_counts[mode] == _CALLS_BEFORE_STEP_WARNING:
            warnings.warn(
                f"The curriculum has been called {self._call_counts[mode]} times but is still at "
                "step 0. Call curriculum.step() after each optimizer.step().",
                stacklevel=4,
            )
        return potency.layer, adversarial

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_copy": True, "_stale_model_detector": None}

    def __repr__(self) -> str:
        potency = self._get_potency()
        config = self.rule.create_policy(self._step, potency).config
        levels = sorted({*config.scored_levels, config.max_level})
        path = f"re-run at {levels}" if potency.starts_afresh else "native"
        return f"Curriculum({potency!r}, {path}, step={self._step}, threshold={self.threshold:.3g})"

    @property
    def last(self) -> Outcome:
        if self._last is None:
            raise AttributeError("There is no `last` until the first call of curriculum(x, y).")
        return self._last

    @property
    def threshold(self) -> float:
        """The score that counts as sufficient, which the default rule finds in its checks."""
        return self.rule.create_policy(self._step, self._get_potency()).config.threshold

    def step(self) -> None:
        """Update the rule and increment the step count. Call it once per optimiser step."""
        if self._stale_model_detector and self._statistics:
            self._stale_model_detector.check_step()
        statistics = self._statistics[max(self._statistics)] if self._statistics else {}
        statistics = gather_statistics(statistics, self._synchronize)
        self.rule.update_state(self._step, statistics)  # first, to see the scale that the step used
        self.rule.eps_scheduler.update_state(self._step, statistics)
        self._step, self._statistics = self._step + 1, {}

    def state_dict(self) -> dict[str, Any]:
        """Return the step count, the call counts that vary random starts, and the rule's state."""
        return {
            "step": self._step,
            "calls": self._call_counts[1:],
            "rule": self.rule.state_dict(),
            "eps": self.rule.eps_scheduler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state_dict()`. The attack and the rule's settings come from the constructor."""
        if set(state) - {"rule", "eps", "trusting"} != {"step", "calls"}:
            raise ValueError(
                f"A state with keys {list(state)[:5]} is not a curriculum's. "
                "Pass what Curriculum.state_dict() returned."
            )
        # Format 1 has one call count, and no rule's state.
        calls = state["calls"] if "rule" in state else [state["calls"]] * (_MODE_COUNT - 1)
        self._step, self._call_counts = int(state["step"]), [0, *map(int, calls)]
        self._statistics = {}
        self.rule.load_state_dict(state.get("rule", {}))
        self.rule.eps_scheduler.load_state_dict(state.get("eps", {}))

    def _get_potency(self) -> Potency:
        return as_potency(self.attack, self._threat)

    def _resolve_threat(self, potency: Potency) -> Threat:
        return resolve_threat(potency.threat, self._threat, self._normalization)
