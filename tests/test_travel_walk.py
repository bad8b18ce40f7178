# SPDX-License-Identifier: GPL-2.0-or-later
"""A random walk through Linux, in both directions, shows only what a plain replay has."""

import hashlib
import itertools
import os
import random
import re
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from rig import exact, tool
from rig.linux import create_job_disk, drive_args, linux_args
from rig.oracle import needs_kvm, take
from rig.travel import Replay, plain_replay, run_to

# Groups are handed out first, so these do not hold up the end of a run.
pytestmark = pytest.mark.xdist_group("walk")

RAM = 160
INTERVALS = 6
BRIEF_US = 800_000  # for all of them, which as a rule take 350 to 500 ms
RSP, RIP = 7, 16
SEED = int(os.environ.get("WALK_SEED", 1))
MOVES = int(os.environ.get("WALK_MOVES", 1000))

# The keywords of linux_args(), the disk, whether it is native, and a share of the moves
MACHINES = {
    "plain": ({}, "if=virtio", False, 1),
    "native-smp": ({"cpus": 2}, "if=virtio", True, 0.4),
    # These devices come out of a load other than they went in, or need a reset for it.
    "e1000-ide": ({"nic": "e1000"}, "if=ide", False, 0.2),
}


def brief_intervals(vm):
    """Returns the checkpoint at which they begin.

    Many moves replay a whole interval, and an interval lasts until the host's disk has synced the
    one before.  A stall of a few seconds there would make the walk take ten times as long.
    """
    earliest = take(vm)["id"]
    vm.qmp("set-cp", interval=40)
    spans = {}
    for first in range(earliest, earliest + 30):
        vm.wait_event("CP_COMPLETED", 300, id=first + INTERVALS)
        times = {row["id"]: row["time-us"] for row in vm.qmp("query-cp-list")}
        spans[first] = times[first + INTERVALS] - times[first]
        if spans[first] <= BRIEF_US:
            break
    return min(spans, key=spans.get)


def record(folder, hardware, interface, native):
    """Programs, page faults, the network and the disk, all at once."""
    store, disk = folder / "run.cp", create_job_disk(folder / "disk.qcow2")
    args = [*linux_args(ram=RAM, **hardware), *drive_args(disk, options=interface)]
    with exact.recorded(store, args, native) as guest:
        guest.start("ping -q -i 0.003 10.0.2.2", "net")
        work = "compute 1 >/tmp/x; dd if=/text of=/copy bs=4k count=9 oflag=direct; python3 -c 0"
        guest.start_on_disk(
            f"while :; do {work}; dd if=/copy bs=4k iflag=direct | cksum; echo round; done",
            "/dev/sda" if interface == "if=ide" else "/dev/vda",
        )
        guest.run("until grep -q round /tmp/job.out; do sleep 0.1; done", 300)
        first = brief_intervals(guest.vm)
    tool.run("prune", store, "--keep", f"{first}-{first + INTERVALS}")
    return store, first


@contextmanager
def busy_host():
    with ExitStack() as running:
        for _ in range(os.cpu_count()):
            spinner = running.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            running.callback(spinner.kill)
        yield


def state(vm, count):
    """All registers, each vCPU's stack, and RAM: a part that `count` chooses, or all of it."""
    registers = re.sub(r"HLT=\d|CCS=.*", "", vm.hmp("info registers -a"))
    stacks = [
        vm.qmp("human-monitor-command", **{"command-line": "x/32gx $sp", "cpu-index": index})
        for index in range(registers.count("CPU#"))
    ]
    start, size = (1, RAM - 1) if count % 100 == 99 else (1 + count % (RAM - 2), 1)
    return registers, stacks, hashlib.sha1(vm.read_memory(start << 20, size << 20)).hexdigest()


