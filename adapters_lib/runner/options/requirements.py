"""Conditions under which an option has an effect, declared in its field's `Annotated` metadata.

    c_max: Annotated[float, require_choice("rule", "paper")] = 0.1

A field needs all of its requirements, and those of the options that they name. An explicit value
is refused if one is unmet. A default or a preset's value is not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Requirement:
    """`is_met` receives the value of `option`. `description` follows its flag in messages."""

    option: str
    description: str
    is_met: Callable[[Any], bool]

    def __str__(self) -> str:
        return f"{format_flag(self.option)} {self.description}".rstrip()


def require_choice(option: str, *choices: str) -> Requirement:
    """Require that `option` is one of `choices` or, if it is a tuple, contains one."""
    return Requirement(
        option,
        " or ".join(choices),
        lambda value: not set(choices).isdisjoint(value if isinstance(value, tuple) else [value]),
    )


def require_positive(option: str) -> Requirement:
    return Requirement(option, "above 0", lambda value: value > 0)


def format_flag(option: str) -> str:
    return "--" + option.replace("_", "-")
