"""Runs as one table: a row for the runs that differ only in seed, at each saved evaluation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

from adapters_lib.runner import results
from adapters_lib.runner.options import RecipeOptions
from adapters_lib.runner.storage import Run

# The keys that say how a row's accuracies were measured.
SETTING_KEYS = ("test_attack", "test_norm", "test_eps", "test_images")
# Always named, since a baseline's name does not say how its weights were updated.
UPDATE_KEYS = ("optimizer", "average", "awp")
_LEADING_KEYS = ("recipe", "model", "weights", "data", "method")
# They explain a difference between two models of one name.
_MODEL_SCOPE_KEYS = ("model", "weights", "data", "image_size", "from_scratch")
# They do not change the trained model, or they are keyed by their content instead.
_IGNORED_OPTIONS = {"seed", *RecipeOptions.mutable_on_resume} - {"preset", "precision"}

type Keys = dict[str, Any]


@dataclass
class Group:
    """The runs with equal `keys`. `values` has one entry per run, for each kind of accuracy."""

    keys: Keys
    runs: list[Run] = field(default_factory=list)
    values: dict[str, list[float]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Table:
    """Attributes:
    columns: The keys that identify a row.
    rows: Each row's groups, by their value of `pivot`. Without one, there is only None.
    tied_keys: Keys that differ only along with `pivot`, and therefore have no column.
    """

    columns: list[str]
    rows: list[dict[Any, Group]]
    pivot: str | None
    tied_keys: list[str]

    @property
    def groups(self) -> list[Group]:
        return [group for row in self.rows for group in row.values()]


def build_table(runs: Sequence[tuple[Run, type[RecipeOptions]]], pivot: str | None) -> Table:
    groups, labels = list[Group](), _Labels()
    for run, config_class in runs:
        options = _select_options(run, config_class, labels)
        for setting, accuracies, warnings in _iter_measurements(run, labels):
            keys = options | setting
            if (group := next((g for g in groups if g.keys == keys), None)) is None:
                groups.append(group := Group(keys))
            group.runs.append(run)
            group.warnings += [warning for warning in warnings if warning not in group.warnings]
            for name, value in accuracies.items():
                group.values.setdefault(name, []).append(value)

    known = dict.fromkeys([*_LEADING_KEYS, *(*group.keys for group in groups)])
    names = [n for n in known if n not in SETTING_KEYS and any(n in g.keys for g in groups)]
    if pivot is not None and pivot not in (*names, *SETTING_KEYS):
        raise ValueError(f"--pivot must be one of {[*names, *SETTING_KEYS]}, got {pivot!r}.")
    backbone = "model" if "model" in names else "weights"
    shown = *((backbone, "data") if pivot else ("method",)), "adapter", "measure"
    columns = [n for n in names if n in (*shown, *UPDATE_KEYS) or _has_different_values(groups, n)]
    columns = [name for name in (*columns, *SETTING_KEYS) if name != pivot]
    tied_keys = [
        n for n in columns if n not in (*shown, *SETTING_KEYS) and _is_tied(groups, n, pivot)
    ]
    columns = [name for name in columns if name not in tied_keys]
    rows: dict[str, dict[Any, Group]] = {}
    for group in groups:
        row_key = (
            repr([group.keys.get(name, ...) for name in columns]) if pivot else repr(group.keys)
        )
        rows.setdefault(row_key, {})[group.keys.get(pivot or "")] = group
    return Table(columns, list(rows.values()), pivot, tied_keys)


def _has_different_values(groups: Sequence[Group], name: str) -> bool:
    return len({group.keys[name] for group in groups if name in group.keys}) > 1


def _is_tied(groups: Sequence[Group], name: str, pivot: str | None) -> bool:
    if pivot is None:
        return False
    pairs = {(group.keys.get(pivot), group.keys.get(name)) for group in groups}
    return len(pairs) == len(dict(pairs))


class _Labels:
    """Short labels for files and models. Within one scope, they are equal if the content is."""

    def __init__(self) -> None:
        self._labels = defaultdict[Any, dict[Any, tuple[str, int]]](dict)

    def get_label(self, scope: Any, content: Any, name: str) -> str:
        taken = [other for other, _ in self._labels[scope].values()]
        name, count = self._labels[scope].setdefault(content, (name, taken.count(name)))
        return f"{name} ({count + 1})" if count else name

    def get_file_label(self, scope: str, content: Any, path: Any) -> Any:
        # PureWindowsPath splits on either separator.
        return path and self.get_label(scope, content, PureWindowsPath(path).name or str(path))


def _select_options(run: Run, config_class: type[RecipeOptions], labels: _Labels) -> Keys:
    """Return the options that had an effect on `run`, with hashable values."""
    manifest, config = run.manifest, config_class.parse(run.manifest.config)
    dumped = config.model_dump(mode="json")
    options: Keys = {"recipe": manifest.kind} | {
        name: _join_values(manifest.augmentation.get(name, dumped[name]))
        for name in config_class.model_fields
        if name not in _IGNORED_OPTIONS and not config.find_unmet_requirements(name)
    }
    images = manifest.data_fingerprint, manifest.held_out_fingerprint
    weights, names = manifest.weights_fingerprint, tuple(manifest.class_names)
    calibration_data = run.metrics.get("calibration", {}).get("data")
    options |= {
        "data": labels.get_file_label("data", images, config.data),
        "weights": labels.get_file_label("weights", weights, manifest.config.get("weights")),
        "class_names": labels.get_file_label("class_names", names, config.class_names),
        "extra_data": labels.get_file_label(
            "extra", manifest.extra_fingerprint, dumped.get("extra_data")
        ),
        "calibration_data": labels.get_file_label("path", calibration_data, calibration_data),
    }
    if name := options.get("model"):  # every nn.Sequential has one name, and code can be edited
        scope = tuple(map(options.get, _MODEL_SCOPE_KEYS))
        content = manifest.architecture_fingerprint, manifest.initial_fingerprint or weights
        options["model"] = labels.get_label(scope, content, name)
    return options


def _join_values(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return " ".join(f"{item:g}" if isinstance(item, float) else str(item) for item in value)


def _iter_measurements(
    run: Run, labels: _Labels
) -> Iterator[tuple[Keys, dict[str, float], list[str]]]:
    """Yield (setting, accuracies, warnings), from the latest evaluation with each setting."""
    latest: dict[str, tuple[Keys, dict[str, Any]]] = {}
    for result in run.evaluations:
        source = result.get("data", own_source := run.manifest.config["data"])
        setting = {
            "test_data": None
            if source == own_source
            else labels.get_file_label("path", source, source),
            **({"measure": result["measure"]} if "measure" in result else {}),
            "test_attack": results.format_attack_names(result),
            "test_norm": _join_values(result["threat"]["norm"]),
            "test_eps": _join_values(result["threat"]["eps"]),
            "test_images": result["samples"],
        }
        latest[repr(setting)] = setting, result
    for setting, result in latest.values():
        for name, accuracies in results.list_accuracies(result).items():
            yield ({"adapter": name} if name else {}) | setting, accuracies, result["warnings"]
    if not latest:
        yield {}, {}, [f"{run.folder} is not evaluated. Run `dac evaluate --save` on it."]
