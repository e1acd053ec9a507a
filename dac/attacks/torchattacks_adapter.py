"""The adapter from torchattacks objects to `Potency`. It does not import torchattacks."""

import copy
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dac._torch_utils.labels import IGNORED, align_labels, to_class_indices
from dac._torch_utils.norms import NormName, broadcast_per_sample, clamp_divisor, flatten_samples
from dac._torch_utils.validation import check_count, check_model
from dac.attacks.pgd import compute_step_size
from dac.attacks.third_party import UnitModel, has_one_label, run_on_unit_model
from dac.attacks.torchattacks_traits import (
    KEEPS_ROWS,
    NATIVE,
    NEEDS_NON_NEGATIVE_LOGITS,
    TRAITS,
    UNSUPPORTED,
    AttackTraits,
)
from dac.batch import Batch
from dac.losses import stock_cross_entropy
from dac.potency import Potency, StepPlan
from dac.tasks import Classification
from dac.threats import Threat

_NORM_NAMES: dict[float, NormName] = {1: "l1", 2: "l2", np.inf: "linf"}
_TANH_MARGIN = 1 / 510  # half a grey level
_HOST_VALUES = WeakIdKeyDictionary()  # of mean and std, which would cost a host sync at each call


def is_torchattack(attack: Any) -> bool:
    library = sys.modules.get("torchattacks.attack")
    return library is not None and isinstance(attack, library.Attack)


def from_torchattacks(attack: Any, threat: Threat | None) -> Potency:
    """Adapt `attack` natively if dac reproduces its class, and otherwise by re-running a copy."""
    is_native = _is_library_class(attack) and type(attack).__name__ in NATIVE
    return _NativeAdapter(attack, threat) if is_native else _RerunAdapter(attack, threat)


def _is_library_class(attack: Any) -> bool:
    return type(attack).__module__.startswith("torchattacks.")


class _Adapter(Potency):
    """A torchattacks object's settings. The object itself is only ever read.

    Attributes:
        unit: The pixels per unit of the object's `eps` and `alpha`. torchattacks measures them in
            fractions of the range, but a user may give them in the unit of other bounds.
    """

    def __init__(self, attack: Any, threat: Threat | None) -> None:
        bases = (c for c in type(attack).__mro__ if c.__module__.startswith("torchattacks."))
        self.attack, self.base_name = attack, next(bases).__name__
        if reason := self._get_unsupported_reason():
            raise ValueError(f"{type(attack).__name__} cannot be used: {reason}.")
        self.traits = traits = TRAITS.get(self.base_name, AttackTraits())
        self.potency_attribute = traits.potency if hasattr(attack, traits.potency or "") else None
        self.levels = getattr(attack, self.potency_attribute or "", 1)
        self.model = attack.model
        self.loss = traits.loss
        self.chooses_targets = attack.targeted and attack.attack_mode != "targeted(label)"
        check_model(self.model)
        check_count(self.potency_attribute or "levels", self.levels)

        self.eps = getattr(attack, traits.eps_attribute or "", None)
        default_norm = "l2" if traits.eps_attribute and self.eps is None else traits.norm
        norm: Any = getattr(attack, "norm", default_norm)
        norm = _NORM_NAMES.get(norm) or norm.lower()
        self.unit = _infer_unit(self.eps, norm, threat)
        statistics = attack.normalization_used
        self.threat = Threat(
            None if self.eps is None else self.eps * self.unit,
            norm,
            bounds=threat.bounds if threat else (0, 1),
            targeted=attack.targeted,
            normalization=statistics
            and (_to_list(statistics["mean"]), _to_list(statistics["std"])),
        )
        if self.eps is not None and isinstance(
            alpha := getattr(attack, "alpha", None), int | float
        ):
            self.threat.check_length("alpha", alpha * self.unit)

    def __repr__(self) -> str:
        name = self.potency_attribute
        strength = f"{name}={self.levels}" if name else "one level"
        return f"{type(self.attack).__name__}({self.threat}, {strength})"

    def _get_unsupported_reason(self) -> str | None:
        attack = self.attack
        if attack._model_training:
            return "attacks here run on a frozen model. Remove set_model_training_mode(...)"
        if self.base_name == "FAB" and attack.norm == "L1":
            return "its L1 version crashes. Use EADL1, or dac.PGD(model, eps, norm='l1')"
        if self.base_name == "FAB" and attack.targeted:
            return "its targeted mode reads labels as ranks. Use multi_targeted=True, or CW"
        if self.base_name == "Attack" and not {"steps", "eps"} & set(dir(attack)):
            return "it has no `steps` or `eps` to read. Name its settings so, or use dac.Rerun"
        return UNSUPPORTED.get(self.base_name)

    def _get_step_size(self, batch: Batch) -> Any:
        if isinstance(batch.threat.eps, Tensor):
            return batch.eps * (self.attack.alpha / self.eps)
        return self.attack.alpha * self.unit * batch.ramp

    def _select_targets(self, batch: Batch) -> Batch:
        """Draw the targets once, so that every level uses the same ones."""
        needs_classes = self.chooses_targets or self.base_name == "TPGD"
        if needs_classes and not isinstance(batch.task, Classification):
            raise ValueError(
                f"{self!r} needs class logits, which task= does not give. Use dac.PGD."
            )
        if not self.chooses_targets or "target" in batch.state:
            return batch
        target = torch.cat([self._draw_targets(part) for part in batch.split()])
        return batch.aimed(target).moved(batch.x, target=target)

    def _draw_targets(self, batch: Batch) -> Tensor:
        function = self.attack._target_map_function
        is_built_in = getattr(function, "__self__", None) is self.attack
        if has_one_label(batch):
            model = UnitModel(batch)
            attack_copy = _copy_with_model(self.attack, model)
            if is_built_in:
                attack_copy._target_map_function = getattr(attack_copy, function.__name__)
            target = attack_copy.get_target_label(model.unit_inputs.clone(), model.unit_labels)
            return torch.where(model.ignored, IGNORED, target.to(batch.x.device))
        # torchattacks' own functions take one label per sample.
        logits, y = align_labels(batch.predict(batch.inputs), batch.y)
        y = to_class_indices(y)
        if not is_built_in:
            target = function(batch.x0.clone(), y.clamp(min=0))
        else:
            is_random = function.__name__ == "get_random_target_label"
            ranking = batch.random.uniform(logits) if is_random else logits
            ranking = ranking.scatter(1, y.clamp(min=0).unsqueeze(1), math.inf)
            target = ranking.kthvalue(1 if is_random else self.attack._kth_min, 1).indices
        return torch.where(y == IGNORED, IGNORED, target)


