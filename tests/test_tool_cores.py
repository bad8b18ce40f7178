# SPDX-License-Identifier: GPL-2.0-or-later
"""crash and Volatility read the cores of qemu-cp export."""

import re
import struct
import subprocess

import pytest
from volatility3.framework import contexts
from volatility3.framework.layers import elf, physical

from rig import guests, tool
from rig.disks import MIB, drive, idle_args
from rig.linux import Linux, linux_args
from rig.oracle import start, take
from rig.qtest import Qtest, qtest_args
from rig.vm import VM
from rig.wait import wait_until

PT_LOAD, PT_NOTE = 1, 4


def volatility_reads(core, address, size):
    context = contexts.Context()
    context.config["file.location"] = core.as_uri()
    context.add_layer(physical.FileLayer(context, "file", "file"))
    layer = elf.Elf64Stacker.stack(context, "file")
    assert layer, "Volatility does not take it for a core"
    data = layer.read(address, size)
    context.layers["file"].destroy()
    return data


def segments(core, kind):
    """The physical address, offset and size of each, in a core that has few."""
    with core.open("rb") as file:
        (count,) = struct.unpack("<56xH6x", file.read(64))
        table = struct.iter_unpack("<I4xQ8xQQ16x", file.read(56 * count))
    return [(address, offset, size) for type, offset, address, size in table if type == kind]


def notes(core):
    text = subprocess.check_output(["readelf", "-lW", core], text=True)
    offset, size = (int(n, 16) for n in re.search(r"NOTE +(\w+) \w+ \w+ (\w+)", text).groups())
    with core.open("rb") as file:
        file.seek(offset)
        return file.read(size)


@pytest.fixture
def small_guest(store):
    """A halted 32-bit guest, whose page tables leave out most of its memory."""
    kernel = guests.built("paged") / "2-levels.elf"
    with VM([*idle_args(), "-cpu", "max", "-kernel", kernel]) as vm:
        wait_until(lambda: "600df00d" in vm.hmp("info registers"), "the guest to halt")
        vm.qmp("stop")
        start(vm, store)
        yield vm


def test_volatility_reads_the_core_of_a_32_bit_guest(small_guest, store, tmp_path):
    tool.run("export", store, 0, "--core", tmp_path / "core")
    for address, size in (0, MIB // 2), (MIB, 15 * MIB):
        expected = small_guest.read_memory(address, size)
        assert volatility_reads(tmp_path / "core", address, size) == expected


def test_a_paging_core_has_the_memory_that_is_not_mapped_too(small_guest, store, tmp_path):
    """crash takes the first segment that has a physical address."""
    core = tmp_path / "core"
    tool.run("export", store, 0, "--core", core, "--paging")
    data, expected = core.read_bytes(), small_guest.read_memory(0, 16 * MIB)
    for page in range(MIB, 16 * MIB, 4096):
        places = [o + page - a for a, o, size in segments(core, PT_LOAD) if a <= page < a + size]
        assert places and data[places[0] : places[0] + 4096] == expected[page : page + 4096]


def test_crash_finds_the_vmcoreinfo_of_linux(store, tmp_path):
    (module,) = guests.built("kernel").rglob("qemu_fw_cfg.ko*")
    image = tmp_path / "module.raw"
    image.write_bytes(subprocess.check_output(["zstd", "-dcf", module]))
    size = image.stat().st_size
    with VM([*linux_args(ram=128, nic=None), "-device", "vmcoreinfo", *drive(image)]) as vm:
        linux = Linux(vm)
        linux.wait_boot()
        start(vm, store)
        linux.run(f"head -c {size} /dev/vda >/tmp/m.ko && insmod /tmp/m.ko")
        release = linux.run("uname -r")
        vm.qmp("stop")
        take(vm)
        vm.qmp("dump-guest-memory", paging=False, protocol=f"file:{tmp_path}/stock")

    core = tmp_path / "core"
    for options in [], ["--paging"]:
        tool.run("export", store, 1, "--core", core, *options)
        assert subprocess.check_output(["crash", "--osrelease", core], text=True).strip() == release
        assert notes(core) == notes(tmp_path / "stock")
    assert not tool.run("export", store, 0, "--core", core).stderr
    assert b"VMCOREINFO" not in notes(core)


def announce(qtest, address, size):
    """Tell the device where the note is, as a guest does: by DMA to its file in fw_cfg."""

    def read(count):
        return bytes(int(qtest.ask("inb 0x511").split()[-1], 16) for _ in range(count))

    qtest.ask("outw 0x510 0x19")
    files = [struct.unpack(">4xH2x56s", read(64)) for _ in range(int.from_bytes(read(4), "big"))]
    (key,) = (key for key, name in files if name.startswith(b"etc/vmcoreinfo"))
    request = struct.pack(">IIQ", key << 16 | 0x18, 16, 0x1010)
    request += struct.pack("<HHIQ", 1, 1, size, address)
    qtest.ask(f"write 0x1000 32 0x{request.hex()}")
    qtest.ask("outl 0x514 0")
    qtest.ask("outl 0x518 0x00100000")


@pytest.mark.parametrize(
    ("address", "size", "length", "taken"),
    [
        (2 * MIB - 20, 4096, 8, True),
        (2 * MIB, 2**32 - 1, 8, True),
        (2 * MIB, 4096, 2**32 - 1, False),
        (2 * MIB, 4, 8, False),
        (2**64 - 8, 4096, 8, False),
    ],
)
def test_a_guest_cannot_spoil_its_core_with_a_note(address, size, length, taken, store, tmp_path):
    note = struct.pack("<III12s8s", 11, length, 0, b"VMCOREINFO", b"A=1\nB=2\n")
    socket = tmp_path / "qtest"
    with VM([*idle_args(), "-S", "-device", "vmcoreinfo", *qtest_args(socket)]) as vm:
        qtest = Qtest(socket)
        qtest.ask(f"write {min(address, 2 * MIB)} {len(note)} 0x{note.hex()}")
        announce(qtest, address, size)
        start(vm, store)
        qtest.close()
    warning = tool.run("export", store, 0, "--core", tmp_path / "core").stderr
    assert notes(tmp_path / "core").endswith(note) == taken
    assert ("VMCOREINFO is malformed" in warning) != taken
