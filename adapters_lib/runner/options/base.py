"""The base class of all options, and the field types that they share."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from adapters_lib.runner.options.requirements import Requirement, format_flag

DATASET_NAMES = (
    "digits",
    "caltech101",
    "dtd",
    "oxford_pets",
    "cifar10",
    "cifar100",
    "svhn",
    "gtsrb",
)
_DATASET_KEYS = frozenset(name.replace("_", "") for name in DATASET_NAMES)
_MAX_NUMBER = 10**9  # for every option but a seed; larger values overflow in torch


def parse_fraction(value: Any) -> Any:
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except ValueError, ZeroDivisionError:
        raise ValueError(f"{value!r} is not a number. Write 0.03 or 8/255.") from None


def _check_prompt(prompt: str) -> str:
    if "{}" not in prompt:
        raise ValueError("Put {} where the class name goes")
    return prompt


# Not `type` statements, which would hide the metadata and choices that the CLI and docs read.
Eps = Annotated[float, BeforeValidator(parse_fraction)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
AttackSteps = Annotated[int, Field(gt=0, le=10_000)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
_Std = Annotated[float, Field(gt=0, le=1)]
Source = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]
_Column = Annotated[str, BeforeValidator(str)]
Prompt = Annotated[str, AfterValidator(_check_prompt)]
Count = PositiveInt | Literal["all"]
Precision = Literal["auto", "fp32", "bf16"]
Suite = Literal["default", "pgd20", "autoattack"]


class Options(BaseModel):
    model_config = ConfigDict(
        defer_build=True,
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
    )

    # Fields that default to the value in an existing run, not to the declared default.
    inherited_from_run: ClassVar[frozenset[str]] = frozenset()
    # Fields that the command line takes by position.
    positionals: ClassVar[tuple[str, ...]] = ()

    @field_validator("*")
    @classmethod
    def _check_magnitude(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name != "seed" and isinstance(value, int | float) and value > _MAX_NUMBER:
            raise ValueError(f"Input should be at most {_MAX_NUMBER:,}")
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            raise ValueError(_format_validation_errors(error, [*cls.model_fields])) from None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Parse a command's flags or keyword arguments. Subclasses may add a config file."""
        options = cls.parse(arguments)
        options.check_requirements(arguments)
        return options

    def check_before_loading(self) -> None:
        """Raise ValueError for a missing input, which the command would find after its imports."""
        for name in ("data", "extra_data", "run"):
            source = getattr(self, name, None)
            is_name = (
                isinstance(source, str)
                and re.sub(r"[\s_-]", "", source.casefold()) in _DATASET_KEYS
            )
            if source and not is_name and not Path(source).expanduser().exists():
                names = f", or name one of the datasets {', '.join(DATASET_NAMES)}"
                raise ValueError(
                    f"Cannot use {source}: No such file or directory. Check the path"
                    f"{names * isinstance(source, str)}."
                )

    @classmethod
    def get_requirements(cls, name: str) -> list[Requirement]:
        """Return all that option `name` needs to have an effect, the most general first."""
        requirements = [
            requirement
            for direct in cls.model_fields[name].metadata
            if isinstance(direct, Requirement)
            for requirement in (*cls.get_requirements(direct.option), direct)
        ]
        return list(dict.fromkeys(requirements))

    def find_unmet_requirements(self, name: str) -> list[Requirement]:
        return [r for r in self.get_requirements(name) if not r.is_met(getattr(self, r.option))]

    def check_requirements(self, explicit_names: Iterable[str]) -> None:
        """Raise ValueError if any of `explicit_names` has no effect under the other options."""
        flags_by_condition: dict[str, list[str]] = {}
        for name in explicit_names:
            if unmet := self.find_unmet_requirements(name):
                condition = " and ".join(map(str, unmet))
                flags_by_condition.setdefault(condition, []).append(format_flag(name))
        if flags_by_condition:
            sentences = (
                f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect without "
                f"{condition}."
                for condition, flags in flags_by_condition.items()
            )
            raise ValueError(f"{' '.join(sentences)} Remove the option, or set what it requires.")


def _format_validation_errors(error: ValidationError, field_names: list[str]) -> str:
    messages: dict[str, str] = {}
    for item in error.errors():
        name, text = "".join(map(str, item["loc"][:1])), item["msg"].removeprefix("Value error, ")
        if item["type"] == "missing":
            text = f"Pass {format_flag(name)}"
        elif item["type"] == "extra_forbidden":
            nearest = get_close_matches(name.lower(), field_names, 1, cutoff=0)[0]
            return f"There is no option {name!r}. Did you mean {nearest!r}?"
        elif name:
            text = f"{name} = {item['input']!r}: {text}"
        messages.setdefault(name, text.rstrip(".") + ".")  # a union has one error per member
    return " ".join(messages.values())


class ModelInputOptions(Options):
    image_size: Annotated[int, Field(gt=0, le=4096)] | None = None
    """The side of the square images that --model takes. By default its config's, or the data's."""
    resize: Literal["model", "square"] | None = None
    """Resize as the model's library does, or to the centre square. See docs/train.md."""
    mean: Annotated[tuple[UnitInterval, ...], Field(min_length=1, max_length=3)] | None = None
    """Subtracted from pixels in [0, 1], per channel. By default the model config's, or 0."""
    std: Annotated[tuple[_Std, ...], Field(min_length=1, max_length=3)] | None = None
    """What they are then divided by. By default the model config's, or 1."""

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _wrap_number(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | float) else value


class TableOptions(Options):
    image_column: _Column | None = None
    """The heading or number of a label table's column of images, if several are possible."""
    label_column: _Column | None = None
    """The same for its column of labels."""
    split_column: _Column | None = None
    """The same for its column of train, val and test."""

    def has_columns(self) -> bool:
        return bool(self.image_column or self.label_column or self.split_column)


class HardwareOptions(Options):
    device: str = "auto"
    """A torch device, such as cpu or cuda:1. By default the accelerator, if there is one."""
    precision: Precision = "auto"
    """By default Accelerate's setting, or bf16 where supported. Weights stay in fp32."""
