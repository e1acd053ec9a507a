"""The tables of both papers. Every run has its own directory, so repeating a command resumes it."""

import hashlib
from itertools import product
from pathlib import Path
from typing import Any

import adapters_lib
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.d3.config import is_robust
from adapters_lib.d3.evaluation.metrics import DEFAULT_ATTACKS
from adapters_lib.d3.model import adapter, backbone
from adapters_lib.reports.text import format_cell
from adapters_lib.runner import data, options, storage
from adapters_lib.runner.results import format_eps
from benchmarks.harness.benchmark import Table

_CLIP_METHODS = frozendict({"CLIP-LoRA": "clean", "PGD-LoRA": "pgd", "DAC-LoRA": "dac"})
# (dataset, class count, adapter size)
_D3_TABLE_1 = [
    *(("CIFAR-10", 10, 128), ("SVHN", 10, 128), ("GTSRB", 43, 128), ("CIFAR-100", 100, 128)),
    *(("Tiny-ImageNet", 200, 128), ("Tiny-ImageNet", 200, 256)),
]
_D3_VARIANTS: dict[str, dict[str, Any]] = {
    "three adapters": {"adapters": ("ca-ce", "ca-rce", "ra-rce")},
    "logistic fusion": {"fusion": "logistic"},
}


class ClipTables(options.Options):
    """Tables 1 and 2 of the DAC-LoRA paper."""

    out: Path
    """The directory for the runs."""
    datasets: tuple[str, ...] = ("caltech101", "dtd", "oxford_pets")
    """Names or paths. Add UCF101 as the path of CoOp's split_zhou_UCF101.json."""
    models: tuple[str, ...] = ("ViT-B-16", "ViT-B-32")
    shots: tuple[int, int] = (4, 16)
    config: Path | None = None
    """A TOML file of `dac clip train` options, to override the paper preset."""

    def run(self) -> str:
        for source in self.datasets:  # fail on a missing dataset before any training
            data.load_dataset(source).sample_few_shot(max(self.shots), seed=0)
        table_1 = self._build_table(
            f"Table 1: {self.shots[0]} shots, eps 2/255",
            {heading: (method, self.shots[0], 2) for heading, method in _CLIP_METHODS.items()},
        )
        table_2 = self._build_table(
            "Table 2: DAC-LoRA",
            {f"{n} shots, {eps}/255": ("dac", n, eps) for n, eps in product(self.shots, (2, 8))},
        )
        return f"{table_1}\n\n{table_2}"

    def _build_table(self, title: str, columns: dict[str, tuple[str, int, int]]) -> Table:
        rows = [
            [model, source, *(self._train_cell(model, source, *c) for c in columns.values())]
            for model, source in product(self.models, self.datasets)
        ]
        caption = f"{title}. Clean / PGD-20 accuracy in percent, and test images."
        return Table(["Backbone", "Dataset", *columns], rows, caption)

    def _train_cell(self, model: str, source: str, method: str, shots: int, eps_255: int) -> str:
        digest = hashlib.sha256(data.resolve_source(source).encode()).hexdigest()[:6]
        name = f"{Path(source).stem}-{digest}-{model.replace('/', '-')}-{method}-{shots}-{eps_255}"
        arguments = {
            **{"data": source, "out": self.out / name, "preset": "paper", "config": self.config},
            **{"model": model, "method": method, "shots": shots, "eps": eps_255 / 255},
            "flip": True,
        }
        run = adapters_lib.train_clip(**ClipConfig.drop_inactive(arguments))
        result = run.metrics["evaluation"]
        return f"{_format_accuracies(result)} of {result['samples']}"


