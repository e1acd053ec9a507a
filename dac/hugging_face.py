"""Adversarial training in the Hugging Face `Trainer`. Importing this needs transformers."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerState

from dac.curriculum import Curriculum

_STATE_KEY = "dac.Curriculum"


class AdversarialTrainer(Trainer):
    """A `Trainer` that attacks each training batch with `curriculum`.

    The curriculum steps once per optimiser step, whatever the accumulation. Its state is saved in
    each checkpoint's trainer_state.json and restored on resume, and its statistics are logged.
    Evaluation and prediction take clean inputs. The other arguments are `Trainer`'s.
    """

    def __init__(self, *arguments: Any, curriculum: Curriculum, **options: Any) -> None:
        if not isinstance(curriculum, Curriculum):
            raise TypeError(f"curriculum must be a dac.Curriculum, got {type(curriculum)}.")
        super().__init__(*arguments, **options)
        self.curriculum = curriculum
        self.add_callback(_CurriculumCallback(curriculum))

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], *arguments: Any, **options: Any
    ) -> Tensor:
        inputs = self._prepare_inputs(inputs)
        label_names = self.label_names or ["labels"]
        if not (labels := {name: inputs[name] for name in label_names if name in inputs}):
            raise ValueError(
                f"The attack needs labels, but label_names is {label_names} and the batch has "
                f"{list(inputs)}. Set label_names in TrainingArguments."
            )
        features = {name: value for name, value in inputs.items() if name not in labels}
        y = labels if len(labels) > 1 else next(iter(labels.values()))
        model.train()  # after an evaluation, the curriculum would take this for a validation call
        with self.curriculum.perturb(features, y) as attacked:
            return super().training_step(model, {**inputs, **attacked}, *arguments, **options)

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        if "loss" in logs:
            summary = self.curriculum.last.summary()
            logs |= {f"attack_{key}": summary[key] for key in ("passes", "eps") if key in summary}
        super().log(logs, *arguments, **options)

    def train(self, *arguments: Any, **options: Any) -> Any:
        if self.model_init is not None:
            raise ValueError(
                "model_init builds a model that the curriculum does not attack. Pass model=."
            )
        return super().train(*arguments, **options)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        # save_pretrained renames the tensors of some models, such as ViT. Trainer does not rename
        # them back when it resumes, and would continue from the initial weights.
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if isinstance(model, PreTrainedModel):
            save = partial(model.save_pretrained, save_original_format=False)
            vars(model)["save_pretrained"] = save
        try:
            super()._save_checkpoint(*arguments, **options)
        finally:
            vars(model).pop("save_pretrained", None)


class _CurriculumCallback(TrainerCallback):
    """Not an `ExportableState`: `Trainer` restores those only on request, as new objects."""

    def __init__(self, curriculum: Curriculum) -> None:
        self._curriculum = curriculum

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **options: Any) -> None:
        stored: Any = state.stateful_callbacks
        if _STATE_KEY in stored:
            self._curriculum.load_state_dict(stored[_STATE_KEY]["attributes"])

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **options: Any) -> None:
        self._curriculum.step()
        stored: Any = state.stateful_callbacks
        stored[_STATE_KEY] = {"attributes": self._curriculum.state_dict()}
