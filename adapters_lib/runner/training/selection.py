"""Which weights a training returns: the averaged ones, and the best on validation data."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import dac
from adapters_lib.runner import data, hardware, storage
from adapters_lib.runner.training.batches import iter_step_batches
from adapters_lib.runner.training.config import TrainingConfig

_NORM_BATCH_COUNT, _MIN_NORM_SAMPLE_COUNT = 4, 128


class BestWeights:
    """Keeps the weights with the highest geometric mean of clean and robust accuracy."""

    def __init__(self, model: nn.Module, sample_count: int) -> None:
        self._model = model
        self._standard_error = 0.5 / math.sqrt(sample_count)
        self._state: dict[str, Any] = {"score": -1.0, "step": 0, "weights": {}}

    def update(self, history: storage.History) -> None:
        """Store the model's weights, if the last record of `history` is the best so far."""
        if (score := _compute_score(history[-1])) >= self._state["score"]:
            state = storage.get_trainable_state(self._model)
            weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
            self._state = {"score": score, "step": len(history), "weights": weights}

    def restore(self, history: storage.History) -> None:
        """Load the stored weights if they beat the final ones by more than sampling noise."""
        step = len(history)
        if self._state["score"] > _compute_score(history[-1]) + self._standard_error:
            step = self._state["step"]
            storage.restore_trainable_state(self._model, self._state["weights"], Path("checkpoint"))
        history[step - 1]["selected"] = 1.0

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = dict(state)


def _compute_score(record: Mapping[str, float]) -> float:
    return math.sqrt(record["clean_accuracy"] * record["robust_accuracy"])


def iter_norm_batches(
    model: nn.Module,
    split: data.Split,
    config: TrainingConfig,
    context: hardware.ExecutionContext,
    eps: float,
    norm: Any,
) -> Iterator[Tensor]:
    """Yield training images under a one-step attack, for batch-norm statistics.

    Every process yields the same batches, so their models stay equal without a collective.
    """
    batch_size = min(config.batch_size, len(split))
    sample_count = min(max(_NORM_BATCH_COUNT * batch_size, _MIN_NORM_SAMPLE_COUNT), len(split))
    config = replace(config, steps=math.ceil(sample_count / batch_size))
    with closing(
        iter_step_batches(split, config, hardware.ExecutionContext(context.device), 0)
    ) as steps:
        for index, (x, y, *_) in enumerate(chain.from_iterable(steps)):
            with context.autocast(), context.fork_rng(config.seed, index):
                x = dac.PGD(model, eps, steps=1, norm=norm)(x, y) if eps else x
            yield x
