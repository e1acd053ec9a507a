"""Three runs of `dac train`, and their table."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.console import Console
from rich.table import Table

import dac
from adapters_lib.classifier import networks
from adapters_lib.classifier.config import ClassifierConfig
from adapters_lib.classifier.training import train_classifier
from adapters_lib.demo.config import DemoConfig
from adapters_lib.demo.plot import check_output_path, plot_curriculum
from adapters_lib.runner import data, files

_MAX_SIDE = 256
_METHODS = frozendict({"clean": "clean", "PGD-10": "pgd", "curriculum": "dac"})


def run_demo(config: DemoConfig, as_json: bool = False) -> None:
    default_eps = 0.1 if config.data == "digits" else 8 / 255
    threat = dac.Threat(default_eps if config.eps is None else config.eps)
    channels, height, width = data.load_dataset(config.data).train.shape
    if height * width > _MAX_SIDE**2:
        raise ValueError(
            f"The images are {width} x {height}, too large for the demo's small network. "
            f"Resize them to at most {_MAX_SIDE} x {_MAX_SIDE}."
        )
    check_output_path(config.out)
    network = networks.build_small_gray_cnn if channels == 1 else networks.build_small_cnn
    options = config.model_dump(include={"data", "steps", "seed"}) | {
        "model": f"{networks.__name__}:{network.__name__}",
        **{"eps": threat.eps, "image_size": min(height, width), "test_samples": "all"},
        "batch_size": 64,
    }
    results = {}
    with TemporaryDirectory() as temporary_directory:
        for name, method in _METHODS.items():
            out = Path(config.runs or temporary_directory, name)
            run = train_classifier(ClassifierConfig.parse(options | {"method": method, "out": out}))
            results[name] = run.metrics["training"][method] | {
                "evaluation": run.metrics["evaluation"]
            }
        plot_curriculum(run.history["dac"], config.out)
    if as_json:
        print(files.to_json(results))
    else:
        sample_count = results["clean"]["evaluation"]["samples"]
        _print_table(results, f"{sample_count} test images; {threat}; default attack suite")
        print(f"Plot of the curriculum: {config.out}")


def _print_table(results: dict[str, Any], caption: str) -> None:
    table = Table("training", caption=caption)
    for heading in ("clean", "robust", "attack passes", "training time"):
        table.add_column(heading, justify="right")
    for name, result in results.items():
        accuracies = (f"{result['evaluation'][f'{k}_accuracy']:.1%}" for k in ("clean", "robust"))
        table.add_row(name, *accuracies, f"{result['passes']:.1f}", f"{result['seconds']:.1f} s")
    Console().print(table)
    for name, result in results.items():
        for warning in result["evaluation"]["warnings"]:
            print(f"Warning ({name}): {warning}")
