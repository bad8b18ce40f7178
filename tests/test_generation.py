# SPDX-License-Identifier: GPL-2.0-or-later
"""The VM generation id: which loads change it, and that the guest then draws other numbers."""

import re
import shutil
import socket
import time
import uuid

import pytest

from qemu_lab.machine import Machine, generation_id_args
from rig import group, lab, port, tool
from rig.bare import Bare, Workload
from rig.linux import Linux
from rig.oracle import advance, assert_state, load_args, start, state, take
from rig.paths import escape
from rig.qmp import CommandError
from rig.travel import plain_replay, run_to
from rig.vm import VM
from rig.wait import wait_until

DEVICE = ["-device", "vmgenid"]
SMALL = Workload(mib=8, pages=100, timeless=True)
# The PIIX4's registers for ACPI events, and the bit of the one that tells of a new id
STATUS, ENABLE, EVENT = 0xAFE0, 0xAFE2, 0x20
RESEEDED = "dmesg | grep -c 'reseeded due to virtual machine fork' || :"


def bare_args(accel="tcg", device=DEVICE):
    return [*SMALL.args(accel, bios=None), *device, "-device", "pvpanic"]


def reported(vm):
    return uuid.UUID(vm.qmp("query-vm-generation-id")["guid"])


def in_ram(vm):
    """What the guest finds by the address in its ACPI table."""
    top = vm.read_memory(SMALL.end + (15 << 20), 1 << 20)
    page = int.from_bytes(re.search(rb"\x08VGIA\x0c(....)", top, re.DOTALL)[1], "little")
    return uuid.UUID(bytes_le=vm.read_memory(page + 40, 16))


def read_port(vm, port):
    return int(vm.hmp(f"i/b {port}").split()[-1], 16)


def notified(vm):
    """The bare guest never clears this."""
    return bool(read_port(vm, STATUS) & EVENT)


def record(args, store):
    """Checkpoint 0 is from before the firmware, and 1 of the running guest.  Returns the id."""
    with VM([*args, "-S"]) as vm:
        start(vm, store)
        vm.qmp("cont")
        advance(vm)
        take(vm)
        return in_ram(vm) if "vmgenid" in args else None


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    store = tmp_path_factory.mktemp("booted") / "run.cp"
    return store, record(bare_args(), store)


def test_each_load_rollback_and_recovery_gives_a_new_id(accel, booted):
    store, first = booted
    seen = [first]

    def assert_new():
        assert in_ram(vm) == reported(vm) not in seen and notified(vm)
        seen.append(reported(vm))
        vm.hmp(f"o/b {STATUS} {EVENT}")
        advance(vm)

    with VM([*bare_args(accel), *load_args(store, 1)]) as vm:
        assert_new()
        start(vm, None, recover=True)
        resets = []
        for _ in range(5):
            vm.qmp("load-cp", id=0)
            resets.append(vm.qmp("query-cp")["load"]["reset"])
            assert_new()
        assert not all(resets)
        vm.hmp("o/b 0x505 1")
        vm.wait_event("CP_RECOVERED")
        assert_new()


def test_the_guest_gets_an_interrupt(accel, booted):
    def requested():
        return int(re.search(r"pic1: irr=(\w+)", vm.hmp("info pic"))[1], 16) & 1 << 9 - 8

    with VM([*bare_args(accel), "-S", *load_args(booted[0], 1)]) as vm:
        vm.hmp(f"o/b {STATUS} {EVENT}")
        vm.hmp(f"o/b {ENABLE} {EVENT}")
        start(vm, None)
        assert not requested()
        # The second finds the line still raised.
        for _ in range(2):
            vm.qmp("load-cp", id=0)
            assert requested()


def test_the_next_checkpoint_has_the_new_id(accel, booted, store, tmp_path):
    with VM([*bare_args(accel), *load_args(booted[0], 1)]) as vm:
        start(vm, store)
        for number in 1, 2:
            vm.qmp("load-cp", id=0)
            advance(vm)
            assert take(vm)["id"] == number
            tool.run("export", store, number, "--ram", raw := tmp_path / f"{number}.raw")
            assert reported(vm).bytes_le in raw.read_bytes()


