"""`dac evaluate`: a run or any model, at each eps, with resumption and saved examples."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from adapters_lib.operations.loading import select_classes
from adapters_lib.registry import RECIPES, get_recipe
from adapters_lib.runner import data, files, hardware, storage, training
from adapters_lib.runner.options import EvaluateOptions, get_default_eps
from adapters_lib.runner.recipe import Recipe
from adapters_lib.runner.results import EvaluationResult, add_training_warnings, format_threat
from adapters_lib.runner.storage import Run
from dac.evaluation import example_files
from dac.threats import build_union
lazy from adapters_lib.classifier.evaluation import prepare_model

_DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class _Subject:
    """What is evaluated. `details` are added to each result, and `run` is None for `--model`."""

    recipe: Recipe
    model: Any
    split: data.Split
    details: dict[str, Any]
    run: Run | None = None
    baselines: dict[str, Any] = field(default_factory=dict)


def run_evaluation(options: EvaluateOptions, passed_model: Any) -> EvaluationResult:
    context = hardware.ExecutionContext.from_options(options)
    run = Run.open(options.run) if options.run else None
    recipe = get_recipe(run, passed_model) if run else RECIPES["classifier"]
    own = recipe.config_class.parse(run.manifest.config).model_dump() if run else {}
    budgets = options.list_budgets(own.get("norm", "linf"), own.get("eps"))
    _check_attacks(options, recipe)
    if options.save_examples:
        if context.process_count > 1:
            raise ValueError("--save-examples requires one process. Run it without a launcher.")
        for budget in budgets:
            if budget[0] is not None:
                example_files.check_eight_bit_eps(build_union(*budget)[0])
    if run:
        subject = _prepare_run(options, run, recipe)
    else:
        subject = _Subject(recipe, *prepare_model(options, passed_model, context))
        budgets = options.list_budgets("linf", get_default_eps(subject.model.image_size))
    default_size = run.manifest.config["micro_batch"] if run else _DEFAULT_BATCH_SIZE
    loader = training.EvaluationLoader(
        subject.split,
        recipe.get_transform(subject.model),
        context,
        options.batch_size or default_size,
        options.samples,
        options.seed,
    )
    with context.activate(), _open_journal_directory(options, subject, loader) as directory:
        results = _evaluate_threats(options, subject, loader, budgets, directory)
        if run and options.save:
            context.run_on_main_process(lambda: run.add_evaluations(results))
    return EvaluationResult(results[0] if len(results) == 1 else {"evaluations": results})


def _evaluate_threats(
    options: EvaluateOptions,
    subject: _Subject,
    loader: training.EvaluationLoader,
    budgets: list[tuple[Any, Any]],
    journal_directory: Path | None,
) -> list[dict[str, Any]]:
    context, writer, results = loader.context, None, []
    is_resumed = journal_directory and any(journal_directory.glob("*.entry"))
    if options.save_examples:
        output_directory = options.save_examples.expanduser()
        if not is_resumed or (output_directory / "manifest.csv").exists():
            example_files.check_output_directory(output_directory)
        # Before the first file, so that an interrupted first batch counts as resumable.
        training.Journal(journal_directory).write("examples", [])
        output_directory.mkdir(parents=True, exist_ok=True)
        names, sources = subject.model.class_names, _list_sources(loader.subset)
        writer = example_files.ExampleWriter(output_directory, names, sources)
    if is_resumed:
        training.print_status("Resuming an interrupted evaluation.", context)

    def evaluate_model(name: str, model: Any, eps: Any, norm: Any) -> dict[str, Any]:
        journal = training.Journal(journal_directory, f"{name}-{eps}")
        own = replace(loader, journal=journal, example_writer=None if name else writer)
        settings = eps, options.suite, options.attacks, norm
        result = subject.recipe.evaluate(model.to(context.device), own, *settings)
        return training.add_coverage(result, own, model.class_names)

    for eps, norm in budgets:
        training.print_status(
            f"The budget is {format_threat({'eps': eps, 'norm': norm})}.", context
        )
        result = evaluate_model("", subject.model, eps, norm) | subject.details
        if subject.run and subject.run.finished:
            result = add_training_warnings(result, subject.run.metrics)
        results.append(
            result | {n: evaluate_model(n, m, eps, norm) for n, m in subject.baselines.items()}
        )
    if writer:
        path = writer.write_manifest()
        training.print_status(f"Saved {len(writer.rows)} verified examples: {path}", context)
    return results


def _check_attacks(options: EvaluateOptions, recipe: Recipe) -> None:
    for name in options.attacks or ():
        kinds = [kind for kind, other in RECIPES.items() if name in other.attack_names]
        try:
            if name not in recipe.attack_names:
                training.parse_attack_name(name)
        except ValueError as error:
            hint = "".join(f" --attacks {name} requires a {kind} run." for kind in kinds)
            raise ValueError(f"{error}{hint}") from None


def _prepare_run(options: EvaluateOptions, trained: Run, recipe: Recipe) -> _Subject:
    if options.image_size or options.resize or options.mean or options.std:
        raise ValueError(
            "--image-size, --resize, --mean and --std have no effect on a run. Remove them."
        )
    if options.save:
        _ = trained.metrics  # an unfinished run fails before the attacks
    config = trained.manifest.config
    details: dict[str, Any] = {"data": data.resolve_source(options.data or config["data"])}
    if recipe.prepare_evaluation:
        return _Subject(recipe, *recipe.prepare_evaluation(trained, options), details, trained)
    run = select_classes(trained, options)
    if run.manifest.class_names != trained.manifest.class_names:
        details["class_names"] = run.manifest.class_names
    if options.save and ("class_names" in details or options.prompt):
        raise ValueError("--save requires the run's own classes and prompt. Use --json instead.")
    split, baselines = _load_test_split(run, options), {}
    if recipe.load_zero_shot and config["method"] != "zero-shot":
        baselines["zero_shot"] = recipe.load_zero_shot(run, options.weights)
    return _Subject(recipe, recipe.load(run, options.weights), split, details, run, baselines)


def _load_test_split(run: Run, options: EvaluateOptions) -> data.Split:
    try:
        return data.load_unseen(run, options.data or run.manifest.config["data"], options)
    except data.DataError as error:
        remedy = "" if options.data else " If the run's data has moved, pass --data."
        raise data.DataError(f"{error}{remedy}") from error


def _list_sources(split: data.Split) -> list[str]:
    """Return each image's file, or its row in an array."""
    paths = split.images.paths if isinstance(split.images, data.ImageFiles) else None
    return [str(paths[index] if paths else index) for index in split.indices.tolist()]


@contextmanager
def _open_journal_directory(
    options: EvaluateOptions, subject: _Subject, loader: training.EvaluationLoader
) -> Iterator[Path | None]:
    """Name the directory after all that the result depends on, so that no other call reads it."""
    context, subset = loader.context, loader.subset
    identity = (
        options.model_dump(mode="json", exclude={"run", "save", "device", "precision"}),
        (str(context.device), context.bf16, context.rank, context.process_count),
        (subject.model.class_names, storage.compute_weights_fingerprint(subject.model)),
        (subset.labels.tolist(), subset.compute_digests(), loader.split.compute_digests()),
        subject.run and subject.run.manifest.config,
    )
    name = f".evaluation-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    parents = [subject.run.folder] if subject.run else []
    parents.append(files.get_cache_directory())
    with training.open_journal_directory(parent / name for parent in parents) as directory:
        yield directory
