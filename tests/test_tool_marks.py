# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-cp list tells the checkpoints whose guest was no longer alive."""

from rig import tool
from rig.bare import Workload
from rig.oracle import advance, power_off, start, take
from rig.vm import VM

GUEST = Workload(mib=2, pages=50, ram_mib=24)


def test_list_marks_what_a_power_off_left(store):
    with VM(GUEST.args("tcg")) as vm:
        advance(vm)
        start(vm, store)
        take(vm, label='"crash"')
        power_off(vm)
        assert vm.wait() == 0
    assert [c.get("powered-off") for c in tool.query("list", store)] == [None, None, True]
    rows = tool.run("list", store).stdout.splitlines()[1:]
    assert [row.endswith("powered-off") for row in rows] == [False, False, True]
    assert "powered off" in tool.run("info", store, 2).stdout


def test_list_marks_a_crash(store):
    with VM([*GUEST.args("tcg"), "-device", "pvpanic"]) as vm:
        advance(vm)
        start(vm, store, 3_600_000, recover=True)
        take(vm)
        vm.hmp("o /b 0x505 1")
        vm.wait_event("CP_RECOVERED")
        take(vm)
    listed = tool.query("list", store)
    (crashed,) = (c for c in listed if "crash" in c)
    assert (crashed["id"], crashed["crash"]) == (2, "panic")
    rows = tool.run("list", store).stdout.splitlines()[1:]
    assert ["crash: panic" in row for row in rows] == [c is crashed for c in listed]
