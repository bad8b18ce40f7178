# SPDX-License-Identifier: GPL-2.0-or-later
"""What checkpoints note of the machine follows it as it changes."""

import pytest

from rig import tool
from rig.disks import create, idle_args
from rig.oracle import assert_state, load_args, start, state, take
from rig.qmp import CommandError
from rig.vm import VM


def components(store, kind):
    hardware = tool.query("info", store)["machine"]["hardware"]
    return [part["properties"] for part in hardware if part["kind"] == kind]


def test_a_failed_plug_leaves_its_drive_free(store, tmp_path):
    image = create(tmp_path / "disk.raw")
    without_acpi = ["-global", "ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off"]
    with VM([*idle_args("q35"), *without_acpi, "-device", "pcie-pci-bridge,id=bridge"]) as vm:
        vm.qmp("blockdev-add", driver="file", node_name="d", filename=str(image))
        device = {"driver": "virtio-blk-pci", "id": "disk", "bus": "bridge", "drive": "d"}
        with pytest.raises(CommandError, match="Unsupported PCI slot"):
            vm.qmp("device_add", addr="0", **device)
        vm.qmp("device_add", addr="1", **device)
        start(vm, store)
    assert len(tool.query("info", store)["machine"]["drives"]) == 1
    assert sum("id=disk" in device for device in components(store, "device")) == 1


def test_a_changed_action_is_noted(store):
    with VM(idle_args()) as vm:
        start(vm, store)
        assert components(store, "action") == [["reboot=reset"]]
        vm.qmp("set-action", reboot="shutdown")
        take(vm)
        assert components(store, "action") == [["reboot=shutdown"]]


def fw_cfg_file(vm, name):
    def select(key):
        vm.hmp(f"o/h 0x510 {key}")

    def read(size):
        return bytes(int(vm.hmp("i/b 0x511").split()[-1], 16) for _ in range(size))

    select(0x19)
    entries = [read(64) for _ in range(int.from_bytes(read(4), "big"))]
    (entry,) = (entry for entry in entries if entry[8:].rstrip(b"\0") == name.encode())
    select(int.from_bytes(entry[4:6], "big"))
    return read(int.from_bytes(entry[:4], "big")).decode()


def test_fw_cfg_files_come_from_the_checkpoint_unless_the_user_gives_one(tmp_path):
    def args(text):
        return [*idle_args(), "-S", "-fw_cfg", f"name=opt/test/x,string={text}"]

    for text in "first", "second":
        with VM(args(text)) as vm:
            start(vm, tmp_path / text)
    with VM([*idle_args(), "-S"]) as vm:
        for text in "first", "second":
            vm.qmp("load-cp", store=str(tmp_path / text))
            assert fw_cfg_file(vm, "opt/test/x") == text
    with VM([*args("own"), *load_args(tmp_path / "first")]) as vm:
        assert fw_cfg_file(vm, "opt/test/x") == "own"


def test_a_load_keeps_a_device_that_the_guest_has_yet_to_give_up(store):
    device = ["-device", "e1000,id=nic"]
    with VM([*idle_args(), *device]) as vm:
        vm.qmp("stop")
        start(vm, store)
        expected = state(vm)
        vm.qmp("stop-cp")
        vm.qmp("device_del", id="nic")
        vm.qmp("load-cp")
        assert not vm.events("DEVICE_DELETED")
        assert_state(vm, expected)
