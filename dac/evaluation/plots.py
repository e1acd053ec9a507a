"""Plots of an evaluation. They need no display. Import this module lazily."""

import io
import textwrap
from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from dac._torch_utils.norms import clamp_divisor


class DisplayableFigure(Figure):
    """A notebook displays a plain `Figure` only after pyplot has selected its backend."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def plot_curve(
    points: dict[float, float], label: str, score_name: str, title: str, path: str | Path | None
) -> Figure:
    figure = DisplayableFigure((5, 3.5), layout="constrained")
    axes = figure.subplots()
    scale = 100 if score_name == "accuracy" else 1
    axes.plot(list(points), [scale * score for score in points.values()], marker="o")
    axes.set(xlabel=label, ylabel=f"robust {score_name}", title=title)
    if score_name == "accuracy":
        axes.set(ylabel="robust accuracy (%)", ylim=(-2, 102))
    return _save_figure(figure, path)


def plot_examples(
    clean: Tensor,
    adversarial: Tensor,
    labels: list[str],
    predictions: list[str],
    path: str | Path | None,
) -> Figure:
    if clean.ndim != 4 or clean.shape[1] not in (1, 3):
        raise ValueError(
            f"Only N x C x H x W greyscale or RGB images can be drawn, not {tuple(clean.shape)}."
            " Plot `.clean` and `.adversarial` yourself."
        )
    clean, adversarial = clean.float(), adversarial.float()
    low, high = min(float(clean.min()), 0), max(float(clean.max()), 1)
    figure = DisplayableFigure((1.7 * len(clean), 5.4), layout="constrained")
    grid = figure.subplots(3, len(clean), squeeze=False)
    for column, x0, x, label, prediction in zip(
        grid.T, clean, adversarial, labels, predictions, strict=True
    ):
        gain = 0.5 / clamp_divisor((x - x0).abs().amax())
        panels = [
            (f"clean: {label}", (x0 - low) / (high - low)),
            (
                f"perturbation x{gain:.0f}" if (x != x0).any() else "no change",
                0.5 + gain * (x - x0),
            ),
            (f"attacked: {prediction}", (x - low) / (high - low)),
        ]
        for axes, (title, image) in zip(column, panels, strict=True):
            axes.imshow(image.clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0).numpy())
            axes.set_title(textwrap.fill(title, 22, max_lines=2), fontsize=9, parse_math=False)
            axes.set_axis_off()
    return _save_figure(figure, path)


def _save_figure(figure: Figure, path: str | Path | None) -> Figure:
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=150)
    return figure
