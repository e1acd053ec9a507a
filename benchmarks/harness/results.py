"""Writing the suite's results: JSON, Markdown, plots and the docs' tables."""

import platform
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from adapters_lib.runner import files
from benchmarks.harness.benchmark import Benchmark, Table, group_records

_PACKAGES = (
    *("dac-curriculum", "torch", "torchattacks", "adversarial-robustness-toolbox", "foolbox"),
    *("pyautoattack", "open_clip_torch", "loralib", "timm"),
)


def save_result(output_directory: Path, name: str, benchmark: Benchmark, table: Table) -> None:
    """Add `table` to the results in `output_directory`, replacing any earlier entry for `name`."""
    path = output_directory / "results.json"
    results = files.read_json(path) if path.exists() else {}
    results[name] = {
        "options": benchmark.model_dump(mode="json"),
        "table": asdict(table),
        "hardware": _describe_hardware(),
        "versions": {package: version(package) for package in _PACKAGES},
    }
    files.write_json(path, results)
    sections = (f"## {key}\n\n{Table(**entry['table'])}\n" for key, entry in results.items())
    files.write_atomic(output_directory / "tables.md", "\n".join(sections).encode())
    if table.records:
        save_plot(table, output_directory / f"{name}.png")


def replace_table(page: Path, name: str, table: Table) -> None:
    """Replace the text between `<!-- name -->` and the next `<!-- end -->` in `page`."""
    pattern = re.compile(rf"(?<=<!-- {re.escape(name)} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    # count=1: after an empty section, a second match would extend to the next section's end.
    text = pattern.sub(lambda match: f"{table}\n", files.read_text(page), count=1)
    files.write_atomic(page, text.encode())


def save_plot(table: Table, path: Path) -> None:
    """Robust accuracy against wall time: a dot for each seed, and a cross at their mean."""
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="training time (s)", ylabel="robust accuracy (%)")
    for method, runs in group_records(table.records, "method").items():
        points = [(run["seconds"], 100 * run["robust"]) for run in runs]
        (dots,) = axes.plot(*np.transpose(points), ".", alpha=0.5)
        axes.plot(*np.mean(points, 0), "X", color=dots.get_color(), markersize=9, label=method)
    axes.set_xlim(left=0)
    axes.set_ylim(0, 1.15 * max(axes.dataLim.ymax, 1))
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def _describe_hardware() -> dict[str, object]:
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
    }
