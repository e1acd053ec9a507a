"""The protocol that an attack implements."""

from collections.abc import Collection
from typing import Any, Literal

from torch import Tensor, nn

from dac._torch_utils.inputs import InputKey
from dac._torch_utils.labels import IGNORED
from dac.batch import Batch
from dac.losses import Loss
from dac.tasks import Task
from dac.threats import PerFeature, Threat

REQUIRED_MEMBERS = ("model", "threat", "loss", "levels", "advance")

type ReplayMode = bool | Literal["compile"]
type StepPlan = tuple[Tensor | None, list[PerFeature]]
"""The random start's perturbation, or None, and the size of each step."""


class Potency:
    """An attack that can be made stronger one level at a time.

    An attack needs `model`, `threat`, `loss`, `levels` and `advance`, and need not inherit from
    this class. The other members are optional.

    Attributes:
        model: The model under attack.
        threat: What the attack may do to an input.
        loss: The per-sample loss behind `batch.gradient`, and so behind FOSC. A task replaces a
            loss from `dac.losses` with its own, except that classification keeps the margin.
        levels: The level of full strength.
        task: As in `PGD`, like the next five.
        starts_afresh: Each level starts from the clean input, so only scored levels are run.
        is_native: The attack reaches the model and random numbers only through the batch. Otherwise
            the loop counts passes with a hook, and restores torch's generators afterwards.
        chooses_targets: A targeted attack takes the true labels, and selects its own targets.
        valid_levels: The levels whose iterates `evaluate` counts. None means all.
        sync_levels: The levels after which `evaluate` removes fooled samples on an accelerator.
    """

    model: nn.Module
    threat: Threat
    loss: Loss
    levels: int
    task: Task | None = None
    layer: nn.Module | None = None
    input_key: InputKey = None
    ignore_index: int = IGNORED
    micro_batch_size: int | None = None
    replay: ReplayMode = False
    starts_afresh: bool = False
    is_native: bool = False
    chooses_targets: bool = False
    valid_levels: Collection[int] | None = None
    sync_levels: Collection[int] | None = None

    def advance(self, batch: Batch, level: int) -> Batch:
        """Advance `batch` to `level`, counted from 1, usually by `batch.moved(...)`.

        `batch.gradient` costs no pass if scoring has already computed it. Rows leave between
        calls, so keep anything per-sample in `batch.state`.
        """
        raise NotImplementedError

    def plan_steps(self, batch: Batch, level_count: int) -> StepPlan | None:
        """Return (the initial perturbation or None, the step sizes) if the levels are plain PGD.

        An unscored call then runs them as one pure function, in place of `advance`.
        """
        return None

    def select_runs(self, batch: Batch) -> Tensor | None:
        """Return a mask of runs x samples, for `evaluate` to attack a sample several times.

        The runs share batches, with each row's run index in `batch.state["run"]`.
        """
        return None


class _DuckTypedPotency(Potency):
    """Reads each member from `attack` if it has it, and otherwise from `Potency`."""

    def __init__(self, attack: object) -> None:
        self._attack = attack

    def __getattribute__(self, name: str) -> Any:
        attack = super().__getattribute__("_attack")
        return getattr(attack, name) if hasattr(attack, name) else super().__getattribute__(name)

    def __repr__(self) -> str:
        return repr(self._attack)


def add_default_members(attack: Any) -> Potency:
    return attack if isinstance(attack, Potency) else _DuckTypedPotency(attack)
