"""Validation of counts and models."""

from torch import nn

from dac._torch_utils.model_wrappers import check_sharding


def check_count(name: str, value: int, minimum: int = 1) -> None:
    if not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}, got {value!r}.")


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"The model must be a torch.nn.Module, not a {type(model).__name__}, so that its "
            "modes can be restored. Put any preprocessing in a module: nn.Sequential(pre, model)."
        )
    check_sharding(model)
