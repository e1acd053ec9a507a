"""The members of the standard AutoAttack ensemble, through pyautoattack."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
lazy from pyautoattack import AutoAttack

from dac.attacks.third_party import UnitModel, run_on_unit_model
from dac.batch import Batch
from dac.evaluation.attacks import target_margin
from dac.losses import Loss, margin
from dac.potency import Potency
from dac.threats import Threat

MEMBERS = frozendict(
    {"APGD-CE": "apgd", "APGD-T": "apgd_targeted", "FAB-T": "fab", "Square": "square"}
)


@dataclass
class AutoAttackMember(Potency):
    """One of `MEMBERS`, with its standard settings."""

    levels = 1

    name: str
    model: nn.Module
    threat: Threat
    class_count: int
    draw_count: int = 1
    loss: Loss = margin

    def advance(self, batch: Batch, level: int) -> Batch:
        return run_on_unit_model(batch, self._run, keeps_rows=False)

    def _run(self, model: UnitModel) -> Tensor:
        start = model.unit_inputs
        ensemble = AutoAttack(
            model,
            norm=self.threat.norm.capitalize(),
            eps=model.unit_eps,
            device=start.device,
            seed=int(torch.randint(2**31, ())),
            version="standard",
        )
        # Run through the ensemble, a member would repeat its checks and reset sys.settrace.
        attack = getattr(ensemble, MEMBERS[self.name])
        attack.eot_iter = self.draw_count
        if self.name in ("APGD-T", "FAB-T"):
            attack.targeted = True
            attack.n_target_classes = min(attack.n_target_classes, self.class_count - 1)
        if self.name == "APGD-T" and self.class_count < 4:
            # DLR divides by the third and fourth logits, which only sets its scale.
            attack.dlr_loss_targeted = lambda logits, y: target_margin(
                logits, torch.stack([y, attack.y_target], 1)
            )
        with torch.no_grad():
            if self.name == "Square" and self.threat.norm == "l2":
                return model.restore_pixels(start, _run_l2_square(attack, model))
            if self.draw_count == 1:
                return model.restore_pixels(start, attack.perturb(start.clone(), model.unit_labels))
            return model.restore_pixels(start, _maximize_loss(attack, model))


def _run_l2_square(square: Any, model: UnitModel) -> Tensor:
    """Its first perturbation tiles the image, and crashes where the tiles do not fit. Pad there."""
    height, width = model.unit_inputs.shape[2:]

    def fits(padded_height: int, padded_width: int) -> bool:
        tile = padded_height // 5
        offset = (padded_height - 5 * tile) // 2
        return tile > 0 and all(offset <= side % tile for side in (padded_height, padded_width))

    paddings = sorted(itertools.product(range(5), repeat=2), key=sum)
    bottom, right = next(p for p in paddings if fits(height + p[0], width + p[1]))
    square.predict = lambda padded: model(padded[..., :height, :width])
    padded = functional.pad(model.unit_inputs, (0, right, 0, bottom), value=0.5)
    result: Tensor = square.perturb(padded, model.unit_labels)[..., :height, :width]
    return result


def _maximize_loss(apgd: Any, model: UnitModel) -> Tensor:
    """Return APGD's highest-loss point. Its first misclassified one may be due to noise."""
    start, y = model.unit_inputs, model.unit_labels
    apgd.init_hyperparam(start)
    apgd.y_target = model(start).scatter(1, y[:, None], -torch.inf).argmax(1)
    best: Tensor = apgd.attack_single_run(start.clone(), y)[0]
    return best
