"""Running a model on held-out images: accuracy, predictions and example attacks."""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

import dac
from adapters_lib.runner import data, hardware, options
from adapters_lib.runner.training.corruptions import CORRUPTIONS
from adapters_lib.runner.training.journal import Journal
from adapters_lib.runner.training.named_attacks import build_named_attack
from dac.evaluation.example_files import ExampleWriter
from dac.evaluation.examples import Examples
from dac.evaluation.progress import StageProgress, show_progress
from dac.threats import build_union

_EXAMPLE_COUNT = 6
_SHORT_ATTACK_STEPS = 5


@dataclass(frozen=True)
class EvaluationLoader:
    """Batches of a fixed stratified subset of `split`, with at most `samples` images.

    An evaluation records its batches in `journal`, and its examples with any `example_writer`.
    """

    split: data.Split
    transform: data.ImageTransform
    context: hardware.ExecutionContext
    batch_size: int
    samples: options.Count = "all"
    seed: int = 0
    journal: Journal = field(default_factory=Journal)
    example_writer: ExampleWriter | None = None

    @cached_property
    def subset(self) -> data.Split:
        return self.split.sample_stratified(self.samples)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        global_batch_size = self.batch_size * self.context.process_count
        return self.subset.iter_batches(global_batch_size, self.context.device, self.transform)

    def __len__(self) -> int:
        return len(self.subset)

    def map_batches(self, function: Callable[[Tensor, Tensor], Sequence[Tensor]]) -> list[Tensor]:
        """Concatenate each per-image tensor of `function(x, y)` over all batches and processes."""
        context = self.context
        shard = self.subset[context.rank :: context.process_count]
        stage, outputs = self.journal.start_stage(), list[list[Tensor]]()
        while entry := self.journal.read(f"{stage}-{len(outputs)}"):
            outputs.append(entry[0])
        progress = StageProgress("Measuring", len(shard), "images", len(outputs) * self.batch_size)
        remaining = shard[progress.completed :]
        with context.autocast(), show_progress(progress, context.is_main_process):
            for x, y in remaining.iter_batches(self.batch_size, context.device, self.transform):
                with context.fork_rng(self.seed, context.rank, len(outputs)):
                    columns = [column.cpu() for column in function(x, y)]
                self.journal.write(f"{stage}-{len(outputs)}", columns)
                outputs.append(columns)
                progress.completed += len(x)
        all_outputs = [*rank_outputs for rank_outputs in context.all_gather(outputs)]
        return [torch.cat(column).to(context.device) for column in zip(*all_outputs, strict=True)]


def evaluate_classifier(
    model: Any,
    loader: EvaluationLoader,
    eps: Any,
    suite: options.Suite,
    attack_names: Sequence[str] = (),
    norm: Any = "linf",
) -> dict[str, Any]:
    """Return `dac.evaluate`'s result as a dict, with `measure_errors` and the hardware."""
    journal, writer, state = loader.journal, loader.example_writer, None
    threat, stage = build_union(eps, norm)[0], journal.start_stage()
    attacks = [
        build_named_attack(name, model, threat, len(model.class_names), model.image_size)
        for name in dict.fromkeys(attack_names)
    ]
    if entry := journal.read(stage):
        state, written = entry[1]
        if writer:
            writer.rows, writer.omitted_count = written

    def record_batch(state: dict[str, Any], examples: Examples | None) -> None:
        if writer and examples:
            with torch.autocast(loader.context.device.type, enabled=False):  # as `load` answers
                examples.write_images(writer, (state["batch_count"] - 1) * loader.batch_size)
        journal.write(stage, [], [state, writer and (writer.rows, writer.omitted_count)])

    with loader.context.autocast(), dac.frozen(model):
        evaluation = dac.evaluate(
            model,
            loader,
            eps=eps,
            norm=norm,
            suite=suite,
            attacks=attacks,
            per_attack=bool(attacks),
            keep_examples=writer is not None,
            on_batch=record_batch if journal.directory or writer else None,
            resume_from=state,
            batch_size=loader.batch_size,
            seed=loader.seed,
            sharded=loader.context.process_count > 1,
        )
    return evaluation.to_dict() | measure_errors(model, loader) | {"machine": str(loader.context)}


