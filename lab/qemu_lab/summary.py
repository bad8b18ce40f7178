# SPDX-License-Identifier: GPL-2.0-or-later
"""A simulation's result in words, for the terminal and the report."""

import math
from collections.abc import Iterator
from itertools import compress
from typing import Any

from qemu_lab import counts, tables
from qemu_lab.counts import SPACES
from qemu_lab.progress import printable
from qemu_lab.rate import MISSED, UNTRIED
from qemu_lab.results import Result
from qemu_lab.warming import TOLERANCE, key_of

_BUDGETS = {
    "counter": "the instruction count of the recording",
    "user": "the rate given as --mips",
    "matched": "the rate of the matched intervals",
    "assumed": "an assumed rate, since none matched; give the real one as --mips",
}
_ADVICE = (
    " For right totals, record with --exact. With --estimate, such intervals are run to a guessed"
    " length, and the totals can be off by half."
)
_LISTED_MAX = 10
_MODES = "user-instructions", "kernel-instructions"


def number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1e3 else f"{value:.3g}"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def is_weighted(result: Result) -> bool:
    return "weight" in result["intervals"][0]


def noun(result: Result) -> str:
    return "slice" if "slice" in result["intervals"][0] else "interval"


def ends(result: Result) -> str:
    kinds = ", ".join(f"{n} {end}" for end, n in sorted(result["ends"].items()))
    text = f"{_count(len(result['intervals']), noun(result))}: {kinds}."
    if is_weighted(result):
        text += " The totals are SimPoint's estimates of the whole run"
        if result["instructions"] and "simulated" in result:
            share = result["simulated"] / result["instructions"]
            text += f", from {share:.1%} of its instructions, with warm-ups and repeats"
        text += "."
    return text


def warm_up(result: Result) -> str | None:
    found = result.get("warm-up", {})
    sentences = []
    if found.get("instructions"):
        sentences.append(f"The warm-ups took {_count(found['instructions'], 'instruction')}.")
    if found.get("carried-over"):
        count = _count(found["carried-over"], noun(result))
        sentences.append(f"The caches were carried over into {count}.")
    if found.get("doubt"):
        doubt = math.ceil(1000 * found["doubt"]) / 1000
        beside = ", beside the error of sampling, which is unknown" * is_weighted(result)
        sentences.append(f"Cold starts can have changed the misses by {doubt:.1%} at most{beside}.")
    return " ".join(sentences) or None


def totals(result: Result) -> tuple[list[str], list[list[Any]]]:
    """A header, and for each measure its name, its total, its rates, and each vCPU's share."""
    vcpus = result.get("vcpus", [])
    vcpus = vcpus if len(vcpus) > 1 else []
    rows = [["instructions", result["instructions"], "", "", *(v["instructions"] for v in vcpus)]]
    modes = {name: result[name] for name in _MODES if name in result}
    for name, total in {**modes, **result["metrics"]}.items():
        rates = result.get("rates", {}).get(name, {})
        rate = 1e3 * total / result["instructions"] if result["instructions"] else ""
        ratio = f"{100 * rates['miss-ratio']:.3g}%" if "miss-ratio" in rates else ""
        rows.append([name, total, rate, ratio, *(vcpu["metrics"].get(name, "") for vcpu in vcpus)])
    total = "Estimate" if is_weighted(result) else "Total"
    header = ["Measure", total if result["complete"] else "Without the failed"]
    header += ["Per 1,000 instructions", "Miss ratio", *(f"vCPU {v['index']}" for v in vcpus)]
    return without_empty_columns(header, rows)


def without_empty_columns(
    header: list[str], rows: list[list[Any]]
) -> tuple[list[str], list[list[Any]]]:
    used = [any(row[at] != "" for row in rows) for at in range(len(header))]
    return list(compress(header, used)), [list(compress(row, used)) for row in rows]


