"""What a training step minimises. A recipe subclasses `Method`, and the runner does the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

import dac

type Attack = Callable[[Tensor, Any], Tensor]
type Metrics = dict[str, Tensor]


class Batch(NamedTuple):
    """Clean images in [0, 1], their labels, and what a `Method` has prepared for them."""

    x: Tensor
    y: Tensor
    targets: Any = None
    extra: Any = None


@dataclass(eq=False)
class Method:
    """Cross-entropy on the images that `attack` returns, or on the clean ones if it is None.

    Its functions run under autocast, once for each micro-batch. On a GPU, `compute_loss` is
    replayed as a CUDA graph, so any value in it that changes between steps must be a tensor.
    """

    model: Any
    attack: Attack | None = None

    def prepare_targets(self, batch: Batch) -> Any:
        """Return the attack's second argument. It runs before the attack, without autograd."""
        return batch.y

    def prepare_extra(self, images: Tensor) -> Any:
        """Return `batch.extra`, from images of `extra_split`. It runs after the attack."""
        return images

    def compute_loss(self, batch: Batch, adversarial: Tensor) -> tuple[Tensor, Metrics]:
        """Return the mean loss, and other means for the history as scalar tensors."""
        logits = self.model(adversarial)
        return functional.cross_entropy(logits, batch.y), compute_metrics(logits, batch.y)


class FeatureDistance(dac.tasks.Embedding):
    """FARE's loss: the squared distance, since a downstream system may read the norm too."""

    def compute_loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square().sum(1)


def compute_metrics(logits: Tensor, y: Tensor) -> Metrics:
    return {"accuracy": (logits.argmax(1) == y).float().mean()}
