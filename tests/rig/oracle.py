# SPDX-License-Identifier: GPL-2.0-or-later
"""Taking checkpoints, and reading a paused VM's state by stock means alone."""

import fcntl
import re
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from qemu_lab.arch import X86
from rig.bare import Bare, Workload
from rig.host import has_kvm, kvm_boots_linux
from rig.paths import emulator, escape
from rig.vm import VM
from rig.wait import wait_until

Info = dict[str, Any]

_RANGE = re.compile(
    r"([0-9a-f]{16})-([0-9a-f]{16}) \(prio -?\d+, (?:nv-)?(?:ram|rom|romd)\): (\S+)"
)

_KVM_CHECK_EXTENSION = 0xAE03
_KVM_CAP_DIRTY_LOG_RING = 192

# What follows the host's clock, and so differs across a stock migration too.
_RTC_TIME = (
    *(slice(at, at + 1) for at in (0, 2, 4, 6, 7, 8, 9, 0x32)),  # time and date
    slice(12, 13),  # the flag that says they were updated
    slice(229, 245),  # update_timer, next_alarm_time
)
# QEMU sets initial_count_load_time, and from it next_time and timer_expiry, to
# the moment at which it last fetched the APIC from KVM.
_KVM_APIC_FETCH_TIME = (slice(157, 181),)
# KVM's PIT ticks on in a paused VM, which sets bit 0 of last_irr and irr.
_KVM_PIC_TICK = (0, 1)

# It writes each page once, so nothing makes up for a lost dirty bit; and so
# slowly that it outlasts any test.
SLOW_SWEEP = Workload(mib=8, sweep=True, work_us=10_000, ram_mib=32)


def _has_dirty_ring() -> bool:
    if not has_kvm():
        return False
    with open("/dev/kvm", "rb") as kvm:
        return fcntl.ioctl(kvm, _KVM_CHECK_EXTENSION, _KVM_CAP_DIRTY_LOG_RING) > 0


needs_kvm = pytest.mark.skipif(not has_kvm(), reason="no access to /dev/kvm")
needs_ring = pytest.mark.skipif(not _has_dirty_ring(), reason="no KVM with a dirty ring")
RING = "kvm,dirty-ring-size=4096"
each_dirty_log = pytest.mark.parametrize(
    "accel",
    ["tcg", pytest.param("kvm", marks=needs_kvm), pytest.param(RING, id="ring", marks=needs_ring)],
)


def can_log_a_boot(accel: str) -> bool:
    """Software KVM overflows a dirty ring while it emulates ring 0, and the vCPU hangs.

    It does so under stock QEMU's dirty logging too.
    """
    return "dirty-ring" not in accel or kvm_boots_linux()


def need_logged_boot(accel: str) -> None:
    if not can_log_a_boot(accel):
        pytest.skip("software KVM cannot run ring 0 with a dirty ring")


def load_args(store: Path, id: int | None = None) -> list[str]:
    return ["-load-cp", f"store={escape(store)}" + ("" if id is None else f",id={id}")]


def completed(vm: VM, timeout: float = 120, **data: Any) -> Info:
    """Wait for the next checkpoint to be durable."""
    info: Info = vm.wait_event("CP_COMPLETED", timeout, **data)["data"]
    return info


def start(vm: VM, store: Path | None, interval: int = 0, **args: Any) -> Info:
    """Start checkpointing and wait until the first checkpoint is durable."""
    seen = vm.monitor.position
    vm.qmp("start-cp", interval=interval, **args, **({"store": str(store)} if store else {}))
    first = vm.monitor.watch(seen, lambda e: e["event"] == "CP_COMPLETED", "the first checkpoint")
    return completed(vm, **first["data"])


def history(vm: VM) -> list[Info]:
    """The checkpoints announced so far."""
    return [event["data"] for event in vm.events("CP_COMPLETED")]


def status(vm: VM) -> str:
    return str(vm.qmp("query-status")["status"])


def advance(vm: VM, writes: int = 3) -> None:
    """Wait until the bare guest has written more pages, and check that it is sound."""
    bare = Bare(vm)
    goal = bare.wait_running().writes + writes
    wait_until(lambda: bare.mailbox().writes >= goal, "the guest to write")
    assert bare.mailbox().mismatches == 0, "the guest found a wrong page or register"


def take(vm: VM, **args: Any) -> Info:
    """Take a checkpoint and wait until it is durable."""
    return completed(vm, id=vm.qmp("take-cp", **args)["id"])


