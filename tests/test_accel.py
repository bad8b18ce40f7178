# SPDX-License-Identifier: GPL-2.0-or-later
"""Linux moves between KVM and TCG, with its timers, clock, disk and network."""

import os
import time
from dataclasses import dataclass

import pytest

from rig.bare import Bare, Workload, tsc_hz
from rig.linux import Linux, drive_args, linux_args
from rig.nested import linux_kvm
from rig.oracle import completed, load_args, take
from rig.vm import VM, QemuDied
from rig.wait import wait_until

# One outer guest serves them all.
pytestmark = pytest.mark.xdist_group("nested")

# Every vCPU sleeps, wakes and reads the clock, and the disk is never at rest.
BACKGROUND = """
for cpu in 0 1; do
    taskset -c $cpu sh -c 'while sleep 0.05; do read now _ </proc/uptime; echo $now; done' \
        >>/tmp/clock$cpu &
done
while true; do
    head -c 65536 /dev/urandom >/tmp/block
    dd if=/tmp/block of=/dev/vda bs=64k seek=1 oflag=direct 2>/dev/null
    dd if=/dev/vda bs=64k skip=1 count=1 iflag=direct 2>/dev/null | cmp - /tmp/block
    echo >>/tmp/disk-rounds
done
"""
CLOCKSOURCE = "cat /sys/devices/system/clocksource/*/current_clocksource"
# /proc/uptime rounds to this.
TICK = 0.01


@pytest.fixture(scope="module")
def kvm(tmp_path_factory):
    with linux_kvm(tmp_path_factory.mktemp("kvm")) as place:
        yield place


def uptime(guest):
    return float(guest.run("cat /proc/uptime").split()[0])


@dataclass
class Recording:
    """A store of Linux at work.  `window` has the uptimes that `last` lies between."""

    kvm: object
    machine: str
    nic: str
    ids: list = None
    last: int = None
    window: tuple = None

    @property
    def folder(self):
        return self.kvm.folder / self.name

    def vm(self, accel, *args):
        return VM(
            [
                *linux_args(accel, self.machine, cpus=2, nic=self.nic, ram=192),
                *("-bios", "qboot.rom", *drive_args(self.folder / "disk.raw", "raw"), *args),
            ],
            place=self.kvm if accel == "kvm" else None,
        )

    def load(self, accel, id, *args):
        return self.vm(accel, "-S", *load_args(self.folder / "run.cp", id), *args)

    def record(self, name, accel):
        self.name = name
        self.folder.mkdir()
        (self.folder / "disk.raw").touch()
        os.truncate(self.folder / "disk.raw", 8 << 20)
        self.kvm.push(self.folder)
        with self.vm(accel) as vm:
            guest = Linux(vm)
            guest.wait_boot()
            guest.run("echo written before | dd of=/dev/vda conv=fsync")
            guest.run("touch /tmp/clock0 /tmp/clock1 /tmp/disk-rounds")
            guest.start(BACKGROUND)
            self.checkpoint(vm, accel, periodic=3)
        return self

    def checkpoint(self, vm, accel, periodic):
        guest = Linux(vm)
        vm.qmp("start-cp", store=str(self.folder / "run.cp"), interval=300)
        # In the nested rig the first one shares an emulated CPU with two busy vCPUs.
        self.ids = [completed(vm, timeout=300)["id"] for _ in range(periodic)]
        before = uptime(guest)
        self.last = take(vm)["id"]
        self.window = before, uptime(guest)
        vm.quit()
        (self.kvm.pull if accel == "kvm" else self.kvm.push)(self.folder)


def assert_works(guest):
    def progress():
        return [
            int(n)
            for n in guest.run("cd /tmp; for f in clock? disk-r*; do wc -l <$f; done").split()
        ]

    before = progress()
    wait_until(
        lambda: all(now > then + 2 for now, then in zip(progress(), before, strict=True)),
        "both timers and the disk to make progress",
    )
    assert guest.output() == ""
    assert (
        guest.run("dd if=/dev/vda count=1 iflag=direct 2>/dev/null | head -1") == "written before"
    )
    assert "1 packets received" in guest.run("ping -c 1 -W 30 10.0.2.2")
    for cpu in 0, 1:
        readings = [float(line) for line in guest.run(f"cat /tmp/clock{cpu}").split()]
        assert readings == sorted(readings)
    assert guest.run("dmesg | grep -E 'BUG|Oops|stall|Call Trace' || true") == ""


def assert_clock_goes_on(vm, window, in_real_time=True):
    """The bounds hold however slow the host is."""
    guest = Linux(vm)
    # Time spent loaded but paused must not count.
    time.sleep(2)
    started = time.monotonic()
    vm.qmp("cont")
    first = uptime(guest)
    answered = time.monotonic()
    assert window[0] <= first
    if not in_real_time:
        assert first <= window[1] + 30
        return
    assert first <= window[1] + answered - started + TICK

    guest.run("sleep 2")
    asked = time.monotonic()
    elapsed = uptime(guest) - first
    assert (asked - answered) * 0.99 - TICK <= elapsed <= (time.monotonic() - started) * 1.01 + TICK


@pytest.fixture(scope="module")
def under_kvm(kvm):
    return Recording(kvm, "pc", "e1000").record("pc", "kvm")


def assert_all_run_under_tcg(recording):
    for id in recording.ids:
        with recording.load("tcg", id) as vm:
            vm.qmp("cont")
            assert_works(Linux(vm))


def test_kvm_checkpoints_with_level_triggered_interrupts_run_under_tcg(under_kvm):
    assert_all_run_under_tcg(under_kvm)


def test_kvm_checkpoints_of_q35_run_under_tcg(kvm):
    assert_all_run_under_tcg(Recording(kvm, "q35", "virtio-net-pci").record("q35", "kvm"))


