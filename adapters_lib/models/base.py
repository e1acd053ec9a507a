"""What a recipe needs from each library of models."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from adapters_lib.models import checkpoints
from adapters_lib.models.image_model import ImageModel
from adapters_lib.models.preprocessing import LibraryTransform
from adapters_lib.runner.options import ModelInputOptions

type Config = dict[str, Any]


class ModelSource(ABC):
    """Builds and exports the model `name`. `library` identifies the subclass in a run."""

    library: ClassVar[str]

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def create_network(
        self, class_count: int | None, image_size: int | None, pretrained: bool
    ) -> nn.Module:
        """Build the network. An argument of None keeps the model's own setting.

        Every pretrained tensor must load, except that a `class_count` allows a new head.
        """

    @abstractmethod
    def export(self, model: ImageModel, class_names: list[str] | None, directory: Path) -> None:
        """Save `model.network` and its preprocessing, with any new `class_names`."""

    def load_state(
        self, network: Any, state: checkpoints.State, origin: str, heads: Collection[nn.Module]
    ) -> None:
        """Load `state`, from the file `origin`. It need not fit `heads`."""
        checkpoints.load_state(network, state, origin, heads)

    def read_preprocessing(self, network: Any, options: ModelInputOptions) -> Config | None:
        """Return the library's settings as JSON data, with `options` applied, if it has any."""
        return None

    def build_transform(self, network: Any, config: Config) -> LibraryTransform:
        """Return the transform that a result of `read_preprocessing` describes."""
        raise ValueError(f"{self.name} has no preprocessing of its own.")

    def read_class_names(self, network: Any) -> list[str] | None:
        """Return the names of the network's outputs, if its config has them."""
        return None

    def get_call_arguments(self, network: Any, image_size: int) -> dict[str, Any]:
        return {}

    def describe_architecture(self, network: Any, from_scratch: bool) -> Config:
        """Return JSON data from which `restore_network` builds the network with no download."""
        return {}

    def restore_network(self, architecture: Config, class_count: int) -> nn.Module:
        return self.create_network(class_count, None, pretrained=False)
