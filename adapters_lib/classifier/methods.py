"""What a step of `dac train` attacks and minimises, for each objective and method."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import dac
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.runner import training

_TRADES_START_STD = 0.001


@dataclass(eq=False, kw_only=True)
class ClassifierMethod(training.Method):
    """Cross-entropy on attacked images, TRADES or MART."""

    config: ClassifierConfig

    def prepare_targets(self, batch: training.Batch) -> Tensor:
        """Cross-entropy to the clean probabilities has the gradient of TRADES' KL divergence."""
        if self.config.objective != "trades" or self.config.attack != "pgd":
            return batch.y
        with dac.frozen(self.model):
            return self.model(batch.x).float().softmax(1)  # type: ignore[no-any-return]

    def compute_loss(
        self, batch: training.Batch, adversarial: Tensor
    ) -> tuple[Tensor, training.Metrics]:
        config, y, smoothing = self.config, batch.y, self.config.label_smoothing
        logits = self.model(adversarial)
        if config.objective == "at":
            loss = functional.cross_entropy(logits, y, label_smoothing=smoothing)
        else:
            if smoothing:
                class_count = logits.shape[1]
                y = functional.one_hot(y, class_count) * (1 - smoothing) + smoothing / class_count
            objective = getattr(dac.objectives, config.objective)
            loss = objective(self.model(batch.x), logits, y, beta=config.beta)
        return loss, training.compute_metrics(logits, batch.y)


class TradesPGD(dac.PGD):
    """Starts next to the clean image, as Algorithm 1 of Zhang et al. (2019) does."""

    def draw_start(self, batch: dac.Batch) -> Tensor:
        return _TRADES_START_STD * batch.random.normal(batch.x0)


class NFGSM(dac.Curriculum):
    """FGSM from noise of twice its eps, with no projection (de Jorge et al. 2022)."""

    def __init__(self, model: nn.Module, eps: float, replay: bool) -> None:
        fgsm = dac.PGD(model, eps, steps=1, alpha=eps, random_start=False, replay=replay)
        super().__init__(fgsm, schedule=dac.schedules.constant(0))

    def __call__(self, x: Any, y: Any, *, mask: Any = None) -> Any:
        radius = 2 * self.attack.eps
        return super().__call__((x + torch.empty_like(x).uniform_(-radius, radius)).clamp_(0, 1), y)


def build_method(model: nn.Module, config: ClassifierConfig) -> ClassifierMethod:
    names = {"method", "eps", "norm", "steps", "attack", "attack_steps", "replay"}
    options: Any = config.model_dump(include=names) | {"task": dac.tasks.Classification()}
    if config.method == "n-fgsm":
        return ClassifierMethod(model, NFGSM(model, options["eps"], config.replay), config=config)
    if (config.objective, config.method) == ("trades", "pgd"):
        options["pgd_class"] = TradesPGD
    return ClassifierMethod(model, training.build_curriculum(model, **options), config=config)
