# SPDX-License-Identifier: GPL-2.0-or-later
"""A simulation's results as CSV."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qemu_lab.counts import SPACES
from qemu_lab.files import private

RESULTS, ADDRESS_SPACES, TRACES = "results.csv", "address-spaces.csv", "traces.csv"
ALL = RESULTS, ADDRESS_SPACES, TRACES

_INTERVAL = "slice", "from", "to", "first-instruction", "instructions", "weight", "warm-up", "end"
_SPACE = "id", "name", "instructions", "left-out"
_MODES = "user-instructions", "kernel-instructions"


def _cell(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if formula else value


def _write(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    with open(path, "w", encoding="utf-8", errors="replace", newline="", opener=private) as file:
        csv.writer(file).writerows(map(_cell, row) for row in [header, *rows])


def _write_figures(
    path: Path, columns: list[str], metrics: list[str], entries: list[dict[str, Any]]
) -> None:
    rows = (
        [*map(entry.get, columns), *(entry["metrics"].get(name, 0) for name in metrics)]
        if entry.get("end") != "failed"
        else [None if name == "instructions" else entry.get(name) for name in columns]
        + [None] * len(metrics)
        for entry in entries
    )
    _write(path, [*columns, *metrics], rows)


def write(folder: Path, result: dict[str, Any], traces: list[tuple[Path, dict[str, Any]]]) -> None:
    """`traces` are the files that have not been joined, each with its interval."""
    intervals, spaces = result["intervals"], result[SPACES]
    columns = [name for name in _INTERVAL if any(name in interval for interval in intervals)]
    _write_figures(folder / RESULTS, columns, list(result["metrics"]), intervals)
    if spaces:
        metrics = {
            name: None for space in spaces for name in space["metrics"] if name not in _MODES
        }
        _write_figures(folder / ADDRESS_SPACES, [*_SPACE, *_MODES], list(metrics), spaces)
    if traces:
        whole = result["instructions"] or 1
        rows = (
            [
                path.relative_to(folder).as_posix(),
                *(interval["first-instruction"], interval["instructions"]),
                interval.get("weight", interval["instructions"] / whole),
            ]
            for path, interval in traces
        )
        _write(folder / TRACES, ["file", "first-instruction", "instructions", "weight"], rows)