def test_clones_that_share_their_ram_do_not_share_their_id(accel, booted, tmp_path):
    store = shutil.copytree(booted[0], tmp_path / "run.cp")
    args = [*bare_args(accel), "-load-cp", f"{escape(store)},id=1,share-ram=on"]
    with VM(args) as one, VM(args) as other:
        ids = [booted[1], in_ram(one), in_ram(other)]
        one.qmp("load-cp", id=1, share_ram=True)
        assert one.qmp("query-cp")["load"]["shared"] and "random numbers" not in one.stderr
        assert len({*ids, in_ram(one)}) == 4 and in_ram(other) == ids[2]
        # This checkpoint looks only at the pages that were written since the load.
        tool.run("export", store, start(one, store)["id"], "--ram", raw := tmp_path / "raw")
        assert reported(one).bytes_le in raw.read_bytes()


def test_a_clone_without_the_device_gets_a_warning(timeless):
    simulating = ["-icount", "shift=0,rr=record"]
    for share, more, warned in ("on", [], True), ("off", [], False), ("on", simulating, False):
        load = ["-S", "-load-cp", f"{escape(timeless)},share-ram={share}"]
        with VM([*lab.TIMELESS.args("tcg"), *more, *load]) as vm:
            assert ("same random numbers" in vm.stderr) == warned


def test_the_firmware_hands_on_the_new_id(booted):
    """When the checkpoint is from before it ran, and when the guest reboots."""
    store, first = booted
    with VM([*bare_args(), *load_args(store, 0)]) as vm:
        advance(vm)
        assert (second := in_ram(vm)) == reported(vm) != first
        vm.qmp("load-cp", id=1)
        vm.qmp("system_reset")
        vm.wait_event("RESET")
        # SeaBIOS leaves the event disabled, so only the reset clears it.
        wait_until(lambda: not notified(vm), "the reset")
        Bare(vm).wait_rounds()
        assert in_ram(vm) == reported(vm) not in (first, second)


@pytest.mark.parametrize("device", [DEVICE, []])
def test_a_failed_load_changes_nothing(device, store):
    record([*bare_args(), "-device", "virtio-rng-pci,disable-modern=on"], store)
    with VM([*bare_args(device=device), "-device", "virtio-rng-pci"]) as vm:
        advance(vm)
        vm.qmp("stop")
        before = state(vm)
        with pytest.raises(CommandError, match="refused its saved state"):
            vm.qmp("load-cp", store=str(store))
        assert_state(vm, before)
        assert not device or in_ram(vm) == reported(vm)


def test_guid_is_only_for_the_boot(store, tmp_path):
    given = uuid.uuid4()
    args = bare_args(device=["-device", f"vmgenid,guid={given}"])
    with VM(args) as vm:
        advance(vm)
        start(vm, store)
        assert in_ram(vm) == given
    with VM([*args, *load_args(store)]) as vm:
        assert in_ram(vm) != given and "guid= of vmgenid is only" in vm.stderr
    opened = Machine(tool.query("info", store, 0)["machine"], tmp_path).args("null")[:-2]
    with VM([*opened, *load_args(store)]) as vm:
        assert in_ram(vm) != given and "guid=" not in vm.stderr


def test_a_simulation_keeps_the_id(booted):
    store, first = booted
    with VM([*bare_args(), "-icount", "shift=0,rr=record", "-S", *load_args(store, 0)]) as vm:
        vm.qmp("run-to-cp", id=1, max_instructions=1000)
        vm.wait_event("CP_REACHED")
        assert reported(vm) == first
        vm.qmp("load-cp", id=1)
        assert in_ram(vm) == reported(vm) == first and not notified(vm)
        # This is no simulation after all.
        vm.qmp("cont")
        assert in_ram(vm) == reported(vm) != first and notified(vm)


