"""A network behind the interface that attacks and `load` use: images in [0, 1] to logits."""

from functools import partial
from typing import Self

from torch import Tensor, nn

import dac
from adapters_lib.models import ModelSource, wrapping
from adapters_lib.models.image_model import ImageModel
from adapters_lib.models.preprocessing import InputFormat


class ImageClassifier(ImageModel):
    def __init__(
        self, network: nn.Module, input_format: InputFormat, class_names: list[str]
    ) -> None:
        super().__init__(network, input_format)
        self.class_names = class_names

    @classmethod
    def from_source(
        cls,
        source: ModelSource,
        network: nn.Module,
        model_input: wrapping.ModelInput,
        class_names: list[str],
        remedy: str = "Pass the --model that the run was trained on",
    ) -> Self:
        """Wrap `network`. Raise ValueError, with `remedy`, unless it has an output per class."""
        model = model_input.wrap_network(source, network, partial(cls, class_names=class_names))
        if (logits := wrapping.run_example(model)).ndim != 2:
            raise ValueError(
                f"The model returns shape {tuple(logits.shape)}, expected (2, classes)."
            )
        if logits.shape[1] != len(class_names):
            raise ValueError(
                f"{source.name} has {logits.shape[1]} outputs for {len(class_names)} classes. "
                f"{remedy}."
            )
        return model

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(self.normalize_images(images), **self.arguments)
        return dac.extract_logits(output, images.shape[0])
