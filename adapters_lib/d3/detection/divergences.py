"""Divergences between the adapters' predicted distributions."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from adapters_lib.d3.config import is_reverse, is_robust


def compute_jsd(log_p: Tensor, log_q: Tensor) -> Tensor:
    log_mean = torch.logaddexp(log_p, log_q) - math.log(2)
    return (log_p.exp() * (log_p - log_mean) + log_q.exp() * (log_q - log_mean)).sum(-1) / 2


def compute_skl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(-1) / 2


DIVERGENCES = frozendict({"jsd": compute_jsd, "skl": compute_skl})


def build_pair_groups(names: Sequence[str]) -> Tensor:
    """Return a pairs x features matrix that averages pairwise divergences into features.

    The features are each pair, the mean across loss families, and clean against robust in each.
    """
    pairs = list(combinations(names, 2))
    across = [is_reverse(a) != is_reverse(b) for a, b in pairs]
    within = [
        [
            is_reverse(a) == is_reverse(b) == family and is_robust(a) != is_robust(b)
            for a, b in pairs
        ]
        for family in (False, True)
    ]
    members = torch.cat([torch.eye(len(pairs)), torch.tensor([across, *within]).float()])
    members = members[members.any(1)]
    return (members / members.sum(1, keepdim=True)).T.contiguous()
