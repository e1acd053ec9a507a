"""Validation of counts and models."""

from torch import Tensor, nn

from dac._torch_utils.model_wrappers import is_distributed, is_sharded

_STEPS_BEFORE_ERROR = 2


def check_count(name: str, value: int, minimum: int = 1) -> None:
    if not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}, got {value!r}.")


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"The model must be a torch.nn.Module, not a {type(model).__name__}, so that its "
            "modes can be restored. Put any preprocessing in a module: nn.Sequential(pre, model)."
        )
    if (
        is_distributed()
        and not is_sharded(model.modules())
        and any(
            type(member).__name__ in ("FullyShardedDataParallel", "DTensor")
            or hasattr(member, "ds_id")
            for member in (*model.modules(), *model.parameters())
        )
    ):
        raise ValueError(
            "The model's weights are sharded by FSDP1, tensor parallelism or ZeRO-3, under "
            "which attacks of unequal length would hang. Use FSDP2's fully_shard, or DDP."
        )


class StaleModelDetector:
    """Watches a model until training reaches it. After a copy or a pickle, it may never do."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._version = self._sum_versions()
        self._hooks = [
            p.register_post_accumulate_grad_hook(self._remove_hooks) for p in self._parameters
        ]
        self._step_count = 0

    def check_step(self) -> None:
        """Raise ValueError if optimiser steps give the model no gradient and no update."""
        if not self._hooks or self._sum_versions() != self._version:
            return self._remove_hooks()
        self._step_count += 1
        if self._step_count >= _STEPS_BEFORE_ERROR:
            raise ValueError(
                "This Curriculum was pickled or copied apart from its model, so it attacks a stale "
                "copy that training does not update. Save curriculum.state_dict(), build a new "
                "Curriculum on the model that you train, and call load_state_dict."
            )

    def _remove_hooks(self, parameter: Tensor | None = None) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _sum_versions(self) -> int:
        return sum(parameter._version for parameter in self._parameters)
