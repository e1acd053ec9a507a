"""The options that every recipe has, with presets and TOML config files."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PositiveInt

from adapters_lib.runner.files import read_text
from adapters_lib.runner.options.base import HardwareOptions, Options, Seed, Source, TableOptions

type Presets = Mapping[str, Mapping[str, Any]]

_FIXED_PGD_STEPS = 10


# A separate base class, so that these fields precede the hardware ones in --help.
class _InputOutputOptions(Options):
    data: Source
    """Class directories, a label table, an .npz file, a CoOp split file, or a dataset's name."""
    out: Path
    """The run directory. Repeat the command to resume."""
    preset: str = "auto"
    """Default values that the other options override. By default the preset for the device."""
    config: Path | None = None
    """A TOML file of these options. Flags override it."""


class RecipeOptions(HardwareOptions, TableOptions, _InputOutputOptions):
    """The options of any training run. A subclass's defaults are its `cpu` preset."""

    # The recipe's name, in `dac KIND train` and in run.json.
    kind: ClassVar[str]
    # Keyed by "PRESET", "PRESET on DEVICE_TYPE" or "PRESET without bf16"; later ones override.
    presets: ClassVar[Presets] = frozendict()
    # Paths, hardware and the final evaluation, which may differ when a run is resumed.
    mutable_on_resume: ClassVar[set[str]] = {
        *("data", "out", "preset", "config", "class_names", "device", "micro_batch", "log_with"),
        *("save_every", "weights", "precision", "suite", "test_samples", "attacks", "replay"),
        *TableOptions.model_fields,  # the fingerprints of the data show any change
    }

    class_names: Path | None = None
    """A text file of readable names: one per line, or as `directory,name` rows."""
    seed: Seed = 0
    """Seeds image sampling, adapter initialisation, batch order and the attacks' random starts."""
    micro_batch: PositiveInt = 32
    """The maximum number of images per forward pass. Lower it to save memory."""
    replay: bool = False
    """On an NVIDIA GPU, replay each step as CUDA graphs. See docs/scaling.md."""
    save_every: Annotated[float, Field(ge=0)] = 30
    """Seconds between checkpoints."""
    log_with: tuple[str, ...] = ()
    """Accelerate trackers for each step's statistics, such as tensorboard or wandb."""

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls.parse(cls.merge_config_file(arguments))

    @staticmethod
    def merge_config_file(arguments: Mapping[str, Any]) -> dict[str, Any]:
        path = arguments.get("config")
        return (_read_toml(Path(path)) if path else {}) | dict(arguments)

    @classmethod
    def drop_inactive(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return `arguments` and their config file's, without the options that have no effect.

        This lets a script share one set of options between methods.
        """
        options = cls.from_arguments(arguments)
        config, names = options._fill_defaults("cpu", False), options.model_fields_set - {"config"}
        return {n: getattr(options, n) for n in names if not config.find_unmet_requirements(n)}

    def check_before_loading(self) -> None:
        super().check_before_loading()
        if not (self.out.expanduser() / "run.json").exists():  # else its stored preset applies
            self.apply_preset("cpu", False)

    def apply_preset(self, device_type: str, bf16: bool) -> Self:
        """Fill the unset options from the preset, and resolve `preset` and `precision`."""
        config = self._fill_defaults(device_type, bf16)
        config.check_requirements(sorted(self.model_fields_set))
        return config

    def _fill_defaults(self, device_type: str, bf16: bool) -> Self:
        preset = self.preset if self.preset != "auto" else "cpu" if device_type == "cpu" else "gpu"
        layers = [preset, f"{preset} on {device_type}", "" if bf16 else f"{preset} without bf16"]
        defaults = {key: v for layer in layers for key, v in self.presets.get(layer, {}).items()}
        resolved = {"preset": preset, "precision": "bf16" if bf16 else "fp32"}
        explicit = self.model_dump(exclude_unset=True)
        return self.parse(defaults | self.get_dependent_defaults() | explicit | resolved)

    def apply_stored_preset(self, stored: Mapping[str, Any], device_type: str, bf16: bool) -> Self:
        """Like `apply_preset`, with the defaults that the run with config `stored` started with."""
        preset = stored.get("preset", "auto") if self.preset == "auto" else self.preset
        options = self.model_copy(update={"preset": preset})
        # Defaults depend on the first precision, and `stored` has the most recent one.
        candidates = [options.apply_preset(device_type, value) for value in (bf16, not bf16)]
        nearest = min(
            candidates, key=lambda c: len(self.diff_configs(stored, c.model_dump(mode="json")))
        )
        # An option with no effect cannot be passed again, so it keeps the stored value.
        inactive = {
            name: stored[name]
            for name in type(self).model_fields
            if name in stored and nearest.find_unmet_requirements(name)
        }
        return self.parse(dict(nearest) | inactive | {"precision": candidates[0].precision})

    @classmethod
    def diff_configs(cls, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
        """Describe each difference that prevents resuming a run of `old` with `new`."""
        return [
            f"{key} was {value}, not {new.get(key)}"
            for key, value in old.items()
            if key not in cls.mutable_on_resume and value != new.get(key)
        ]

    def get_dependent_defaults(self) -> dict[str, Any]:
        """Return the defaults that depend on other options. They override the preset's."""
        return {"attack_steps": _FIXED_PGD_STEPS} if getattr(self, "method", "") == "pgd" else {}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{path} is not TOML: {error}. Write one key = value per line, with fractions "
            "and paths in single quotes, such as eps = '2/255' and data = 'C:\\photos'."
        ) from None
    for key, value in table.items():
        if isinstance(value, str) and not set(value).isdisjoint("\b\t\n\f\r"):
            raise ValueError(
                f"{path}: a backslash in {key} was read as an escape. Put it in single quotes."
            )
    return {key.replace("-", "_"): value for key, value in table.items()}
