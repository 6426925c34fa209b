"""Draws the transcription benchmark's bar chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def plot(speeds: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """`speeds` has, for each model, how many times as fast as the peer each kind of work was."""
    works = list(next(iter(speeds.values())))
    figure = Figure(figsize=(7.5, 1.2 + 0.5 * len(works)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(speeds)
    for index, (model, ratios) in enumerate(speeds.items()):
        positions = [row - 0.4 + (index + 0.5) * height for row in range(len(works))]
        bars = axes.barh(positions, [ratios[work] for work in works], height, label=model)
        axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(works)), works)
    axes.set_xlabel("Times as fast as faster-whisper at its fastest settings")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speechfleet"}):
        figure.savefig(path, metadata={"Date": None})
