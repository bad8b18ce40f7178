# SPDX-License-Identifier: GPL-2.0-or-later
"""record --exact --native: ordinary and awkward programs compute right, and replay exactly."""

import functools
import shutil

import pytest

from rig import exact, lab, tool
from rig.linux import GuestError
from rig.oracle import needs_kvm, take
from rig.workloads import WORKLOADS, InGuest, expected, runnable

pytestmark = needs_kvm

SMALL_RAM = 144
# The hardware, the milliseconds between checkpoints, and the work
MACHINES = {
    "qemu64": ({"ram": 256}, 400, runnable(avx=False)),
    "max-smp": ({"ram": 256, "cpus": 2, "cpu": "max"}, 400, runnable(avx=True)),
    "small": ({"ram": SMALL_RAM}, 1000, [WORKLOADS["reclaim"].sized(SMALL_RAM)]),
}


class Recording:
    """One boot, in which each vCPU has a workload at a time, and its parallel simulation."""

    def __init__(self, folder, hardware, interval, workloads):
        self.folder, self.store = folder, folder / "run.cp"
        self.runs, self.outputs, self.stretches = [], {}, {}
        cpus = hardware.get("cpus", 1)
        with exact.recorded(self.store, exact.machine(folder / "disk.qcow2", **hardware)) as guest:
            assert guest.run("nproc") == str(cpus)
            self.booted = take(guest.vm)["id"]
            guest.vm.qmp("set-cp", interval=interval)
            for at in range(0, len(workloads), cpus):
                self.run_together(guest, workloads[at : at + cpus])
            self.vmstat = dict(map(str.split, guest.run("cat /proc/vmstat").splitlines()))

    def run_together(self, guest, workloads):
        runs = [InGuest(guest, workload) for workload in workloads]
        self.runs += runs
        before = exact.stretches(guest.vm)
        for run in runs:
            run.start()
        for run in runs:
            run.wait()
        used = exact.stretches(guest.vm) - before
        for run in runs:
            self.stretches[run.workload.name] = used
            try:
                self.outputs[run.workload] = run.output()
            except GuestError as error:
                self.outputs[run.workload] = str(error)

    @functools.cached_property
    def parallel(self):
        return exact.replay(self.store, self.folder / "parallel", "--plugin", "insn")


@pytest.fixture(scope="module")
def recordings(tmp_path_factory, request):
    """Records each machine once.  A failure is kept too, or each of its tests would wait for it."""
    folder, made = tmp_path_factory.mktemp("native"), {}
    failures = request.session.testsfailed

    def get(name):
        if name not in made:
            (folder / name).mkdir()
            try:
                made[name] = Recording(folder / name, *MACHINES[name])
            except Exception as error:
                made[name] = error
                raise
        if isinstance(made[name], Exception):
            pytest.fail(f"The recording failed: {made[name]}", pytrace=False)
        return made[name]

    yield get
    if request.session.testsfailed == failures:
        shutil.rmtree(folder)


def on(machine, *more):
    """The tests of one machine go to one worker, which has its recording."""
    group = pytest.mark.xdist_group(f"native-{machine}")
    return pytest.param(machine, *more, marks=group, id="-".join([machine, *map(str, more)]))


each_machine = pytest.mark.parametrize("machine", [on(name) for name in MACHINES])


@pytest.mark.parametrize(
    ("machine", "workload"),
    [on(name, workload) for name, (*_, workloads) in MACHINES.items() for workload in workloads],
)
def test_a_workload_prints_what_it_does_on_the_host(recordings, machine, workload):
    assert recordings(machine).outputs[workload] == expected(workload)


@each_machine
def test_the_workloads_ran_under_kvm(recordings, machine):
    idle = {name for name, count in recordings(machine).stretches.items() if not count}
    # That one never stays in user mode for long enough.
    assert idle <= {"syscalls"}


@each_machine
def test_every_interval_is_exact(recordings, machine):
    recording = recordings(machine)
    exact.assert_exact(recording.store, recording.parallel, recording.runs)


@each_machine
def test_the_intervals_add_up_to_a_serial_simulation(recordings, machine, out):
    recording = recordings(machine)
    ends = f"{recording.booted},{tool.ids(recording.store)[-1]}"
    serial = lab.simulate(recording.store, out, "--plugin", "insn", "--checkpoints", ends)
    parts = [i for i in recording.parallel["intervals"] if i["from"] >= recording.booted]
    assert serial["ends"] == {"exact": 1} and len(parts) > 1
    assert serial["instructions"] == sum(part["instructions"] for part in parts)
    assert serial["metrics"]["user-instructions"] and serial["metrics"]["kernel-instructions"]
    for name, count in serial["metrics"].items():
        assert count == sum(part["metrics"].get(name, 0) for part in parts), name


@pytest.mark.parametrize("machine", [on("qemu64")])
def test_a_replay_without_a_plugin_stops_at_the_same_instructions(recordings, machine, out):
    """Its blocks test for a landmark in another way."""
    recording = recordings(machine)
    bare = exact.replay(recording.store, out)
    exact.assert_exact(recording.store, bare, recording.runs)
    counts = [[i["instructions"] for i in r["intervals"]] for r in (bare, recording.parallel)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("machine", [on("small")])
def test_the_small_guest_had_to_reclaim(recordings, machine):
    evicted_mib = int(recordings(machine).vmstat["pgsteal_file"]) // 256
    assert evicted_mib > SMALL_RAM / 2
