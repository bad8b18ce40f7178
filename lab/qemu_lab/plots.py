# SPDX-License-Identifier: GPL-2.0-or-later
"""The report's plots, as SVG to put in a page."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, count
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from qemu_lab.job import Outcome
from qemu_lab.store import Checkpoint

# From Okabe and Ito's palette, which the colour-blind can tell apart
BLUE, GREEN, ORANGE, RED, GREY = "#0072b2", "#009e73", "#e69f00", "#d55e00", "#999999"
COLOURS = {"exact": GREEN, "matched": BLUE, "bounded": ORANGE, "failed": RED, "missed": GREY}
_MEANINGS = {"missed": "searched in vain"}
_MIB = 1 << 20
_BLOCK_SIZE = 4096  # of a dirty page, and of a dirty disk block
# Beyond this many bars, a bitmap is smaller than vector graphics.
_VECTOR_MAX = 2000
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


class Plot:
    svg = ""

    @contextmanager
    def draw(self, x_label: str, y_label: str, height: float = 2.6) -> Iterator[Axes]:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            # Text stays text in the SVG, so only the browser's fonts need the glyphs.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = Figure((6.4, height), layout="constrained")
            axes = figure.subplots()
            axes.set(xlabel=x_label, ylabel=y_label)
            yield axes
            text = io.StringIO()
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(text, format="svg", metadata=metadata, dpi=200)
        self.svg = text.getvalue()[text.getvalue().index("<svg") :]


def _legend(axes: Axes, **more: Any) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, borderaxespad=0, **more)


def _legend_of_ends(axes: Axes, ends: Sequence[str], more: Sequence[Artist] = ()) -> None:
    shown = [Patch(color=COLOURS[e], label=_MEANINGS.get(e, e)) for e in COLOURS if e in ends]
    _legend(axes, handles=[*shown, *more])


def _over_time(all: list[Checkpoint], y_label: str, series: dict[str, list[float]]) -> str:
    """A series that is shorter leaves out the first checkpoints."""
    seconds = [(checkpoint.time_us - all[0].time_us) / 1e6 for checkpoint in all]
    plot = Plot()
    with plot.draw("Seconds of recording", y_label) as axes:
        for (name, values), colour in zip(series.items(), (BLUE, ORANGE), strict=False):
            marker = "o" if len(values) < 100 else ""
            times = seconds[len(seconds) - len(values) :]
            axes.plot(times, values, color=colour, label=name, marker=marker, markersize=3)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        if len(series) > 1:
            _legend(axes)
    return plot.svg


def pauses(all: list[Checkpoint]) -> str:
    return _over_time(all, "Milliseconds", {"": [c.pause_us / 1e3 for c in all]})


def spread(all: list[Checkpoint]) -> str:
    instants = [[member["time-us"] for member in checkpoint.members] for checkpoint in all]
    return _over_time(all, "Milliseconds", {"": [(max(us) - min(us)) / 1e3 for us in instants]})


def dirty_set(all: list[Checkpoint]) -> str:
    # The first checkpoint counts everything as dirty, and would dwarf the others.
    later = all[1:] or all
    series = {
        "RAM": [c.dirty_pages * _BLOCK_SIZE / _MIB for c in later],
        "Disks": [c.dirty_blocks * _BLOCK_SIZE / _MIB for c in later],
    }
    return _over_time(all, "MiB", series)


def growth(all: list[Checkpoint]) -> str:
    return _over_time(all, "MiB", {"": list(accumulate(c.stored_bytes / _MIB for c in all))})


def timeline(intervals: list[Outcome]) -> str:
    """Each attempt is a bar, in the first row that is free."""
    attempts = sorted((a for i in intervals for a in i["attempts"]), key=lambda a: a["started"])
    origin = attempts[0]["started"]
    free_from: dict[int, float] = {}  # by row
    rows = []
    for attempt in attempts:
        row = next(r for r in count(1) if r not in free_from or free_from[r] <= attempt["started"])
        free_from[row] = attempt["ended"]
        rows.append(row)
    plot = Plot()
    with plot.draw("Seconds", "Jobs at once", min(2 + len(free_from) / 6, 6)) as axes:
        axes.barh(
            rows,
            [attempt["ended"] - attempt["started"] for attempt in attempts],
            left=[attempt["started"] - origin for attempt in attempts],
            color=[COLOURS[attempt["end"]] for attempt in attempts],
            edgecolor="white",
            linewidth=0.8 if len(attempts) < 100 * len(free_from) else 0,
            rasterized=len(attempts) > _VECTOR_MAX,
        )
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(False, axis="y")
        _legend_of_ends(axes, [attempt["end"] for attempt in attempts])
    return plot.svg


def _ends_of(intervals: list[Outcome]) -> list[str]:
    return [interval["end"] for interval in intervals]


def over_instructions(
    intervals: list[Outcome], values: list[float], y_label: str, whole: int, mean: float | None
) -> str:
    """A bar for each interval, where it is among the `whole` run's instructions."""
    starts = [interval["first-instruction"] for interval in intervals]
    widths = [interval["instructions"] for interval in intervals]
    colours = [COLOURS[end] for end in _ends_of(intervals)]
    plot = Plot()
    with plot.draw("Instructions", y_label) as axes:
        handles: list[Artist] = []
        if "weight" in intervals[0]:
            # A slice of a sample is too narrow to be seen as a bar.
            middles = [start + width / 2 for start, width in zip(starts, widths, strict=True)]
            areas = [8 + 400 * interval["weight"] for interval in intervals]
            axes.vlines(middles, 0, values, color=GREY, linewidth=0.6)
            axes.scatter(middles, values, areas, colours, zorder=3, clip_on=False)
        else:
            # Separate bars would show seams, and make a large file.
            for end in set(_ends_of(intervals)):
                pairs = zip(values, _ends_of(intervals), strict=True)
                heights = [value if own == end else 0 for value, own in pairs]
                edges = [*starts, starts[-1] + widths[-1]]
                axes.stairs(heights, edges, fill=True, color=COLOURS[end], linewidth=0)
        for start, end in zip(starts, _ends_of(intervals), strict=True):
            if end == "failed":
                axes.axvline(start, color=RED)
        if mean is not None:
            handles.append(axes.axhline(mean, color="#222", linewidth=1, dashes=(4, 3)))
            handles[0].set_label("whole run")
        axes.set_xlim(0, max(whole, starts[-1] + widths[-1]))
        axes.set_ylim(None if min(values) < 0 else 0)
        axes.xaxis.set_major_formatter(EngFormatter())
        _legend_of_ends(axes, _ends_of(intervals), handles)
    return plot.svg