@pytest.mark.parametrize("accel", ["tcg", "kvm"])
def test_kvmclock_goes_on_from_the_checkpoint(under_kvm, accel):
    with under_kvm.load(accel, under_kvm.last) as vm:
        assert_clock_goes_on(vm, under_kvm.window)
        assert Linux(vm).run(CLOCKSOURCE) in ("kvm-clock", "tsc")
        assert_works(Linux(vm))

        # In place too, where the clocks have to go back.
        vm.qmp("stop")
        vm.qmp("load-cp", id=under_kvm.last)
        assert_clock_goes_on(vm, under_kvm.window)


def test_kvm_checkpoint_runs_under_icount(under_kvm):
    with under_kvm.load("tcg", under_kvm.last, "-icount", "shift=2") as vm:
        assert_clock_goes_on(vm, under_kvm.window, in_real_time=False)
        assert_works(Linux(vm))


def test_a_vcpu_registers_kvmclock_again_under_tcg(under_kvm):
    with under_kvm.load("tcg", under_kvm.last) as vm:
        vm.qmp("cont")
        guest = Linux(vm)
        before = uptime(guest)
        guest.run("cd /sys/devices/system/cpu/cpu1; echo 0 >online; echo 1 >online")
        after = float(guest.run("taskset -c 1 sh -c 'sleep 0.2; cat /proc/uptime'").split()[0])
        assert before + 0.2 - TICK <= after <= uptime(guest)


def test_migration_carries_the_emulated_kvmclock(under_kvm, tmp_path):
    stream = f"file:{tmp_path / 'stream'}"
    with under_kvm.load("tcg", under_kvm.last, "-snapshot") as vm:
        vm.qmp("migrate", uri=stream)
        wait_until(lambda: vm.qmp("query-migrate")["status"] == "completed", "the migration")
    with under_kvm.vm("tcg", "-snapshot", "-S", "-incoming", stream) as vm:
        wait_until(lambda: vm.qmp("query-status")["status"] == "paused", "the load")
        assert_clock_goes_on(vm, under_kvm.window)


def test_tcg_checkpoint_runs_under_kvm_and_comes_back(kvm):
    recording = Recording(kvm, "pc", "virtio-net-pci").record("from-tcg", "tcg")
    for accel in "kvm", "tcg":
        with recording.load(accel, recording.last) as vm:
            assert_clock_goes_on(vm, recording.window)
            assert_works(Linux(vm))
            recording.checkpoint(vm, accel, periodic=1)


def test_checkpoints_of_a_kvm_boot_finish_it_under_tcg(kvm):
    """They catch the guest as it sets up its clocks and its second vCPU."""
    store = kvm.folder / "boot.cp"
    machine = {"cpus": 2, "ram": 128, "append": "earlyprintk=ttyS0 loglevel=7"}
    booted = []
    with VM(linux_args("kvm", **machine), place=kvm) as vm:
        for line in "Hypervisor detected: KVM", "Bringing up secondary CPUs":
            wait_until(lambda line=line: line in vm.console.text(), line, 300, 0.001)
            vm.qmp("stop")
            vm.qmp("start-cp", store=str(store), count=1)
            completed(vm)
            booted.append("<shell ready>" in vm.console.text())
            vm.qmp("cont")
    kvm.pull(store)

    for id, has_shell in enumerate(booted):
        with VM([*linux_args(**machine), *load_args(store, id)]) as vm:
            guest = Linux(vm)
            if not has_shell:
                guest.wait_boot()
            assert guest.run("sleep 0.1; nproc") == "2"


def test_pauses_cost_the_guest_no_time(kvm):
    """A stock stop would take every pause off kvmclock."""
    with VM(linux_args("kvm", ram=128), place=kvm) as vm:
        guest = Linux(vm)
        guest.wait_boot(300)
        first = uptime(guest)
        since = time.monotonic()
        vm.qmp("start-cp", store=str(kvm.folder / "time.cp"), interval=1, max_pause=1000)
        paused = 0
        while paused < 3e6:
            paused += completed(vm)["pause-us"]
        vm.qmp("stop-cp")
        elapsed = time.monotonic() - since
        assert uptime(guest) - first >= elapsed * 0.99 - TICK


def test_the_tsc_goes_on_from_the_checkpoint_under_kvm(kvm):
    with VM(Workload(mib=1, pages=10).args("kvm"), place=kvm) as vm:
        guest = Bare(vm)
        guest.wait_rounds()
        vm.qmp("start-cp", store=str(kvm.folder / "tsc.cp"), count=1)
        completed(vm)
        vm.qmp("stop")
        limit = guest.mailbox().cpus[0].tsc
        vm.qmp("load-cp")
        # KVM's own TSC runs on meanwhile.
        time.sleep(3)
        started = time.monotonic()
        vm.qmp("cont")
        after = guest.wait_rounds()
        assert after.cpus[0].tsc <= limit + (time.monotonic() - started) * 1.01 * tsc_hz()
        assert after.tsc_backwards == after.mismatches == 0


def test_a_feature_that_tcg_lacks_is_named(kvm):
    store = kvm.folder / "feature.cp"
    machine = ["-nodefaults", "-S", "-m", "32"]
    with VM([*machine, "-accel", "kvm", "-cpu", "qemu64,+kvm-pv-unhalt"], place=kvm) as vm:
        vm.qmp("start-cp", store=str(store))
        vm.quit()
    assert "will not load under TCG" in vm.stderr
    assert "-cpu qemu64,-kvm-pv-unhalt" in vm.stderr
    kvm.pull(store)
    with pytest.raises(QemuDied, match="-cpu qemu64,-kvm-pv-unhalt"):
        VM([*machine, "-accel", "tcg", *load_args(store)])
