# SPDX-License-Identifier: GPL-2.0-or-later
"""The models' inputs, from a store or from a simulation's results."""

import statistics
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

from qemu_lab import store
from qemu_lab.errors import LabError
from qemu_lab.files import read_json
from qemu_lab.results import LOCK, RESULT

# Keys are the fields of models.Run, and "interval" and "nodes".
Inputs = dict[str, Any]


def read_result(where: str) -> dict[str, Any] | None:
    """None if `where` is no simulation's folder."""
    if store.is_url(where) or not (Path(where) / LOCK).exists():
        return None
    if not (Path(where) / RESULT).exists():
        raise LabError(f"The simulation in '{where}' has not ended; run its command again")
    result: dict[str, Any] = read_json(Path(where) / RESULT)
    return result


def of_intervals(intervals: Iterable[dict[str, Any]]) -> Inputs:
    done = [outcome for outcome in intervals if outcome["end"] != "failed"]
    runtime = sum(outcome.get("recording-ns", outcome["guest-ns"]) for outcome in done) / 1e9
    if not runtime:
        return {}
    simulating = sum(outcome["seconds"] for outcome in done)
    # Searches and warm-ups are the price of splitting the run, as is starting QEMU.
    attempts = [a for outcome in done for a in outcome["attempts"] if a["end"] != "failed"]
    spent = sum(attempt["ended"] - attempt["started"] for attempt in attempts)
    return {
        "runtime": runtime,
        "interval": runtime / len(done),
        "sim_slowdown": simulating / runtime,
        "init": max(spent - simulating, 0) / len(done),
    }


def most_at_once(intervals: Iterable[dict[str, Any]]) -> int:
    attempts = [a for outcome in intervals for a in outcome["attempts"] if "running" in a]
    edges = sorted([(a["started"], 1) for a in attempts] + [(a["ended"], -1) for a in attempts])
    return max(accumulate(step for _, step in edges), default=0)


def of_result(result: dict[str, Any]) -> Inputs:
    nodes = result["jobs"] or most_at_once(result["intervals"]) or 1
    return {**of_intervals(result["intervals"]), "pause": result["pause-us"] / 1e6, "nodes": nodes}


def of_store(where: str) -> Inputs:
    known = store.checkpoints(where)
    ancestors = store.ancestry(known, known[max(known)]) if known else []
    runtime = store.recording_ns(ancestors) / 1e9 if ancestors else 0
    if not runtime:
        raise LabError(f"'{store.shown(where)}' has no interval to measure")
    return {
        "runtime": runtime,
        "interval": runtime / (len(ancestors) - 1),
        "pause": statistics.mean(checkpoint.pause_us for checkpoint in ancestors[1:]) / 1e6,
    }


def of(where: str) -> Inputs:
    result = read_result(where)
    return of_result(result) if result else of_store(where)
