# SPDX-License-Identifier: GPL-2.0-or-later
"""Each device that QEMU has goes through checkpoint, rollback, open and an exact replay, or is
refused by name before anything is recorded.  One that no list here names has to work.
"""

import re
import tempfile
from itertools import groupby
from pathlib import Path

import pytest

from qemu_lab.errors import LabError, add_note
from qemu_lab.machine import Machine
from rig import tool
from rig.devices import board, buses, device_args, machine_args, probe_args, wait_rounds
from rig.oracle import load_args, start, state, take
from rig.qmp import CommandError
from rig.vm import VM, QemuDied

# These are a device, a daemon or a hypervisor of the host's, so no test starts them.
OF_THE_HOST = (
    r"vfio-pci(-nohotplug)?|vhost-.*|xen-.*|scsi-(block|generic)|tpm-.*|u2f-passthru"
    r"|virtio-input-host.*|ivshmem-doorbell|x-pci-proxy-dev|hv-syndbg"
)
# QEMU does not start with these on an emulated PC.
NOT_FOR_A_PC = (
    r"vfio-pci-igd-lpc-bridge|guest-loader|hv-balloon|vmbus-bridge|uefi-vars-sysbus"
    r"|virtio-iommu-device"
)
# Those that cannot be saved; and those that have a controller that cannot, by its name.
UNSAVED = (
    r"pxb-cxl|nvme|ufs|rocker|usb-(audio|braille|mtp|net|serial|uas|wacom-tablet)|adlib|edu"
    r"|virtio-(crypto|sound)-.*|virtio-pmem.*|amd-iommu|AMDVI-PCI|(hyperv|pc|pci)-testdev"
    r"|i2c-echo|isa-applesmc|acpi-erst|ati-vga|sdhci-pci|isa-vga|uefi-vars-x64"
)
BEHIND_UNSAVED = {
    r"nvme-ns": "nvme",
    r"ufs-lu": "ufs",
    r"cxl-.*": "cxl",
    r"sd-card.*": "sdhci-pci",
    r"ivshmem-plain": "ivshmem",
}
NOT_EXACT = r"AC97|ES1370|cs4231a|gus|sb16|hda-.*|megasas.*|pxb(-pcie)?|ipmi-bmc-extern"
# `open` leaves these to the user, since they can name a file or an object of the host's.
GIVEN_AGAIN = (
    r"virtio-9p.*|loader|.*ipmi.*|(ctucan|kvaser|mioe3680|pcm3680)_pci|nvme-subsys|vmmouse"
)
# These are there to tell the guest that it was loaded, so a load changes their state.
TELL_OF_A_LOAD = r"vmclock|vmgenid"
# These would get in the way of others in one machine.
ALONE = (
    r".*(vga|VGA|iommu).*|ramfb|pxb.*|.*3130.*|i8042|vmmouse|isa-(fdc|ide)|piix.-ide|ide-.*"
    r"|.*-cpu|.*ipmi.*|sb16|gus|ne2k_isa|pci-bridge.*|virtio-balloon.*|scsi-.*"
)
TOGETHER = 8

# The firmware polls while it waits, which takes fewer instructions on a slow CPU.
RECORD = ["-icount", "shift=6,rr=record", "-rtc", "clock=vm"]
REPLAY = ["-icount", "shift=6,rr=replay"]


def among(*patterns):
    return [driver for driver in buses() if re.fullmatch("|".join(patterns), driver)]


def batches():
    others = among(OF_THE_HOST, NOT_FOR_A_PC, UNSAVED, *BEHIND_UNSAVED)
    drivers = [driver for driver in buses() if driver not in others]

    def kind(driver):
        return (
            board(driver),
            driver in among(NOT_EXACT),
            driver * (driver in among(ALONE, TELL_OF_A_LOAD)),
        )

    for _, alike in groupby(sorted(drivers, key=kind), kind):
        alike = list(alike)
        yield from (alike[at : at + TOGETHER] for at in range(0, len(alike), TOGETHER))


def record_and_roll_back(drivers, args, store):
    """Returns what is seen() at checkpoint 1, which 2 follows."""
    with VM([*args, "-S"]) as vm:
        start(vm, store)
        vm.qmp("cont")
        wait_rounds(vm)
        vm.qmp("stop")
        take(vm)
        expected = seen(vm, drivers)
        vm.qmp("cont")
        wait_rounds(vm)
        vm.qmp("stop")
        take(vm)
        # First the short way back, then from before the firmware had set anything up.
        for way in [1], [0, 1]:
            for id in way:
                vm.qmp("load-cp", id=id)
            assert_at(vm, drivers, expected)
            vm.qmp("cont")
            wait_rounds(vm)
            vm.qmp("stop")
        vm.quit()
    return expected