def memory(vm: VM) -> dict[str, str]:
    """A digest of each range of RAM or ROM that a guest on the host can address."""
    views = vm.hmp("info mtree -f").split("FlatView")
    system = next(view for view in views if 'AS "memory"' in view)
    return {
        f"{name}@{first}": vm.memory_digest(int(first, 16), int(last, 16) + 1 - int(first, 16))
        for first, last, name in _RANGE.findall(system)
    }


def devices(vm: VM) -> bytes:
    """The device sections of a migration stream."""
    with tempfile.NamedTemporaryFile() as file:
        # Despite its name this needs no Xen; "live" would hand the disks over.
        vm.qmp("xen-save-devices-state", filename=file.name, live=False)
        return file.read()


def sections(vm: VM) -> dict[str, bytes]:
    """devices() by name and instance, less what tells only when they were saved."""
    stream = devices(vm)
    clocks: dict[str, tuple[slice, ...]] = {"mc146818rtc": _RTC_TIME}
    if kvm := vm.qmp("query-kvm")["enabled"]:
        clocks["apic"] = _KVM_APIC_FETCH_TIME
    found = {}
    at = len(b"QEVM") + 4
    while stream[at]:
        number, length = struct.unpack_from(">x4sB", stream, at)
        name, instance = struct.unpack_from(f">6x{length}sI", stream, at)
        at += 14 + length
        # A footer repeats the number; then comes another section or the end.
        footer = re.compile(b"~" + re.escape(number) + rb"(?=\x04|\x00\Z)").search(stream, at)
        assert footer, f"section {name} has no end"
        data = bytearray(stream[at : footer.start()])
        for field in clocks.get(name.decode(), ()):
            data[field] = bytes(len(data[field]))
        if kvm and (name, instance) == (b"i8259", 0):
            for field_at in _KVM_PIC_TICK:
                data[field_at] &= ~1
        found[f"{name.decode()}#{instance}"] = bytes(data)
        at = footer.end()
    return found


def state(vm: VM) -> dict[str, str]:
    """Memory and devices, of a paused VM on the host."""
    # Devices first: saving them may write to RAM.
    return {name: data.hex() for name, data in sections(vm).items()} | memory(vm)


def assert_state(vm: VM, expected: dict[str, str], *, back_ends: bool = True) -> None:
    """Compare with an earlier state(), and say where they differ.

    User networking is the outside world: a rollback leaves it alone, and a rebuilt machine has
    none.  Leave it out with `back_ends`.
    """
    actual = state(vm)
    differences = []
    for name in sorted((expected.keys() | actual.keys()) - (set() if back_ends else {"slirp#0"})):
        old, new = expected.get(name, ""), actual.get(name, "")
        if old != new:
            at = next((i for i in range(0, len(old), 2) if old[i : i + 2] != new[i : i + 2]), 0)
            differences.append(f"{name}+{at // 2}: {old[at : at + 32]} is {new[at : at + 32]}")
    assert not differences, "\n".join(differences)


def assert_loads(
    args: Sequence[str | Path], store: Path, id: int, expected: dict[str, str], arch: str = X86
) -> None:
    """A new process that loads the checkpoint has this state()."""
    with VM([*args, "-S", *load_args(store, id)], program=[emulator(arch)]) as vm:
        assert_state(vm, expected)


def assert_restores(vm: VM, args: Sequence[str | Path], store: Path, detour: int = 0) -> Info:
    """Pause and checkpoint the VM; a new process, and this one, load just what it had.

    This one first loads checkpoint `detour`, so that there is something to undo.
    """
    vm.qmp("stop")
    info = take(vm)
    expected = state(vm)
    assert_loads(args, store, info["id"], expected, vm.qmp("query-target")["arch"])
    vm.qmp("load-cp", id=detour)
    vm.qmp("load-cp", id=info["id"])
    assert_state(vm, expected)
    return info


def migrate(vm: VM, file: Path) -> None:
    """The migration counts as completed a little before the VM has left."""
    vm.qmp("migrate", uri=f"file:{file}")
    wait_until(lambda: status(vm) == "postmigrate", "the migration")


def wait_for_acpi(vm: VM) -> None:
    """Its control port is there only once the firmware has mapped it."""
    port = "0605 (prio 0, i/o): acpi-cnt"
    wait_until(lambda: port in vm.hmp("info mtree -f"), "the firmware to set up ACPI")


def power_off(vm: VM) -> None:
    """Write to the ACPI control port as a guest would."""
    wait_for_acpi(vm)
    vm.hmp("o/h 0x604 0x2000")


def suspend(vm: VM) -> None:
    wait_for_acpi(vm)
    vm.hmp("o/h 0x604 0x2400")
    vm.wait_event("SUSPEND")