class Walk:
    def __init__(self, vm, gdb, cpus):
        self.vm, self.gdb, self.cpus = vm, gdb, cpus
        self.random = random.Random(SEED)
        self.seen = []  # each place, with the state there
        self.pcs, self.stacks = [], []
        self.stops = dict.fromkeys(["step", "break", "watch", "replaylog"], 0)

    def look(self):
        place = self.vm.where()
        self.seen.append((place, state(self.vm, place[1])))
        self.pcs.append(self.gdb.register(RIP))
        self.stacks.append(self.gdb.register(RSP))
        return place

    def move(self, packet, breakpoint=None):
        before = self.seen[-1][0]
        reply = self.gdb.move(packet)
        after = self.look()
        assert reply.startswith("T05"), reply
        assert after <= before if packet[0] == "b" else after >= before
        found = re.search("watch|replaylog", reply)
        why = found[0] if found else "break" if breakpoint else "step"
        self.stops[why] += 1
        if why == "break":
            assert self.pcs[-1] == breakpoint
        if why == "step":
            assert after != before
            assert self.cpus > 1 or after[0] != before[0] or abs(after[1] - before[1]) <= 1

    def steps(self):
        # A vCPU that sleeps would take the whole recording for a step.
        self.gdb.select(self.vm.position()["vcpu"] + 1)
        packet = self.random.choice(["s", "bs"])
        for _ in range(self.random.randint(1, 6)):
            self.move(packet)

    def to_trap(self):
        """The entry for page faults or for the timer, and the steps that lead there."""
        table = int(re.search(r"IDT= +(\w+)", self.vm.hmp("info registers"))[1], 16)
        gate = self.vm.hmp(f"x/4wx {table + 16 * self.random.choice([14, 0xEC])}")
        if words := [int(word, 16) for word in re.findall(r"0x(\w+)", gate)]:
            self.to_breakpoint(words[2] << 32 | words[1] & 0xFFFF0000 | words[0] & 0xFFFF)
            self.move("bs")
            self.steps()

    def to_breakpoint(self, address=None):
        address = address or self.random.choice(self.pcs[-40:])
        self.gdb.set_breakpoint(address)
        self.move(self.random.choice(["c", "bc"]), address)
        self.gdb.remove_breakpoint(address)

    def to_watchpoint(self):
        address = self.random.choice(self.stacks[-10:]) + 8 * self.random.randint(-4, 4)
        kind = self.random.choice([2, 3, 4])
        self.gdb.watch(address, 8, True, kind)
        for _ in range(self.random.randint(1, 3)):
            self.move(self.random.choice(["c", "bc"]))
        self.gdb.watch(address, 8, False, kind)

    def jump(self):
        position = self.vm.position()
        id = self.random.choice([position["id"], self.random.randint(*self.ends(position))])
        self.vm.seek(id, self.random.randrange(10 ** self.random.randint(1, 7)))
        self.look()

    @staticmethod
    def ends(position):
        return position["first"], position["last"] - 1

    def is_thorough(self, moves):
        return (
            sum(self.stops.values()) >= moves
            and min(self.stops["step"], self.stops["break"], self.stops["watch"]) > moves / 20
            and len({place[0] for place, _ in self.seen}) > 3
        )

    def run(self, moves):
        self.look()
        actions = [self.steps, self.to_breakpoint, self.to_watchpoint, self.to_trap, self.jump]
        while not self.is_thorough(moves):
            assert len(self.seen) < 10 * moves, self.stops
            self.random.choices(actions, [4, 5, 3, 1, 1])[0]()


def plain_states(store, first, scratch, counts):
    with plain_replay(store, first, scratch) as vm:
        for id in range(first, first + INTERVALS):
            done = 0
            for count in sorted(count for at, count in counts if at == id):
                run_to(vm, id + 1, count - done)
                yield (id, count), state(vm, count)
                done = count
            run_to(vm, id + 1)
        yield (first + INTERVALS, 0), state(vm, 0)


def with_traps(vm, id, count):
    """The state after that instruction, after each trap that follows it, and one step further."""
    states = []
    for traps in itertools.count():
        place = vm.seek(id, count, traps)
        states.append(state(vm, count))
        if place != (id, count, traps):
            return states


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_kvm] * MACHINES[name][2]) for name in MACHINES]
)
def test_every_stop_has_the_state_of_a_forward_replay(name, tmp_path):
    hardware, interface, native, share = MACHINES[name]
    store, first = record(tmp_path, hardware, interface, native)
    assert any(row.get("native") for row in tool.query("list", store)) == native

    with Replay(store, first + INTERVALS // 2) as vm, vm.stub() as gdb, busy_host():
        walk = Walk(vm, gdb, hardware.get("cpus", 1))
        walk.run(MOVES * share)
        # Or else it would never have gone back to a state in memory.
        assert vm.position()["loads"] < len(walk.seen)

    counts = {place[:2] for place, _ in walk.seen}
    plain = dict(plain_states(store, first, tmp_path / "scratch", counts))
    # Where traps come between two instructions, run-to-cp stops after any number of them.
    doubtful = [(place, seen) for place, seen in walk.seen if seen != plain[place[:2]]]
    with Replay(store) as vm:
        for (id, count), group in itertools.groupby(sorted(doubtful), lambda each: each[0][:2]):
            *states, beyond = with_traps(vm, id, count)
            if vm.where()[:2] == (id + 1, 0):
                states.append(beyond)
            assert plain[id, count] in states, (id, count)
            for place, seen in group:
                assert seen == states[place[2]], place
