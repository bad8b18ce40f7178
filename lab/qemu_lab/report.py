# SPDX-License-Identifier: GPL-2.0-or-later
"""One self-contained page about a store or a simulation."""

import statistics
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

from qemu_lab import measured, models, plots, store, summary
from qemu_lab.errors import LabError
from qemu_lab.results import Result

_ROWS_MAX = 1000
_METRIC_PLOTS_MAX = 24
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; } h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd; }
.plots { display: grid; gap: 1rem 2rem;
         grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)); }
figure { margin: 0; } figcaption { font-weight: 600; } svg { width: 100%; height: auto; }
.table { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; overflow-wrap: normal; }
th, td { padding: .2rem 1.5rem .2rem 0; text-align: left; vertical-align: top;
         border-bottom: 1px solid #eee; white-space: pre-wrap; }
.number { text-align: right; font-variant-numeric: tabular-nums; }
[role=alert], [role=note] { padding: .6rem 1rem; border-left: .3rem solid; }
[role=alert] { background: #fdecea; border-color: #d55e00; }
[role=note] { background: #fff6e0; border-color: #e69f00; }
"""


def _table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    def cell(tag: str, value: object, number: bool) -> str:
        text = summary.number(value) if isinstance(value, int | float) else str(value)
        return f"<{tag}{' class=number' if number else ''}>{escape(text)}</{tag}>"

    body = [list(row) for row in rows]
    numbers = [any(isinstance(row[i], int | float) for row in body) for i in range(len(header))]
    lines = [
        "<tr>" + "".join(cell(tag, *pair) for pair in zip(row, numbers, strict=True)) + "</tr>"
        for tag, row in [("th", list[object](header)), *(("td", row) for row in body[:_ROWS_MAX])]
    ]
    more = f"<p>{len(body) - _ROWS_MAX} more rows are left out.</p>" if body[_ROWS_MAX:] else ""
    return f"<div class=table><table>{''.join(lines)}</table></div>{more}"


def _figures(figures: dict[str, str]) -> str:
    html = "".join(
        f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>"
        for title, svg in figures.items()
    )
    return f"<div class=plots>{html}</div>"


def _group(all: list[store.Checkpoint]) -> Iterator[str]:
    by_name: dict[str, list[dict[str, Any]]] = {}
    for checkpoint in all:
        for member in checkpoint.members:
            by_name.setdefault(member["name"], []).append(member)
    yield f"<h2>Group of {len(by_name)}</h2>"
    yield _table(
        ["Member", "Median pause, ms", "Longest, ms", "Median dirty pages", "Stored, MiB"],
        (
            (
                name,
                statistics.median(share["pause-us"] for share in own) / 1e3,
                max(share["pause-us"] for share in own) / 1e3,
                statistics.median_low(share["dirty-pages"] for share in own),
                sum(share["stored-bytes"] for share in own) / 2**20,
            )
            for name, own in by_name.items()
        ),
    )
    yield _figures({"From the first member's instant to the last's": plots.spread(all)})


def _recording(where: str) -> Iterator[str]:
    all = list(store.require_checkpoints(where).values())
    pauses = [checkpoint.pause_us / 1e3 for checkpoint in all]
    yield (
        f"<p>{len(all)} checkpoints over {(all[-1].time_us - all[0].time_us) / 1e6:.1f} s take "
        f"{sum(checkpoint.stored_bytes for checkpoint in all) / 2**20:.1f} MiB. The median pause "
        f"is {statistics.median(pauses):.2f} ms, and the longest {max(pauses):.2f} ms.</p>"
    )
    figures = {
        "Pause": plots.pauses(all),
        "Dirty set, after the first checkpoint": plots.dirty_set(all),
        "Size of the store": plots.growth(all),
    }
    yield _figures(figures)
    if labelled := [(checkpoint.id, checkpoint.label) for checkpoint in all if checkpoint.label]:
        yield _table(["Checkpoint", "Label"], labelled)
    if grouped := [checkpoint for checkpoint in all if checkpoint.members]:
        yield from _group(grouped)


def _measures(result: Result) -> Iterator[str]:
    intervals = result["intervals"]
    yield "<h2>Results</h2>"
    title = "Estimate for the run" if "weight" in intervals[0] else "Total"
    vcpus, totals = summary.totals(result)
    yield _table(["Measure", title if result["complete"] else "Without the failed", *vcpus], totals)
    counts = [interval["instructions"] for interval in intervals]
    figures = {"instructions": plots.measure(intervals, counts, "In the interval")}
    for name in list(result["metrics"])[:_METRIC_PLOTS_MAX]:
        values = [interval["metrics"].get(name, 0) for interval in intervals]
        if result["instructions"]:
            values = [1e3 * v / n if n else 0 for v, n in zip(values, counts, strict=True)]
        unit = "Per 1,000 instructions" if result["instructions"] else "In the interval"
        figures[name] = plots.measure(intervals, values, unit)
    yield _figures(figures)


def _jobs(result: Result) -> Iterator[str]:
    yield "<h2>Jobs</h2>"
    figures = {"Timeline": plots.timeline(result["intervals"])}
    inputs = measured.of_result(result)
    if "runtime" in inputs:
        nodes, interval = inputs.pop("nodes"), inputs.pop("interval")
        run = models.Run(**inputs)
        serial = run.init + run.runtime * run.sim_slowdown
        # Plot up to twice the nodes that were used, at about 100 points or fewer.
        counts = sorted({nodes, *range(1, max(2 * nodes, 8) + 1, nodes // 50 + 1)})
        predicted = {n: models.speedup(run, interval, n).speedup for n in counts}
        achieved = None if result["resumed"] else serial / result["seconds"]
        figures["Overlap of the intervals"] = plots.speedup(predicted, nodes, achieved)
        # We say overlap, not speed-up: jobs slow each other down, and no serial run was timed.
        yield f"<p>With {nodes} at once, the predicted overlap is {predicted[nodes]:.2f}. "
        if achieved:
            yield (
                f"The achieved one is {achieved:.2f}: the simulation took {result['seconds']:.1f} "
                f"s, and its intervals add up to {serial:.1f} s.</p>"
            )
        else:
            yield "The simulation was resumed, so none was measured.</p>"
    yield _figures(figures)


def _intervals(result: Result) -> Iterator[str]:
    yield "<h2>Intervals</h2>"
    # Failed intervals come first, since a long table is cut off.
    intervals = sorted(result["intervals"], key=lambda interval: interval["end"] != "failed")
    yield _table(
        ["From", "To", "End", "Instructions", "Seconds", "Attempts", "Remark"],
        (
            (
                *(i["from"], i["to"], i["end"], i["instructions"]),
                *(i.get("seconds", ""), len(i["attempts"]), summary.remark(i)),
            )
            for i in intervals
        ),
    )


def _simulation(result: Result) -> Iterator[str]:
    yield f"<p>{escape(summary.ends(result))}</p>"
    for role, text in ("alert", summary.failure(result)), ("note", summary.caveat(result)):
        if text:
            yield f"<p role={role}>{escape(text)}</p>"
    yield from _measures(result)
    yield from _jobs(result)
    yield "<h2>Recording</h2>"
    try:
        yield from list(_recording(result["store"]))
    except LabError as error:
        yield f"<p role=note>The store cannot be shown. {escape(str(error))}</p>"
    yield from _intervals(result)


def page(where: str) -> str:
    result = measured.read_result(where)
    name = store.shown(result["store"] if result else where)
    title = escape(f"{'Simulation' if result else 'Checkpoints'} of {name}")
    try:
        body = "\n".join(_simulation(result) if result else _recording(where))
    except (KeyError, TypeError, IndexError) as error:
        raise LabError(f"'{where}' has a result.json that is not as written: {error!r}") from error
    return (
        "<!doctype html>\n<html lang=en><meta charset=utf-8>"
        '<meta name=viewport content="width=device-width, initial-scale=1">'
        f'<link rel=icon href="data:,"><title>{title}</title><style>{_STYLE}</style>\n'
        f"<h1>{title}</h1>\n{body}\n</html>\n"
    )
