"""The training loop, and the set-up, monitoring and evaluation around it."""

from adapters_lib.runner.training.attacks import build_curriculum, build_fixed_curriculum
from adapters_lib.runner.training.config import TrainingConfig
from adapters_lib.runner.training.evaluation import (
    EvaluationLoader,
    add_coverage,
    evaluate_classifier,
    predict_labels,
)
from adapters_lib.runner.training.journal import Journal, open_journal_directory
from adapters_lib.runner.training.loop import TrainingResult, train
from adapters_lib.runner.training.method import (
    Attack,
    Batch,
    FeatureDistance,
    Method,
    Metrics,
    compute_metrics,
)
from adapters_lib.runner.training.monitoring import Probe, TrainingMonitor, print_status
from adapters_lib.runner.training.named_attacks import (
    build_named_attack,
    compute_pgd_step_size,
    parse_attack_name,
)
from adapters_lib.runner.training.networks import build_small_cnn
from adapters_lib.runner.training.session import Session
from adapters_lib.runner.training.step import Trainer

__all__ = [
    "Attack",
    "Batch",
    "EvaluationLoader",
    "FeatureDistance",
    "Journal",
    "Method",
    "Metrics",
    "Probe",
    "Session",
    "Trainer",
    "TrainingConfig",
    "TrainingMonitor",
    "TrainingResult",
    "add_coverage",
    "build_curriculum",
    "build_fixed_curriculum",
    "build_named_attack",
    "build_small_cnn",
    "compute_metrics",
    "compute_pgd_step_size",
    "evaluate_classifier",
    "open_journal_directory",
    "parse_attack_name",
    "predict_labels",
    "print_status",
    "train",
]
