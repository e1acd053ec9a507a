"""The report's charts, as SVG. User-supplied text stays in the HTML, where it is escaped."""

import io
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
lazy from sklearn.metrics import roc_curve

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#555555")
_MAX_POINTS = 150
_BORDER_STYLES = frozendict({"--": "dashed", ":": "dotted"})

type StoredHistory = Sequence[Mapping[str, float | None]]


class Chart(NamedTuple):
    """`legend` has (label, colour, CSS border style). It is empty if the image has its own."""

    uri: str
    legend: list[tuple[str, str, str]]


def get_colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def to_data_uri(content: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{b64encode(content).decode()}"


def plot_history(
    histories: Mapping[str, StoredHistory], keys: Mapping[str, str], label: str, scale: float = 1
) -> Chart | None:
    """Plot one colour per history, with the first of `keys` solid and the second dashed.

    `keys` maps each key of the records to its suffix in the legend.
    """
    figure, axes = _create_axes(xlabel="optimiser step", ylabel=label)
    for index, (name, history) in enumerate(histories.items()):
        for (key, suffix), style in zip(keys.items(), ("-", "--"), strict=False):
            points = [(0, r[f"initial_{key}"]) for r in history[:1] if f"initial_{key}" in r]
            points += [(i, v) for i, r in enumerate(history, 1) if (v := r.get(key)) is not None]
            if points:
                bins = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
                steps, values = np.transpose([points_bin.mean(0) for points_bin in bins])
                settings = {"marker": "o" if len(points) < 15 else None, "label": name + suffix}
                axes.plot(steps, scale * values, style, color=get_colour(index), ms=3, **settings)
    if not axes.lines:
        return None
    axes.locator_params("x", integer=True)
    axes.set_ylim(0, 102 if scale == 100 else 1.05 * max(axes.dataLim.ymax, 1e-9))
    return _render_svg(figure)


def plot_eps_curves(curves: Mapping[str, tuple[list[float], list[float]]]) -> Chart:
    """`curves` maps each label to (values of eps, accuracies)."""
    figure, axes = _create_axes(xlabel="eps, in 255ths", ylabel="accuracy (%)", ylim=(-2, 102))
    for index, (label, (eps, accuracies)) in enumerate(curves.items()):
        points = 255 * np.array(eps), 100 * np.array(accuracies)
        axes.plot(*points, "o-", color=get_colour(index), ms=3, label=label)
    return _render_svg(figure)


def plot_score_histograms(
    clean: list[float], attacked: Mapping[str, list[float]], thresholds: list[float]
) -> Chart:
    figure, axes = _create_axes(xlabel="threat score", ylabel="fraction of images")
    edges = np.histogram_bin_edges(np.concatenate([clean, *attacked.values()]), 40)
    axes.stairs(
        np.histogram(clean, edges)[0] / len(clean), edges, fill=True, color="#cccccc", label="clean"
    )
    for index, (name, scores) in enumerate(attacked.items()):
        fractions = np.histogram(scores, edges)[0] / len(scores)
        axes.stairs(fractions, edges, color=get_colour(index), label=name)
    for threshold in thresholds:
        axes.axvline(threshold, color="black", linestyle=":", linewidth=1, label="thresholds")
    return _render_svg(figure)


def plot_roc(clean: list[float], attacked: Mapping[str, list[float]]) -> Chart:
    figure, axes = _create_axes(xlabel="clean images flagged", ylabel="attacks flagged")
    axes.plot([0, 1], [0, 1], ":", color="#999999", label="chance")
    for index, (name, scores) in enumerate(attacked.items()):
        is_attacked = [0] * len(clean) + [1] * len(scores)
        axes.plot(
            *roc_curve(is_attacked, [*clean, *scores])[:2], color=get_colour(index), label=name
        )
    return _render_svg(figure)


def plot_tradeoff(result: Mapping[str, Any]) -> Chart:
    """Plot clean accuracy against worst-case safety, from a D3 run's evaluation."""
    figure, axes = _create_axes(xlabel="clean accuracy (%)", ylabel="worst-case safety (%)")
    detection = result["detection"]
    curve, paper = detection["tradeoff"]["curve"], detection["tradeoff"]["paper"]
    coordinates = 100 * np.array([curve["clean_accuracy"], curve["safe"]])
    axes.plot(*coordinates, color="#999999", label="margin rule")
    for index, (name, alone) in enumerate(result["adapters"].items()):
        point = 100 * alone["clean_accuracy"], 100 * alone["robust_accuracy"]
        axes.plot(*point, "o", color=get_colour(index), ms=5, label=f"{name} alone")
    point = 100 * paper["clean_accuracy"], 100 * paper["safe"]
    axes.plot(*point, "x", color="black", label="paper's rule")
    point = 100 * result["clean_accuracy"], 100 * (1 - detection["worst_case"])
    axes.plot(*point, "*", color="black", ms=11, label="this run")
    axes.legend(fontsize="small")  # framed, so that its markers do not read as data
    return _render_svg(figure)


def _create_axes(**settings: Any) -> tuple[Figure, Any]:
    figure = Figure((4.4, 3))
    axes = figure.add_axes((0.15, 0.16, 0.82, 0.8), **settings)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _render_svg(figure: Figure) -> Chart:
    """Artists with a label make the legend, which the page shows as HTML."""
    (axes,) = figure.axes
    colours = {patch: patch.get_edgecolor() for patch in axes.patches}
    colours |= {patch: patch.get_facecolor() for patch in axes.patches if patch.get_fill()}
    artists: dict[Any, Any] = colours | {line: line.get_color() for line in axes.lines}
    legend = {
        (artist.get_label(), to_hex(colour), _BORDER_STYLES.get(artist.get_linestyle(), "solid")): 0
        for artist, colour in artists.items()
    }
    figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    return Chart(to_data_uri(content.getvalue(), "svg+xml"), [] if axes.get_legend() else [*legend])
