# SPDX-License-Identifier: GPL-2.0-or-later
"""From the results of the intervals to those of the whole run."""

from collections import Counter
from copy import deepcopy
from typing import Any

from qemu_lab import counts, simpoint, tables, traces, warming
from qemu_lab.files import write_json
from qemu_lab.results import BLOCKS, PROFILE, RESULT, VECTORS, Result, Results
from qemu_lab.task import Part

# A level's misses, and what its accesses are the sum of
_ACCESSES = {
    "l1i-misses": ["instructions"],
    "l1d-misses": ["l1d-accesses"],
    "l2-misses": ["l1i-misses", "l1d-misses"],
    "l3-misses": ["l2-misses"],
}


def rates(instructions: int, metrics: dict[str, float]) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for name, value in metrics.items() if instructions else []:
        found[name] = {"per-1000-instructions": 1e3 * value / instructions}
        geometry, dot, level = name.rpartition(".")
        known = {**metrics, f"{geometry}{dot}instructions": instructions}
        if accesses := sum(known.get(geometry + dot + n, 0) for n in _ACCESSES.get(level, [])):
            found[name]["miss-ratio"] = value / accesses
    return found


class Merge:
    """Parts that have weights stand for `whole` instructions.

    With `guess`, the caches of those are also carried across the gaps between them.
    """

    def __init__(self, results: Results, parts: list[Part], whole: int, guess: bool) -> None:
        self._results = results
        self._parts = parts
        self._intervals = [deepcopy(results.outcomes[part.key]) for part in parts]
        self._weighted = parts[0].weight is not None
        position = 0
        for part, outcome in zip(parts, self._intervals, strict=True):
            position = position if part.position is None else part.position
            outcome["first-instruction"] = position
            position += outcome["instructions"]
            if self._weighted:
                outcome["weight"] = part.weight
        self._done = [outcome for outcome in self._intervals if outcome["end"] != "failed"]
        self.complete = len(self._done) == len(parts)
        done = [part for part in parts if results.outcomes[part.key]["end"] != "failed"]
        factors: list[float] = [1] * len(done)
        if self._weighted:
            weights = [outcome["weight"] for outcome in self._done]
            lengths = [outcome["instructions"] for outcome in self._done]
            factors = simpoint.factors(weights, lengths, whole)
        folders = [results.folder_of(part.key) for part in done]
        self.chains = warming.carry_over(
            done, self._done, factors, folders, guess and self._weighted
        )
        self.total = counts.total(self._done, factors)

    def _warm_up(self, cold: list[str]) -> dict[str, object]:
        warm_up: dict[str, object] = {
            "instructions": sum(outcome.get("warm-up", 0) for outcome in self._done),
            "cannot-be-warmed": cold,
        }
        if self.chains:
            warm_up["carried-over"] = len(self._done) - len(self.chains)
            warm_up["doubt"] = warming.doubt(self.chains, self.total)
        return warm_up

    def write(self, facts: dict[str, object], vectors: dict[str, Any], cold: list[str]) -> Result:
        """`vectors` goes into their index.  The plugins in `cold` have begun anew in each job."""
        out = self._results.folder
        # RESULT tells readers that the merged files are whole, so remove it while they are not.
        self._results.remove(RESULT, *tables.ALL)
        folders = [self._results.folder_of(part.key) for part in self._parts if self.complete]
        apart = self._weighted or self._parts[0].length is not None
        traces.join(out, [] if apart else folders)
        # A run of SimPoint's choice must not replace the vectors that the choice was made from.
        if not self._weighted:
            self._results.remove(*PROFILE)
            if folders and (folders[0] / "bbv.counts").exists():
                from qemu_lab import bbv  # numpy is slow to load

                bbv.merge(
                    [folder / "bbv.counts" for folder in folders], out / VECTORS, out / BLOCKS
                )
                simpoint.describe_vectors(out, vectors, self._intervals)
        result = {
            **self.total,
            "rates": rates(self.total["instructions"], self.total["metrics"]),
            "complete": self.complete,
            "ends": dict(Counter(outcome["end"] for outcome in self._intervals)),
            "simulated": sum(o.get("simulated") or o["instructions"] for o in self._done),
            "warm-up": self._warm_up(cold),
            **facts,
            "intervals": self._intervals,
        }
        pairs = zip(folders, self._intervals, strict=False)
        loose = [(path, i) for folder, i in pairs for path in sorted(folder.glob(traces.PATTERN))]
        tables.write(out, result, loose)
        write_json(out / RESULT, result)
        return result
