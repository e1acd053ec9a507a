"""Tasks: how a model is called, and what its outputs and targets mean."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dac import losses
from dac._torch_utils import labels, outputs
from dac._torch_utils.norms import flatten_samples


def call_model(model: nn.Module, inputs: Any, *arguments: Any, **options: Any) -> Any:
    """Return `model(inputs)`, `model(*inputs)` or `model(**inputs)`, with any further arguments."""
    if isinstance(inputs, Tensor):
        return model(inputs, *arguments, **options)
    if isinstance(inputs, Mapping):
        return model(*arguments, **inputs, **options)
    return model(*inputs, *arguments, **options)


class Task:
    """The base class of all tasks. A subclass must define `compute_loss`.

    Every method receives a batch and returns one row per sample. Samples leave a batch during an
    attack, so a task holds no per-sample state, and no row may depend on another.

    Attributes:
        score_name: The name under which `evaluate` reports `compute_score`.
        higher_is_better: Whether a higher score means a better model. Set it with `compute_score`.
        output_key: The key, index or attribute of the model's output that `compute_output` returns.
        is_per_sample: False if `compute_output` returns one scalar loss for the whole batch. Passes
            whose loss is read then take one sample each.
    """

    score_name: str = "loss"
    higher_is_better: bool | None = None
    output_key: str | int | None = None
    is_per_sample: bool = True

    def prepare_target(self, target: Any) -> Any:
        """Convert the caller's `y` to the `target` of the other methods.

        `y` arrives as a tensor if it is numeric, as a dict if it is one, and otherwise as a list.
        Keep this idempotent if `evaluate` runs a transfer attack, which prepares its targets again.
        """
        return target

    def compute_output(self, model: nn.Module, inputs: Any, target: Any) -> Tensor:
        """Call `model` on `inputs`, which has the structure of the caller's `x`.

        Return one differentiable tensor: by default `output_key`, or else the logits.
        """
        output = outputs.select_entry(call_model(model, inputs), self.output_key)
        return outputs.extract_logits(output, _count_rows(target))

    def compute_loss(self, output: Tensor, target: Any) -> Tensor:
        """Return each sample's differentiable loss, which an attack maximises."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_loss.")

    def compute_score(self, output: Tensor, target: Any) -> Tensor:
        """Return each sample's score, by default its loss. It need not be differentiable."""
        return self.compute_loss(output, target)

    def compute_chance_loss(self, output: Tensor, target: Any) -> Tensor:
        """Return each sample's loss for a model that ignores its input, or NaN if it is unknown.

        The default rule lowers eps while the attack leaves no advantage over this. By default it is
        the loss at the batch's mean output.
        """
        loss = self.compute_loss(output.mean(0).expand_as(output), target)
        return loss if len(output) > 1 and self.is_per_sample else loss * math.nan


@dataclass(eq=False)
class Classification(Task):
    """One class per sample, scored by accuracy. This is the default task.

    The model returns N x classes logits, or one logit for two classes. Targets are class indices,
    one-hot rows or mixup weights. Subclasses put the classes in dimension 1 of their output.

    Args:
        weight: One factor on the loss for each class, as in torch's cross-entropy.
        output_key: The key or index of the logits, if the model returns several tensors.
    """

    score_name, higher_is_better = "accuracy", True
    is_dense = False  # whether a sample has several labels

    weight: Tensor | None = None
    output_key: str | int | None = None

    def prepare_target(self, target: Any) -> Any:
        if not isinstance(target, Tensor):
            raise TypeError(
                f"Labels must be numbers, got a {type(target).__name__} of other values. Pass "
                f"class indices, or one column per class. {outputs.TASK_REMEDY}"
            )
        return target if target.is_floating_point() else target.long()

    def compute_output(self, model: nn.Module, inputs: Any, target: Any) -> Tensor:
        output = call_model(model, inputs)
        if not isinstance(output, Tensor):
            output = outputs.select_entry(output, self.output_key)
            outputs.check_logits_come_first(output)
        return self._arrange_logits(outputs.extract_logits(output, target.shape[0]), target)

    def compute_loss(self, output: Tensor, target: Any) -> Tensor:
        return losses.cross_entropy(output, target, self.weight)

    def compute_score(self, output: Tensor, target: Any) -> Tensor:
        logits, aligned = labels.align_labels(output, target)
        return losses.average_over_labels((~labels.find_errors(logits, aligned)).float(), aligned)

    def compute_chance_loss(self, output: Tensor, target: Any) -> Tensor:
        if len(output) > 1:
            return super().compute_chance_loss(output, target)
        logits = labels.to_class_logits(output)  # one sample: average over its positions, if any
        mean = logits.mean([0, *range(2, logits.ndim)], keepdim=True)
        constant = mean if logits[:, 0].numel() > 1 else torch.zeros_like(mean)
        return self.compute_loss(constant.expand_as(logits), labels.align_labels(output, target)[1])

    def _arrange_logits(self, logits: Tensor, target: Tensor) -> Tensor:
        if logits.ndim > 2 and logits.shape[1:].numel() not in logits.shape[1:]:
            raise ValueError(
                f"Logits of shape {tuple(logits.shape)} have several positions per sample, and the "
                f"labels have shape {tuple(target.shape)}. {outputs.TASK_REMEDY}"
            )
        return logits.flatten(1) if logits.ndim > 2 else logits