class _NativeAdapter(_Adapter):
    """PGD, PGDL2, BIM, MIFGSM and TPGD, step for step."""

    def __init__(self, attack: Any, threat: Threat | None) -> None:
        super().__init__(attack, threat)
        self.loss = stock_cross_entropy
        self.is_native = not self.chooses_targets  # torchattacks draws those from the global RNG

    def advance(self, batch: Batch, level: int) -> Batch:
        large_steps = self._has_large_steps(batch)
        if level == 1:
            batch = self._select_targets(batch)
            batch = batch.with_random_start() if large_steps else self._initialize(batch)
        step_size = compute_step_size(batch, level) if large_steps else self._get_step_size(batch)
        direction = batch.direction
        if self.base_name != "MIFGSM":
            return batch.ascend(direction, step_size)
        mean_size = clamp_divisor(flatten_samples(direction).abs().mean(1))
        momentum = direction / broadcast_per_sample(mean_size, direction)
        momentum += self.attack.decay * batch.state.get("momentum", 0)
        return batch.ascend(momentum, step_size, momentum=momentum)

    def plan_steps(self, batch: Batch, level_count: int) -> StepPlan | None:
        if self.chooses_targets or not self._has_large_steps(batch):
            return None
        return batch.draw_noise(), [compute_step_size(batch, k + 1) for k in range(level_count)]

    def _has_large_steps(self, batch: Batch) -> bool:
        return batch.large_steps and self.base_name in ("PGD", "PGDL2", "BIM")

    def _initialize(self, batch: Batch) -> Batch:
        batch = batch.configure(channels_last=False)  # it rounds differently from the object
        if self.base_name != "TPGD":
            return (
                batch.with_random_start() if getattr(self.attack, "random_start", False) else batch
            )
        # Its KL divergence has the gradient of cross-entropy against the clean prediction.
        logits, y = align_labels(batch.output, batch.y)
        ignored = (to_class_indices(y) == IGNORED).unsqueeze(1)
        noise = 0.001 * self.unit * batch.random.normal(batch.x0)
        return batch.aimed(logits.softmax(1).masked_fill(ignored, 0)).moved(batch.x0 + noise)


