# SPDX-License-Identifier: GPL-2.0-or-later
"""A simulation's result in words, for the terminal and the report."""

from collections.abc import Iterator
from typing import Any

from qemu_lab.rate import MISSED, UNTRIED
from qemu_lab.results import Result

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


def number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1e3 else f"{value:.3g}"


def ends(result: Result) -> str:
    count = len(result["intervals"])
    kinds = ", ".join(f"{n} {end}" for end, n in sorted(result["ends"].items()))
    sample = " The totals are SimPoint's estimates of the whole run."
    weighted = "weight" in result["intervals"][0]
    return f"{count} interval{'s' * (count != 1)}: {kinds}.{sample if weighted else ''}"


def totals(result: Result) -> tuple[list[str], list[list[Any]]]:
    """The names of the vCPUs, if there are several; and rows of a measure, its total and theirs."""
    vcpus = result.get("vcpus", [])
    vcpus = vcpus if len(vcpus) > 1 else []
    rows = [["instructions", result["instructions"], *(vcpu["instructions"] for vcpu in vcpus)]]
    for name, total in result["metrics"].items():
        rows.append([name, total, *(vcpu["metrics"].get(name, "") for vcpu in vcpus)])
    return [f"vCPU {vcpu['index']}" for vcpu in vcpus], rows


def table(result: Result) -> Iterator[str]:
    vcpus, rows = totals(result)
    cells = [["", "total", *vcpus]] if vcpus else []
    cells += [[cell if isinstance(cell, str) else number(cell) for cell in row] for row in rows]
    width = max(len(name) for name, *_ in cells)
    for name, *values in cells:
        yield f"  {name:{width}}" + "".join(f"  {value:>17}" for value in values)


def errors(result: Result) -> Iterator[str]:
    """One line for all the intervals that have failed in the same way."""
    starts: dict[str, list[str]] = {}
    for interval in result["intervals"]:
        if interval["end"] == "failed":
            starts.setdefault(interval["error"], []).append(str(interval["from"]))
    for error, ids in starts.items():
        listed = ", ".join(ids[:_LISTED_MAX]) + (", ..." if len(ids) > _LISTED_MAX else "")
        yield f"Interval{'s' * (len(ids) > 1)} {listed} failed: {error}"


def failure(result: Result) -> str | None:
    if result["complete"]:
        return None
    guessable = any(i.get("error") in (MISSED, UNTRIED) for i in result["intervals"])
    return (
        f"{result['ends']['failed']} of {len(result['intervals'])} intervals failed. "
        "The totals leave them out, and no files were merged."
    ) + (_ADVICE if guessable else "")


def caveat(result: Result) -> str | None:
    budgets = [interval["budget"] for interval in result["intervals"] if "budget" in interval]
    if not budgets:
        return None
    sources = " or ".join(text for source, text in _BUDGETS.items() if source in budgets)
    return (
        f"{len(budgets)} of {len(result['intervals'])} intervals never met the next checkpoint's "
        f"state, so the totals are estimates. Their budget was from {sources}."
    )


def remark(interval: dict[str, Any]) -> str:
    if "budget" in interval:
        rate = f" ({number(interval['mips'])} MIPS)" if "mips" in interval else ""
        return f"Stopped because {interval['reason']}. Budget: {interval['budget']}{rate}."
    if interval.get("agreement", 1) < 1:
        return f"{interval['agreement']:.0%} of the compared pages agreed."
    return str(interval.get("error", ""))