class MultiLabel(Classification):
    """One binary label per output, scored by accuracy per label. Targets have the logits' shape."""

    is_dense = True

    def _arrange_logits(self, logits: Tensor, target: Tensor) -> Tensor:
        return logits.unsqueeze(1) if logits.ndim > 1 else logits[:, None, None]

    def compute_chance_loss(self, output: Tensor, target: Any) -> Tensor:
        return Task.compute_chance_loss(self, output, target)  # each label has its own frequency


class Segmentation(Classification):
    """One class per pixel, scored by pixel accuracy.

    The model returns N x classes x H x W logits, which are resized to the N x H x W labels. One
    and three spatial dimensions work too.
    """

    is_dense = True

    def _arrange_logits(self, logits: Tensor, target: Tensor) -> Tensor:
        if not 2 < logits.ndim <= target.ndim + 1:
            raise ValueError(
                "Segmentation needs N x classes x H x W logits and N x H x W labels, got shapes "
                f"{tuple(logits.shape)} and {tuple(target.shape)}."
            )
        if (size := target.shape[2 - logits.ndim :]) == logits.shape[2:]:
            return logits
        mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
        return functional.interpolate(logits, size, mode=mode)


class TokenClassification(Classification):
    """One class per token, scored by token accuracy: N x T x classes logits and N x T labels."""

    is_dense = True

    def _arrange_logits(self, logits: Tensor, target: Tensor) -> Tensor:
        return logits.movedim(-1, 1)


class CausalLM(TokenClassification):
    """Next-token prediction, scored by token accuracy.

    Labels are not shifted by the caller, as in transformers: pass the token ids, with -100 at
    padding and at any other token to leave out.
    """

    def prepare_target(self, target: Any) -> Any:
        # No output predicts the first token.
        return functional.pad(super().prepare_target(target)[:, 1:], (1, 0), value=labels.IGNORED)

    def _arrange_logits(self, logits: Tensor, target: Tensor) -> Tensor:
        # Prompt tuning prepends positions that have no label.
        return logits[:, -target.shape[1] :].roll(1, 1).movedim(-1, 1)


@dataclass(eq=False)
class Regression(Task):
    """Real-valued targets. The loss is the mean squared error, and the score the mean absolute one.

    Args:
        output_key: The key or index of the prediction, if the model returns several tensors. By
            default it is the only one with as many elements as the targets.
    """

    score_name, higher_is_better = "mean absolute error", False

    output_key: str | int | None = None

    def compute_output(self, model: nn.Module, inputs: Any, target: Any) -> Tensor:
        return outputs.extract_like(call_model(model, inputs), self.output_key, target)

    def compute_loss(self, output: Tensor, target: Any) -> Tensor:
        return flatten_samples(output - target).square().mean(1)

    def compute_score(self, output: Tensor, target: Any) -> Tensor:
        return flatten_samples(output - target).abs().mean(1)


class Embedding(Regression):
    """The target is an embedding, scored by cosine similarity. The loss is one minus that.

    The similarity is taken along the last dimension, and averaged over any tokens. `output_key` is
    as in `Regression`.
    """

    score_name, higher_is_better = "cosine similarity", True

    def compute_loss(self, output: Tensor, target: Any) -> Tensor:
        return 1 - self.compute_score(output, target)

    def compute_score(self, output: Tensor, target: Any) -> Tensor:
        return flatten_samples(functional.cosine_similarity(output, target, dim=-1)).mean(1)