class _RerunAdapter(_Adapter):
    """Any other class, or any subclass, run again at each potency."""

    starts_afresh = True

    def advance(self, batch: Batch, level: int) -> Batch:
        keeps_rows = _is_library_class(self.attack) and self.base_name in KEEPS_ROWS
        shift_logits = self.base_name in NEEDS_NON_NEGATIVE_LOGITS
        run = partial(self._run_copy, level)
        return run_on_unit_model(self._select_targets(batch), run, keeps_rows, shift_logits)

    def _run_copy(self, level: int, model: UnitModel) -> Tensor:
        attack_copy, start = _copy_with_model(self.attack, model), model.unit_inputs.clone()
        self._configure(attack_copy, model, level)
        if (
            self.base_name in ("APGDT", "FAB", "JSMA")
            or getattr(attack_copy, "loss", None) == "dlr"
        ):
            self._set_class_count(attack_copy, model)
        if self.base_name == "CW":
            # tanh never reaches 0 or 1, so pixels that start there could never move.
            start.masked_fill_(start == 0, _TANH_MARGIN).masked_fill_(start == 1, 1 - _TANH_MARGIN)
        try:
            with _fork_numpy_rng():
                result = attack_copy(start.clone(), model.unit_labels)
        except (RuntimeError, IndexError) as error:
            error.add_note(
                f"This came from {self!r} on inputs of shape {tuple(start.shape)}. Most of "
                "torchattacks takes only N x C x H x W images; dac.PGD takes any shape."
            )
            raise
        return model.restore_pixels(start, result)

    def _configure(self, attack_copy: Any, model: UnitModel, level: int) -> None:
        if self.potency_attribute:
            setattr(attack_copy, self.potency_attribute, level)
        # The object's lengths, as fractions of the range that `model` takes.
        scale = self.unit * model.batch.ramp / model.batch.threat.width
        if self.traits.eps_attribute and self.eps is not None:
            scale = model.unit_eps / self.eps if model.is_centered and model.unit_eps else scale
            setattr(attack_copy, self.traits.eps_attribute, model.unit_eps or self.eps)
        if scale not in (0, 1) and hasattr(attack_copy, "alpha"):
            attack_copy.alpha = attack_copy.alpha * scale
        if model.is_dense:
            attack_copy.targeted = False  # `model` has the targets in its loss
        elif attack_copy.targeted:
            attack_copy.set_mode_targeted_by_label(quiet=True)
        if self.base_name in ("EADEN", "EADL1") and level < 10:
            attack_copy.abort_early = False  # it would divide by zero

    def _set_class_count(self, attack_copy: Any, model: UnitModel) -> None:
        """Replace the assumption of ten classes, and check that there are enough for DLR."""
        with torch.no_grad():
            class_count = model(
                model.unit_inputs if model.needs_rows else model.unit_inputs[:1]
            ).shape[1]
        if class_count < {"APGD": 3, "UPGD": 3, "APGDT": 4}.get(self.base_name, 2):
            raise ValueError(
                f"The DLR loss of {self.base_name} needs more than {class_count} classes, and one "
                "label per sample. Use torchattacks.APGD(model, loss='ce')."
            )
        if hasattr(attack_copy, "n_target_classes"):
            attack_copy.n_target_classes = min(attack_copy.n_target_classes, class_count - 1)
        if self.base_name == "JSMA" and not attack_copy.targeted:
            attack_copy.set_mode_targeted_by_function(
                lambda x, y: (y + 1) % class_count, quiet=True
            )


def _infer_unit(eps: float | None, norm: str, threat: Threat | None) -> float:
    """Return 1 or the width of `threat`, whichever makes `eps` the more plausible."""
    if not (eps and threat and threat.width < math.inf):
        return 1.0
    typical_eps = (8 / 255 if norm == "linf" else 1.0) * threat.width
    expected = threat.max_eps if threat.norm == norm and threat.max_eps else typical_eps
    return min(1.0, threat.width, key=lambda unit: abs(math.log(eps * unit / expected)))


def _to_list(values: Tensor) -> list[float]:
    if values not in _HOST_VALUES:
        _HOST_VALUES[values] = values.flatten().tolist()
    return list(_HOST_VALUES[values])


def _copy_with_model(attack: Any, model: UnitModel) -> Any:
    """A shallow copy of `attack`, and of the attacks inside it, that uses `model`."""
    attack_copy = copy.copy(attack)
    settings = vars(attack_copy)  # bypasses __setattr__, which retains every value
    settings.update(
        {name: _copy_with_model(a, model) for name, a in settings.items() if is_torchattack(a)},
        model=model,
        device=model.unit_inputs.device,
        _attacks={},
        normalization_used=None,
        _normalization_applied=None,
    )
    return attack_copy


@contextmanager
def _fork_numpy_rng() -> Iterator[None]:
    """Pixle and OnePixel draw from NumPy's global generator."""
    state = np.random.get_state()
    np.random.seed(int(torch.randint(2**31, ())))
    try:
        yield
    finally:
        np.random.set_state(state)
