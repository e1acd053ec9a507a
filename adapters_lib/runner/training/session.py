"""The steps around a recipe's training: options, data, the run directory and the results."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from adapters_lib.runner import data, files, hardware, storage
from adapters_lib.runner.options import Count, RecipeOptions
from adapters_lib.runner.results import add_training_warnings, format_threat, list_accuracies
from adapters_lib.runner.training import evaluation, loop, monitoring
from adapters_lib.runner.training.config import TrainingConfig
from adapters_lib.runner.training.method import Method
from dac.evaluation.progress import show_progress
from dac.threats import build_union

_CURVE_EPS_FACTORS = (0.5, 1, 1.5, 2)
_MAX_CURVE_SAMPLES = 256


class Session[Config: RecipeOptions]:
    """One invocation of a recipe's training.

    A recipe validates `config` and `dataset` and builds its model, which writes nothing. It then
    passes `execute` a function that calls `train`, `save_tensors` and finally `finish`.

    Attributes:
        config: `options` with the preset applied, `data` resolved and `overrides` set.
        stored_config: The options of the run that is being resumed, if any.
        results: The result of each call of `train`, by its name.
    """

    def __init__(self, options: Config, **overrides: Any) -> None:
        self.context = hardware.ExecutionContext.from_options(options)
        device_type, bf16 = self.context.device.type, self.context.bf16
        has_run = (options.out.expanduser() / "run.json").is_file()
        self._existing_run = storage.Run.open(options.out) if has_run else None
        self.stored_config = self._existing_run.manifest.config if self._existing_run else {}
        if run := self._existing_run:
            run.check_kind(options.kind)
            run.check_config(type(options))
            config = options.apply_stored_preset(run.manifest.config, device_type, bf16)
            run.check_evaluation_options(options.model_dump(mode="json", exclude_unset=True))
        else:
            config = options.apply_preset(device_type, bf16)
        overrides["data"] = data.resolve_source(config.data)
        self.config = config.model_copy(update=overrides)
        self.results: dict[str, loop.TrainingResult] = {}

    @cached_property
    def dataset(self) -> data.Dataset:
        return data.load_dataset(self.config.data, self.config)

    @cached_property
    def class_names(self) -> list[str]:
        return data.read_class_names(self.config.class_names, self.dataset.classes)

    def resolve_augmentation(self) -> Config:
        """Return `config` with any `flip` and `augment` of None decided from the images."""
        return self.config.model_copy(update=self._augmentation)

    @cached_property
    def _augmentation(self) -> dict[str, bool]:
        names = [
            name
            for name in ("flip", "augment")
            if getattr(self.config, name, False) is None
            and not self.config.find_unmet_requirements(name)
        ]
        stored = self._existing_run.manifest.augmentation if self._existing_run else {}
        if set(names) <= set(stored):
            return {name: stored[name] for name in names}
        tests = {"flip": data.is_flip_safe, "augment": data.is_trivial_augment_safe}
        return {name: tests[name](self.dataset.train) for name in names}

    def execute(
        self,
        image_size: int,
        weights_fingerprint: str,
        train_run: Callable[[], None],
        **fields: Any,
    ) -> storage.Run:
        """Lock the run directory, and call `train_run` unless the run is already finished.

        `weights_fingerprint` identifies the pretrained weights, and is "" if there are none.
        `fields` are further entries of the manifest.
        """
        config, context, directory = self.config, self.context, self.config.out.expanduser()
        hardware.check_trackers(config.log_with)
        manifest = storage.Manifest(
            kind=config.kind,
            config=config.model_dump(mode="json"),
            classes=self.dataset.classes,
            class_names=self.class_names,
            image_size=image_size,
            data_fingerprint=self.dataset.train.compute_fingerprint(),
            held_out_fingerprint=self.dataset.compute_held_out_fingerprint(),
            weights_fingerprint=weights_fingerprint,
            augmentation=self._augmentation,
            white_levels=self.dataset.white_levels,
            **fields,
        )
        tracker_names = config.log_with if context.is_main_process else ()
        with (
            context.activate(),
            storage.acquire_run(directory, manifest, context) as self._run,
            hardware.open_trackers(tracker_names, directory / "logs") as self._log,
        ):
            if self._run.finished:
                data.check_test_images(self.dataset, self._run)
                self.print_status(
                    f"{directory} is already finished, and is left unchanged. For another "
                    "evaluation, use `dac evaluate --save`."
                )
                return self._run
            self._print_choices()
            try:
                train_run()
            except KeyboardInterrupt:
                self.print_status(f"Stopped. Repeat the command to resume {directory}.")
                raise
        return self._run

    def _print_choices(self) -> None:
        self.print_status(f"The budget is {format_threat(self._run.manifest.config)}.")
        if self.config.class_names:
            pairs = zip(self.dataset.classes, self.class_names, strict=True)
            text = data.format_names([f"{old} -> {new!r}" for old, new in pairs], limit=50)
            self.print_status(f"Class names: {text}.")
        if self._augmentation:
            flags = (f"--{'' if on else 'no-'}{name}" for name, on in self._augmentation.items())
            self.print_status(f"Chosen from the images: {' '.join(flags)}.")

    def print_status(self, text: str) -> None:
        monitoring.print_status(text, self.context)

    def create_loader(
        self, split: data.Split, transform: data.ImageTransform, samples: Count = "all"
    ) -> evaluation.EvaluationLoader:
        batch_size = self.config.micro_batch
        return evaluation.EvaluationLoader(split, transform, self.context, batch_size, samples)

    def train(
        self,
        name: str,
        method: Method,
        split: data.Split,
        config: TrainingConfig,
        probe: monitoring.Probe,
    ) -> None:
        """Train or resume `method.model`, with checkpoints and results under `name`."""
        model, context = method.model, self.context
        count = sum(p.numel() for p in model.parameters() if p.requires_grad)
        self.print_status(
            f"{name}: training {count:,} parameters on {len(split)} images, for {config.steps} "
            f"steps at learning rate {config.lr:g} ({self.config.preset} preset; {context}). The "
            f"update is {config.optimizer}, with --average {config.average:g} --awp {config.awp:g}."
        )
        path = self._run.folder / f"{name}.checkpoint"
        checkpoint = storage.Checkpoint(path, self.config.save_every)
        monitor = monitoring.TrainingMonitor(name, model, config.steps, probe, self._log)
        with show_progress(monitor.progress, context.is_main_process):
            self.results[name] = loop.train(
                method,
                split,
                config,
                context=context,
                checkpoint=checkpoint,
                probe=probe,
                on_step=monitor,
            )

    def evaluate(self, model: nn.Module, loader: evaluation.EvaluationLoader) -> dict[str, Any]:
        """Attack a classifier with the run's `suite`, at its `eps`."""
        config: Any = self.config
        self.print_status(f"Attacking {len(loader)} test images with the {config.suite} suite.")
        return evaluation.evaluate_classifier(
            model, loader, config.eps, config.suite, (), config.norm
        )

    def save_tensors(self, file_name: str, tensors: Mapping[str, Tensor]) -> None:
        path = self._run.folder / file_name
        self.context.run_on_main_process(lambda: storage.save_tensors(path, tensors))

    def save_json(self, file_name: str, value: Any) -> None:
        path = self._run.folder / file_name
        self.context.run_on_main_process(lambda: files.write_json(path, value))

    def finish(
        self,
        model: nn.Module | None,
        test_loader: evaluation.EvaluationLoader,
        splits_by_use: Mapping[str, data.Split | None],
        **extra_metrics: Any,
    ) -> None:
        """Write the run's results, which marks it as finished.

        Args:
            model: The classifier for the report's example attacks and curve, if there is one.
            splits_by_use: The images that the run has seen. It must have the key "trained".
            extra_metrics: Further entries of metrics.json. The commands print `evaluation`.
        """
        config, results = self._run.manifest.config, self.results
        threat, *_ = threats = build_union(config["eps"], config.get("norm", "linf"))
        png, examples = (
            evaluation.render_examples(model, test_loader, threat) if model else (b"", [])
        )
        metrics = {
            "machine": str(self.context),
            "training": {name: result.summarize() for name, result in results.items()},
            **extra_metrics,
            "examples": examples,
        }
        if result := extra_metrics.get("evaluation"):
            result = evaluation.add_coverage(result, test_loader, self.class_names)
            metrics["evaluation"] = add_training_warnings(result, metrics)
        if model and result and "per_class" in result:  # a detector has its own curves
            loader = replace(test_loader, samples=min(len(test_loader), _MAX_CURVE_SAMPLES))
            max_factor = min(
                t.diameter(loader.transform.size**2) / (t.max_eps or 1e-9) for t in threats
            )
            factors = [factor for factor in _CURVE_EPS_FACTORS if factor < max_factor]
            accuracy = evaluation.measure_curve(model, loader, threats, factors)
            budgets = [factor * threat.max_eps for factor in factors]
            metrics["curve"] = {"eps": [0, *budgets], "accuracy": accuracy, "samples": len(loader)}
        history = {name: result.history for name, result in results.items()}
        splits = {**splits_by_use, "tested": test_loader.split}

        def write_results() -> None:
            if png:
                files.write_atomic(self._run.folder / "examples.png", png)
            self._run.finish(
                metrics,
                history,
                {use: s.compute_digests() for use, s in splits.items() if s is not None},
            )

        self.context.run_on_main_process(write_results)
        if result:
            final_values = {
                "/".join(filter(None, ["test", name, f"{kind}_accuracy"])): value
                for name, accuracies in list_accuracies(result).items()
                for kind, value in accuracies.items()
            }
            final_values |= {"test/eps": threat.max_eps, "test/samples": result["samples"]}
            self._log(final_values, max(map(len, history.values())))
