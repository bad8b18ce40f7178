# SPDX-License-Identifier: GPL-2.0-or-later
"""How long to warm plugins up before each part of the run.

The cache plugin needs none where a part follows another, since its state is carried over when the
results are merged.  Elsewhere it tells how many of its misses a longer warm-up could still turn
into hits, and those parts are simulated again until that is a small share of all.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from qemu_lab.counts import SPACES, Counts
from qemu_lab.job import Outcome
from qemu_lab.plugins import OURS, Plugin
from qemu_lab.task import Part, Plan, Route, Task

TOLERANCE = 0.02
STATE = "cache.state"
_LONGER = 3
# For a sample, a kind of misses counts as at least this many for each instruction.  To settle the
# last few of a rare kind would take warm-ups as long as the run.
_RARE = 0.0005


@dataclass
class Chain:
    """Parts that follow one another.  Only those of the first job can get a longer warm-up."""

    first: list[Outcome]
    doubtful: Counter[str] = field(default_factory=Counter)  # misses, scaled as the totals are


def _subtract(outcome: Outcome, metric: str, vcpu: int, space: str, count: int) -> None:
    shares = [share for share in outcome["vcpus"] if share["index"] == vcpu]
    shares += [share for share in outcome[SPACES] if share["id"] == space]
    for share in outcome, *shares:
        share["metrics"][metric] -= count


def carry_over(
    parts: list[Part], outcomes: list[Outcome], factors: list[float], folders: list[Path], far: bool
) -> list[Chain]:
    """Takes the misses of cold starts out of `outcomes`.

    With `far`, what the caches held before a gap is the best guess at what they hold after it.
    """
    chains: list[Chain] = []
    if not any((folder / STATE).exists() for folder in folders):
        return chains
    from qemu_lab import caches  # numpy is slow to load

    places = {part.key: at for at, part in enumerate(parts)}
    known, guessed, last = caches.Caches(), caches.Caches(), -1
    for end, folder in enumerate(folders):
        if not (folder / STATE).exists():
            continue
        # One file is of all the slices between which the plugin kept its caches.
        group = [places[key] for key in outcomes[end].get("state-of", [parts[end].key])]
        follows = last >= 0 and _adjoins(parts[last], parts[group[0]])
        if not follows:
            known = caches.Caches()
            chains.append(Chain([outcomes[at] for at in group]))
        last = end
        false, doubtful = known.go_through(folder / STATE, follows)
        # A serial run has empty caches at the recording's start too.
        whole = chains[-1].first[0].get("warm-up-is-whole")
        if far:
            guess = guessed.go_through(folder / STATE, follows)[0]
            for account, count in () if whole else doubtful.items():
                false[account] += min(max(guess[account] - false[account], 0), count)
        for account, count in false.items():
            outcome = outcomes[group[account.part]]
            _subtract(outcome, account.metric, account.vcpu, account.space, count)
        for account, count in () if whole else doubtful.items():
            chains[-1].doubtful[account.metric] += round(count * factors[group[account.part]])
    return chains


def _adjoins(before: Part, after: Part) -> bool:
    return after.key == (before.interval.end if before.length is None else before.key + 1)


def doubt(chains: list[Chain], total: Counts) -> float:
    """The most by which any kind of misses can differ from those of a serial run."""
    doubtful = sum((chain.doubtful for chain in chains), Counter[str]())
    least = _RARE * total["instructions"] if chains and "weight" in chains[0].first[0] else 1
    shares = (n / max(total["metrics"][metric] - n, least) for metric, n in doubtful.items())
    return max(shares, default=0)


class Warming:
    """`earlier` is the user's --warmup, which is taken as it is."""

    def __init__(self, plan: Plan, plugins: list[Plugin], earlier: int | None) -> None:
        self._plan = plan
        self._plugins = plugins
        self._earlier = earlier
        self._longer: dict[int, int] = {}  # instructions, by the part's key
        self._warming: set[str] = set()
        self.cold: list[str] = []  # other people's plugins that may have state, and see no warm-up

    def learn(self, warms: list[bool]) -> None:
        """QEMU has told which of the plugins can be warmed up.  The user's may follow."""
        pairs = list(zip(self._plugins, warms, strict=False))
        self._warming = {plugin.name for plugin, can in pairs if can}
        self.cold = [plugin.name for plugin, can in pairs if not can and plugin.name not in OURS]

    def route(self, task: Task) -> Route:
        if self._earlier is not None:
            return self._plan.route(task, {}, self._earlier)
        lengths = {part.key: self._plan.warm_up for part in task.parts if self._warming}
        if task.follows and self._warming == {"cache"}:
            del lengths[task.parts[0].key]
        # Within a job, the plugins keep their state from one slice to the next.
        for before, part in pairwise(task.parts):
            if _adjoins(before, part):
                lengths.pop(part.key, None)
        return self._plan.route(task, lengths | self._longer, 0)

    def again(self, tasks: list[Task], chains: list[Chain], total: Counts) -> list[Task]:
        """The tasks that need a longer warm-up, which they then get."""
        if self._earlier is not None:
            return []
        chains = sorted(chains, key=lambda chain: doubt([chain], total))
        keys = set()
        while doubt(chains, total) > TOLERANCE:
            first = chains.pop().first
            key = key_of(first[0])
            tried = max(self._longer.get(key, self._plan.warm_up), first[0].get("warm-up", 0))
            self._longer[key] = _LONGER * tried
            keys |= set(map(key_of, first))
        chosen = [(task, tuple(p for p in task.parts if p.key in keys)) for task in tasks]
        return [replace(task, parts=parts, follows=False) for task, parts in chosen if parts]


def key_of(outcome: Outcome) -> int:
    key: int = outcome["slice" if "slice" in outcome else "from"]
    return key
