"""The plot of a curriculum's eps, scores and cost over a run."""

from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from matplotlib.figure import Figure

from adapters_lib.runner import files

_CREATOR = "dac demo plot"
# For each suffix, the arguments of `savefig` that store _CREATOR in the file.
_SUFFIXES: frozendict[str, Any] = frozendict(
    dict.fromkeys((".png", ".svg", ".pdf"), frozendict(metadata={"Creator": _CREATOR}))
    | dict.fromkeys((".jpg", ".jpeg"), frozendict(pil_kwargs={"comment": _CREATOR}))
)


def check_output_path(path: Path) -> None:
    if path.is_dir() or path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--out {path} must name a file that ends in {', '.join(_SUFFIXES)}.")
    files.check_replaceable(path, _CREATOR.encode(), "a plot of dac demo")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error


def plot_curriculum(history: list[dict[str, float]], path: Path) -> None:
    figure = Figure((9, 3.4), layout="constrained")
    score_axes, pass_axes = figure.subplots(1, 2)
    score_axes.plot([step["threshold"] for step in history], label="relative FOSC")
    score_axes.plot([step["gap"] for step in history], label="gap to the full attack")
    full_eps = history[0]["eps"] or 1.0
    score_axes.plot([step["eps"] / full_eps for step in history], label="fraction of eps")
    score_axes.set(xlabel="optimiser step", ylabel="fraction", ylim=(0, 1.02))
    pass_axes.plot([step["passes"] for step in history], label="curriculum")
    pass_axes.axhline(10, color="grey", linestyle="--", label="PGD-10")
    pass_axes.set(xlabel="optimiser step", ylabel="attack passes per sample", ylim=(0, 13))
    score_axes.legend(loc="center right")
    pass_axes.legend(loc="upper right", ncols=2)
    figure.savefig(path, dpi=150, **_SUFFIXES[path.suffix.lower()])
