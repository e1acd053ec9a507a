"""Models of timm: by name, from a repository on the Hugging Face hub, or from a directory."""

from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, str_to_pil_interp
from timm.models import filter_pretrained_cfg, get_model_args, save_for_hf
from torch import nn

from adapters_lib.models.base import Config, ModelSource
from adapters_lib.models.image_model import ImageModel
from adapters_lib.models.preprocessing import LibraryTransform
from adapters_lib.runner import storage
from adapters_lib.runner.options import ModelInputOptions

_SQUARE = frozendict(crop_pct=1.0, crop_mode="center", interpolation="bicubic")
# The entries of `pretrained_cfg` that say whose weights these are, and on which terms.
_NO_PROVENANCE = frozendict.fromkeys(("tag", "license", "origin_url", "description", "notes"))
_NO_LABELS = frozendict.fromkeys(("label_names", "label_descriptions"))


def is_timm_name(name: str) -> bool:
    return name.startswith(("hf-hub:", "hf_hub:", "local-dir:")) or timm.is_model(name)


def find_nearest_name(name: str) -> str:
    return str(get_close_matches(name, timm.list_pretrained(), 1, cutoff=0)[0])


class TimmSource(ModelSource):
    library: ClassVar[str] = "timm"

    def create_network(
        self, class_count: int | None, image_size: int | None, pretrained: bool
    ) -> nn.Module:
        # Given another class count, timm would accept any missing tensor.
        network = self._create_model(pretrained and class_count is None, class_count, image_size)
        if pretrained and class_count is not None:
            state = self._create_model(True, None, image_size).state_dict()
            names = network.pretrained_cfg["classifier"] or ()
            names = [names] if isinstance(names, str) else names
            heads = [module for name, module in network.named_modules() if name in names]
            self.load_state(network, state, self.name, heads)
        elif not pretrained and self.name == network.pretrained_cfg["architecture"]:
            network.pretrained_cfg |= _NO_PROVENANCE  # of the default tag, which nobody chose
        return network  # type: ignore[no-any-return]

    def read_preprocessing(self, network: Any, options: ModelInputOptions) -> Config:
        config = timm.data.resolve_model_data_config(network)
        channels, size = config["input_size"][0], options.image_size
        if size or options.resize == "square":
            config["input_size"] = channels, *[size or config["input_size"][1]] * 2
        for key, values in options.model_dump(include={"mean", "std"}, exclude_none=True).items():
            config[key] = values * channels if len(values) == 1 else values
        return {**config, **(_SQUARE if options.resize == "square" else {})}

    def build_transform(self, network: Any, config: Config) -> LibraryTransform:
        interpolation = str_to_pil_interp(config["interpolation"])
        transform = timm.data.create_transform(**config)
        return LibraryTransform(transform, config["input_size"][0], interpolation)

    def read_class_names(self, network: Any) -> list[str] | None:
        names = network.pretrained_cfg.get("label_names")
        if isinstance(names, dict):  # by index, as text
            names = [names.get(str(index), "") for index in range(network.num_classes)]
        if not names and (subset := infer_imagenet_subset(network)):
            names = ImageNetInfo(subset).label_descriptions()
        return list(names) if names and len(names) == network.num_classes else None

    def describe_architecture(self, network: Any, from_scratch: bool) -> Config:
        config = {
            **network.pretrained_cfg,
            **_NO_LABELS,
            **(_NO_PROVENANCE if from_scratch else {}),
        }
        return {
            "name": config["architecture"],
            "arguments": get_model_args(network),
            "pretrained_cfg": filter_pretrained_cfg(config, remove_source=True),
        }

    def restore_network(self, architecture: Config, class_count: int) -> nn.Module:
        if not timm.is_model(name := architecture["name"]):
            raise ValueError(f"timm has no architecture {name!r}. Upgrade timm.")
        # A run of format 2 has no `pretrained_cfg`, so only its name can tell the tag.
        tagged_name = self.name.removeprefix("hf-hub:timm/")
        has_tag = tagged_name in timm.list_pretrained(f"{name}*") or tagged_name == name
        config = architecture.get("pretrained_cfg")
        # Passing these makes it an error for the stored arguments to name a file to load.
        return timm.create_model(  # type: ignore[no-any-return]
            tagged_name if has_tag else name,
            pretrained=False,
            checkpoint_path=None,
            pretrained_cfg=config,
            pretrained_cfg_overlay=None if config or has_tag else dict(_NO_PROVENANCE),
            **architecture["arguments"],
        )

    def export(self, model: ImageModel, class_names: list[str] | None, directory: Path) -> None:
        network: Any = model.network
        network.pretrained_cfg |= _NO_LABELS if class_names else {}
        config = model.preprocessing or self.read_preprocessing(
            network, model.input_format.to_options()
        )
        labels = {"label_names": class_names}
        save_for_hf(network, directory, labels, safe_serialization=True, data_config=config)

    def _create_model(self, pretrained: bool, class_count: int | None, size: int | None) -> Any:
        with storage.translate_load_errors(self.name, "a directory that timm saved"):
            if size:
                with suppress(TypeError):  # only architectures of a fixed size take img_size
                    return timm.create_model(
                        self.name, pretrained, num_classes=class_count, img_size=size
                    )
            return timm.create_model(self.name, pretrained, num_classes=class_count)
