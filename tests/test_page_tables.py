# SPDX-License-Identifier: GPL-2.0-or-later
"""After a load, the guest's addresses lead where the checkpoint's page tables say."""

import re

import pytest

from rig import guests, port
from rig.bare import Workload
from rig.linux import Linux, linux_args
from rig.nested import nested
from rig.oracle import load_args, needs_kvm, start
from rig.vm import VM
from rig.wait import wait_until


def remapper(accel, shared):
    kernel = guests.built("bare") / "remap.elf"
    return [*Workload(mib=4).args(accel), "-kernel", kernel, *port.device_args(shared)]


def wait_rounds(vm, shared, rounds):
    def reached():
        vm.check_alive()
        done, wrong_levels = port.shared_words(shared)
        assert not wrong_levels, f"wrong reads by round {done}"
        return done >= rounds

    wait_until(reached, f"{rounds} rounds", 600)


def run_loop(vm, shared, rounds):
    start(vm, None)
    # The firmware gives the port addresses of its own choice, until the guest has booted.
    wait_until(lambda: "CPL=3" in vm.hmp("info registers"), "the guest to boot")
    port.map_port(vm)
    wait_rounds(vm, shared, rounds)


def test_a_guest_that_changes_every_level_is_right_after_each_rollback(accel, tmp_path):
    shared = tmp_path / "shared"
    with VM(remapper(accel, shared)) as vm:
        run_loop(vm, shared, 10_000 if accel == "kvm" else 500)


@needs_kvm
def test_and_after_each_full_load(tmp_path):
    shared = tmp_path / "shared"
    with VM(remapper("kvm", shared)) as vm:
        run_loop(vm, shared, 1)
        vm.qmp("stop")
        id = vm.qmp("query-cp")["parent"]
        vm.qmp("stop-cp")
        for _ in range(20):
            rounds = port.shared_words(shared)[0]
            vm.qmp("load-cp", id=id)
            assert vm.qmp("query-cp")["load"]["reset"]
            vm.qmp("cont")
            wait_rounds(vm, shared, rounds + 1)


@pytest.fixture(scope="module")
def outer(tmp_path_factory):
    with nested(tmp_path_factory.mktemp("nested"), ram_mib=768) as place:
        yield place


def mapper_args(accel):
    return [
        *linux_args(accel, ram=128, nic=None),
        *("-initrd", guests.built("mapper") / "initrd.cpio", "-bios", "qboot.rom"),
    ]


@pytest.fixture(scope="module")
def mapping_linux(outer):
    """A store of Linux that runs the mapper.  It boots much sooner under plain TCG."""
    store = outer.folder / "mapper.cp"
    with VM(mapper_args("tcg")) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.run("mapper >/dev/ttyS0 2>&1 &")
        wait_until(lambda: "<right>" in vm.console.text(), "the mapper")
        start(vm, store)
    outer.push(store)
    return store


@pytest.mark.xdist_group("page-tables")
@pytest.mark.parametrize("npt", ["N", "Y"])
def test_linux_is_right_after_each_rollback_under_real_kvm(outer, mapping_linux, npt):
    outer.outer.run(f"rmmod kvm_amd && insmod /lib/kvm-amd.ko npt={'NY'.index(npt)}")
    assert outer.outer.run("cat /sys/module/kvm_amd/parameters/npt") == npt
    with VM([*mapper_args("kvm"), *load_args(mapping_linux)], place=outer) as vm:

        def wait_verdicts():
            since = vm.console.position

            def right():
                text = vm.console.text(since)
                assert not re.search("<wrong|segfault|BUG|Oops|panic", text), text
                return text.count("<right>") >= 2

            wait_until(right, "the mapper's verdicts", 120)

        wait_verdicts()
        start(vm, None)
        for _ in range(100):
            vm.qmp("load-cp")
            wait_verdicts()
        assert Linux(vm).run("pidof mapper")
