import pytest
import torch

import adapters_lib
from adapters_lib.runner import data
from tests.adapters_lib import tiny


@pytest.fixture
def short_evaluations():
    with tiny.shorten_evaluations():
        yield


@pytest.fixture
def short_attacks(monkeypatch):
    """Truncate every attack, since calibration and evaluation dominate a short run."""
    for module in ("dac._attack_loop.runner", "dac.evaluation.stages"):
        monkeypatch.setattr(f"{module}.run_attack_loop", tiny.run_short_attack_loop)
    monkeypatch.setattr("dac.PGD.plan_steps", lambda *arguments: None)


@pytest.fixture(scope="session", autouse=True)
def _cache_augmentation_choices():
    """Most runs analyse the same images, which takes a third of a tiny run's time."""

    def cache_by_fingerprint(is_safe):
        results = {}

        def is_safe_cached(split):
            if (fingerprint := split.compute_fingerprint()) not in results:
                results[fingerprint] = is_safe(split)
            return results[fingerprint]

        return is_safe_cached

    with pytest.MonkeyPatch.context() as patch:
        for name in "is_flip_safe", "is_trivial_augment_safe":
            patch.setattr(data, name, cache_by_fingerprint(getattr(data, name)))
        yield


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
def image_directory(session_directory):
    return tiny.save_images(session_directory / "photos", {"train": 12, "test": 4})


@pytest.fixture(scope="session")
def clip_options(session_directory, image_directory):
    weights = tiny.save_clip(session_directory / "clip")
    return {"data": image_directory, "weights": weights, "preset": "cpu", "precision": "fp32"} | {
        **{"steps": 30, "batch_size": 6, "lr": 0.02, "beta": 0.1, "rank": 2, "encoders": "both"},
        **{"suite": "pgd20", "shots": 4},
    }


@pytest.fixture(scope="session")
def d3_options(session_directory, image_directory):
    weights = tiny.save_resnet(session_directory / "resnet.safetensors")
    return {"data": image_directory, "weights": weights, "preset": "cpu", "precision": "fp32"} | {
        **{"steps": 8, "clean_share": 2, "batch_size": 8, "size": 4, "image_size": 8, "shift": 1},
        **{"calibration_share": 0.34, "suspicious": 0.8, "rejected": 0.9},
        **{"test_samples": 4, "suite": "pgd20", "attacks": ("transfer",)},
    }


@pytest.fixture(scope="session")
def small_d3_options(d3_options):
    """`d3_options` on a small backbone. Another process needs `tiny.register_small_resnet`."""
    with tiny.register_small_resnet():
        yield d3_options | {"weights": tiny.SMALL_RESNET}


@pytest.fixture(scope="session")
def classifier_options(image_directory):
    model = "adapters_lib.classifier.networks:build_small_cnn"
    return {"data": image_directory, "model": model, "preset": "cpu", "precision": "fp32"} | {
        **{"steps": 8, "batch_size": 6, "image_size": 16, "suite": "pgd20"},
    }


@pytest.fixture(scope="session")
def clip_run(session_directory, clip_options):
    """Shared by all tests, which must not modify it."""
    return adapters_lib.train_clip(**clip_options, out=session_directory / "clip-run")


@pytest.fixture(scope="session")
def d3_run(session_directory, small_d3_options):
    """Shared by all tests, which must not modify it."""
    return adapters_lib.train_d3(**small_d3_options, out=session_directory / "d3-run")


@pytest.fixture(scope="session")
def classifier_run(session_directory, classifier_options):
    """Shared by all tests, which must not modify it."""
    return adapters_lib.train_classifier(**classifier_options, out=session_directory / "cnn-run")


@pytest.fixture(scope="session")
def encoder_options(session_directory, image_directory):
    options = {"data": image_directory, "model": tiny.save_clip(session_directory / "encoder")}
    return (
        options
        | {"preset": "cpu", "precision": "fp32", "suite": "pgd20", "test_samples": 4}
        | {"steps": 3, "batch_size": 6, "lr": 1e-3}
    )


@pytest.fixture(params=["classifier", "clip", "d3"])
def any_run(request):
    """(a run of each recipe that classifies, the keyword arguments that open it)."""
    run = request.getfixturevalue(f"{request.param}_run")
    return run, {"model": run.manifest.config["model"]} if request.param == "classifier" else {}


@pytest.fixture(scope="session")
def cpu_clip_run(request, session_directory, clip_options):
    """A reference for comparing weights. Some CUDA backward kernels are not deterministic."""
    if not torch.accelerator.is_available():
        return request.getfixturevalue("clip_run")
    return adapters_lib.train_clip(**clip_options, device="cpu", out=session_directory / "cpu-clip")


@pytest.fixture(scope="session")
def cpu_d3_run(request, session_directory, small_d3_options):
    """As `cpu_clip_run`."""
    if not torch.accelerator.is_available():
        return request.getfixturevalue("d3_run")
    return adapters_lib.train_d3(**small_d3_options, device="cpu", out=session_directory / "cpu-d3")
