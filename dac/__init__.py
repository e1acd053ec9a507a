"""Adversarial training that is cheap, stable and honestly measured."""

from dac import criteria, losses, objectives, rules, schedules, tasks
from dac._attack_loop.runner import run_attack
from dac._torch_utils.freezing import frozen
from dac._torch_utils.hooks import count_passes
from dac._torch_utils.outputs import extract_logits
from dac._torch_utils.rng import fork_rng
from dac.attacks.pgd import PGD
from dac.attacks.third_party import Rerun
from dac.batch import Batch
from dac.curriculum import Curriculum
from dac.evaluation.api import evaluate, robustness_curve
from dac.evaluation.results import Curve, Evaluation
from dac.outcome import Outcome, Stop
from dac.potency import Potency
from dac.threats import Threat
from dac.weights.averaging import WeightAverage
from dac.weights.muon import Muon
from dac.weights.perturbation import WeightPerturbation

__all__ = [
    "PGD",
    "Batch",
    "Curriculum",
    "Curve",
    "Evaluation",
    "Muon",
    "Outcome",
    "Potency",
    "Rerun",
    "Stop",
    "Threat",
    "WeightAverage",
    "WeightPerturbation",
    "count_passes",
    "criteria",
    "evaluate",
    "extract_logits",
    "fork_rng",
    "frozen",
    "losses",
    "objectives",
    "robustness_curve",
    "rules",
    "run_attack",
    "schedules",
    "tasks",
]
