"""Time and peak memory as the number of images, the batch size or the class count grows tenfold."""

from collections.abc import Callable

import torch
from torch import nn

import dac
from adapters_lib.runner.training import build_small_cnn
from benchmarks.harness import benchmark, measurement, training

type Workload = tuple[str, Callable[[], object]]


class ScalingBenchmark(training.SmallNetworkBenchmark):
    """Repeats the test images for a trained network, and adds classes to an untrained one."""

    def run(self) -> benchmark.Table:
        model, _ = self.train_model(self.build_trainer(self.build_curriculum), seed=0)
        rows = []
        for scale in (self.scale_images, self.scale_batch, self.scale_classes):
            (name, base_seconds, base_mib), (_, seconds, mib) = (
                measurement.run_in_subprocess(_measure_workload, scale, model, factor)
                for factor in (1, 10)
            )
            times = f"{base_seconds:.2f}", f"{seconds:.2f}", f"{seconds / base_seconds:.1f}"
            rows.append([name, *times, f"{base_mib:.0f} to {mib:.0f}"])
        headings = ["Work", "Seconds", "At ten times", "Ratio", "Peak MiB"]
        return benchmark.Table(headings, rows, f"{self.context}.")

    def scale_images(self, model: nn.Module, factor: int) -> Workload:
        x, y = self.load_test_tensors()
        return f"`evaluate`, {len(y)} images", lambda: dac.evaluate(
            model, [(x, y)] * factor, eps=self.eps, batch_size=len(y), progress=False
        )

    def scale_batch(self, model: nn.Module, factor: int) -> Workload:
        x, y = (torch.cat([tensor] * factor) for tensor in self.load_test_tensors())
        return f"`PGD`, a batch of {len(y)}", lambda: dac.PGD(model, self.eps)(x, y)

    def scale_classes(self, model: nn.Module, factor: int) -> Workload:
        x, _ = self.load_test_tensors()
        torch.manual_seed(0)
        model = build_small_cnn(x.shape[1], 10 * factor).to(x.device).eval()
        y = model(x).argmax(1)
        # At this eps nearly every sample is robust, so every attack runs on it.
        return "`evaluate`, 10 classes", lambda: dac.evaluate(model, x, y, eps=1e-6, progress=False)


def _measure_workload(
    scale: Callable[[nn.Module, int], Workload], model: nn.Module, factor: int
) -> tuple[str, float, float]:
    name, call = scale(model, factor)
    return name, measurement.time_interleaved({name: call}, 0)[name], measurement.get_peak_mib()
