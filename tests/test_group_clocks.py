# SPDX-License-Identifier: GPL-2.0-or-later
"""What the clocks of a group's member leave out."""

import os
import signal
import time

import pytest

from rig import group, network
from rig.bare import Bare, Workload, tsc_hz
from rig.linux import Linux
from rig.nested import linux_kvm
from rig.vm import VM
from rig.wait import wait_until

pytestmark = pytest.mark.xdist_group("groups")


@pytest.mark.parametrize("cpus", ["1", "2"])
def test_the_clocks_show_no_time_in_the_store(tmp_path, store, cpus):
    topology = tmp_path, {"a": [*network.member_args(), "-smp", cpus]}, ""
    with group.started(*topology, "run", store, "--interval", 300) as running:
        guest = Linux(running.vms["a"])
        guest.wait_boot()
        network.start_clocks(guest, 6)
        time.sleep(3)
        guest.vm.qmp("stop")
        running.stop()
        assert "<clocks>" not in guest.vm.console.text()
    time.sleep(5)
    with group.started(*topology, "load", store, "--interval", 300) as running:
        steps = [step for sleep in network.sleeps(running.vms["a"]) for step in sleep.steps]
        assert min(steps) > 9 and max(steps) < 2000
        # The hardware clock has stood still too.
        offset = Linux(running.vms["a"]).run(
            "echo $(($(cat /sys/class/rtc/rtc0/since_epoch) - $(date +%s)))"
        )
        assert abs(int(offset)) <= 2


def test_the_tsc_stands_still_in_a_member_s_pauses_under_kvm(tmp_path, store):
    args = [*Workload(mib=1, pages=10).args("kvm"), *group.link_args(0)]
    with linux_kvm(tmp_path) as place, VM(args, place=place) as vm:
        guest = Bare(vm)
        guest.wait_rounds()
        vm.qmp("start-cp", store=str(store), member="a")
        began, first = time.monotonic(), guest.wait_rounds().cpus[0].tsc
        paused = 0
        while paused < 2:
            # At once: the nested rig's clock is behind ours, so an agreed time is a long wait.
            vm.qmp("freeze-cp", epoch=group.arm([vm]))
            vm.qmp("commit-cp", members=[vm.qmp("prepare-cp")])
            paused += vm.qmp("query-cp")["last"]["pause-us"] / 1e6
        last = guest.wait_rounds()
        assert (last.cpus[0].tsc - first) / tsc_hz() < time.monotonic() - began - paused / 2
        assert last.tsc_backwards == 0


def test_the_wait_for_a_slow_disk_is_not_in_the_tsc_under_kvm(tmp_path, store):
    args = [*Workload(mib=1, pages=10).args("kvm"), *group.link_args(0)]
    args += ["-drive", "if=none,id=slow,read-only=on,driver=null-co,latency-ns=8000000000"]

    def check(guest):
        assert guest.wait_rounds().tsc_backwards == 0
        assert all(gap.us < pause / 2 for gap in guest.gaps(since=since))

    with linux_kvm(tmp_path) as place:
        with VM(args, place=place) as vm:
            vm.qmp("start-cp", store=str(store), member="a")
            epoch = group.arm([vm])
            since = Bare(vm).wait_rounds().cpus[0].tsc
            vm.hmp('qemu-io slow "aio_read -q 0 512"')
            group.freeze([vm], epoch)
            vm.qmp("commit-cp", members=[vm.qmp("prepare-cp")])
            pause = vm.qmp("query-cp")["last"]["pause-us"]
            assert pause > 4e6
            check(Bare(vm))
        with VM([*args, "-load-cp", f"store={store},member=a"], place=place) as vm:
            check(Bare(vm))


def test_a_late_wake_is_left_out_during_a_checkpoint_and_not_after(store):
    def hold_up(seconds):
        os.kill(vm.pid, signal.SIGSTOP)
        time.sleep(seconds)
        os.kill(vm.pid, signal.SIGCONT)
        time.sleep(0.03)

    with VM([*network.member_args(), *group.link_args(0)]) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        vm.qmp("start-cp", store=str(store), member="a")
        epoch = group.arm([vm])
        network.start_clocks(guest, 8)
        time.sleep(2)
        for _ in range(20):
            hold_up(0.2)
        group.freeze([vm], epoch)
        vm.qmp("commit-cp", members=[vm.qmp("prepare-cp")])
        time.sleep(0.5)
        hold_up(2)
        sleeps = network.sleeps(vm)

    assert min(min(sleep.steps) for sleep in sleeps) > 9
    *others, longest = sorted(sleeps, key=lambda sleep: sleep.tsc)
    assert min(longest.steps) > 1900
    # It is no late wake if the guest was running just then.
    assert sum(max(sleep.steps) > 190 for sleep in others) < 15


def test_the_tsc_of_busy_vcpus_does_not_stay_still(tmp_path, store):
    topology = tmp_path, {"a": Workload(mib=8, cpus=2).args("tcg")}, ""
    for verb in "run", "load":
        with group.started(*topology, verb, store, "--interval", 20) as running:
            guest = Bare(running.vms["a"])
            later = guest.wait_rounds().cpus[0].tsc + 2 * tsc_hz()
            wait_until(lambda g=guest, t=later: g.mailbox().cpus[1].tsc > t, "two seconds to pass")
            last = guest.wait_rounds()
            assert last.tsc_backwards == last.mismatches == 0
            running.stop()
