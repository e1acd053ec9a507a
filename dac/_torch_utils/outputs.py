"""Reading one tensor from a model's output, and rejecting class probabilities."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

TASK_REMEDY = (
    "Pass the model's task: task=dac.tasks.Classification(), MultiLabel(), Segmentation(), "
    "TokenClassification(), CausalLM(), Regression(), Embedding(), ModelLoss() or your own Task."
)
# Operations after which probabilities are still probabilities, as in an ensemble's mean.
_TRANSPARENT_NODES = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "ToCopy"),
    *("Clone", "Permute", "Transpose", "Alias", "Roll", "Upsample", "Clamp", "LogBackward"),
    *("AddBackward", "Mul", "Div", "Mean", "Sum", "Stack"),
)
_SATURATED_LOG_PROBABILITY = -18.0


def extract_logits(output: Any, sample_count: int | None = None) -> Tensor:
    """The logits in a model's output for `sample_count` inputs, in float32 or float64."""
    if (logits := find_logits(output)) is None:
        raise TypeError(
            f"Found no logits in the model's output, a {type(output).__name__} with the tensors "
            f"{_get_shapes(output)}. {TASK_REMEDY} Its output_key= selects one of them."
        )
    if sample_count == 1 and logits.shape[:1] != (1,):
        logits = logits[None]  # a bare squeeze() in the model, on a batch of one
    return logits if logits.dtype in (torch.float32, torch.float64) else logits.float()


def find_logits(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output
    tensors = _list_tensors(output)
    first = next(iter(tensors.values()), None) if isinstance(output, tuple | list) else None
    # torchvision's segmentation models use "out".
    logits = getattr(output, "logits", tensors.get("logits", tensors.get("out", first)))
    return logits if isinstance(logits, Tensor) else None


def select_entry(output: Any, key: str | int | None) -> Any:
    """Return the entry `key` of `output`, or `output` itself if `key` is None."""
    if key is None:
        return output
    if isinstance(key, int) and isinstance(output, tuple | list):
        return output[key]
    if (entry := _list_tensors(output).get(key, getattr(output, str(key), None))) is None:
        raise ValueError(f"output_key={key!r} is not in the model's output, {_get_shapes(output)}.")
    return entry


def extract_like(output: Any, key: str | int | None, target: Tensor) -> Tensor:
    """Return the entry `key`, or else the only one of the size of `target`, in that shape."""
    tensors = _list_tensors(select_entry(output, key)).values()
    if len(matches := [t for t in tensors if t.numel() == target.numel()]) != 1:
        raise ValueError(
            f"Expected one output for targets of shape {tuple(target.shape)}, got "
            f"{_get_shapes(output)}. Check the targets, or give the task an output_key=."
        )
    return matches[0].reshape(target.shape)


def extract_loss(output: Any) -> Tensor:
    """Return the scalar loss in the output of a model that was given its targets."""
    if isinstance(output, Mapping):
        is_all_scalars = all(isinstance(v, Tensor) and not v.ndim for v in output.values())
        loss = output.get("loss", sum(output.values()) if is_all_scalars else None)
    else:
        loss = getattr(output, "loss", output[0] if isinstance(output, tuple | list) else output)
    if not isinstance(loss, Tensor) or loss.ndim > 1:
        raise TypeError(
            f"Found no loss in the model's output, a {type(output).__name__}. Return a scalar, a "
            "dict of them or an object with `loss`, or subclass dac.tasks.Task."
        )
    return loss.mean()


def check_logits_come_first(output: Any) -> None:
    """Raise ValueError if `output` is a tuple in which a later tensor could be the logits."""
    if isinstance(output, tuple | list) and not torch.compiler.is_compiling():
        first, *others = _list_tensors(output).values() or [torch.empty(0)]
        rivals = {t.grad_fn for t in others if t.ndim == first.ndim and t.shape != first.shape}
        # Features cannot be mistaken for the logits that are computed from them.
        if rivals and not hasattr(output, "logits") and not rivals <= _find_ancestors(first):
            raise ValueError(
                f"The model returns a tuple of outputs, {_get_shapes(output)}, in which the logits "
                "are ambiguous. Pass their index, as task=dac.tasks.Classification(output_key=1)."
            )


def check_not_probabilities(logits: Tensor) -> None:
    """Raise ValueError if `logits` comes from a softmax or a sigmoid, and has its range."""
    node, names = logits.grad_fn, [""]
    while node is not None:
        names.append(node.name())
        node = node.next_functions[0][0] if names[-1].startswith(_TRANSPARENT_NODES) else None
    values = logits.detach()
    is_softmax, is_sigmoid = (names[-1].startswith(name) for name in ("Softmax", "Sigmoid"))
    is_invalid = (values >= 0).all() & (values <= 1).all()
    if is_softmax and "LogBackward0" in names:  # valid until the softmax underflows
        is_invalid = values.topk(2, dim=1).values.amin() < _SATURATED_LOG_PROBABILITY
    elif not (is_softmax or is_sigmoid):  # a compiled model's graph is opaque
        if values.ndim < 2 or values.shape[1] < 2:
            return
        # Half-precision sums are coarse, so they count only where chance cannot explain them.
        is_half = (values == values.bfloat16()).all() | (values == values.half()).all()
        tolerance = torch.where(is_half & (values.numel() >= 16), 1e-2, 1e-5)
        is_invalid &= ((values.sum(1) - 1).abs().amax() < tolerance) & (values.std() > 0)
    if is_invalid:
        name = "sigmoid" if is_sigmoid else "softmax"
        raise ValueError(
            f"The model's output is {name} probabilities, not logits. They saturate, which weakens "
            f"attacks and overrates the model. Remove the final {name}, as model[:-1] does for an "
            "nn.Sequential; for an ensemble, return the logsumexp of its members' log_softmax."
        )


def _list_tensors(output: Any) -> dict[Any, Tensor]:
    """The entries of `output` by key, without a scalar loss or integer predictions."""
    if isinstance(output, Tensor):
        return {None: output}
    entries = enumerate(output) if isinstance(output, tuple | list) else None
    items = (
        entries
        or (output if isinstance(output, Mapping) else getattr(output, "__dict__", {})).items()
    )
    return {k: v for k, v in items if isinstance(v, Tensor) and v.is_floating_point() and v.ndim}


def _get_shapes(output: Any) -> dict[Any, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in _list_tensors(output).items()}


def _find_ancestors(tensor: Tensor) -> set[Any]:
    ancestors: set[Any] = {None}
    pending: set[Any] = {tensor.grad_fn} - {None}
    while pending := {parent for node in pending for parent, _ in node.next_functions} - ancestors:
        ancestors |= pending
    return ancestors
