# SPDX-License-Identifier: GPL-2.0-or-later
"""The models behind qemu-lab plan; docs/qemu-lab.md has the formulas and their sources."""

import math
from dataclasses import dataclass

from qemu_lab.errors import UsageError


@dataclass(frozen=True)
class Run:
    """Times are in seconds."""

    runtime: float
    sim_slowdown: float
    init: float
    pause: float | None = None
    log_slowdown: float = 1
    cp_slowdown: float = 1


@dataclass(frozen=True)
class Plan:
    interval: float
    nodes: int  # that have work
    speedup: float
    seconds: float
    idle_nodes: int = 0


def _shortest_interval(run: Run, nodes: int) -> float:
    """The shortest at which that many nodes keep up with the recording."""
    spare = nodes * run.cp_slowdown - run.sim_slowdown / run.log_slowdown
    return run.init / spare if spare > 0 else math.inf


def _unlimited(run: Run, interval: float | None, shortest: float = 0) -> Plan:
    if run.pause is None:
        raise UsageError("With nodes to spare the pause matters; give --pause")
    best = run.log_slowdown * math.sqrt(run.runtime * run.pause / run.sim_slowdown)
    interval = interval or max(best, shortest)
    if not interval:
        raise UsageError("With no pause, no interval is too short; give --interval")
    job_seconds = run.init + run.sim_slowdown / run.log_slowdown * interval
    seconds = run.log_slowdown * run.runtime * (run.pause / interval + 1) + job_seconds
    nodes = math.ceil(job_seconds / (run.pause + interval) + 1)
    return Plan(interval, nodes, run.sim_slowdown * run.runtime / seconds, seconds)


def speedup(run: Run, interval: float | None = None, nodes: int | None = None) -> Plan:
    """The interval is optimised if it is left out."""
    if not nodes:
        return _unlimited(run, interval)
    if not (interval or run.init):
        raise UsageError("With no time to start a job, no interval is too short; give --interval")
    length = interval or (
        math.sqrt(run.cp_slowdown * run.log_slowdown * run.runtime * run.init)
        / (nodes * run.cp_slowdown)
    )
    if length >= (shortest := _shortest_interval(run, nodes)):
        plan = _unlimited(run, interval, shortest)
        used = min(plan.nodes, nodes)
        return Plan(plan.interval, used, plan.speedup, plan.seconds, nodes - used)
    work = run.runtime * (run.log_slowdown * run.init + run.sim_slowdown * length)
    seconds = nodes * run.cp_slowdown * length + work / (nodes * length)
    return Plan(length, nodes, run.sim_slowdown * run.runtime / seconds, seconds)


def error_chances(rate: float, interval_ms: float) -> tuple[float, float]:
    """The chances that the newest checkpoint, and the one before, already hold the error."""
    x = rate * interval_ms
    newest = -math.expm1(-x) / x if x else 1
    return newest, newest * math.exp(-x)


def interval_for_risk(rate: float, risk: float) -> float:
    """The shortest in milliseconds at which the older checkpoint's chance is at most `risk`."""
    low, high = 0.0, -math.log(risk) / rate
    for _ in range(100):
        middle = (low + high) / 2
        low, high = (low, middle) if error_chances(rate, middle)[1] <= risk else (middle, high)
    return high
