# SPDX-License-Identifier: GPL-2.0-or-later
"""After a load, the guest's addresses lead where the checkpoint's page tables say."""

from rig import guests, port
from rig.bare import Workload
from rig.oracle import completed, needs_kvm, start, take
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


def run_loop(vm, shared, rounds, **options):
    start(vm, None, **options)
    # The firmware gives the port addresses of its own choice, until the guest has booted.
    wait_until(lambda: "CPL=3" in vm.hmp("info registers"), "the guest to boot")
    port.map_port(vm)
    wait_rounds(vm, shared, rounds)


def test_a_guest_that_changes_every_level_is_right_after_each_rollback(accel, tmp_path):
    shared = tmp_path / "shared"
    with VM(remapper(accel, shared)) as vm:
        run_loop(vm, shared, 10_000 if accel == "kvm" else 500)


@needs_kvm
def test_and_after_each_rollback_to_an_earlier_checkpoint(tmp_path):
    shared, registers = tmp_path / "shared", port.Registers(tmp_path / "qtest")
    with VM([*remapper("kvm", shared), *registers.args]) as vm:
        run_loop(vm, shared, 1, keep=100)
        vm.qmp("stop")
        registers.connect(vm)
        id = vm.qmp("query-cp")["parent"]
        for _ in range(20):
            take(vm)
            rounds = port.shared_words(shared)[0]
            vm.qmp("load-cp", id=id)
            assert not vm.qmp("query-cp")["load"]["reset"]
            # With an unknown label its own rollback fails, so it stays at the end of the round.
            registers.write(port.LABEL, ord("x"))
            vm.qmp("cont")
            wait_rounds(vm, shared, rounds + 1)
            vm.qmp("stop")


@needs_kvm
def test_and_between_periodic_checkpoints_that_leave_its_tables_unprotected(tmp_path, store):
    shared, registers = tmp_path / "shared", port.Registers(tmp_path / "qtest")
    with VM([*remapper("kvm", shared), *registers.args]) as vm:
        wait_until(lambda: "CPL=3" in vm.hmp("info registers"), "the guest to boot")
        vm.qmp("stop")
        registers.connect(vm)
        # Its own checkpoint gets this label, so it goes back past the periodic ones.
        registers.write(port.LABEL, ord("x"))
        start(vm, store, interval=1)
        vm.qmp("cont")
        completed(vm, id=30)
        wait_rounds(vm, shared, port.shared_words(shared)[0] + 30)
        assert not vm.events("CP_FAILED")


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
