# SPDX-License-Identifier: GPL-2.0-or-later
"""The figures of a stretch of the run: in total, for each vCPU and for each address space."""

from collections.abc import Iterable
from typing import Any

Counts = dict[str, Any]

SPACES = "address-spaces"
# For some spaces that are left out, by id: the guest's time at which each last began or ended
RENEWED = "renewed"
_SUMMED = "instructions", "user-instructions", "kernel-instructions", "left-out"


def _latest(times: Iterable[tuple[str, int]]) -> Counts:
    latest = dict(sorted(times))
    return {RENEWED: latest} if latest else {}


def of_reached(reached: dict[str, Any]) -> Counts:
    """From the data of CP_REACHED.  Our instructions are the selected ones."""
    return {
        **_latest((space["id"], space["since-ns"]) for space in reached.get("renewed", [])),
        "instructions": reached["selected"],
        "user-instructions": sum(space["user"] for space in reached["spaces"]),
        "kernel-instructions": sum(space["kernel"] for space in reached["spaces"]),
        "left-out": reached["instructions"] - reached["selected"],
        "vcpus": [{"index": v["index"], "instructions": v["selected"]} for v in reached["vcpus"]],
        SPACES: [
            {
                "id": space["id"],
                "name": space.get("name"),
                "instructions": space["user"] + space["kernel"],
                "user-instructions": space["user"],
                "kernel-instructions": space["kernel"],
                "left-out": space["left-out"],
            }
            for space in reached["spaces"]
        ],
    }


def add(parts: list[tuple[float, Counts]]) -> Counts:
    """The sum of the parts' own figures, each times its factor."""
    sums: Counts = {}
    metrics: dict[str, float] = {}
    for factor, part in parts:
        for name in _SUMMED:
            if name in part:
                sums[name] = sums.get(name, 0) + factor * part[name]
        for name, value in part.get("metrics", {}).items():
            metrics[name] = metrics.get(name, 0) + factor * value
    return {"instructions": 0, **{name: round(n) for name, n in sums.items()}, "metrics": metrics}


def _add_shares(parts: list[tuple[float, Counts]], kind: str, *naming: str) -> list[Counts]:
    """The first of `naming` tells one share from another."""
    shares: dict[Any, list[tuple[float, Counts]]] = {}
    for factor, part in parts:
        # Intervals that an earlier release has simulated lack them.
        if kind not in part:
            return []
        for share in part[kind]:
            shares.setdefault(share[naming[0]], []).append((factor, share))
    return [
        {**{name: same[0][1][name] for name in naming}, **add(same)}
        for _, same in sorted(shares.items())
    ]


def total(parts: Iterable[Counts], factors: list[float] | None = None) -> Counts:
    parts = list(parts)
    pairs = list(zip(factors or [1] * len(parts), parts, strict=True))
    vcpus, spaces = _add_shares(pairs, "vcpus", "index"), _add_shares(pairs, SPACES, "id", "name")
    renewed = _latest(pair for part in parts for pair in part.get(RENEWED, {}).items())
    return {**add(pairs), "vcpus": vcpus, SPACES: spaces, **renewed}
