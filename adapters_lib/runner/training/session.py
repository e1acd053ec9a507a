"""The steps around a recipe's training: options, data, the run directory and the results."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from adapters_lib.runner import data, files, hardware, storage
from adapters_lib.runner.options import RecipeOptions
from adapters_lib.runner.results import list_accuracies
from adapters_lib.runner.training import evaluation, loop, monitoring
from adapters_lib.runner.training.config import TrainingConfig

_CURVE_EPS_FACTORS = (0.5, 1, 1.5, 2)
_MAX_CURVE_SAMPLES = 256


class Session[Config: RecipeOptions]:
    """One invocation of a recipe's training.

    A recipe validates `config` and `dataset` and builds its model, which writes nothing. It then
    passes `execute` a function that calls `train`, `save_tensors` and finally `finish`.

    Attributes:
        config: `options` with the preset applied, `data` resolved and `overrides` set.
        stored_config: The options of the run that is being resumed, if any.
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

    @cached_property
    def dataset(self) -> data.Dataset:
        return data.load_dataset(self.config.data)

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
        self, image_size: int, weights_fingerprint: str, train_run: Callable[[], None]
    ) -> storage.Run:
        """Lock the run directory, and call `train_run` unless the run is already finished.

        `weights_fingerprint` identifies the pretrained weights, and is "" if there are none.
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
        )
        tracker_names = config.log_with if context.is_main_process else ()
        with (
            context.activate(),
            storage.acquire_run(directory, manifest, context) as self._run,
            hardware.open_trackers(tracker_names, directory / "logs") as self._log,
        ):
            if self._run.finished:
                data.check_test_images(self.dataset, self._run)
                monitoring.print_status(
                    f"{directory} is already finished, and is left unchanged. For another "
                    "evaluation, use `dac evaluate --save`.",
                    context,
                )
                return self._run
            self._print_data_choices()
            try:
                train_run()
            except KeyboardInterrupt:
                monitoring.print_status(
                    f"Stopped. Repeat the command to resume {directory}.", context
                )
                raise
        return self._run

    def _print_data_choices(self) -> None:
        if self.config.class_names:
            pairs = zip(self.dataset.classes, self.class_names, strict=True)
            text = data.format_names([f"{old} -> {new!r}" for old, new in pairs], limit=50)
            monitoring.print_status(f"Class names: {text}.", self.context)
        if self._augmentation:
            flags = (f"--{'' if on else 'no-'}{name}" for name, on in self._augmentation.items())
            monitoring.print_status(f"Chosen from the images: {' '.join(flags)}.", self.context)

    def train(
        self,
        name: str,
        model: nn.Module,
        split: data.Split,
        attack: loop.Attack | None,
        config: TrainingConfig,
        objective: loop.Objective,
        probe_loader: evaluation.EvaluationLoader,
        probe_eps: float,
    ) -> loop.TrainingResult:
        """Train or resume one adapter, with monitoring and checkpoints under `name`.

        The monitor measures accuracy on `probe_loader`, under a short attack at `probe_eps`.
        """
        path = self._run.folder / f"{name}.checkpoint"
        probe = monitoring.Probe(probe_loader, probe_eps)
        with monitoring.TrainingMonitor(name, model, config.steps, probe, self._log) as monitor:
            return loop.train(
                model,
                split,
                attack,
                config,
                objective=objective,
                context=self.context,
                checkpoint=storage.Checkpoint(path, self.config.save_every),
                probe=probe,
                on_step=monitor,
            )

    def save_tensors(self, file_name: str, tensors: Mapping[str, Tensor]) -> None:
        path = self._run.folder / file_name
        self.context.run_on_main_process(lambda: storage.save_tensors(path, tensors))

    def save_json(self, file_name: str, value: Any) -> None:
        path = self._run.folder / file_name
        self.context.run_on_main_process(lambda: files.write_json(path, value))

    def finish(
        self,
        model: nn.Module,
        test_loader: evaluation.EvaluationLoader,
        eps: float,
        results: Mapping[str, loop.TrainingResult],
        splits_by_use: Mapping[str, data.Split],
        **extra_metrics: Any,
    ) -> None:
        """Write the run's results, which marks it as finished.

        Args:
            results: Each result of `train`, by its name.
            splits_by_use: The images that the run has seen. It must have the key "trained".
            extra_metrics: Further entries of metrics.json. The commands print `evaluation`.
        """
        png, examples = evaluation.render_examples(model, test_loader, eps)
        metrics = {
            "machine": str(self.context),
            "training": {name: result.summarize() for name, result in results.items()},
            **extra_metrics,
            "examples": examples,
        }
        if result := extra_metrics.get("evaluation"):
            metrics["evaluation"] = evaluation.add_coverage(result, test_loader, self.class_names)
        if "per_class" in extra_metrics.get("evaluation", ()):  # a detector has its own curves
            loader = replace(test_loader, samples=min(len(test_loader), _MAX_CURVE_SAMPLES))
            budgets = [eps * factor for factor in _CURVE_EPS_FACTORS if eps * factor < 1]
            accuracy = evaluation.measure_curve(model, loader, budgets)
            metrics["curve"] = {"eps": [0, *budgets], "accuracy": accuracy, "samples": len(loader)}
        history = {name: result.history for name, result in results.items()}
        splits = {**splits_by_use, "tested": test_loader.split}

        def write_results() -> None:
            files.write_atomic(self._run.folder / "examples.png", png)
            self._run.finish(
                metrics, history, {use: s.compute_digests() for use, s in splits.items()}
            )

        self.context.run_on_main_process(write_results)
        if result:
            final_values = {
                "/".join(filter(None, ["test", name, f"{kind}_accuracy"])): value
                for name, accuracies in list_accuracies(result).items()
                for kind, value in accuracies.items()
            }
            final_values |= {"test/eps": eps, "test/samples": result["samples"]}
            self._log(final_values, max(map(len, history.values())))
