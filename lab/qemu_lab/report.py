# SPDX-License-Identifier: GPL-2.0-or-later
"""One self-contained page about a store or a simulation."""

import math
import re
import shlex
import statistics
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any
from urllib.parse import quote

from qemu_lab import measured, models, plots, store, summary
from qemu_lab.errors import LabError
from qemu_lab.results import Result

_ROWS_MAX = 1000
_METRIC_PLOTS_MAX = 24
_KERNEL = "kernel-instructions"
_RATE = "Per 1,000 instructions"
_SETTINGS = {
    "program": "Program",
    "arch": "Architecture",
    "kernel": "Linux",
    "memory-mib": "Memory, MiB",
    "vcpus": "vCPUs",
    "from": "From",
    "to": "To",
    "background": "Left out",
    "machine": "Machine",
    "cpu": "CPU",
    "native": "Recorded natively",
    "plugins": "Plugins",
    "caches": "Caches",
    "exec": "Simulator",
    "only": "Counted",
    "slice": "Instructions in a slice",
    "warmup": "--warmup",
    "mips": "--mips",
    "version": "qemu-lab",
}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; } h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd; }
.plots { display: grid; gap: 1rem 2rem;
         grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)); }
figure { margin: 0; position: relative; } figcaption { font-weight: 600; margin-right: 6rem; }
figure > a { position: absolute; top: .2rem; right: 0; font-size: .85rem; }
svg { width: 100%; height: auto; }
.table { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; overflow-wrap: normal; }
th, td { padding: .2rem 1.5rem .2rem 0; text-align: left; vertical-align: top;
         border-bottom: 1px solid #eee; white-space: pre-wrap; }
.number { text-align: right; font-variant-numeric: tabular-nums; }
[role=alert], [role=note] { padding: .6rem 1rem; border-left: .3rem solid; }
[role=alert] { background: #fdecea; border-color: #d55e00; }
[role=note] { background: #fff6e0; border-color: #e69f00; }
"""


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or bool(re.fullmatch(r"[\d.e+-]+%", str(value)))


def _table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    def cell(tag: str, value: object, number: bool) -> str:
        text = summary.number(value) if isinstance(value, int | float) else str(value)
        return f"<{tag}{' class=number' if number else ''}>{escape(text)}</{tag}>"

    body = [list(row) for row in rows]
    numbers = [any(_is_number(row[i]) for row in body) for i in range(len(header))]
    lines = [
        "<tr>" + "".join(cell(tag, *pair) for pair in zip(row, numbers, strict=True)) + "</tr>"
        for tag, row in [("th", list[object](header)), *(("td", row) for row in body[:_ROWS_MAX])]
    ]
    more = f"<p>{len(body) - _ROWS_MAX} more rows are left out.</p>" if body[_ROWS_MAX:] else ""
    return f"<div class=table><table>{''.join(lines)}</table></div>{more}"


def _figure(title: str, svg: str) -> str:
    name = re.sub(r"[^\w.=+-]+", "-", title).strip("-.").lower() or "figure"
    data = "data:image/svg+xml," + quote(svg, safe=" =:/;,()")
    link = f'<a download="{escape(name)}.svg" href="{data}">Save as SVG</a>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{link}{svg}</figure>"


def _figures(figures: dict[str, str]) -> str:
    return f"<div class=plots>{''.join(_figure(*figure) for figure in figures.items())}</div>"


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


def _plots(result: Result) -> dict[str, str]:
    intervals, whole = result["intervals"], result["instructions"]
    names = list(result["metrics"])[:_METRIC_PLOTS_MAX]
    series = {name: [interval["metrics"].get(name, 0) for interval in intervals] for name in names}
    if not whole:
        return {name: plots.over_checkpoints(intervals, values) for name, values in series.items()}
    position = 0
    for interval in intervals:
        # The results of an earlier release lack it.
        position = interval.setdefault("first-instruction", position) + interval["instructions"]
    totals = dict(result["metrics"])
    if result.get(_KERNEL) and result[_KERNEL] != whole and _KERNEL not in series:
        series[_KERNEL] = [interval.get(_KERNEL, 0) for interval in intervals]
        totals[_KERNEL] = result[_KERNEL]
    figures = {}
    for name, values in series.items():
        pairs = zip(values, intervals, strict=True)
        rates = [1e3 * value / (interval["instructions"] or math.inf) for value, interval in pairs]
        mean = 1e3 * totals[name] / whole
        figures[name] = plots.over_instructions(intervals, rates, _RATE, whole, mean)
    if summary.is_weighted(result):
        shares = [100 * interval["weight"] for interval in intervals]
        figures["Weights"] = plots.over_instructions(intervals, shares, "% of the run", whole, None)
    return figures


def _measures(result: Result) -> Iterator[str]:
    yield "<h2>Results</h2>"
    yield _table(*summary.totals(result))
    yield _figures(_plots(result))
    header, rows = summary.programs(result, metrics=True)
    if rows:
        yield "<h2>Address spaces</h2>"
        yield _table(header, rows)


def _settings(result: Result) -> Iterator[str]:
    def text(name: str, value: object) -> str:
        if isinstance(value, list):
            return shlex.join(value) if name == "program" else "\n".join(value)
        if isinstance(value, bool):
            return "yes" if value else "no"
        return summary.number(value) if isinstance(value, int) else str(value)

    if settings := result.get("settings"):
        rows = [(_SETTINGS.get(name, name), text(name, value)) for name, value in settings.items()]
        rows += [("Warm-up", warm_up)] if (warm_up := summary.warm_up(result)) else []
        yield "<h2>Settings</h2>"
        yield _table(["Setting", "Value"], rows)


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
    yield f"<h2>{summary.noun(result).capitalize()}s</h2>"
    # Failed intervals come first, since a long table is cut off.
    intervals = sorted(result["intervals"], key=lambda interval: interval["end"] != "failed")
    header = ["Slice", "First instruction", "Instructions", "Weight", "Warm-up", "From", "To"]
    header += ["End", "Seconds", "Attempts", "Remark"]
    rows = [
        [
            *(i.get("slice", ""), i.get("first-instruction", ""), i["instructions"]),
            f"{100 * i['weight']:.3g}%" if "weight" in i else "",
            *(i.get("warm-up") or "", i["from"], i["to"], i["end"], i.get("seconds", "")),
            *(len(i["attempts"]) or "", summary.remark(i)),
        ]
        for i in intervals
    ]
    yield _table(*summary.without_empty_columns(header, rows))


def _simulation(result: Result) -> Iterator[str]:
    yield f"<p>{escape(summary.ends(result))}</p>"
    if failure := summary.failure(result):
        yield f"<p role=alert>{escape(failure)}</p>"
    yield from (f"<p role=note>{escape(text)}</p>" for text in summary.caveats(result))
    yield from _measures(result)
    yield from _settings(result)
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
    if result and (program := result.get("settings", {}).get("program")):
        name = shlex.join(program)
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
