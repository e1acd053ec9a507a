"""Attacks that implement `Potency`, and the conversion of other objects to one."""

from dataclasses import replace
from typing import Any

import torch

from dac._torch_utils.validation import check_count
from dac.attacks.torchattacks_adapter import from_torchattacks, is_torchattack
from dac.potency import REQUIRED_MEMBERS, Potency, add_default_members
from dac.threats import Normalization, Threat


def is_attack(candidate: Any) -> bool:
    return is_torchattack(candidate) or all(hasattr(candidate, name) for name in REQUIRED_MEMBERS)


def as_potency(attack: Any, threat: Threat | None = None) -> Potency:
    """`attack` behind the `Potency` protocol, with its current settings.

    `threat` is the one that it will run under, if that is not its own.
    """
    if is_torchattack(attack):
        return from_torchattacks(attack, threat)
    if missing := [name for name in REQUIRED_MEMBERS if not hasattr(attack, name)]:
        raise TypeError(
            f"A {type(attack).__name__} is not an attack: it lacks {', '.join(missing)}. Pass "
            "dac.PGD, a torchattacks object or a dac.Potency, or wrap a function of "
            "(x, y, potency) as dac.Rerun(function, model, levels=..., threat=...)."
        )
    check_count("levels", attack.levels)
    return add_default_members(attack)


def resolve_threat(own: Threat, override: Threat | None, normalization: Normalization) -> Threat:
    """Combine an attack's own threat with the `threat=` and `normalization=` given beside it."""
    if override is None and normalization is None:
        return own
    if override and own.eps is not None and override.norm != own.norm:
        raise ValueError(
            f"The attack steps in {own.norm} but threat= is in {override.norm}. "
            "Use one norm for both."
        )
    pairs = normalization, (override or own).normalization, own.normalization
    given = [pair for pair in pairs if pair is not None]
    if not all(pair is given[0] or _is_same_normalization(given[0], pair) for pair in given):
        raise ValueError(
            f"Two different normalizations are given, among {given}. "
            "Pass normalization= in one place only."
        )
    # The attack defines how its labels are interpreted.
    return replace(
        override or own, targeted=own.targeted, normalization=given[0] if given else None
    )


def _is_same_normalization(*pairs: Normalization) -> bool:
    first, second = (
        torch.stack([torch.as_tensor(v) for v in Threat(normalization=pair).normalization or ()])
        .float()
        .reshape(2, -1)
        for pair in pairs
    )
    return first.shape[1] in (1, second.shape[1]) and torch.allclose(first, second)