def test_a_recording_from_a_checkpoint_has_a_new_id_and_its_replay_that_one(
    booted, store, tmp_path
):
    exact = ["-icount", "shift=3,rr=record", "-rtc", "clock=vm", "-S"]
    with VM([*bare_args(), *exact, *load_args(booted[0], 1)]) as vm:
        start(vm, store)
        assert (id := in_ram(vm)) != booted[1]
        vm.hmp(f"o/b {STATUS} {EVENT}")
        for _ in range(3):
            take(vm)
            vm.qmp("cont")
            advance(vm)
        assert in_ram(vm) == id and not notified(vm)
    with plain_replay(store, 1, tmp_path / "scratch") as vm:
        for to in 2, 3:
            run_to(vm, to)
            assert in_ram(vm) == reported(vm) == id and not notified(vm)


def fw_cfg_numbers(vm):
    """The number and name of each file."""
    vm.hmp("o/h 0x510 0x19")
    count = [read_port(vm, 0x511) for _ in range(4)][-1]
    directory = bytes(read_port(vm, 0x511) for _ in range(64 * count))
    return [directory[at + 4 : at + 64].rstrip(b"\0") for at in range(0, len(directory), 64)]


def test_the_vm_has_the_device_just_if_the_checkpoint_has(booted, store):
    record(bare_args(device=[]), store)
    with VM([*bare_args(device=[]), "-S", *load_args(store, 1)]) as vm:
        expected, without = state(vm), fw_cfg_numbers(vm)
    with VM([*bare_args(), "-S"]) as vm:
        with_it = fw_cfg_numbers(vm)
        vm.qmp("load-cp", store=str(store), id=1)
        assert "taken without -device vmgenid" in vm.stderr
        assert_state(vm, expected)
        assert fw_cfg_numbers(vm) == without != with_it

        start(vm, store)
        vm.qmp("load-cp", store=str(booted[0]), id=1)
        assert fw_cfg_numbers(vm) == with_it
        later = take(vm)["id"]
        vm.qmp("cont")
        for id in 0, later, 1, later:
            vm.qmp("load-cp", store=str(store), id=id)
            advance(vm)
        assert in_ram(vm) == reported(vm) != booted[1] and notified(vm)


def test_input_waits_until_the_guest_has_handled_the_event(booted, store):
    """We play the part of its drivers, for ACPI, the serial port and an NE2000."""

    def arrived():
        return [read_port(vm, 0x3FD) & 1, read_port(vm, 0x307) & 1]

    with socket.create_server(("127.0.0.1", 0)) as server:
        nic = ["-netdev", f"socket,id=net,connect=127.0.0.1:{server.getsockname()[1]}"]
        nic += ["-device", "ne2k_isa,netdev=net,irq=5"]
        with VM([*bare_args(), *nic]) as vm, server.accept()[0] as wire:
            advance(vm)
            # A ring of pages 0x40 to 0x80, for frames to any address
            for at, value in (1, 0x40), (2, 0x80), (3, 0x40), (12, 16), (0, 0x62), (7, 65), (0, 34):
                vm.hmp(f"o/b {0x300 + at} {value}")
            vm.hmp(f"o/b {ENABLE} {EVENT}")
            start(vm, None)
            vm.qmp("load-cp", id=0)
            vm.console.send("x")
            wire.sendall((60).to_bytes(4, "big") + bytes(60))
            for step in f"{ENABLE} 2", f"{STATUS} {EVENT}", f"{ENABLE} {EVENT | 2}":
                time.sleep(0.05)
                assert arrived() == [0, 0]
                vm.hmp(f"o/b {step}")
            wait_until(lambda: arrived() == [1, 1], "the input", 5)


@pytest.mark.parametrize("mux", ["off", "on"])
def test_held_input_outlasts_its_sender_and_another_load(mux, tmp_path):
    """A multiplexer takes the input itself, and keeps it for the port."""
    path = tmp_path / "port"
    second = ["-chardev", f"socket,id=c,path={escape(path)},server=on,wait=off,mux={mux}"]
    with VM([*bare_args(), *second, "-serial", "chardev:c"]) as vm:
        advance(vm)
        vm.hmp(f"o/b {ENABLE} {EVENT}")
        start(vm, None)
        vm.qmp("load-cp", id=0)
        with socket.socket(socket.AF_UNIX) as sender:
            sender.connect(str(path))
            sender.sendall(b"x")
        time.sleep(0.1)
        vm.qmp("load-cp", id=0)
        assert not read_port(vm, 0x2FD) & 1
        vm.hmp(f"o/b {STATUS} {EVENT}")
        wait_until(lambda: read_port(vm, 0x2FD) & 1, "the input", 5)
        assert read_port(vm, 0x2F8) == ord("x")

        def is_free():
            return any("disconnected" in each["filename"] for each in vm.qmp("query-chardev"))

        wait_until(is_free, "the socket to take another sender", 5)


