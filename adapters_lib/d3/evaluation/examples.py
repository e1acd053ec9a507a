"""Saving the images that make a D3 system wrong without a rejection."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

import dac
from adapters_lib.d3.detection.detector import Status
from adapters_lib.d3.evaluation.attacks import AttackResult
from adapters_lib.d3.model.system import D3
from adapters_lib.runner import training
from dac.evaluation.example_files import ExampleBatch, Verifier
from dac.evaluation.progress import StageProgress, show_progress

type Attack = Callable[[Tensor, Tensor], AttackResult]


def save_examples(
    system: D3,
    loader: training.EvaluationLoader,
    threat: dac.Threat,
    successes: Mapping[str, tuple[Tensor, Attack]],
) -> None:
    """Repeat the attacks that succeeded on each image, until one's example passes verification.

    `successes` holds each attack's success mask and function. That of "none" marks clean errors.
    """
    writer, context, start = loader.example_writer, loader.context, 0
    assert writer is not None

    def compute_logits(rows: Tensor, images: Tensor) -> Tensor:
        verdict = system.inspect(images.to(context.device))
        rejected = verdict.status == Status.REJECTED
        return verdict.logits.masked_fill(rejected[:, None], math.nan).cpu()

    masks = {name: (mask & ~successes["none"][0]).cpu() for name, (mask, _) in successes.items()}
    with show_progress(StageProgress("Saving examples", len(loader), "images")) as progress:
        for x, y in loader:
            x, rows = threat.round_to_grey_levels(x), slice(start, start + len(x))
            pending = torch.stack([mask[rows] for mask in masks.values()]).any(0)
            for name, (_, attack) in successes.items():
                if (selected := pending & masks[name][rows]).any():
                    images = x.cpu().clone()
                    with context.autocast(), context.fork_rng(loader.seed, start):
                        images[selected] = attack(x[selected], y[selected]).images.cpu()
                    names = [name if flag else "" for flag in selected.tolist()]
                    images = threat.project(x.cpu(), images)
                    batch = ExampleBatch(x.cpu(), images, y.cpu(), names, threat, start)
                    pending &= ~selected
                    pending[writer.try_write_batch(batch, Verifier(len(x), compute_logits))] = True
            writer.omitted_count += int(pending.sum())
            progress.completed = start = rows.stop
