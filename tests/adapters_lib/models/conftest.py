import numpy as np
import pytest
from PIL import Image

import adapters_lib
from adapters_lib.classifier.evaluation import prepare_model
from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.options import EvaluateOptions


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Smooth, oblong images of the classes a, b and c, on which a wrong crop shows."""
    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split, count in ("train", 2), ("test", 1):
        for name, size in {"a": (75, 52), "b": (47, 90), "c": (61, 58)}.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                image = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8))
                image.resize(size).save(root / split / name / f"{index}.png")
    return root


@pytest.fixture
def prepare(photos):
    """Return (the model that `dac evaluate --model` attacks, its logits, the test images)."""

    def prepare(model, **changes):
        options = EvaluateOptions.parse({"data": photos, "device": "cpu"} | changes)
        model, split, *_ = prepare_model(options, model, ExecutionContext.from_options(options))
        paths = [split.images.paths[index] for index in split.indices]
        logits = model.eval()(split.load_tensors("cpu", model.transform)[0])
        return model, logits, [Image.open(path).convert("RGB") for path in paths]

    return prepare


@pytest.fixture
def train(photos, tmp_path, short_attacks):
    def train(model, **changes):
        options = {"data": photos, "steps": 1, "method": "clean", "suite": "pgd20", "flip": False}
        options |= {"device": "cpu", "precision": "fp32", "out": tmp_path / "run"}
        return adapters_lib.train_classifier(**options | changes, model=model)

    return train