class ModelLoss(Task):
    """The model takes the targets and returns its loss, which is also the score.

    Targets are a tensor, a list with one item per sample, or a mapping of keyword arguments. A
    model from transformers, or any that takes a mapping, gets `labels=targets`. Any other is
    called as `model(x, targets)` in training mode, as torchvision's detectors require. The loss is
    the output's `loss`, or else the sum of its values, or else a tuple's first item.
    """

    is_per_sample = False

    def compute_output(self, model: nn.Module, inputs: Any, target: Any) -> Tensor:
        if isinstance(target, Mapping):
            return outputs.extract_loss(call_model(model, inputs, **target))
        if isinstance(inputs, Mapping) or any(
            hasattr(m, "main_input_name") for m in model.modules()
        ):
            return outputs.extract_loss(call_model(model, inputs, labels=target))
        # Only modules that take the targets change mode, so dropout and norms stay in eval mode.
        modes = {m: m.training for m in model.modules() if m is model or _takes_targets(m)}
        try:
            for module in modes:
                module.training = True
            return outputs.extract_loss(call_model(model, inputs, target))
        finally:
            for module, mode in modes.items():
                module.training = mode

    def compute_loss(self, output: Tensor, target: Any) -> Tensor:
        return output


@dataclass(eq=False)
class CustomLoss(Task):
    """The task that `loss=` builds. `loss` gets the logits, or else the model's whole output."""

    loss: losses.Loss

    def compute_output(self, model: nn.Module, inputs: Any, target: Any) -> Tensor:
        output = call_model(model, inputs)
        self._has_logits = outputs.find_logits(output) is not None
        if self._has_logits:
            return outputs.extract_logits(output, _count_rows(target))
        return self.loss(output, target)

    def compute_loss(self, output: Tensor, target: Any) -> Tensor:
        loss = self.loss(output, target) if self._has_logits else output
        return loss.flatten(1).mean(1) if loss.ndim > 1 else loss

    def compute_chance_loss(self, output: Tensor, target: Any) -> Tensor:
        return super().compute_chance_loss(output, target) * (1 if self._has_logits else math.nan)


def select_loss(task: Task, attack_loss: losses.Loss) -> losses.Loss:
    """Return the loss that an attack maximises: its own, unless that is a default of dac's."""
    if attack_loss not in losses.CLASS_LOSSES:
        return task.compute_loss if isinstance(task, CustomLoss) else attack_loss
    if not isinstance(task, Classification):
        return task.compute_loss
    has_default_loss = (
        task.weight is None and type(task).compute_loss is Classification.compute_loss
    )
    return attack_loss if has_default_loss or attack_loss is losses.margin else task.compute_loss


def select_default_task(model: nn.Module, y: Tensor, logits_shape: torch.Size | None) -> Task:
    """Return the one classification task that fits `y` and the logits, or raise ValueError.

    `logits_shape` is None if `y` has one value per sample.
    """
    shape = y.shape[1:] if logits_shape is None else logits_shape[1:]
    has_columns = y.shape[1:] == shape and shape[:1].numel() > 1
    if has_columns and labels.is_multi_hot(y):
        return MultiLabel()
    fits_classes_first = y.shape[1:] in (shape, shape[1:], (1, *shape[1:]))
    fits_classes_last = y.shape[1:] == shape[:-1]
    if not (labels.is_distribution(y) if has_columns else y == y.round()).all():
        reason = "The labels have fractions or columns, but are not probabilities that sum to 1"
    elif logits_shape is None or len(shape) < 2:
        return Classification()
    elif any(map(_is_causal_language_model, model.modules())):
        reason = "A language model needs CausalLM(), or TokenClassification() for shifted labels"
    elif fits_classes_first and not (fits_classes_last and len(shape) == 2):
        return Segmentation()
    elif fits_classes_last and not fits_classes_first:
        return TokenClassification()
    else:
        reason = (
            f"A sample's labels have shape {tuple(y.shape[1:])} and its logits {tuple(shape)}, "
            "which does not determine the dimension of the classes"
        )
    raise ValueError(f"The task is ambiguous. {reason}. {outputs.TASK_REMEDY}")


def _count_rows(target: Any) -> int:
    return len(next(iter(target.values())) if isinstance(target, Mapping) else target)


def _is_causal_language_model(module: Any) -> bool:
    is_generator = hasattr(type(module), "can_generate") and module.can_generate()
    return is_generator and not module.config.is_encoder_decoder


def _takes_targets(module: nn.Module) -> bool:
    return "targets" in getattr(getattr(module.forward, "__code__", None), "co_varnames", ())
