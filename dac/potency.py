"""The protocol that an attack implements."""

from typing import Protocol, runtime_checkable

from torch import nn

from dac.batch import Batch
from dac.losses import Loss
from dac.threats import Threat


@runtime_checkable
class Potency(Protocol):
    """An attack that can be made stronger one level at a time."""

    @property
    def model(self) -> nn.Module:
        """The model under attack."""

    @property
    def threat(self) -> Threat:
        """What the attack may do to an input."""

    @property
    def loss(self) -> Loss:
        """The per-sample loss behind `batch.gradient`, and so behind FOSC."""

    @property
    def levels(self) -> int:
        """The level of full strength."""

    def advance(self, batch: Batch, level: int) -> Batch:
        """Advance `batch` to `level`, counted from 1, usually by `batch.moved(...)`.

        `batch.gradient` costs no pass if scoring has already computed it. Rows leave between
        calls, so keep anything per-sample in `batch.state`.
        """


def is_resumable(attack: Potency) -> bool:
    """Whether a level continues from the previous one, as it does unless `starts_afresh`."""
    return not getattr(attack, "starts_afresh", False)