def seen(vm, drivers):
    """The state, but for the count of instructions, which starts anew at a checkpoint."""
    found = {} if drivers[0] in among(TELL_OF_A_LOAD) else state(vm)
    found.pop("timer#0", None)
    # IDE saves the request to retry even if there is none, and then does not load it.
    if drivers[0].startswith("ide-"):
        del found["0000:00:01.1/ide#0"]
    return found | {"query-pci": vm.qmp("query-pci")}


def assert_at(vm, drivers, expected):
    actual = seen(vm, drivers)
    differing = [name for name in expected | actual if actual.get(name) != expected.get(name)]
    assert not differing


def go_back_and_forth(vm, lengths):
    """Between checkpoints the devices are saved and loaded where the recording did neither."""

    def registers(id, count):
        vm.qmp("seek-cp", id=id, instructions=count)
        return vm.hmp("info registers")

    vm.qmp("replay-cp", last=2)
    for id, length in lengths.items():
        counts = [length // 2, length * 9 // 10]
        first = [registers(id, count) for count in counts]
        assert [registers(id, count) for count in counts] == first


def go_through(drivers, folder):
    folder = Path(tempfile.mkdtemp(dir=folder))
    store = folder / "run.cp"
    exact = drivers[0] not in among(NOT_EXACT)
    args = [*machine_args(drivers, folder), *RECORD * exact]
    expected = record_and_roll_back(drivers, args, store)

    given = []
    for number, driver in enumerate(drivers, 1):
        given += device_args(driver, number, folder) if driver in among(GIVEN_AGAIN) else []
    # The rig gives the VM its serial port.
    machine = Machine(tool.query("info", store, 1)["machine"], folder, [*given, "-serial", "null"])
    opened = [*machine.args("null")[:-2], "-accel", "tcg", "-S", *REPLAY * exact]
    with VM([*opened, *load_args(store, 1)]) as vm:
        assert_at(vm, drivers, expected)
        if exact:
            # From 0 on, the firmware drives the devices; from 1 on, they were loaded in use.
            lengths = {}
            for first in 1, 0:
                vm.qmp("load-cp", id=first)
                vm.qmp("run-to-cp", id=first + 1)
                reached = vm.wait_event("CP_REACHED", 120, id=first + 1)["data"]
                assert reached["end"] == "exact", reached["reason"]
                lengths[first] = reached["instructions"]
            go_back_and_forth(vm, lengths)
        else:
            vm.qmp("cont")
            wait_rounds(vm)
        vm.quit()


@pytest.mark.parametrize("drivers", list(batches()), ids="+".join)
def test_a_device_works(drivers, tmp_path):
    try:
        go_through(drivers, tmp_path)
    except (AssertionError, CommandError, LabError, QemuDied, TimeoutError) as error:
        for driver in drivers if len(drivers) > 1 else ():
            try:
                go_through([driver], tmp_path)
            except (AssertionError, CommandError, LabError, QemuDied, TimeoutError) as own:
                add_note(error, f"{driver} fails on its own: {own}")
        raise


def assert_refused(args, store, words):
    with VM([*args, "-S"]) as vm, pytest.raises(CommandError, match=words):
        vm.qmp("start-cp", store=str(store))
    assert not store.exists()


@pytest.mark.parametrize("driver", among(UNSAVED, *BEHIND_UNSAVED))
def test_a_device_that_cannot_be_saved_is_refused_by_name(driver, store, tmp_path):
    behind = (name for pattern, name in BEHIND_UNSAVED.items() if re.fullmatch(pattern, driver))
    name = next(behind, f"'{driver}'")
    assert_refused(machine_args([driver], tmp_path), store, f"{name}.*start without")


@pytest.mark.parametrize("driver", among(NOT_EXACT))
def test_a_device_that_cannot_be_replayed_is_refused_by_name(driver, store, tmp_path):
    args = [*machine_args([driver], tmp_path), *RECORD]
    assert_refused(args, store, f"'{driver}'.*cannot be recorded exactly")


def test_a_disk_on_ehci_cannot_be_replayed(store, tmp_path):
    """test_device_drivers.py follows the advice."""
    args = [*probe_args("pc"), "-device", "usb-ehci", *device_args("usb-storage", 1, tmp_path)]
    assert_refused([*args, *RECORD], store, "'usb-storage'.* on EHCI.*put it on qemu-xhci")


@pytest.mark.parametrize("driver", among(NOT_FOR_A_PC))
def test_a_device_that_does_not_start_says_so(driver, tmp_path):
    with pytest.raises(QemuDied, match=f"-device {driver}") as died:
        VM([*machine_args([driver], tmp_path), "-S"]).close()
    assert died.value.status == 1
