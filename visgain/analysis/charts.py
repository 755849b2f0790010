"""The analyses' plots. Each is saved as SVG, with its figures beside it as JSON."""

import textwrap
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from visgain.reporting.charts import BLUE, GREY, PALE, STYLE, as_svg
from visgain.reporting.pieces import Piece
from visgain.run import Run
from visgain.settings import BASE
from visgain.storage import FORMAT, replacing, write_json

ORANGE = "#b35900"
QUANTILES = 0.05, 0.25, 0.5, 0.75, 0.95
MOST_BANDS = 4
MOST_PIECES = 40


@matplotlib.rc_context(STYLE)
def save_analysis(run: Run, kind: str, name: str, figures: Any, draw: Callable[[Figure, Any], None]) -> None:
    draw(figure := Figure(layout="constrained"), figures)
    write_json(run.analysis(kind, name).with_suffix(".json"), {"format": FORMAT, kind: figures})
    with replacing(run.analysis(kind, name)) as draft:
        draft.write_bytes(as_svg(figure))


def draw_attention(figure: Figure, by_arm: dict[str, Any]) -> None:
    figure.set_size_inches(9, 3.6)
    axes = figure.subplots()
    for arm, own in by_arm.items():
        mean, spread = 100 * np.array(own["mean"]), 100 * np.array(own["std"])
        style: Any = {"color": GREY, "linestyle": "--"} if arm == BASE else {}
        [line] = axes.plot(mean, marker=".", label=arm, **style)
        if len(by_arm) <= MOST_BANDS:
            axes.fill_between(range(len(mean)), mean - spread, mean + spread, color=line.get_color(), alpha=0.1, lw=0)
    axes.set(xlabel="Layer", ylabel="Attention on image tokens, %", ylim=(0, None))
    axes.locator_params(axis="x", integer=True)
    figure.legend(frameon=False, loc="outside right upper")


def draw_distributions(figure: Figure, by_group: dict[str, Any]) -> None:
    figure.set_size_inches(9, 1 + 0.4 * len(by_group))
    axes = figure.subplots()
    for row, own in enumerate(by_group.values()):
        lowest, low, median, high, highest = own["quantiles"].values()
        axes.plot([lowest, highest], [row, row], color=BLUE, linewidth=1)
        axes.barh(row, high - low, 0.55, low, color=PALE, zorder=2)
        axes.plot([median, median], [row - 0.275, row + 0.275], color=BLUE, zorder=3)
    axes.axvline(0, color="#8c959f", linewidth=0.6)
    labels = [f"{name[:50]} ({own['records']:,})" for name, own in by_group.items()]
    axes.set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.4, -0.6))
    axes.set_xlabel("VIG, in nats per token: the median, the middle half, and 5% to 95% of the records")


def draw_estimates(axes: Any, estimates: list[dict[str, Any]], offset: float, colour: str, label: str | None) -> None:
    values, lows, highs = np.array([[own[part] for own in estimates] for part in ("value", "low", "high")], float)
    rows = np.arange(len(estimates)) + offset
    axes.hlines(rows, lows, highs, color=colour)
    axes.plot(values, rows, "o", color=colour, label=label)


def draw_planted(figure: Figure, by_fault: dict[str, Any]) -> None:
    figure.set_size_inches(9, 1.3 + 0.6 * len(by_fault))
    axes, signs = figure.subplots(), next(iter(by_fault.values()))["auroc"]
    for sign, offset, colour in zip(signs, (-0.2, 0, 0.2), (BLUE, GREY, ORANGE), strict=True):
        draw_estimates(axes, [own["auroc"][sign] for own in by_fault.values()], offset, colour, sign)
    axes.axvline(0.5, color="#8c959f", linewidth=0.6)
    labels = [f"{fault} ({own['faulty']:,} of {own['total']:,})" for fault, own in by_fault.items()]
    axes.set(xlabel="AUROC", yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.4, -0.6))
    figure.legend(frameon=False, loc="outside upper left", ncols=3)


def draw_faith(figure: Figure, by_arm: dict[str, Any]) -> None:
    figure.set_size_inches(9, 1.3 + 0.4 * len(by_arm))
    accuracy, ratio = figure.subplots(1, 2, sharey=True)
    marks = [
        (accuracy, "base", -0.15, GREY, "Image alone"),
        (accuracy, "corrupted", 0.15, ORANGE, "With a misleading text"),
        (ratio, "ratio", 0, BLUE, None),
    ]
    for axes, metric, offset, colour, label in marks:
        draw_estimates(axes, [own[metric] for own in by_arm.values()], offset, colour, label)
    accuracy.set(
        xlabel="Accuracy, %", yticks=range(len(by_arm)), yticklabels=list(by_arm), ylim=(len(by_arm) - 0.4, -0.6)
    )
    ratio.set_xlabel("Share of that accuracy which the text leaves, %")
    figure.legend(frameon=False, loc="outside upper left", ncols=2)


def draw_swap(pictures: list[Image.Image], figure: Figure, by_image: dict[str, Any]) -> None:
    figure.set_size_inches(9, 0.7 + 1.5 * len(by_image))
    rows = figure.subplots(len(by_image), 2, width_ratios=[1, 4], squeeze=False)
    for right in rows[1:, 1]:  # before anything is drawn, or the first row alone would set the limits
        right.sharey(rows[0, 1])
    for (left, right), picture, (label, own) in zip(rows, pictures, by_image.items(), strict=True):
        pieces = [Piece(text, gain) for text, gain in own["pieces"][:MOST_PIECES]]
        left.imshow(picture)
        left.set_axis_off()
        colours = [BLUE if piece.gain > 0 else ORANGE for piece in pieces]
        right.bar(range(len(pieces)), [piece.gain for piece in pieces], color=colours)
        right.axhline(0, color="#8c959f", linewidth=0.6)
        right.set(xticks=[], ylabel="Gain")
        right.set_title(f"{textwrap.shorten(label, 60)}: VIG {own['vig']:+.3f}", loc="left", fontsize=9.5)
    right.set_xticks(range(len(pieces)), [piece.text.strip() for piece in pieces], rotation=45, ha="right")
