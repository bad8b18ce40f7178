# SPDX-License-Identifier: GPL-2.0-or-later
"""RAM that is shared memory, or a shared file."""

from pathlib import Path

import pytest

from rig import port
from rig.bare import MIB, Bare, Workload
from rig.oracle import advance, assert_state, load_args, start, state, take
from rig.paths import escape
from rig.vm import VM, QemuDied

SMALL = Workload(mib=4, pages=100, ram_mib=32)


def backed(workload, accel, backend):
    memory = f"memory-backend-{backend},id=ram,size={workload.ram_mib}M"
    return [*workload.args(accel, "pc,memory-backend=ram"), "-object", memory]


def test_a_load_on_the_command_line_of_a_running_vm_leaves_its_ram_alone(accel, store, tmp_path):
    ram = tmp_path / "ram"
    args = backed(SMALL, accel, f"file,share=on,mem-path={escape(ram)}")
    with VM(args) as first:
        advance(first)
        first.qmp("stop")
        start(first, store)
        expected = state(first)
        first.qmp("cont")
        Bare(first).wait_rounds()
        first.qmp("stop")
        contents = ram.read_bytes()
        with VM([*args, "-S", *load_args(store, 0)]) as second:
            assert ram.read_bytes() == contents
            assert "leaves the file of 'ram' alone" in second.stderr
            first.qmp("cont")
            assert not Bare(first).wait_rounds().mismatches
            assert_state(second, expected)
            second.qmp("cont")
            assert not Bare(second).wait_rounds().mismatches
        assert not Bare(first).wait_rounds().mismatches


def test_the_buffer_of_the_port_is_still_shared_after_such_a_load(store, tmp_path):
    shared = tmp_path / "shared"
    args = [*SMALL.args("tcg"), *port.device_args(shared)]
    with VM(args) as vm:
        advance(vm)
        port.map_port(vm)
        start(vm, store)
    with VM([*args, *load_args(store)]) as vm, shared.open("r+b", buffering=0) as file:
        file.write(b"from the host")
        assert vm.read_memory(port.SHARED_ADDRESS, 13) == b"from the host"
        assert "alone" not in vm.stderr


@pytest.mark.parametrize("disks", ["overlay", "image", "scratch"])
def test_the_file_of_an_nvdimm_is_treated_as_a_disk(disks, store, tmp_path):
    file = tmp_path / "nvdimm"
    file.write_bytes(b"saved".ljust(2 * MIB, b"\0"))
    backend = f"memory-backend-file,id=nv,size=2M,share=on,mem-path={escape(file)}"
    args = [*SMALL.args("tcg", "pc,nvdimm=on"), "-m", "32,slots=1,maxmem=1G", "-S"]
    args += ["-object", backend, "-device", "nvdimm,memdev=nv"]
    with VM(args) as vm:
        address = vm.qmp("query-memory-devices")[0]["data"]["addr"]
        start(vm, store)
        vm.write_memory(address, b"later")
    with pytest.raises(QemuDied, match="no checkpoint 7"):
        VM([*args, *load_args(store, 7)])
    with VM([*args, "-load-cp", f"{escape(store)},disks={disks}"]) as vm:
        vm.write_memory(address + 5, b"+new")
    kept = list(tmp_path.glob("nvdimm.*"))
    assert file.read_bytes()[:9] == (b"saved+new" if disks == "image" else b"later\0\0\0\0")
    assert len(kept) == (disks == "overlay")
    for path in kept:
        assert path.read_bytes() == b"saved+new".ljust(2 * MIB, b"\0")
        assert str(path) in vm.stderr and path.stat().st_mode & 0o777 == 0o600


def allocated_mib(vm):
    files = [fd for fd in Path(f"/proc/{vm.pid}/fd").iterdir() if fd.exists()]
    (ram,) = (fd for fd in files if fd.stat().st_size == 512 * MIB)
    return ram.stat().st_blocks * 512 / MIB


@pytest.mark.parametrize("backend", ["memfd", "ram,share=on"])
def test_shared_ram_stays_sparse(accel, backend, store):
    args = backed(Workload(mib=16, pages=100, ram_mib=512), accel, backend)
    with VM(args) as vm:
        advance(vm)
        used = allocated_mib(vm)
        start(vm, store)
        advance(vm)
        take(vm)
        vm.qmp("load-cp", id=0)
        vm.qmp("stop-cp")
        vm.qmp("load-cp", id=1)
        assert not Bare(vm).wait_rounds().mismatches
        assert allocated_mib(vm) < used + 4
    with VM([*args, *load_args(store)]) as vm:
        assert not Bare(vm).wait_rounds().mismatches
        assert allocated_mib(vm) < used + 4