def over_checkpoints(intervals: list[Outcome], values: list[float]) -> str:
    """For a simulator that reports no instructions."""
    plot = Plot()
    with plot.draw("Checkpoint", "In the interval") as axes:
        axes.bar(
            [interval["from"] for interval in intervals],
            values,
            width=[interval["to"] - interval["from"] for interval in intervals],
            align="edge",
            color=[COLOURS[end] for end in _ends_of(intervals)],
            rasterized=len(intervals) > _VECTOR_MAX,
        )
        for interval in intervals:
            if interval["end"] == "failed":
                axes.axvspan(interval["from"], interval["to"], color=RED, alpha=0.3, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if max(map(abs, values)) >= 1e4:
            axes.yaxis.set_major_formatter(EngFormatter())
        _legend_of_ends(axes, _ends_of(intervals))
    return plot.svg


def speedup(predicted: dict[int, float], nodes: int, achieved: float | None) -> str:
    plot = Plot()
    with plot.draw("Jobs at once", "Sum of their times / time taken") as axes:
        axes.plot(list(predicted), list(predicted.values()), color=BLUE, label="Predicted")
        if achieved:
            axes.plot([nodes], [achieved], "o", color=ORANGE, label="Achieved")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylim(bottom=0)
        _legend(axes)
    return plot.svg