class D3Tables(options.Options):
    """The tables and detection figures of the D3Adapter paper."""

    out: Path
    """The directory for the runs, and for a report with the curves of Figure 3."""
    datasets: tuple[str, ...] = ("cifar10", "svhn", "gtsrb", "cifar100")
    """Names or paths. Add Tiny-ImageNet as class directories."""
    curves: tuple[int, ...] = (2, 4, 16)
    """For Figure 3, also train robust pairs on the first dataset at these eps, in 255ths."""
    attacks: tuple[str, ...] = DEFAULT_ATTACKS
    config: Path | None = None
    """A TOML file of `dac d3 train` options, to override the paper preset."""

    def run(self) -> str:
        runs = {Path(source).stem: self._train_run(source) for source in self.datasets}
        accuracy_rows, detection_rows = [], []
        for name, run in runs.items():
            result = run.metrics["evaluation"]
            accuracy_rows.append([name, *map(_format_accuracies, result["adapters"].values())])
            variants = {variant: self._evaluate_variant(run, variant) for variant in _D3_VARIANTS}
            detection_rows += [
                [name, key, *self._format_aurocs(r, "auroc"), f"{r['detection']['worst_case']:.1%}"]
                for key, r in ({"four adapters": result} | variants).items()
            ] + [[name, "KDE", *self._format_aurocs(result, "kde_auroc"), ""]]

        adapters = [name for name in result["adapters"] if is_robust(name) or name == "ca-ce"]
        curve_runs = [
            self._train_run(
                self.datasets[0], f" eps {n}", eps=n / 255, adapters=adapters, attacks=["transfer"]
            )
            for n in self.curves
        ]
        report_path = adapters_lib.report([*runs.values(), *curve_runs], self.out / "report.html")
        sections = [
            _build_parameter_table(run),
            Table(
                ["Dataset", *result["adapters"]],
                accuracy_rows,
                f"Table 2: clean / robust percent ({result['suite']} suite, "
                f"eps {format_eps(result['threat']['eps'])}, at most {result['samples']} images)",
            ),
            Table(
                ["Dataset", "Detector", *self.attacks, "Wrong and not rejected"],
                detection_rows,
                "Figures 4 to 6: AUROC",
            ),
            f"Figure 3: {report_path}",
        ]
        return "\n\n".join(map(str, sections))

    def _train_run(self, source: str, suffix: str = "", **overrides: Any) -> storage.Run:
        defaults: dict[str, Any] = {
            "preset": "paper",
            "config": self.config,
            "attacks": self.attacks,
        }
        output_directory = self.out / (Path(source).stem + suffix)
        run: storage.Run = adapters_lib.train_d3(
            data=source, out=output_directory, **defaults | overrides
        )
        return run

    def _evaluate_variant(self, run: storage.Run, name: str) -> dict[str, Any]:
        config, out = run.manifest.config, run.folder.with_name(f"{run.folder.name} {name}")
        if not (out / "metrics.json").exists():
            adapters_lib.recalibrate(run, data=config["data"], out=out, **_D3_VARIANTS[name])
        return storage.Run.open(out).metrics.get("evaluation") or adapters_lib.evaluate(
            out,
            save=True,
            attacks=self.attacks,
            samples=config["test_samples"],
            suite=config["suite"],
        )

    def _format_aurocs(self, result: dict[str, Any], key: str) -> list[str]:
        return [format_cell(result["detection"]["attacks"][name][key]) for name in self.attacks]


def _format_accuracies(result: dict[str, Any]) -> str:
    return f"{100 * result['clean_accuracy']:.2f} / {100 * result['robust_accuracy']:.2f}"


def _build_parameter_table(run: storage.Run) -> Table:
    shared, rows = backbone.load_backbone(run.manifest.config["weights"], "cifar"), []
    for name, class_count, size in _D3_TABLE_1:
        parameters = adapter.Adapter(shared, class_count, size, reverse=False).parameters()
        trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        total = trainable + shared.parameter_count
        values = total / 1e6, trainable / 1e6, 100 * trainable / total
        rows.append([name, str(class_count), str(size), *(f"{value:.2f}" for value in values)])
    headings = ["Dataset", "Classes", "Size", "Total M", "Trainable M", "Overhead %"]
    return Table(headings, rows, "Table 1")
