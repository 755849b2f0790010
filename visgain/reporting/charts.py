"""The report's charts, as SVG."""

import base64
import io
import math
import textwrap
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from visgain.settings import BASE

BLUE, PALE, GREY = "#2b6cb8", "#9cc4ee", "#57606a"
MOST_TAUS = 8
STYLE: Any = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8c959f",
    "text.parse_math": False,  # a dollar sign in a label stays one
    "svg.hashsalt": "visgain",  # the same run gives the same bytes
}


@dataclass
class Histogram:
    counts: np.ndarray
    edges: np.ndarray
    outside: int


def histogram(vig: np.ndarray) -> Histogram:
    """In large data a few extreme records would squeeze all the others into one bar."""
    tail = 0.002 if len(vig) >= 1000 else 0
    limits = tuple(np.quantile(vig, [tail, 1 - tail])) if len(vig) else None
    counts, edges = np.histogram(vig, min(120, 10 + 2 * math.isqrt(len(vig))), limits)
    return Histogram(counts, edges, len(vig) - int(counts.sum()))


@matplotlib.rc_context(STYLE)
def distribution_chart(bars: Histogram, taus: dict[float, list[str]]) -> str:
    figure = Figure((11, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.stairs(bars.counts, bars.edges, fill=True, color=PALE)
    axes.axvline(0, color="#8c959f", linewidth=0.6)
    styles = zip(cycle(["#b35900", "#1c2128", "#6f42c1"]), cycle(["-", "--", ":", "-."]), strict=False)
    for (tau, arms), (colour, dashes) in zip(sorted(taus.items())[:MOST_TAUS], styles, strict=False):
        named = ", ".join(arms[:2]) + (f" and {len(arms) - 2} more" if len(arms) > 2 else "")
        axes.axvline(tau, color=colour, linestyle=dashes, label=f"tau = {tau:z.3f}: {named}")
    axes.set(xlabel="VIG, in nats per token", ylabel="Records")
    axes.locator_params(axis="y", integer=True)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    if taus:
        figure.legend(frameon=False, loc="outside upper left", ncols=3)
    return data_url(as_svg(figure))


@matplotlib.rc_context(STYLE)
def results_chart(estimates: list[dict[str, Any]]) -> str:
    """A panel for each metric, with a point and its interval for each arm."""
    labels, arms = (list(dict.fromkeys(row[name] for row in estimates)) for name in ("label", "arm"))
    columns = min(4, len(labels))
    rows = math.ceil(len(labels) / columns)
    figure = Figure((1 + 2.6 * columns, rows * (0.8 + 0.24 * len(arms))))
    figure.set_layout_engine("constrained", h_pad=0.1, w_pad=0.12)
    panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for axes, label in zip(panels, labels, strict=False):
        for row in (row for row in estimates if row["label"] == label):
            height, colour = arms.index(row["arm"]), GREY if row["arm"] == BASE else BLUE
            axes.plot([row["low"], row["high"]], [height, height], color=colour, linewidth=1.5)
            axes.plot(row["value"], height, "o", color=colour, markersize=5)
        axes.set_title(textwrap.fill(label, 32), loc="left", fontsize=9.5)
        axes.locator_params(axis="x", nbins=4)
        axes.grid(axis="y", color="#eaeef2")
        axes.tick_params(axis="y", length=0)
    panels[0].set(yticks=range(len(arms)), yticklabels=arms, ylim=(len(arms) - 0.4, -0.6))
    for unused in panels[len(labels) :]:
        unused.set_visible(False)
    return data_url(as_svg(figure))


def as_svg(figure: Figure) -> bytes:
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


def data_url(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