def test_a_groups_members_have_the_device(tmp_path, store):
    # The second has its own, and qboot cannot have one.
    vms = {"a": bare_args(device=[]), "b": bare_args(), "c": SMALL.args("tcg")}
    seen = set()
    for verb in "run", "load", "load":
        with group.started(tmp_path, vms, "", verb, store, "--interval", 0) as running:
            for vm in running.vms.values():
                advance(vm)
            seen |= {in_ram(running.vms[name]) for name in "ab"}
            running.stop()
    assert len(seen) == 6


@pytest.mark.parametrize(
    ("args", "added"),
    [
        ("-m 64", True),
        ("-M q35,accel=tcg", True),
        ("--machine type=pc-i440fx-9.2 -machine usb=on", True),
        ("-machine pc-i440fx-2.4", False),
        ("-M microvm", False),
        ("-M isapc", False),
        ("-M q35 -M acpi=off", False),
        ("-M firmware=/usr/share/qemu/qboot.rom", False),
        ('-device {"driver":"vmgenid"}', False),
    ],
)
def test_our_tools_add_the_device_where_it_works(args, added):
    assert generation_id_args("x86_64", args.split()) == DEVICE * added


def test_qboot_is_known_to_halt():
    with VM([*SMALL.args("tcg"), *DEVICE]) as vm:
        assert "qboot halts" in vm.stderr
        wait_until(lambda: "HLT=1" in vm.hmp("info registers"), "qboot to halt")


def type_at_once(vm):
    """With only the shell's own commands, this would often be quicker than Linux's reseed."""
    since = vm.console.position
    vm.console.send("read u </proc/sys/kernel/random/uuid\n")
    vm.console.send('echo "<$u $(head -c 16 /dev/urandom | md5sum)>"\n')
    vm.qmp("cont")
    found = wait_until(lambda: re.search(r"<(\S+) (\w+) ", vm.console.text(since)), "its answer")
    return found.groups()


def test_linux_draws_other_numbers_in_its_first_command(store):
    args = [*port.linux_with_port(), *DEVICE]
    drawn = []
    with VM(args) as vm:
        guest = port.boot(vm)
        guest.run("head -c 1 /dev/urandom")
        # Linux also reseeds by the clock.  After this load, that is not due for a while.
        start(vm, store)
        vm.qmp("load-cp", id=0)
        assert guest.run(RESEEDED) == "1"
        time.sleep(0.2)  # an idle guest is the quickest to answer
        take(vm)
        for _ in range(40):
            vm.qmp("stop")
            vm.qmp("load-cp", id=1)
            drawn += type_at_once(vm)
    for _ in range(3):
        with VM([*args, "-S", *load_args(store, 1)]) as vm:
            drawn += type_at_once(vm)
            assert Linux(vm).run(RESEEDED) == "2"
    assert len(set(drawn)) == len(drawn)

    with VM([*args, *load_args(store, 1)]) as vm:
        guest, id = Linux(vm), reported(vm)
        start(vm, store)

        def go_back(label):
            since = vm.console.position
            vm.console.send(f"qemu-cp-guest rollback {label}\n")
            wait_until(lambda: "resumed" in vm.console.text(since), "the rollback")
            return guest.run(RESEEDED)

        vm.console.send("qemu-cp-guest checkpoint own\n")
        wait_until(lambda: "taken" in vm.console.text(), "the checkpoint")
        assert [go_back("own"), go_back("own"), reported(vm)] == ["2", "2", id]
        # The guest must not return to an id that other loads of that checkpoint may have.
        vm.qmp("load-cp", label="own")
        assert guest.run(RESEEDED) == "3"
        id = reported(vm)
        assert [go_back("own"), reported(vm)] == ["3", id]
