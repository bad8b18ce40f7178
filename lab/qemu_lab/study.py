# SPDX-License-Identifier: GPL-2.0-or-later
"""The passes over a recording that come before the simulation that the user has asked for.

Each is a simulation too, with a folder in the user's, so it is parallel and can be resumed.
"""

from contextlib import closing
from dataclasses import dataclass, replace

from qemu_lab import progress, summary, tables
from qemu_lab.counts import RENEWED, SPACES
from qemu_lab.errors import LabError, UsageError
from qemu_lab.follow import Follower, Source
from qemu_lab.intervals import Choice, around
from qemu_lab.plugins import Plugin
from qemu_lab.results import BACKGROUND, COUNTS, FORKS, RESULT, SAMPLE, Result, Results
from qemu_lab.selection import CLEARED, EXITED, STARTED, Selection
from qemu_lab.simpoint import check_weights
from qemu_lab.simulate import Simulation
from qemu_lab.slices import Slices, require_exact
from qemu_lab.task import Plan

_PROFILERS = [Plugin("bbv", "rough=1"), Plugin("reuse", "")]
_INIT = "init"
_UNMARKED = (
    "No marked program ran between these checkpoints, so --only program counts nothing; in the "
    "guest, start it with 'qemu-cp-guest mark PROGRAM'"
)


@dataclass(frozen=True)
class Study:
    simulation: Simulation
    choice: Choice
    slice: int | None = None
    sample: bool = False
    clusters: int | None = None

    def run(self, source: Source, results: Results) -> Result:
        about = {**self.simulation.about, "from": self.choice.first, "to": self.choice.last}
        study = replace(self, simulation=replace(self.simulation, about=about))
        if program := self.simulation.setup.selection.program:
            if not isinstance(source, Follower):
                source.update()
            study = replace(self, simulation=study._without_background(source, results))
        plan = study._chosen_slices(source)
        if not plan and (self.slice or self.sample):
            plan = study._slices(source, results)
        result = study.simulation.run(plan or self.choice, source, results)
        if program and result["complete"] and not result["instructions"]:
            results.remove(RESULT, *tables.ALL)
            raise LabError(_UNMARKED)
        return result

    def _pass(self, simulation: Simulation, plan: Plan, source: Source, folder: Results) -> Result:
        with closing(folder):
            result = replace(simulation, warmup=0).run(plan, source, folder)
        if not result["complete"]:
            raise LabError("\n".join(summary.errors(result)))
        return result

    def _with(self, title: str, plugins: list[Plugin], selection: Selection) -> Simulation:
        setup = replace(self.simulation.setup, plugins=plugins, selection=selection)
        return replace(self.simulation, setup=setup, title=title)

    def _without_background(self, source: Source, results: Results) -> Simulation:
        """Leaves out the processes that outlived the program of qemu-lab measure.

        Its guest ends them between two labels, so there each of them runs at least once.
        """
        setup = self.simulation.setup
        if not {EXITED, CLEARED} <= {checkpoint.label for checkpoint in source.known.values()}:
            return self.simulation
        search = self._with("Finding background processes", [], Selection())
        result = self._pass(search, Choice(EXITED, CLEARED), source, results.inner(BACKGROUND))
        left = [space for space in result[SPACES] if space["name"] not in (None, _INIT)]
        without = self._since_their_start([space["id"] for space in left], source, results)
        selection = replace(setup.selection, without=without)
        about = {**self.simulation.about, "background": sorted({space["name"] for space in left})}
        return replace(self.simulation, setup=replace(setup, selection=selection), about=about)

    def _since_their_start(
        self, ids: list[str], source: Source, results: Results
    ) -> list[dict[str, object]]:
        """Before it, a process's id may have been that of relatives, and those count."""
        watched = Selection(without=[{"id": id} for id in ids])
        search = self._with("Finding when they began", [], watched)
        result = self._pass(search, Choice(STARTED, EXITED), source, results.inner(FORKS))
        return [{"id": id, "since-ns": result.get(RENEWED, {}).get(id, 0)} for id in ids]

    def _chosen_slices(self, source: Source) -> Slices | None:
        """If SimPoint's choice is of slices."""
        if not self.choice.weights:
            return None
        source.update()
        vectors = self.choice.chosen_vectors(source.known)
        if self.slice and not (vectors and vectors.size == self.slice):
            raise UsageError("SimPoint's vectors are not of such slices; leave out --slice")
        if not vectors or not vectors.size:
            return None
        if self.simulation.setup.command:
            raise UsageError("SimPoint's choice is of slices, which --exec cannot run")
        check_weights(self.choice.weights, vectors)
        track, alone = around(source.known, vectors.spans), not self.simulation.setup.reports
        return Slices(track, vectors.counts, vectors.size, alone, self.choice.weights)

    def _counts(self, source: Source, results: Results) -> list[int]:
        """The selected instructions of each chosen interval."""
        selection = self.simulation.setup.selection
        if not isinstance(source, Follower):
            source.update()
            chosen = [task.interval for task in self.choice.tasks(source.known)]
            require_exact(chosen)
            recorded = [i.instructions for i in chosen if i.instructions is not None]
            if chosen and len(recorded) == len(chosen) and not selection.text:
                return recorded
        count = self._with("Counting instructions", [], selection)
        result = self._pass(count, self.choice, source, results.inner(COUNTS))
        return [interval["instructions"] for interval in result["intervals"]]

    def _slices(self, source: Source, results: Results) -> Slices:
        setup = self.simulation.setup
        counts = self._counts(source, results)
        if setup.selection.program and not any(counts):
            raise LabError(_UNMARKED)
        tasks = self.choice.tasks(source.known)
        require_exact([task.interval for task in tasks])
        if not self.sample:
            assert self.slice
            return Slices(tasks[0].track, counts, self.slice, not setup.reports)
        from qemu_lab import sampling  # scikit-learn is slow to load

        size = self.slice or sampling.slice_size(sum(counts))
        cached = any(plugin.name == "cache" for plugin in setup.plugins)
        if cached and sampling.is_short(sum(counts)) and not (self.slice or self.clusters):
            progress.say("The run is too short to gain by a sample, so all of it is simulated.")
            return Slices(tasks[0].track, counts, 10 * size, not setup.reports)
        profile = self._with("Profiling", _PROFILERS, setup.selection)
        every = Slices(tasks[0].track, counts, size, not profile.setup.reports)
        slices = self._pass(profile, every, source, results.inner(SAMPLE))["intervals"]
        weights, warm_up = sampling.choose(results.folder / SAMPLE, slices, self.clusters)
        return Slices(every.track, counts, size, not setup.reports, weights, warm_up)
