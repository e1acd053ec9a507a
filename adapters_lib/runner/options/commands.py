"""The options of the commands that operate on an existing run."""

from numbers import Real
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from adapters_lib.runner.files import read_json
from adapters_lib.runner.options.base import (
    Count,
    Eps,
    HardwareOptions,
    ModelInputOptions,
    Options,
    Precision,
    Prompt,
    Seed,
    Source,
    Suite,
    TableOptions,
)
from adapters_lib.runner.options.budgets import TestNorms, check_budget


class RunOptions(Options):
    positionals: ClassVar[tuple[str, ...]] = ("run",)

    run: Path
    """A run directory."""
    weights: Source | None = None
    """The current path of the pretrained weights, if they have moved since training."""


class LoadOptions(RunOptions):
    model: Source | None = None
    """The module:function that the run was trained on, which a run never imports by itself."""
    class_names: Annotated[tuple[Source, ...], Field(min_length=1)] | None = None
    """Other classes for a CLIP run: two or more names, or a text file with one per line."""
    prompt: Prompt | None = None
    """The text for each class of a CLIP run, with {} for its name. By default the run's."""

    @field_validator("class_names", mode="before")
    @classmethod
    def _wrap_path(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | Path) else value


class EvaluateOptions(ModelInputOptions, HardwareOptions, TableOptions, LoadOptions):
    """Measure the clean and robust accuracy of a run, or of any --model."""

    run: Path | None = None  # type: ignore[assignment]
    """A run directory. Without one, pass --model and --data."""
    model: Source | None = None
    """Any model that `dac train` takes. With a run, the module:function that it was trained on."""
    weights: Source | None = None
    """The state dict of --model, or the current path of a run's pretrained weights."""
    class_names: Annotated[tuple[Source, ...], Field(min_length=1)] | None = None
    """Names, or a text file of them: other classes for a CLIP run, or the outputs of --model."""
    data: Source | None = None
    """Other labelled images: their test split, or all of them. By default the run's test split."""
    eps: Annotated[tuple[Eps, ...], Field(min_length=1, max_length=100)] | None = None
    """One budget, several, or one per norm. By default the run's, or 8/255 (4/255 over 64 px)."""
    norm: TestNorms | None = None
    """The norm of eps, patch for a square's side, or a union. By default the run's."""
    suite: Suite = "default"
    """The attacks on the classifier, or on each robust adapter of a D3 run."""
    attacks: tuple[str, ...] | None = None
    """torchattacks classes to add, as FGSM or PGD:steps=20, or attacks on a D3 run's system."""
    samples: Count = "all"
    """The maximum number of images to attack, sampled at random."""
    batch_size: PositiveInt | None = None
    """The maximum number of images per attack batch. By default the run's micro-batch."""
    seed: Seed = 0
    """Seeds the attacks' random starts."""
    save: bool = False
    """Add the evaluation to the run's metrics.json, for the report. Earlier ones are kept."""
    save_examples: Path | None = None
    """A new directory for clean and adversarial PNG files, with a manifest.csv."""

    @field_validator("eps", "attacks", mode="before")
    @classmethod
    def _wrap_value(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | Real) else value

    def list_budgets(self, norm: Any, eps: Any) -> list[tuple[Any, Any]]:
        """Return the (eps, norm) of each evaluation. `norm` and `eps` are the model's own."""
        if not self.eps and self.norm in (None, norm):
            return [(eps, norm)]
        is_union = isinstance(norm := self.norm or norm, tuple)
        budgets = [(r, norm) for r in dict.fromkeys([self.eps] if is_union else self.eps or [None])]
        for budget in budgets:
            check_budget(*budget)
        return budgets

    def check_before_loading(self) -> None:
        super().check_before_loading()
        if self.run and (path := self.run.expanduser() / "run.json").is_file():
            match read_json(path):  # opening the run explains any other content
                case {"config": {"eps": float(eps)} as config}:
                    self.list_budgets(config.get("norm", "linf"), eps)

    @model_validator(mode="after")
    def _check_budgets(self) -> Self:
        if (self.attacks or self.save_examples) and self.norm not in (None, "linf", "l2", "l1"):
            raise ValueError("--attacks and --save-examples require one --norm: linf, l2 or l1")
        if not self.run or (self.norm and self.eps):
            self.list_budgets("linf", None)
        return self


class PredictOptions(HardwareOptions, LoadOptions):
    """Classify image files."""

    positionals = "run", "images"

    images: Annotated[tuple[Path, ...], Field(min_length=1)]
    """Image files, or directories to search recursively."""
    batch_size: PositiveInt = 32
    """The maximum number of images per forward pass."""
    precision: Precision = "fp32"
    """On hardware that supports it, bf16 is faster, and changes confidences slightly."""


class ExportOptions(LoadOptions):
    """Write a model that runs without dac: in its library's format, or as ONNX."""

    out: Path | None = None
    """A new directory. By default `export` in the run directory."""
    onnx: bool = False
    """Also write model.onnx, from images in [0, 1] to logits. It needs the onnx extra."""


class ReportOptions(Options):
    """Compare runs, in a self-contained HTML page or in a table."""

    positionals = ("runs",)

    runs: Annotated[tuple[Path, ...], Field(min_length=1, max_length=100)]
    """Run directories, or directories that hold runs."""
    out: Path = Path("dac-report.html")
    """An .html, .csv, .md, .tex or .json file. An existing dac report there is replaced."""
    pivot: str | None = None
    """An option, such as method, whose values go side by side as columns."""