def by_program(result: Result) -> list[dict[str, Any]]:
    """The address spaces, added up by their name, with the busiest first."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for space in result.get(SPACES, []):
        groups.setdefault(space["name"] or "(no program)", []).append(space)
    sums = [
        {"name": name, **counts.add([(1, space) for space in spaces])}
        for name, spaces in groups.items()
    ]
    return sorted(sums, key=lambda sum: -sum["instructions"] - sum.get("left-out", 0))


def programs(result: Result, metrics: bool) -> tuple[list[str], list[list[Any]]]:
    names = [name for name in result["metrics"] if metrics and name not in _MODES]
    rows = [
        [printable(each["name"]), *(each.get(name, 0) for name in _MODES)]
        + [each.get("left-out", 0) if result.get("left-out") else ""]
        + [each["metrics"].get(name, "") for name in names]
        for each in by_program(result)
    ]
    header = ["Program", "User instructions", "Kernel instructions", "Left out"]
    return without_empty_columns([*header, *names], rows)


def _table(header: list[str], rows: list[list[Any]]) -> Iterator[str]:
    cells = [[cell if isinstance(cell, str) else number(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(header, *cells, strict=True))
    for name, *values in header, *cells:
        right = "".join(f"  {value:>{width}}" for value, width in zip(values, widths, strict=True))
        yield f"  {name:{first}}{right}".rstrip()


def lines(result: Result) -> Iterator[str]:
    """For the terminal."""
    yield ends(result)
    yield from filter(None, [warm_up(result)])
    yield from _table(*totals(result))
    header, rows = programs(result, metrics=False)
    if len(rows) > 1:
        yield ""
        yield from _table(header, rows[:_LISTED_MAX])
        if rows[_LISTED_MAX:]:
            yield f"  ... and {len(rows) - _LISTED_MAX} more, in {tables.ADDRESS_SPACES}"


def errors(result: Result) -> Iterator[str]:
    """One line for all the intervals that have failed in the same way."""
    starts: dict[str, list[str]] = {}
    for interval in result["intervals"]:
        if interval["end"] == "failed":
            starts.setdefault(interval["error"], []).append(str(key_of(interval)))
    for error, ids in starts.items():
        listed = ", ".join(ids[:_LISTED_MAX]) + (", ..." if len(ids) > _LISTED_MAX else "")
        yield f"{noun(result).capitalize()}{'s' * (len(ids) > 1)} {listed} failed: {error}"


def failure(result: Result) -> str | None:
    if result["complete"]:
        return None
    guessable = any(i.get("error") in (MISSED, UNTRIED) for i in result["intervals"])
    return (
        f"{result['ends']['failed']} of {len(result['intervals'])} {noun(result)}s failed. "
        "The totals leave them out, and no files were merged."
    ) + (_ADVICE if guessable else "")


def caveats(result: Result) -> Iterator[str]:
    if budgets := [interval["budget"] for interval in result["intervals"] if "budget" in interval]:
        sources = " or ".join(text for source, text in _BUDGETS.items() if source in budgets)
        yield (
            f"{len(budgets)} of {len(result['intervals'])} intervals never met the next "
            f"checkpoint's state, so the totals are estimates. Their budget was from {sources}."
        )
    warm_up = result.get("warm-up", {})
    for name in warm_up.get("cannot-be-warmed", []):
        yield (
            f"Plugin '{name}' cannot be warmed up, since it has no begin() of cp-plugin.h. If it "
            f"has state, such as a cache, that was cold at the start of each {noun(result)}."
        )
    if result["complete"] and warm_up.get("doubt", 0) > TOLERANCE:
        yield "The warm-ups may have been too short; without --warmup they are as long as needed."
    if names := result.get("settings", {}).get("background"):
        yield (
            "Left out, since they were still running when the program ended: "
            f"{', '.join(map(printable, names))}. To count them too, give --only all."
        )


def remark(interval: dict[str, Any]) -> str:
    if "budget" in interval:
        rate = f" ({number(interval['mips'])} MIPS)" if "mips" in interval else ""
        return f"Stopped because {interval['reason']}. Budget: {interval['budget']}{rate}."
    if interval.get("agreement", 1) < 1:
        return f"{interval['agreement']:.0%} of the compared pages agreed."
    return str(interval.get("error", ""))
