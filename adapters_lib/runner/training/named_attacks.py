"""Any torchattacks class, built from its name. The package is optional, and imported lazily."""

import ast
import inspect
from contextlib import suppress
from difflib import get_close_matches
from fractions import Fraction
from importlib.util import find_spec
from typing import Any

from torch import nn
lazy import torchattacks

import dac
from dac.attacks.torchattacks_traits import TRAITS, UNSUPPORTED, AttackTraits

# EAD's default search, nine rounds from 0.001, mostly tries constants too small to succeed.
_EAD_SEARCH = frozendict(initial_const=0.1, binary_search_steps=4)


def find_attack_class(name: str) -> Any:
    if find_spec("torchattacks") is None:
        raise ValueError(
            f"The {name} attack needs torchattacks. Install it with `pip install --no-deps "
            "torchattacks` (--no-deps skips its pin of an old requests, which it does not need)."
        )
    classes = {
        key.lower(): value
        for key, value in vars(torchattacks).items()
        if isinstance(value, type) and issubclass(value, torchattacks.attack.Attack)
    }
    key = name.lower().removeprefix("torchattacks").lstrip("-.")
    if (key := "eaden" if key == "ead" else key) not in classes:
        nearest = classes[get_close_matches(key, classes, 1, cutoff=0)[0]].__name__
        raise ValueError(f"torchattacks has no attack {name!r}. Did you mean {nearest}?")
    if reason := UNSUPPORTED.get(classes[key].__name__):
        raise ValueError(f"The attack {name} cannot be used: {reason}.")
    return classes[key]


def parse_attack_name(text: str) -> tuple[Any, dict[str, Any]]:
    """Return the class and the settings in `text`, such as "PGD" or "PGD:steps=20,alpha=1/255"."""
    name, _, assignments = text.partition(":")
    attack_class = find_attack_class(name)
    pairs = (part.partition("=") for part in assignments.split(",") if part)
    settings = {key.strip(): _parse_value(value.strip()) for key, _, value in pairs}
    parameters = dict(inspect.signature(attack_class).parameters)
    for key in ("model", "eps", "max_epsilon", "norm"):  # set by --eps and --norm
        parameters.pop(key, None)
    for key, value in settings.items():
        if key not in parameters:
            raise ValueError(f"{name} has no setting {key!r}. It takes {list(parameters)}.")
        default = parameters[key].default
        if isinstance(default, int | float) and not isinstance(value, int | float):
            raise ValueError(f"{key} of {name} must be a value like {default}, got {value!r}.")
    return attack_class, settings


def build_named_attack(
    text: str,
    model: nn.Module,
    threat: dac.Threat,
    class_count: int,
    image_size: int,
    level: int | None = None,
) -> Any:
    """Build the attack that `text` names. Its results still need projecting into `threat`.

    `level` replaces the class's default strength.
    """
    attack_class, settings = parse_attack_name(text)
    traits = TRAITS.get(attack_class.__name__, AttackTraits())
    parameters, eps = inspect.signature(attack_class).parameters, threat.max_eps
    if "norm" not in parameters and traits.eps_attribute and traits.norm != threat.norm:
        # The corners of the L-infinity ball lie on the L2 and L1 spheres.
        orders = dac.Threat(norm=traits.norm).geometry.order, threat.geometry.order
        eps *= (3 * image_size**2) ** (1 / orders[0] - 1 / orders[1])
    strength = parameters.get(traits.potency or "")
    if level and not strength:
        raise ValueError(f"--attack-steps has no effect on {text}, which has one level.")
    level = settings.get(strength.name, level or strength.default) if strength else 1
    if not isinstance(level, int) or level < 1:
        raise ValueError(f"{traits.potency} must be an integer >= 1 in {text!r}, got {level!r}.")
    defaults: dict[Any, Any] = {
        **_EAD_SEARCH,
        traits.eps_attribute or "eps": eps,
        traits.potency: level,
        "alpha": compute_pgd_step_size(eps, level) if traits.eps_attribute else None,
        "n_classes": class_count,
        "norm": threat.norm.capitalize(),
    }
    known = {k: v for k, v in (defaults | settings).items() if k in parameters and v is not None}
    attack = attack_class(model, **known)
    attack.__name__ = text
    return attack


def compute_pgd_step_size(eps: float, steps: int) -> float:
    """Return eps / 4, or a larger step if `steps` of those cannot reach the ball's boundary."""
    return eps * max(1 / 4, 1.25 / steps)


def _parse_value(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    with suppress(ValueError, ZeroDivisionError):
        return float(Fraction(text))
    return text