def measure_errors(model: nn.Module, loader: EvaluationLoader) -> dict[str, Any]:
    """Return the accuracy under each corruption, and clean (label, prediction, count) rows."""

    def predict_classes(x: Tensor, y: Tensor) -> list[Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            batches = [x, *(corrupt(x) for corrupt in CORRUPTIONS.values())]
        return [y, *(model(images).argmax(1) for images in batches)]

    with torch.no_grad(), dac.frozen(model):
        labels, clean, *corrupted = loader.map_batches(predict_classes)
    counts = Counter(zip(labels.tolist(), clean.tolist(), strict=True))
    accuracies = (int((classes == labels).sum()) / len(labels) for classes in corrupted)
    return {
        "corruptions": dict(zip(CORRUPTIONS, accuracies, strict=True)),
        "confusion": [[*pair, count] for pair, count in sorted(counts.items())],
    }


def add_coverage(
    result: dict[str, Any], loader: EvaluationLoader, class_names: Sequence[str]
) -> dict[str, Any]:
    """Return the evaluation `result`, with the images and classes that its figures leave out."""
    measured, excluded_count = set(loader.subset.labels.tolist()), loader.split.excluded_count
    unmeasured = [name for label, name in enumerate(class_names) if label not in measured]
    warnings = list(result.get("warnings", ()))
    if excluded_count:
        warnings.append(
            f"{excluded_count} test images are excluded, as copies of images that are used for "
            "training or validation."
        )
    if unmeasured:
        warnings.append(
            f"Not measured, because the sample of {len(loader)} test images has none of them: "
            f"{data.format_names(unmeasured)}."
        )
    coverage = {"excluded_duplicates": excluded_count, "unmeasured_classes": unmeasured}
    return result | coverage | {"warnings": warnings}


def measure_curve(
    model: nn.Module, loader: EvaluationLoader, threats: list[dac.Threat], factors: Sequence[float]
) -> list[float]:
    """Return the clean accuracy, then that under PGD-5 as `threats` grow by each of `factors`."""

    def compute_masks(x: Tensor, y: Tensor) -> list[Tensor]:
        masks = [model(x).argmax(1) == y]
        for factor, threat in product(factors, threats):
            robust = masks[-1].clone()
            if len(labels := y[robust]):
                eps = factor * threat.max_eps
                attack = dac.PGD(model, eps, steps=_SHORT_ATTACK_STEPS, norm=threat.norm)
                robust[masks[-1]] = model(attack(x[robust], labels)).argmax(1) == labels
            masks.append(robust)
        return masks[:: len(threats)]

    with dac.frozen(model):
        return [int(mask.sum()) / len(mask) for mask in loader.map_batches(compute_masks)]


def predict_labels(logits: Tensor, class_names: Sequence[str]) -> list[dict[str, Any]]:
    confidences, labels = (column.tolist() for column in logits.softmax(1).max(1))
    pairs = zip(labels, confidences, strict=True)
    return [{"label": class_names[label], "confidence": p} for label, p in pairs]


def render_examples(
    model: nn.Module, loader: EvaluationLoader, threat: dac.Threat
) -> tuple[bytes, list[dict[str, int]]]:
    """Return a PNG with rows of images, perturbations and attacked images, and their classes."""
    context = loader.context
    x, y = loader.subset[:_EXAMPLE_COUNT].load_tensors(context.device, loader.transform)
    with context.autocast(), context.fork_rng(loader.seed), dac.frozen(model):
        attacked = dac.PGD(model, threat.max_eps, norm=threat.norm)(x, y)
        classes = torch.stack([y, model(x).argmax(1), model(attacked).argmax(1)], 1)
    rows = x, 0.5 + (attacked - x) / (2 * (attacked - x).abs().max() + 1e-12), attacked
    grid = torch.cat([torch.cat(list(row), 2) for row in rows], 1)
    pixels = (grid.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    keys = "label", "clean", "attacked"
    return png.getvalue(), [dict(zip(keys, row, strict=True)) for row in classes.tolist()]
