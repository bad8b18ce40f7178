# SPDX-License-Identifier: GPL-2.0-or-later
"""The rigs themselves work, and notice the faults that they exist to notice."""

import os
import signal
import time
from dataclasses import replace

import pytest

from rig.bare import GIB, PAGE, Bare, Workload
from rig.linux import GuestError, Linux, create_job_disk, drive_args, linux_args
from rig.nested import linux_kvm
from rig.oracle import migrate
from rig.qmp import CommandError
from rig.vm import VM, QemuDied
from rig.wait import wait_until


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / ("a long, awkward folder's namé " * 4)
    path.mkdir()
    return path


def migrate_to_file(vm, path):
    vm.qmp("stop")
    migrate(vm, path)


def test_vm_reports_errors_events_and_death():
    with VM(["-nodefaults", "-S"]) as vm:
        with pytest.raises(CommandError, match="nonsense"):
            vm.qmp("device_del", id="nonsense")
        vm.second_monitor().qmp("cont")
        assert vm.wait_event("RESUME") in vm.events()
        assert vm.hmp("info status") == "VM status: running\n"
        os.kill(vm.pid, signal.SIGKILL)
        with pytest.raises(QemuDied, match="signal 9"):
            vm.wait_event("RESUME")


@pytest.mark.parametrize("args", [["-nonsense"], ["-device", "nonsense"]])
def test_vm_reports_a_failed_start(args):
    with pytest.raises(QemuDied, match="nonsense"):
        VM(args)


@pytest.mark.parametrize("sweep", [False, True])
def test_bare_checksum_is_the_same_on_every_machine(accel, sweep):
    plain = Workload(rounds=20, sweep=sweep)
    results = []
    for args in plain.args("tcg"), replace(plain, cpus=2, base=4 * GIB).args(accel, "q35"):
        with VM(args) as vm:
            results.append(Bare(vm).wait_done())
    assert results[0].checksum == results[1].checksum != 0
    assert [result.writes for result in results] == [8192 if sweep else 20_000] * 2
    assert [result.mismatches for result in results] == [0, 0]


def test_bare_notices_a_stale_page_and_a_gap(accel, tmp_path):
    workload = Workload(ram_mib=64)
    ram = tmp_path / "ram"
    backend = f"memory-backend-file,id=ram,size=64M,share=on,mem-path={ram}"
    with VM([*workload.args(accel, "pc,memory-backend=ram"), "-object", backend]) as vm:
        guest = Bare(vm)
        guest.wait_running()
        stale = vm.read_memory(workload.base, PAGE)
        before = guest.wait_rounds()
        assert before.mismatches == 0

        os.kill(vm.pid, signal.SIGSTOP)
        time.sleep(0.2)
        with ram.open("r+b") as file:
            os.pwrite(file.fileno(), stale, workload.base)
        os.kill(vm.pid, signal.SIGCONT)

        assert guest.wait_rounds(3).mismatches == 1
        assert 0.1e6 < max(gap.us for gap in guest.gaps(since=before.cpus[0].tsc)) < 2e6


def test_linux_shell_survives_noise():
    with VM(linux_args()) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.start("while true; do echo '<0>noise' >/dev/kmsg; sleep 0.01; done")
        vm.console.send("echo 'half a line")
        assert guest.run("seq 3000").split() == [str(n + 1) for n in range(3000)]
        assert "noise" in vm.console.text()
        assert "1 packets received" in guest.run("ping -c 1 10.0.2.2")
        with pytest.raises(GuestError, match="status 3:\noops"):
            guest.run("echo oops >&2; exit 3")


def test_job_repeats_its_checksum_in_another_process(folder):
    args = [*linux_args(), *drive_args(create_job_disk(folder / "disk.qcow2"))]
    with VM(args) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.start_job(units=1)
        expected = guest.job_checksum()
        guest.start_job(units=1)
        migrate_to_file(vm, folder / "state")
    with VM([*args, "-incoming", f"file:{folder / 'state'}"]) as vm:
        wait_until(lambda: vm.qmp("query-status")["status"] == "paused", "the load")
        vm.qmp("cont")
        assert Linux(vm).job_checksum() == expected
    assert len(expected) == 64


def test_linux_runs_under_kvm_and_files_travel(folder):
    disk = folder / "disks" / "disk.raw"
    disk.parent.mkdir()
    disk.write_bytes(b"from the host")
    os.truncate(disk, 32 << 20)
    with linux_kvm(folder) as place:
        place.push(disk.parent)
        with pytest.raises(QemuDied, match="nonsense"):
            VM(["-device", "nonsense"], place=place)
        with VM([*linux_args("kvm"), *drive_args(disk, "raw")], place=place) as vm:
            guest = Linux(vm)
            guest.wait_boot()
            assert "kvm-clock" in guest.run("cat /sys/devices/system/clocksource/*/available*")
            assert guest.run("head -c 13 /dev/vda") == "from the host"
            guest.run("printf 'from the guest' | dd of=/dev/vda conv=fsync")
            assert len(vm.read_memory(0, PAGE)) == PAGE
            vm.quit()
        place.pull(disk.parent)
    assert disk.read_bytes().rstrip(b"\0") == b"from the guest"
    assert disk.stat().st_blocks < 2048
