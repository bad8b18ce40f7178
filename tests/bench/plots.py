# SPDX-License-Identifier: GPL-2.0-or-later
"""The plots of docs/benchmarks.md."""

from collections.abc import Mapping

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from rig.paths import ROOT

FOLDER = ROOT / "docs" / "plots"

Curve = Mapping[int, float]


def plot(name: str, curves: Mapping[str, Curve], x: str, y: str, *, log: str = "") -> None:
    """`log` has "x" or "y" for each logarithmic axis."""
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", markersize=4, label=label)
    axes.set(xlabel=x, ylabel=y)
    for letter, axis in ("x", axes.xaxis), ("y", axes.yaxis):
        if letter in log:
            axes.set(**{f"{letter}scale": "log"})
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    if "x" in log:
        axes.set_xticks(sorted({at for curve in curves.values() for at in curve}))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    FOLDER.mkdir(exist_ok=True)
    # So that equal figures give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(FOLDER / f"{name}.svg", metadata={"Date": None})
