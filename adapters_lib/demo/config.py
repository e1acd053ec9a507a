"""The demo's options."""

from pathlib import Path
from typing import Self

from pydantic import PositiveInt, model_validator

from adapters_lib.runner.options import Eps, Options, Seed, check_budget


class DemoConfig(Options):
    """Train a small network clean, with PGD-10 and with the curriculum, and compare them."""

    data: str = "digits"
    """An .npz file with train_images and train_labels, or the built-in digits."""
    out: Path = Path("dac-demo.png")
    """Where to save the plot of the curriculum. Only an earlier plot is replaced."""
    runs: Path | None = None
    """A directory that keeps the three runs, for `dac report`. By default they are deleted."""
    eps: Eps | None = None
    """The L-infinity budget: 0.1 for the digits and 8/255 for a file, unless given."""
    steps: PositiveInt = 200
    """Optimiser steps for each of the three runs."""
    seed: Seed = 0
    """Seeds the initial weights, the batch order and the attacks' random starts."""

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        check_budget(self.eps, "linf")
        return self
