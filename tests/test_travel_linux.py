# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab replay on Linux: from a panic to its cause, and on from the past."""

import re
import shlex

import pytest

from rig import disks, exact, guests, manual, port, tool
from rig.linux import Linux, drive_args, linux_args
from rig.oracle import needs_kvm, take
from rig.paths import ROOT
from rig.travel import NO_MORE, Replay, record_panic

BETWEEN = 20
GUIDE = "docs/debugging.md"


@pytest.mark.parametrize(
    ("options", "cpus"), [([], 1), pytest.param(["--native"], 2, marks=needs_kvm)]
)
def test_the_guide_leads_from_a_panic_to_the_write_that_caused_it(options, cpus, store):
    ready = record_panic(store, *options, interval=100, between=BETWEEN, cpus=cpus)
    *_, replay = map(shlex.split, manual.commands(GUIDE))
    connect, *commands = re.findall(r"^    \(gdb\) (.*)", (ROOT / GUIDE).read_text(), re.M)
    assert connect.startswith("target remote")
    found = commands.index("reverse-continue") + 1
    commands[found:found] = ["x/i $pc", "monitor info cp-position", "print name - service.name"]
    with Replay(store, *replay[3:]) as vm:
        end = vm.position()
        assert ("instructions" in end) == (not options)
        said = vm.gdb(*commands, "print sum", program=guests.built("buggy") / "init")

    # The name's last letter was the last to go into the pointer.
    assert re.search(r"=> \w+ <set_name\+\d+>:\s+mov +%\w+,\S*\(", said), said
    assert re.search(r"#0 .*set_name .*\n#1 .* main ", said)
    assert re.search(r'= "name a-name-that-is-too-long\\n', said)
    stopped_in = int(re.search(r"(\d+)\+\d+, of the recording", said)[1])
    assert ready <= stopped_in <= end["id"] - BETWEEN
    assert f"{ready}+5000" in said
    assert said.rstrip().splitlines()[-2].endswith("= 0")


def test_the_guests_own_checkpoints_and_persistent_memory_are_replayed(store):
    with exact.recorded(store, port.linux_with_port(), False) as guest:
        # A periodic one could come between the call and the label, or at the label's instruction.
        guest.vm.qmp("set-cp", interval=0)
        assert guest.run("tally") == "4"
    with Replay(store, "tally") as vm:
        # Replay the call that makes it persistent, and then leave out two steps.
        id = vm.where()[0]
        vm.seek(id - 1, tool.query("list", store)[id]["instructions"])
        vm.seek(id + 2)
        assert NO_MORE in vm.gdb("continue")
        assert vm.where()[0] == tool.ids(store)[-1]


def test_a_disk_block_is_read_as_it_was_although_it_is_written_later(store, tmp_path):
    image = tmp_path / "disk.raw"
    image.write_bytes(b"old" + bytes((1 << 20) - 3))
    read = "dd if=/dev/vda bs=4k count=1 iflag=direct 2>/dev/null | head -c 3"
    with exact.recorded(store, [*linux_args(), *drive_args(image, "raw")], False) as guest:
        guest.vm.qmp("set-cp", interval=0)
        first = take(guest.vm)["id"]
        guest.run(f"{read} >/dev/ttyS0; echo new | dd of=/dev/vda conv=fsync")
    with Replay(store, first) as vm:
        length = tool.query("list", store)[-1]["instructions"]
        vm.seek(first, length - 1)
        vm.seek(first, 1)
        loads = vm.position()["loads"]
        vm.gdb("continue")
        # One for the next checkpoint, and one since the state in memory was of no use.
        assert vm.position()["loads"] == loads + 2
        assert re.findall("old|new", vm.console.text()) == ["old"]


def test_what_the_guest_writes_after_leaving_is_kept(store, tmp_path):
    image = tmp_path / "disk.raw"
    image.write_bytes(bytes(1 << 20))

    def write(guest, text, block):
        guest.run(f"echo {text} | dd of=/dev/vda bs=4k seek={block} conv=fsync")

    with exact.recorded(store, [*linux_args(), *drive_args(image, "raw")], False) as guest:
        guest.vm.qmp("set-cp", interval=0)
        first = take(guest.vm)["id"]
        write(guest, "before", 0)
        guest.run("sleep 0.2")
        middle = guest.vm.qmp("query-replay")["icount"]
        write(guest, "undone", 1)
    with Replay(store, "--end") as vm:
        vm.seek(first, middle + 10**9)
        vm.seek(first, middle - 1000)
        vm.qmp("leave-cp-replay")
        write(Linux(vm), "live", 2)
        vm.qmp("start-cp", store=str(tmp_path / "live.cp"), count=2, interval=50)
        vm.wait_event("CP_COMPLETED", id=1)
        write(Linux(vm), "later", 3)
        vm.quit()
    (overlay,) = tool.query("list", store, "--overlays")
    tool.run("export", store, "--overlay", overlay["file"], "--disk", "virtio0", tmp_path / "out")
    disks.qemu_img("convert", "-O", "raw", tmp_path / "out", tmp_path / "out.raw")
    assert re.findall(rb"\w+", (tmp_path / "out.raw").read_bytes()) == [
        b"before",
        b"live",
        b"later",
    ]
    # What it did live is an exact recording of its own.
    with Replay(tmp_path / "live.cp") as vm:
        assert vm.seek(0, 10**12) == (1, 0, 0)
