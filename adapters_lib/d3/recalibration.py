"""Copying a D3 run, with its detector fitted to other clean images."""

from pathlib import Path

from adapters_lib.d3 import calibration, serialization
from adapters_lib.d3.config import D3Config, DetectionOptions, RecalibrateOptions
from adapters_lib.d3.model.backbone import resolve_weights
from adapters_lib.runner import data, files, hardware, storage, training
from adapters_lib.runner.options import format_flag

_EXCLUDED_USES = ("trained", "tested")
_OPTIONS_NEEDING_LABELS = ("adapters", "divergences", "fusion", "rule", "safety_cost")


def recalibrate_run(options: RecalibrateOptions) -> storage.Run:
    source, context = storage.Run.open(options.run), hardware.ExecutionContext.from_options(options)
    config, changed_keys = _merge_config(source, options)
    directory = options.out.expanduser()
    if (directory / "metrics.json").exists():
        raise ValueError(f"{directory} already holds a finished run. Use a new --out.")
    split, labelled = _load_calibration_split(source, config, options)
    calibration.check_calibration_size(len(split), config.rejected)
    if labelled:
        system = serialization.load_uncalibrated_system(source, config, None)
    elif keys := [key for key in _OPTIONS_NEEDING_LABELS if key in changed_keys]:
        raise ValueError(
            f"Changing {format_flag(keys[0])} needs labels. Put the images in class directories."
        )
    else:
        system = serialization.load_system(source, config.weights)
        system.detector.options = config

    metrics, history, images = source.metrics, source.history, source.images
    images["calibrated"] = sorted({*images["calibrated"], *split.compute_digests()})
    update = {"format_version": storage.FORMAT_VERSION, "config": config.model_dump(mode="json")}
    with storage.acquire_run(directory, source.manifest.model_copy(update=update), context) as run:
        transform = data.ImageTransform(config.image_size)
        loader = training.EvaluationLoader(split, transform, context, config.micro_batch)
        with context.activate():
            summary = calibration.calibrate(system.to(context.device), loader, labelled)
        new_metrics = {
            "machine": metrics["machine"],
            "training": {name: metrics["training"][name] for name in config.adapters},
            "calibration": summary | {"data": data.resolve_source(options.data)},
        }

        def write_run() -> None:
            adapter_files = map(serialization.get_adapter_file, config.adapters)
            for name in (serialization.REFERENCES_FILE, *adapter_files):
                files.write_atomic(directory / name, (source.folder / name).read_bytes())
            storage.save_tensors(
                directory / serialization.DETECTOR_FILE,
                storage.get_trainable_state(system.detector),
            )
            run.finish(new_metrics, {name: history[name] for name in config.adapters}, images)

        context.run_on_main_process(write_run)
    return run


def _merge_config(source: storage.Run, options: RecalibrateOptions) -> tuple[D3Config, set[str]]:
    """Return the run's config overridden by the explicit `options`, and the keys that changed."""
    if source.manifest.kind != D3Config.kind:
        raise ValueError(f"{source.folder} is not a D3 run, and has no detector to calibrate.")
    source.check_config(D3Config)
    old = D3Config.parse(source.manifest.config)
    overrides = options.model_dump(include=set(DetectionOptions.model_fields), exclude_unset=True)
    paths = {"out": options.out, "weights": resolve_weights(options.weights or old.weights)}
    config = D3Config.parse(old.model_dump() | overrides | paths)
    config.check_requirements(overrides)
    if missing := [name for name in config.adapters if name not in old.adapters]:
        raise ValueError(f"The run has no {missing[0]}. Choose from {', '.join(old.adapters)}.")
    return config, {key for key, value in overrides.items() if value != getattr(old, key)}


def _load_calibration_split(
    run: storage.Run, config: D3Config, options: RecalibrateOptions
) -> tuple[data.Split, bool]:
    """Return (split, labelled)."""
    if data.is_unlabelled(path := Path(options.data).expanduser()):
        split = data.load_unlabelled([path], run.manifest.white_levels)
        return data.exclude_seen_images(split, run, _EXCLUDED_USES), False
    split = data.load_unseen(
        run,
        options.data,
        options,
        select_own=lambda dataset: calibration.split_calibration(dataset, config)[0],
        split_order=("val", "train", "test"),
        uses=_EXCLUDED_USES,
    )
    return split, True
