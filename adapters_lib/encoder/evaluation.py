"""The trained encoder beside the original, as a system that was built on the original sees it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import dac
from adapters_lib.encoder.model import load_encoders
from adapters_lib.models.encoders import ImageEncoder
from adapters_lib.runner import data, storage, training
from adapters_lib.runner.options import EvaluateOptions, Suite

_GALLERY_SIZE = 1000
_MAX_SHOTS = 100
_LOGIT_SCALE = 100.0


class CosineHead(nn.Module):
    """Logits are the scaled cosine similarities to `references`."""

    def __init__(self, references: Tensor) -> None:
        super().__init__()
        self.references = nn.Buffer(functional.normalize(references.float()))

    def forward(self, embeddings: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):
            return _LOGIT_SCALE * functional.normalize(embeddings.float()) @ self.references.T


class Comparison(nn.Module):
    """Every gallery and head comes from `original`. `dataset.train` gives any class means."""

    def __init__(
        self,
        trained: ImageEncoder,
        original: ImageEncoder,
        dataset: data.Dataset,
        class_names: list[str],
        prompt: str,
    ) -> None:
        super().__init__()
        self.trained, self.original, self.transform = trained, original, trained.transform
        self._dataset, self.class_names, self._prompt = dataset, class_names, prompt

    def evaluate(
        self,
        loader: training.EvaluationLoader,
        eps: Any,
        suite: Suite,
        attack_names: Sequence[str] | None = None,
        norm: Any = "linf",
    ) -> dict[str, Any]:
        """Return the accuracy if the images have labels, and otherwise the retrieval recall."""
        if loader.example_writer and not self.class_names:
            raise ValueError("--save-examples requires labelled --data.")
        settings = eps, suite, attack_names or (), norm
        plain_loader = replace(loader, example_writer=None)
        gallery, queries = build_retrieval(self.original, plain_loader, _GALLERY_SIZE)
        head, results = self.build_head(plain_loader) if self.class_names else None, []
        for encoder, own_loader in (self.trained, loader), (self.original, plain_loader):
            result = evaluate_head(encoder, gallery, queries, *settings)
            result |= {"per_class": {}, "confusion": []}  # each image is a class of its own
            embedding = {
                f"{kind}_recall": result[f"{kind}_accuracy"] for kind in ("clean", "robust")
            }
            embedding |= self._measure_similarity(encoder, plain_loader, eps, suite, norm)
            if head:
                result = evaluate_head(encoder, head, own_loader, *settings)
            results.append(
                result | {"embedding": embedding | {"gallery_size": len(gallery.references)}}
            )
        kind = "zero-shot" if self.original.tokenizer else "class-mean"
        measure = f"{kind} accuracy" if head else "retrieval recall"
        return results[0] | {"original": results[1], "measure": measure, "labels": self.class_names}

    @torch.no_grad()
    def build_head(self, loader: training.EvaluationLoader) -> CosineHead:
        if tokenizer := self.original.tokenizer:
            prompts = [
                self._prompt.replace("{}", name.replace("_", " ")) for name in self.class_names
            ]
            batches = tokenizer(prompts).to(loader.context.device).split(loader.batch_size)
            return CosineHead(torch.cat([*map(self.original.encode_text, batches)]))
        split = self._dataset.train.sample_per_class(_MAX_SHOTS, seed=0)[0]
        shots = replace(loader, split=split, samples="all")
        embeddings, labels = shots.map_batches(lambda x, y: (self.original(x).float(), y))
        return CosineHead(functional.one_hot(labels).T.float() @ functional.normalize(embeddings))

    def _measure_similarity(
        self,
        encoder: ImageEncoder,
        loader: training.EvaluationLoader,
        eps: Any,
        suite: Suite,
        norm: Any,
    ) -> dict[str, float]:
        """Return the mean similarity to the original's clean embedding, and its worst case."""
        options: Any = {"eps": eps, "norm": norm, "task": dac.tasks.Embedding(), "progress": False}
        options["suite"] = "default" if suite == "autoattack" else suite  # which needs classes

        def measure_batch(x: Tensor, y: Tensor) -> list[Tensor]:
            with torch.no_grad():
                targets = self.original(x).float()
            result = dac.evaluate(
                encoder, x, targets, seed=loader.seed, batch_size=len(x), **options
            )
            return [torch.full((len(x),), s) for s in (result.clean_score, result.robust_score)]

        clean, robust = (float(scores.mean()) for scores in loader.map_batches(measure_batch))
        return {"clean_similarity": clean, "robust_similarity": robust}


@torch.no_grad()
def build_retrieval(
    original: ImageEncoder, loader: training.EvaluationLoader, gallery_size: int
) -> tuple[CosineHead, training.EvaluationLoader]:
    """Return a gallery of clean embeddings, and `loader` with each image's index in it as label."""
    queries = loader.subset
    gallery = loader.split.sample_stratified(max(gallery_size, len(queries))).select_distinct()
    loader = replace(loader, samples="all")
    images = replace(loader, split=replace(gallery, labels=gallery.groups))
    embeddings, groups = images.map_batches(lambda x, y: (original(x).float(), y))
    indices = {group: index for index, group in enumerate(groups.tolist())}
    labels = torch.tensor([indices[group] for group in queries.groups.tolist()])
    return CosineHead(embeddings), replace(loader, split=replace(queries, labels=labels))


def prepare_evaluation(run: storage.Run, options: EvaluateOptions) -> tuple[Comparison, data.Split]:
    if options.class_names:
        raise ValueError("--class-names has no effect on an encoder run. Name the directories.")
    source = options.data or run.manifest.config["data"]
    dataset = data.load_optionally_labelled(source, data.inherit_columns(run, source, options))
    is_own = dataset.train.compute_fingerprint() == run.manifest.data_fingerprint
    split = dataset.test if is_own or dataset.classes else data.load_unlabelled([Path(source)])
    split = data.exclude_seen_images(split, run, ("trained",))
    names = run.manifest.class_names if dataset.classes == run.manifest.classes else dataset.classes
    prompt = options.prompt or run.manifest.config["prompt"]
    return Comparison(*load_encoders(run, options.weights), dataset, names, prompt), split


def evaluate_head(
    encoder: ImageEncoder, head: CosineHead, loader: training.EvaluationLoader, *settings: Any
) -> dict[str, Any]:
    classifier: Any = nn.Sequential(encoder, head)
    classifier.class_names, classifier.image_size = range(len(head.references)), encoder.image_size
    return training.evaluate_classifier(classifier, loader, *settings)
