"""Attacks that cannot be resumed, only run again at a higher potency."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dac._torch_utils.validation import check_count, check_model
from dac.attacks.third_party import apply_attack_output
from dac.batch import Batch
from dac.losses import Loss, cross_entropy
from dac.potency import Potency
from dac.threats import Threat


@dataclass(eq=False)
class Rerun(Potency):
    """A function of `(x, y, potency)`, run again from the clean input at each level.

    Args:
        attack: Returns perturbed inputs, from clean ones, their labels and a potency from 1 up.
        model: The model that it attacks.
        levels: The potency of full strength.
        threat: Its norm, and its ball if it has one. Results are projected into it.
        loss: The per-sample loss by which results are scored.
    """

    starts_afresh = True

    attack: Callable[[Any, Any, int], Any] = field(repr=False)
    model: nn.Module = field(repr=False)
    _: KW_ONLY
    levels: int
    threat: Threat
    loss: Loss = field(default=cross_entropy, repr=False)

    def __post_init__(self) -> None:
        check_model(self.model)
        check_count("levels", self.levels)

    def advance(self, batch: Batch, level: int) -> Batch:
        return apply_attack_output(
            batch, torch.cat([self._run(part, level) for part in batch.split()])
        )

    def _run(self, batch: Batch, level: int) -> Tensor:
        clean = batch.threat.to_inputs(batch.x0, batch.x0, batch.dtype).clone()
        result = self.attack(batch.structure.assemble(clean), batch.target, level)
        result = batch.structure.extract_attacked(result)
        if not isinstance(result, Tensor) or result.shape != clean.shape:
            actual = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"The attack returned {actual}. It must return the perturbed inputs alone, "
                f"as a tensor of shape {tuple(clean.shape)}."
            )
        return batch.threat.to_pixels(result.to(clean.device))
