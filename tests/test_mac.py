# SPDX-License-Identifier: GPL-2.0-or-later
"""A loaded card has the checkpoint's MAC address, and a mac= that differs gets a warning."""

import re

import pytest

from rig import tool
from rig.oracle import load_args, start
from rig.qmp import CommandError
from rig.vm import VM

BOARD = ["-nodefaults", "-m", "16", "-S"]
MODELS = ["virtio-net-pci", "e1000", "e1000e", "igb", "rtl8139", "ne2k_isa", "ne2k_pci", "pcnet"]
MODELS += ["i82559er", "vmxnet3", "tulip"]
# QEMU would make up the second by itself, for a first card.
OLD, NEW = "52:54:00:00:00:01", "52:54:00:12:34:56"


def record(args, store):
    with VM([*BOARD, *args]) as vm:
        start(vm, store)


def addresses(vm):
    return re.findall(r"macaddr=(\S+)", vm.hmp("info network"))


def warnings(vm):
    return re.findall(r"mac=(\S+) of '(\S+)' has no effect.*? address, (\S+),", vm.stderr)


def test_each_model_is_named(store):
    def cards(byte):
        return [f"{model},mac=52:54:00:00:{byte}:{n:02x}" for n, model in enumerate(MODELS)]

    def args(byte):
        return ["-M", "q35", *(word for card in cards(byte) for word in ("-device", card))]

    record(args("0a"), store)
    with VM([*BOARD, *args("0a"), *load_args(store)]) as vm:
        assert not warnings(vm)
    with VM([*BOARD, *args("0b"), *load_args(store)]) as vm:
        old, new = ([card[-17:] for card in cards(byte)] for byte in ("0a", "0b"))
        assert warnings(vm) == list(zip(new, MODELS, old, strict=True))
        assert addresses(vm) == old


@pytest.mark.parametrize(
    "form",
    [
        "-nic user,model=virtio-net-pci,mac={}",
        "-net nic,macaddr={} -net user",
        '-device {{"driver":"e1000","mac":"{}"}}',
        "-global e1000.mac={} -device e1000",
        "-M microvm -device virtio-net-device,mac={}",
    ],
)
def test_each_way_to_give_one(form, store):
    record(form.format(OLD).split(), store)
    with VM([*BOARD, *form.format(NEW).split(), *load_args(store)]) as vm:
        assert [(given, kept) for given, _, kept in warnings(vm)] == [(NEW, OLD)]


def test_the_address_outlasts_a_reboot_and_is_in_the_next_checkpoint(store):
    record(["-device", f"virtio-net-pci,id=card,mac={OLD}"], store)
    with VM([*BOARD, "-device", "virtio-net-pci,id=card", *load_args(store)]) as vm:
        assert not warnings(vm)
        vm.qmp("system_reset")
        vm.wait_event("RESET")
        assert vm.qmp("query-rx-filter")[0]["main-mac"] == OLD
        start(vm, store)
    hardware = tool.query("info", store, 1)["machine"]["hardware"]
    assert any(f"mac={OLD}" in component["properties"] for component in hardware)


def test_cards_go_by_their_slots_and_a_failed_load_changes_none(store, tmp_path):
    first, second = (["-device", f"e1000,addr={n},mac={mac}"] for n, mac in [(5, OLD), (6, NEW)])
    record([*first, *second], store)
    with VM([*BOARD, *second, *first, *load_args(store)]) as vm:
        assert not warnings(vm) and addresses(vm) == [NEW, OLD]

    other = tmp_path / "other.cp"
    record([*first, "-device", "virtio-rng-pci,disable-modern=on"], other)
    with VM([*BOARD, "-device", f"e1000,addr=5,mac={NEW}", "-device", "virtio-rng-pci"]) as vm:
        with pytest.raises(CommandError, match="refused its saved state"):
            vm.qmp("load-cp", store=str(other))
        assert not warnings(vm) and addresses(vm) == [NEW]
