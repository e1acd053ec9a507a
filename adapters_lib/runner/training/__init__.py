"""The training loop, and the set-up, monitoring and evaluation around it."""

from adapters_lib.runner.training.attacks import build_fixed_curriculum, compute_pgd_step_size
from adapters_lib.runner.training.config import TrainingConfig
from adapters_lib.runner.training.evaluation import (
    EvaluationLoader,
    add_coverage,
    evaluate_classifier,
    predict_labels,
)
from adapters_lib.runner.training.journal import Journal, open_journal_directory
from adapters_lib.runner.training.loop import (
    Attack,
    Objective,
    TrainingResult,
    compute_cross_entropy,
    train,
)
from adapters_lib.runner.training.monitoring import Probe, TrainingMonitor, print_status
from adapters_lib.runner.training.named_attacks import (
    build_named_attack,
    find_attack_class,
    instantiate_attack,
    parse_attack_name,
)
from adapters_lib.runner.training.networks import build_small_cnn
from adapters_lib.runner.training.session import Session

__all__ = [
    "Attack",
    "EvaluationLoader",
    "Journal",
    "Objective",
    "Probe",
    "Session",
    "TrainingConfig",
    "TrainingMonitor",
    "TrainingResult",
    "add_coverage",
    "build_fixed_curriculum",
    "build_named_attack",
    "build_small_cnn",
    "compute_cross_entropy",
    "compute_pgd_step_size",
    "evaluate_classifier",
    "find_attack_class",
    "instantiate_attack",
    "open_journal_directory",
    "parse_attack_name",
    "predict_labels",
    "print_status",
    "train",
]
