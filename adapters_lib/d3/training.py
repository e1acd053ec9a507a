"""From options to a finished D3 run: train each adapter, calibrate, then evaluate."""

from dataclasses import replace

import dac
from adapters_lib.d3 import adapter_setup, calibration, serialization
from adapters_lib.d3.config import D3Config
from adapters_lib.d3.evaluation.metrics import check_attacks, evaluate_system
from adapters_lib.d3.model.backbone import load_backbone, resolve_weights
from adapters_lib.d3.model.system import D3
from adapters_lib.runner import data, storage, training

_PROBE_SAMPLES = 128
_KDE_REFERENCE_SAMPLES = 1000


def train_d3(options: D3Config) -> storage.Run:
    session = training.Session(options, weights=resolve_weights(options.weights))
    config, context = session.config, session.context
    # Validate the options before the data is read.
    dac.Threat(config.eps * config.overshoot, config.norm)
    check_attacks(config.attacks)
    dataset, class_names = session.dataset, session.class_names
    if dataset.val and "calibration_share" in options.model_fields_set:
        raise ValueError("--calibration-share has no effect on data with a val split. Remove it.")
    calibration_split, train_split = calibration.split_calibration(dataset, config)
    calibration.check_calibration_size(len(calibration_split), config.rejected)
    config = session.resolve_augmentation()
    backbone = load_backbone(config.weights, config.stem).to(context.device)
    adapters = {
        name: adapter_setup.build_adapter(name, backbone, len(class_names), config).to(
            context.device
        )
        for name in config.adapters
    }
    loader = session.create_loader(calibration_split, data.ImageTransform(config.image_size))
    probe = training.Probe(replace(loader, samples=_PROBE_SAMPLES), config.eps, norm=config.norm)

    def train_and_evaluate() -> None:
        for name, adapter in sorted(adapters.items()):  # teachers and warm starts come first
            if adapter_setup.is_warm_started(name, config):
                adapter_setup.copy_into_reverse_adapter(adapters["ra-ce"], adapter)
            method = adapter_setup.build_method(name, adapters, config)
            training_config = adapter_setup.build_training_config(name, config)
            session.train(name, method, train_split, training_config, probe)
            session.save_tensors(
                serialization.get_adapter_file(name), storage.get_trainable_state(adapter)
            )

        system = D3(adapters, config, class_names).to(context.device)
        session.print_status(f"Calibrating on {len(loader)} images.")
        calibration_summary = calibration.calibrate(system, loader)
        kde_loader = replace(loader, split=train_split, samples=_KDE_REFERENCE_SAMPLES)
        features = kde_loader.map_batches(
            lambda x, y: [f.half() for f in system.compute_features(x)]
        )
        system.references = dict(zip(system.adapter_names, features, strict=True))
        session.save_tensors(serialization.REFERENCES_FILE, system.references)
        session.save_tensors(
            serialization.DETECTOR_FILE, storage.get_trainable_state(system.detector)
        )

        test_loader = replace(loader, split=dataset.test, samples=config.test_samples)
        system.on_reject = "answer"  # for the report's example attacks
        session.finish(
            system,
            test_loader,
            {"trained": train_split, "calibrated": calibration_split},
            evaluation=evaluate_system(
                system, test_loader, config.eps, config.suite, config.attacks, config.norm
            ),
            calibration=calibration_summary,
        )

    return session.execute(config.image_size, backbone.fingerprint, train_and_evaluate)
