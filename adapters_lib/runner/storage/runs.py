"""The run directory: its manifest, its results and its write lock."""

import platform
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Any, Self

from filelock import FileLock, Timeout
from pydantic import (
    BaseModel,
    Field,
    PositiveFloat,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from adapters_lib.runner import files, hardware, options, results
from adapters_lib.runner.storage.formats import (
    FORMAT_VERSION,
    check_format_version,
    infer_format_1_augmentation,
    migrate_config,
)

_INPUT_DESCRIPTIONS = frozendict(
    extra_fingerprint="images of --extra-data",
    data_fingerprint="images",
    class_names="class names",
    weights_fingerprint="model's shapes or pretrained weights",
    architecture_fingerprint="model's layers",
    initial_fingerprint="model's initial weights",
)
_ESSENTIAL_OPTIONS = frozenset(
    {"data", "seed", "micro_batch", "eps", "method", "model", "weights", "prompt"}
)


def _get_versions() -> dict[str, str]:
    names = ("dac-curriculum", "torch", "torchvision", "open_clip_torch", "timm", "loralib")
    return {"python": platform.python_version()} | {name: _get_version(name) for name in names}


def _get_version(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:  # importable but not installed, as on PYTHONPATH
        return "unknown"


class Manifest(BaseModel):
    """run.json. `classes` are the data's own names, and `class_names` the readable ones.

    `augmentation` holds the options that were chosen from the images. `white_levels` holds the
    sample value of white, for each dtype of the image files with more than 8 bits. For a model
    that its name does not identify, `architecture_fingerprint` covers the operations of a forward
    pass, and `initial_fingerprint` the weights that training starts from under seed 0.
    """

    format_version: int = FORMAT_VERSION
    kind: str
    config: dict[str, Any]
    classes: list[str]
    class_names: list[str]
    image_size: Annotated[int, Field(gt=0, le=8192)]
    data_fingerprint: str
    held_out_fingerprint: str | None = None
    weights_fingerprint: str
    extra_fingerprint: str = ""
    architecture_fingerprint: str = ""
    initial_fingerprint: str = ""
    augmentation: dict[str, bool] = {}
    white_levels: dict[str, PositiveFloat] = {}
    versions: dict[str, str] = Field(default_factory=_get_versions)

    @field_validator("class_names")
    @classmethod
    def _check_name_count(cls, names: list[str], info: ValidationInfo) -> list[str]:
        if len(names) != len(info.data.get("classes", names)) or len(names) == 1:
            raise ValueError(
                "it must have one name for each of 'classes', which are none or several"
            )
        return names


@dataclass(frozen=True)
class Run:
    """A run directory. It is finished once it has `metrics`."""

    folder: Path
    manifest: Manifest = field(repr=False)

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        path = Path(folder).expanduser() / "run.json"
        if not path.is_file():
            raise ValueError(f"{folder} is not a run: it has no run.json. Pass a training's --out.")
        content = files.read_json(path)
        format_version = content.get("format_version") if isinstance(content, dict) else None
        check_format_version(format_version, path)
        try:
            manifest = Manifest.model_validate(content)
        except ValidationError as error:
            name, reason = error.errors()[0]["loc"][0], error.errors()[0]["msg"]
            raise ValueError(
                f"{path} has no valid {name!r} ({reason}). Restore the file that dac wrote."
            ) from None
        missing = sorted(set(Manifest.model_fields) - manifest.model_fields_set)
        if missing and format_version == FORMAT_VERSION:
            raise ValueError(f"{path} lacks {missing[0]!r}. Restore the file that dac wrote.")
        run = cls(path.parent, manifest)
        if format_version != FORMAT_VERSION:
            manifest.config = migrate_config(manifest.kind, manifest.config)
        if format_version == 1:
            manifest.augmentation = infer_format_1_augmentation(manifest.class_names)
        return run

    @property
    def finished(self) -> bool:
        return (self.folder / "metrics.json").exists()

    @property
    def metrics(self) -> dict[str, Any]:
        """The training cost, and the evaluation on the test split."""
        return self._read_result("metrics.json", "machine", "training")

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """Every saved evaluation, oldest first. The last is `metrics["evaluation"]`."""
        metrics = self.metrics
        return [*metrics.get("earlier_evaluations", ()), *filter(None, [metrics.get("evaluation")])]

    @property
    def history(self) -> dict[str, list[dict[str, float]]]:
        """For each adapter trained, one flat dict per step."""
        return self._read_result("history.json")

    @property
    def images(self) -> dict[str, list[str]]:
        """Digests of the images that it was "trained", "calibrated" and "tested" on."""
        return self._read_result("images.json", "trained", "tested")

    def finish(
        self, metrics: dict[str, Any], history: dict[str, Any], images: dict[str, list[str]]
    ) -> None:
        files.write_json(self.folder / "images.json", images)
        files.write_json(self.folder / "history.json", history)
        files.write_json(self.folder / "metrics.json", metrics)
        for checkpoint in self.folder.glob("*.checkpoint*"):
            checkpoint.unlink()

    def add_evaluations(self, added: list[dict[str, Any]]) -> None:
        # Other evaluations of this run may finish at the same time, so wait for them.
        with lock_directory(self.folder, timeout=30):
            *earlier, latest = *self.evaluations, *added
            evaluations = {"evaluation": latest, "earlier_evaluations": earlier}
            files.write_json(self.folder / "metrics.json", self.metrics | evaluations)

    def _repr_html_(self) -> str:
        note = f"{self.manifest.kind} run in {self.folder}{'' if self.finished else ', unfinished'}"
        return results.format_evaluations_html(self.evaluations if self.finished else [], [note])

    def check_kind(self, kind: str) -> None:
        if kind != self.manifest.kind:
            raise ValueError(
                f"Cannot resume {self.folder}: it is a {self.manifest.kind} run. Use a new --out."
            )

    def check_config(self, config_class: type[options.RecipeOptions]) -> None:
        """Raise ValueError if the stored options are not valid for `config_class`."""
        config, fields = self.manifest.config, config_class.model_fields
        required = set(fields)
        if self.manifest.format_version != FORMAT_VERSION:  # later versions added options
            required &= _ESSENTIAL_OPTIONS
        try:
            if missing := sorted(required - set(config)):
                raise ValueError(f"It lacks {missing[0]!r}.")
            config_class.parse(config)
        except ValueError as error:
            raise ValueError(
                f"{self.folder / 'run.json'} has an invalid config. {error} Restore the file that "
                "dac wrote."
            ) from None

    def check_evaluation_options(self, explicit: Mapping[str, Any]) -> None:
        """Refuse `explicit` options that would need a finished run to be evaluated again."""
        for name in ("suite", "test_samples", "attacks"):
            stored = self.manifest.config.get(name)
            if self.finished and explicit.get(name, stored) != stored:
                raise ValueError(
                    f"{self.folder} is finished, with {name} = {stored}. For another evaluation, "
                    "use `dac evaluate --save`."
                )

    def check_weights(self, fingerprint: str) -> None:
        if fingerprint != self.manifest.weights_fingerprint:
            raise ValueError(
                f"{self.manifest.config['weights']} no longer holds the weights that {self.folder} "
                "was trained on: the fingerprints differ. Restore the original weights."
            )

    def _read_result(self, name: str, *required_keys: str) -> dict[str, Any]:
        if not self.finished:
            raise ValueError(f"{self.folder} is unfinished. Repeat its training command to resume.")
        content = files.read_json(self.folder / name)
        if not isinstance(content, dict) or not set(required_keys) <= set(content):
            raise ValueError(f"{self.folder / name} was not written by dac. Copy the run again.")
        return content


@contextmanager
def acquire_run(
    directory: Path, manifest: Manifest, context: hardware.ExecutionContext
) -> Iterator[Run]:
    """Lock `directory`, and yield a new run in it or the existing run with the same manifest."""
    with ExitStack() as stack:
        context.run_on_main_process(lambda: _initialize_directory(directory, manifest, stack))
        yield Run.open(directory)


def lock_directory(directory: Path, timeout: float = 0) -> AbstractContextManager[object]:
    """Acquire the write lock now. Exiting the returned context manager releases it."""
    try:
        return FileLock(directory / ".lock").acquire(timeout)
    except Timeout:
        raise ValueError(f"Another process is writing {directory}. Wait, or use another.") from None


def _initialize_directory(directory: Path, manifest: Manifest, stack: ExitStack) -> None:
    path = directory / "run.json"
    if not path.exists() and files.is_occupied(directory):
        raise ValueError(f"{directory} is not empty and is not a run. Use a new --out.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock_directory(directory))
    except OSError as error:
        raise ValueError(
            f"Cannot write {directory}: {error.strerror}. Use another --out."
        ) from error
    run = Run.open(directory) if path.exists() else Run(directory, manifest)
    if differences := _diff_manifests(run, manifest):
        raise ValueError(
            f"{directory} holds a run with other settings ({'; '.join(differences[:6])}). "
            "Use a new --out, or delete that directory."
        )
    if not run.finished:  # a resumed run stores its changed options
        if (initial := run.manifest.initial_fingerprint) not in ("", manifest.initial_fingerprint):
            # A script that builds its module unseeded could otherwise never resume.
            warnings.warn(
                f"{directory} was started from other initial weights, and resumes from its "
                "checkpoint. To train from the given ones, use a new --out.",
                stacklevel=1,
            )
        files.write_json(path, manifest.model_dump() | {"initial_fingerprint": initial})


def _diff_manifests(run: Run, new: Manifest) -> list[str]:
    old, names = run.manifest, set(_INPUT_DESCRIPTIONS)
    run.check_kind(new.kind)
    if not run.finished:
        names.remove("initial_fingerprint")
        if old.versions != new.versions:  # a library may compute the same with other operations
            names.remove("architecture_fingerprint")
    return options.RecipeOptions.diff_configs(old.config, new.config) or [
        f"the {description} differ"
        for name, description in _INPUT_DESCRIPTIONS.items()
        if name in names and getattr(old, name) not in ("", getattr(new, name))
    ]
