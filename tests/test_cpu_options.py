# SPDX-License-Identifier: GPL-2.0-or-later
"""A checkpoint loads on another kind of CPU, or the options that QEMU names make it."""

import re

import pytest

from rig import firmware
from rig.firmware import wait_more
from rig.oracle import load_args, needs_kvm, start
from rig.qmp import CommandError
from rig.vm import VM, QemuDied

# KVM shows the host's vendor, so this stands in for an Intel host.
INTEL = ["-cpu", "qemu64,vendor=GenuineIntel"]


def record(args, store):
    with VM(args) as vm:
        wait_more(vm)
        start(vm, store)
    return vm.stderr


def advice(text, before="start with"):
    return re.search(rf"{before} (-.*)", text)[1].split()


@needs_kvm
@pytest.mark.parametrize("cpus", ["1", "2"])
def test_a_guest_keeps_its_vendor_under_kvm(cpus, store):
    record([*firmware.args("tcg"), "-smp", cpus], store)
    args = [*firmware.args("kvm"), "-smp", cpus]
    with VM([*args, *INTEL, *load_args(store)]) as vm:
        assert wait_more(vm).vendor == b"Auth"

    with VM([*args, *INTEL]) as vm:
        assert wait_more(vm).vendor == b"Genu"
        with pytest.raises(CommandError, match="another vendor") as refusal:
            vm.qmp("load-cp", store=str(store))
    with VM([*args, *advice(str(refusal.value))]) as vm:
        wait_more(vm)
        vm.qmp("load-cp", store=str(store))
        assert wait_more(vm).vendor == b"Auth"


@needs_kvm
def test_a_checkpoint_of_an_intel_host_goes_to_tcg_and_back(store):
    record([*firmware.args("kvm"), "-smp", "2", *INTEL], store)
    for accel, cpu in ("tcg", []), ("kvm", INTEL):
        with VM([*firmware.args(accel), "-smp", "2", *cpu, *load_args(store)]) as vm:
            assert wait_more(vm).vendor == b"Genu"
            start(vm, store)


@needs_kvm
def test_cpu_host_loads_under_tcg_once_its_advice_is_followed(store, tmp_path):
    cpu = ["-cpu", "host"]
    warning = record([*firmware.args("kvm"), *cpu], tmp_path / "host.cp")
    with pytest.raises(QemuDied, match="cannot move between KVM and TCG") as refusal:
        VM([*firmware.args("tcg"), *cpu, *load_args(tmp_path / "host.cp")])
    cpu = advice(refusal.value.stderr, "take checkpoints with")
    assert cpu == advice(warning, "or with")

    assert "will not load" not in record([*firmware.args("kvm"), *cpu], store)
    for accel in "tcg", "kvm":
        with VM([*firmware.args(accel), *cpu, *load_args(store)]) as vm:
            wait_more(vm)
            start(vm, store)


@pytest.mark.parametrize(
    ("smp", "place"),
    [
        ("2,maxcpus=4", "socket-id=0,core-id=2,thread-id=0"),
        ("2,maxcpus=8,sockets=2,cores=2,threads=2", "socket-id=1,core-id=0,thread-id=1"),
    ],
)
def test_the_advice_for_a_hot_plugged_vcpu_gives_the_same_machine(smp, place, store):
    args = [*firmware.args("tcg"), "-blockdev", "null-co,node-name=disk,size=1048576"]
    disk = "virtio-blk-pci,drive=disk,id=blk"
    with VM([*args, "-smp", smp]) as vm:
        wait_more(vm)
        assert not vm.hmp(f"device_add qemu64-x86_64-cpu,{place}") + vm.hmp(f"device_add {disk}")
        start(vm, store)
        plugged = [cpu["props"] for cpu in vm.qmp("query-cpus-fast")]
    args += ["-device", disk, *load_args(store)]
    with pytest.raises(QemuDied, match="3 vCPUs") as refusal:
        VM([*args, "-smp", smp])
    with VM([*args, *advice(refusal.value.stderr)]) as vm:
        assert [cpu["props"] for cpu in vm.qmp("query-cpus-fast")] == plugged
        wait_more(vm)
