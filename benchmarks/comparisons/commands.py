"""Time and peak memory of every command and public function, at two dataset sizes."""

import resource
import subprocess
import sys
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from adapters_lib import api
from benchmarks.harness import benchmark, measurement

_CLASS_COUNT = 5
_PHOTOS = "../photos"


@dataclass(frozen=True)
class Operation:
    """A function of `adapters_lib` and its arguments. `command` is None if it has no command."""

    command: str | None
    function: Callable[..., object]
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        words = [self.command or self.function.__name__, *_to_words(self.arguments[:1])]
        return f"`{' '.join(words) if words != ['evaluate'] else 'evaluate --model'}`"

    def measure_command(self, directory: Path) -> tuple[float, float]:
        """Return (seconds from start-up, peak MiB)."""
        command = [sys.executable, "-m", "adapters_lib", *str(self.command).split()]
        command += _to_words(self.arguments)
        for name, value in self.options.items():
            command += [f"--{name.replace('_', '-')}", *_to_words(value)]
        seconds, _ = measurement.time_call(
            lambda: subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, check=True)
        )
        return seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**10

    def measure_call(self, directory: Path) -> tuple[float, float]:
        """Return (seconds after importing torch, timm and open_clip, peak MiB)."""
        import open_clip  # noqa: F401

        with chdir(directory):
            seconds, _ = measurement.time_call(
                lambda: self.function(*self.arguments, **self.options)
            )
        return seconds, measurement.get_peak_mib()


class CommandBenchmark(benchmark.Benchmark):
    """Every command and public function. Training takes two steps, so its time is overhead."""

    photos: int = 100
    """The number of 640 x 480 JPEG files in the smaller dataset."""

    def list_operations(self) -> list[Operation]:
        """Return the operations in order. The first three create the runs that the others read."""
        shared = {"data": _PHOTOS, "preset": "cpu", "steps": 2, "test_samples": 2, "suite": "pgd20"}
        resnet = {"model": "resnet18.tv_in1k", "image_size": 96}
        transfer = {"attacks": ["transfer"]}
        runs: dict[str, dict[str, Any]] = {"resnet": {}, "clip": {}, "d3": transfer}
        exported = {"model": "resnet/export", "data": _PHOTOS, "samples": 2}
        return [
            Operation("train", api.train_classifier, (), shared | {"out": "resnet"} | resnet),
            Operation("clip train", api.train_clip, (), shared | {"out": "clip"}),
            Operation("d3 train", api.train_d3, (), shared | {"out": "d3"} | transfer),
            Operation("d3 recalibrate", api.recalibrate, ("d3",), {"data": _PHOTOS, "out": "new"}),
            *(Operation("evaluate", api.evaluate, (r,), runs[r] | {"samples": 2}) for r in runs),
            *(Operation("predict", api.predict, (run, _PHOTOS)) for run in runs),
            *(Operation("export", api.export, (run,)) for run in runs),
            Operation("evaluate", api.evaluate, (), exported),
            Operation("report", api.report, ([*runs],)),
            *(Operation(None, api.load, (run,)) for run in runs),
        ]

    def run(self) -> benchmark.Table:
        sizes, operations = (self.photos, 10 * self.photos), self.list_operations()
        columns: dict[str, list[tuple[float, float] | None]] = {}
        for size in sizes:
            with TemporaryDirectory() as root:
                save_photos(Path(root, "photos"), size)
                for kind in ("Command", "Call"):
                    (directory := Path(root, kind)).mkdir()
                    columns[f"{kind}, {size:,} photos"] = [
                        _measure_operation(operation, kind, directory) for operation in operations
                    ]
        rows = [
            [
                operation.label,
                *(f"{result[0]:.1f}" if result else "" for result in results),
                f"{max(result[1] for result in results if result):,.0f}",
            ]
            for operation, *results in zip(operations, *columns.values(), strict=True)
        ]
        caption = f"Seconds; {self.context}."
        return benchmark.Table(["Operation", *columns, "Peak MiB"], rows, caption)


def _measure_operation(
    operation: Operation, kind: str, directory: Path
) -> tuple[float, float] | None:
    if kind == "Call":
        return measurement.run_in_subprocess(operation.measure_call, directory)
    if operation.command:
        return measurement.run_in_subprocess(operation.measure_command, directory)
    return None


def _to_words(value: Any) -> list[str]:
    return [*_to_words(item) for item in value] if isinstance(value, list | tuple) else [str(value)]


def save_photos(root: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for index in range(count):
        directory = root / f"thing {index % _CLASS_COUNT}"
        directory.mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(generator.integers(256, size=(48, 64, 3), dtype=np.uint8))
        noise.resize((640, 480)).save(directory / f"{index}.jpg", quality=90)
